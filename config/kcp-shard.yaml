# In front of one kcp shard, behind kcp's front-proxy.
#
# Point the shard's --shard-base-url at the gate. docs/reference/kcp.md has the other flags, and kcp/ a whole installation.
# The files under ../certs come from `shardgate certs`; replace them with your own.
version: 1

listen:
  address: 0.0.0.0:8443
  # Must chain to the backend CA in the front-proxy's mapping.
  certFile: ../certs/server.crt
  keyFile: ../certs/server.key

admin:
  address: 0.0.0.0:9443 # not a loopback address, so it needs TLS too
  certFile: ../certs/server.crt
  keyFile: ../certs/server.key

# The same CAs and names as the shard's --client-ca-file and --requestheader-* flags.
authentication:
  clientCAFile: ../certs/client-ca.crt
  requestHeader:
    clientCAFile: ../certs/front-proxy-ca.crt
    allowedNames: [kcp-front-proxy]

shards:
  - name: alpha
    kind: kcp
    url: https://localhost:6444
    caFile: ../certs/ca.crt
    # Add this certificate's common name to the shard's --requestheader-allowed-names.
    proxyClient:
      certFile: ../certs/proxy-client.crt
      keyFile: ../certs/proxy-client.key
    # Resolves the workspace paths of clients that come to the gate directly.
    # lookupKubeconfig: lookup.kubeconfig

# Follow kcp's LogicalClusterMigrations. Without this, start migrations by hand, with no destination.
# kcp:
#   kubeconfig: cache-server.kubeconfig
#   hold: 20s
#   gates: # each must have this gate's proxyClient under requestHeader.allowedNames
#     - shard: beta
#       url: https://beta-gate:8443
#       caFile: ../certs/ca.crt
#       admin: {url: "https://beta-gate:9443", tokenFile: beta-read.token} # for reports to say who is back

# The gate serves every cluster, declared or not. The front-proxy turns workspace paths into names. If clients connect
# to the gate directly and there is no lookupKubeconfig, declare the paths that they use.
clusters:
  - name: 2xj8f9k3
    paths: ["root:org:team"]

state:
  dir: state # must outlive the process, because it records which clusters are closed
