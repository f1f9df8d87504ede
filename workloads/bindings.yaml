# For the controllers in tests/clients that give each labelled ConfigMap a Secret, in a sandbox.
version: 1
steps:
  - apply: {apiVersion: v1, kind: Secret, metadata: {name: credentials}, stringData: {user: example}}
  - apply: &owner {apiVersion: v1, kind: ConfigMap, metadata: {name: w, labels: {bind: "yes"}}}
  - delete: configmaps/w
  - apply: *owner
