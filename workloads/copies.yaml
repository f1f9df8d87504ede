# For the controllers in tests/clients that keep a copy of each labelled ConfigMap.
version: 1
reset:
  - run: [kubectl, delete, configmaps, --selector, copy-of]
  - delete: configmaps/w
  - delete: configmaps/w-copy
steps:
  - apply: {apiVersion: v1, kind: ConfigMap, metadata: {name: w, labels: {copy: "yes"}}, data: {size: "1"}}
  - patch: {object: configmaps/w, merge: {data: {size: "2"}}}
  - patch: {object: configmaps/w, merge: {data: {size: "3"}}}
