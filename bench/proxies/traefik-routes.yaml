http:
  routers:
    all:
      rule: PathPrefix(`/`)
      service: origin
      tls: {}
  services:
    origin:
      # Traefik flushes a body of unknown length, such as a watch, after each write.
      loadBalancer:
        serversTransport: origin
        servers:
          - url: https://{{.Origin}}
  serversTransports:
    # Traefik speaks HTTP/2 to an origin that offers it.
    origin:
      serverName: localhost
      rootCAs:
        - {{.Certs}}/ca.crt
      maxIdleConnsPerHost: 256
      # The origin shuts an HTTP/2 connection after an anonymous request.
      disableHTTP2: {{.Anonymous}}
{{- if .Front}}
      certificates:
        - certFile: {{.Certs}}/proxy.crt
          keyFile: {{.Certs}}/proxy.key
{{- end}}

tls:
  options:
    default:
      minVersion: VersionTLS13
{{- if .Front}}
      clientAuth:
        clientAuthType: RequireAndVerifyClientCert
        caFiles:
          - {{.Certs}}/ca.crt
{{- end}}
  stores:
    default:
      defaultCertificate:
        certFile: {{.Certs}}/server.crt
        keyFile: {{.Certs}}/server.key
