# Around any one cluster (kind, envtest, staging), to rehearse migrations and faults.
#
# That usually needs no config file. These commands let clients on this host use the kubeconfig's credential:
#
#   shardgate serve --kubeconfig ~/.kube/config
#   kubectl --kubeconfig .shardgate/kubeconfig get pods
#   shardgate migration start default
#
# Use this file when clients should bring their own tokens instead.
version: 1

listen:
  address: 127.0.0.1:8443
  # From `shardgate certs`. client-go sends no token without TLS.
  certFile: ../certs/server.crt
  keyFile: ../certs/server.key

# With no `clusters` declared, the gate serves one cluster, named `default`.
shards:
  - name: cluster
    kind: kubernetes
    url: https://localhost:6443
    caFile: ../certs/ca.crt # replace with the cluster's CA

faults:
  enabled: true
