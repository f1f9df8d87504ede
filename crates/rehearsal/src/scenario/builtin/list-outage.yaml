version: 1
name: list-outage
description: Lists and watches fail from the start, for three minutes, while discovery works.
# controller-runtime exits when a cache has not synced in two minutes, which is a way to recover.
restart: onFailure
steps:
  - fault: {name: outage, match: {verbs: [list, watch]}, respond: {code: 503}}
  - fired: {within: 60s}
  - sleep: 3m
