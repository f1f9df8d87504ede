# The gate's default settings, except for the number of workers. Metrics are always on.
version: 1
workers: {{.Workers}}

listen:
  address: {{.Listen}}
  certFile: {{.Certs}}/server.crt
  keyFile: {{.Certs}}/server.key

admin:
  address: {{.Admin}}

shards:
  - name: origin
    kind: kcp
{{- if .Endpoints}}
    urls:
{{- range .Endpoints}}
      - https://{{.}}
{{- end}}
{{- else}}
    url: https://{{.Origin}}
{{- end}}
    caFile: {{.Certs}}/ca.crt
    serverName: localhost

clusters:
{{- range .Clusters}}
  - name: {{.}}
{{- end}}
