# In front of two tenants' plain API servers, of which the second has three, with the replicas' state in a third.
image:
  repository: registry.example.com/shardgate

listen:
  tlsSecret: shardgate-tls

admin:
  token: {secret: shardgate-admin-token}

shards:
  - name: a
    kind: kubernetes
    url: https://a.example.com:6443
    ca: {configMap: shard-cas, key: a.crt}
    proxyClient: {tlsSecret: a-front-proxy-client}
  - name: b
    kind: kubernetes
    urls:
      - https://b1.example.com:6443
      - https://b2.example.com:6443
      - https://b3.example.com:6443
    ca: {configMap: shard-cas, key: b.crt}
    proxyClient: {tlsSecret: b-front-proxy-client}

clusters:
  - name: team
    shard: a
    clientCA: {secret: team-ca}
  - name: guest
    shard: b
    hosts: [guest.example.com]
    listen: {port: 6443}
    tlsSecret: guest-tls
    clientCA: {secret: guest-ca}
    requestHeader: {clientCA: {secret: guest-front-proxy-ca}}
defaultCluster: team

migration:
  releaseConcurrency: 64

limits:
  bufferMemoryMiB: 256

state:
  kubernetes:
    kubeconfig: {secret: shardgate-store}
    namespace: gates
    outOfTouchTimeout: off

service:
  type: LoadBalancer
