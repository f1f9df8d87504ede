# In front of two plain Kubernetes clusters, one of which has three API servers, with the replicas' state in a third.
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
  - name: b
    kind: kubernetes
    urls:
      - https://b1.example.com:6443
      - https://b2.example.com:6443
      - https://b3.example.com:6443
    ca: {configMap: shard-cas, key: b.crt}

clusters:
  - name: team
    shard: a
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
