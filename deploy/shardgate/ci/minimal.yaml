# The least that installs: in front of one plain API server, for clients that bring tokens.
image:
  repository: registry.example.com/shardgate

listen:
  tlsSecret: shardgate-tls

admin:
  token: {secret: shardgate-admin-token}

shards:
  - name: cluster
    kind: kubernetes
    url: https://kubernetes.default.svc
    ca: {configMap: kube-root-ca.crt}
