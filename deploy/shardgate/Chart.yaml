apiVersion: v2
name: shardgate
description: A reverse proxy that understands the Kubernetes API and moves logical clusters between shards
type: application
version: 0.1.0
appVersion: 0.1.0
# The first release in which preStop can sleep without a shell.
kubeVersion: ">=1.30.0-0"
keywords: [kubernetes, kcp, proxy, migration]
annotations:
  licenses: Apache-2.0
