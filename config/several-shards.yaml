# In front of several plain API servers. This moves the cluster, with its data:
#
#   shardgate move team --to b --config config/several-shards.yaml
#
# The files under ../certs come from `shardgate certs`; replace them with your own.
version: 1

listen:
  address: 0.0.0.0:8443
  certFile: ../certs/server.crt
  keyFile: ../certs/server.key

# Needed only for users with client certificates. Tokens are forwarded unchanged, so both servers must accept the
# same tokens.
authentication:
  clientCAFile: ../certs/client-ca.crt

shards:
  - name: a
    kind: kubernetes
    url: https://localhost:6443
    caFile: ../certs/ca.crt
    # Must be signed by the servers' --requestheader-client-ca-file, so that they trust the user that the gate names.
    proxyClient: &proxyClient
      certFile: ../certs/proxy-client.crt
      keyFile: ../certs/proxy-client.key
    # The files below are for `move`, `unseal`, `retire` and `raise`. A serving gate does not need them.
    lookupKubeconfig: a.kubeconfig # for this server directly, as a user who may get and list everything
    etcd:
      endpoints: ["https://localhost:2379"]
      caFile: etcd-ca.crt
      certFile: etcd-client.crt
      keyFile: etcd-client.key
  - name: b
    kind: kubernetes
    url: https://localhost:7443
    caFile: ../certs/ca.crt
    proxyClient: *proxyClient
    lookupKubeconfig: b.kubeconfig
    etcd:
      endpoints: ["https://localhost:3379"]
      caFile: etcd-ca.crt
      certFile: etcd-client.crt
      keyFile: etcd-client.key

# Clients reach a cluster at https://<gate>/clusters/<name>, and the default one at https://<gate>.
clusters:
  - name: team
    shard: a # a migration overrides this; update it after a move
defaultCluster: team

migration:
  bypassGroups: ["system:kcp:external-logical-cluster-admin"]
  retryAfter: 1s
  drainTimeout: 30s # how long `migration start` waits for writes in flight
  hold: 8s # requests wait this long for the cluster to reopen, instead of failing
  fence: 1h # after a finish without a floor, resourceVersions from before it get 410 for this long
  watchExpiry: event # expire watches with an ERROR event, because kopf and kube-rs mishandle an HTTP 410
