global:
  checkNewVersion: false
  sendAnonymousUsage: false

log:
  level: ERROR

entryPoints:
  clients:
    address: {{.Listen}}
    transport:
      respondingTimeouts:
        readTimeout: 0

providers:
  file:
    filename: {{.Dir}}/traefik-routes.yaml
    watch: false
