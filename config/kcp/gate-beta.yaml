# The gate of the shard beta. docs/reference/kcp.md says how to start it.
version: 1

listen: {address: "127.0.0.1:8445", certFile: certs/server.crt, keyFile: certs/server.key}
admin: {address: "127.0.0.1:9445", readTokenFile: certs/read.token}
state: {dir: data/gate-beta}

authentication:
  clientCAFile: certs/client-ca.crt
  requestHeader:
    clientCAFile: certs/front-proxy-ca.crt
    allowedNames: [kcp-front-proxy, shardgate] # the front-proxy, and the other gates' proxyClient

shards:
  - name: beta # as in --shard-name, so kcp.shard is not needed
    url: https://127.0.0.1:6445
    caFile: certs/ca.crt
    proxyClient: {certFile: certs/proxy-client.crt, keyFile: certs/proxy-client.key}
    lookupKubeconfig: lookup-beta.kubeconfig

kcp:
  kubeconfig: follower.kubeconfig
  hold: 20s
  gates: # the same list on every gate; only `shardgate move` uses `etcd`
    - shard: root
      url: https://127.0.0.1:8444
      caFile: certs/ca.crt
      admin: {url: "http://127.0.0.1:9444", tokenFile: certs/read.token}
      etcd: {endpoints: ["http://127.0.0.1:2479"]}
    - shard: beta
      url: https://127.0.0.1:8445
      caFile: certs/ca.crt
      admin: {url: "http://127.0.0.1:9445", tokenFile: certs/read.token}
      etcd: {endpoints: ["http://127.0.0.1:2579"]}
