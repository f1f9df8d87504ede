version: 1
description: A delete is hidden from the watch, so the client learns of it only when it lists again.
steps:
  - run: [kubectl, create, configmap, probe]
  - require: {match: {verbs: [watch], resources: [configmaps]}, within: 60s}
  - sleep: 2s
  - fault: {name: hide, match: {resources: [configmaps]}, dropEvents: {types: [DELETED]}}
  - run: [kubectl, delete, configmap, probe]
  - fired: {fault: hide}
  - fault: {name: expire, match: {resources: [configmaps]}, endWatch: {how: expire}, count: 1}
  - sleep: 5s
