# The gate's default settings, except for the number of workers. Metrics are always on.
version: 1
workers: {{.Workers}}

listen:
  address: {{.Listen}}
  certFile: {{.Certs}}/server.crt
  keyFile: {{.Certs}}/server.key

admin:
  address: {{.Admin}}
{{- if .Store}}
  tokenFile: {{.Dir}}/state/admin.token

state:
  kubernetes: {kubeconfig: {{.Store}}, replica: one, keepEnded: 1h}
{{- end}}
{{if .Faults}}
faults: {enabled: true}
{{end}}
{{- if .DefaultCluster}}
defaultCluster: {{.DefaultCluster}}
{{end}}{{if .Front}}
authentication:
  requestHeader:
    clientCAFile: {{.Certs}}/ca.crt
    allowedNames: [front]
{{end}}
shards:
{{- range .Shards}}
  - name: {{.Name}}
    kind: kubernetes
    url: https://{{.Address}}
    caFile: {{$.Certs}}/ca.crt
    lookupKubeconfig: {{.Kubeconfig}}
    etcd: {endpoints: ["{{.Etcd}}"]}
{{- else}}
  - name: origin
    kind: {{.Kind}}
{{- if .Endpoints}}
    urls:
{{- range .Endpoints}}
      - https://{{.}}{{$.BasePath}}
{{- end}}
{{- else}}
    url: https://{{.Origin}}{{.BasePath}}
{{- end}}
    caFile: {{.Certs}}/ca.crt
    serverName: localhost
{{- if .Front}}
    proxyClient:
      certFile: {{.Certs}}/proxy.crt
      keyFile: {{.Certs}}/proxy.key
{{- end}}
{{- end}}

clusters:
{{- range .Clusters}}
  - {name: {{.}}, shard: origin}
{{- end}}
