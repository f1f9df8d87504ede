# In front of several plain API servers. The gate moves the route:
#
#   shardgate migration start team --destination b --config config/several-shards.yaml
#   (copy the data from a to b)
#   shardgate migration finish team --config config/several-shards.yaml
#
# The files under ../certs come from `shardgate certs`; replace them with your own.
version: 1

listen:
  address: 0.0.0.0:8443
  certFile: ../certs/server.crt
  keyFile: ../certs/server.key

# Only for users with certificates. Tokens go on as they are, so both servers must accept the same ones.
authentication:
  clientCAFile: ../certs/client-ca.crt

shards:
  - name: a
    kind: kubernetes
    url: https://localhost:6443
    caFile: ../certs/ca.crt
    # From the servers' --requestheader-client-ca-file: it lets the gate say who is calling.
    proxyClient: &proxyClient
      certFile: ../certs/proxy-client.crt
      keyFile: ../certs/proxy-client.key
  - name: b
    kind: kubernetes
    url: https://localhost:7443
    caFile: ../certs/ca.crt
    proxyClient: *proxyClient

# Clients reach a cluster at https://<gate>/clusters/<name>, and the default one at https://<gate>.
clusters:
  - name: team
    shard: a # until a migration has moved it
defaultCluster: team

migration:
  bypassGroups: ["system:kcp:external-logical-cluster-admin"]
  retryAfter: 1s
  drainTimeout: 30s # how long start waits for writes that are under way
  hold: 8s # requests wait this long for the cluster to reopen, instead of failing
  fence: 1h # afterwards, resourceVersions from before the move are expired for this long
  watchExpiry: event # kopf and kube-rs cope with this, and not with an HTTP 410
