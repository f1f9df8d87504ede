# In front of two plain API servers, with the replicas' state in a third cluster.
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
    url: https://b.example.com:6443
    ca: {configMap: shard-cas, key: b.crt}

clusters:
  - name: team
    shard: a
defaultCluster: team

state:
  kubernetes:
    kubeconfig: {secret: shardgate-store}
    namespace: gates

service:
  type: LoadBalancer
