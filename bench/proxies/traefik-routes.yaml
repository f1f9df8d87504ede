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

tls:
  options:
    default:
      minVersion: VersionTLS13
  stores:
    default:
      defaultCertificate:
        certFile: {{.Certs}}/server.crt
        keyFile: {{.Certs}}/server.key
