apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: selfsigned-issuer}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: serving-cert}
spec:
  dnsNames: [webhook-service.widgets-system.svc]
  issuerRef: {kind: Issuer, name: selfsigned-issuer}
  secretName: webhook-server-cert
