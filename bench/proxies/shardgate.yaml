# The gate's default settings, except for the number of workers. Metrics are always on.
version: 1
workers: {{.Workers}}

listen:
  address: {{.Listen}}
  certFile: {{.Certs}}/server.crt
  keyFile: {{.Certs}}/server.key

admin:
  address: {{.Admin}}
{{if .Front}}
authentication:
  requestHeader:
    clientCAFile: {{.Certs}}/ca.crt
    allowedNames: [front]
{{end}}
shards:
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

clusters:
{{- range .Clusters}}
  - name: {{.}}
{{- end}}
