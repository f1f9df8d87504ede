version: 1
description: A watch goes silent, and an object changes. The client must answer touched=yes with seen=yes.
steps:
  - run: [kubectl, create, configmap, probe]
  - require: {match: {verbs: [watch], resources: [configmaps]}, within: 60s}
  - fault: {name: stall, match: {resources: [configmaps]}, stallWatch: {}, count: 1}
  - fired: {}
  - run: [kubectl, annotate, configmap, probe, touched=yes]
  - check:
      run: [kubectl, wait, configmap/probe, "--for=jsonpath={.metadata.annotations.seen}=yes", --timeout=20s]
      within: 20s
