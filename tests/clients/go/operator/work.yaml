version: 1
settle: 1s
steps:
  - apply: {apiVersion: shardgate.test/v2, kind: Widget, metadata: {name: w}, spec: {replicas: 1}}
  - patch: {object: widgets/w, merge: {spec: {replicas: 2}}}
  - patch: {object: widgets/w, merge: {spec: {replicas: 0}}}
