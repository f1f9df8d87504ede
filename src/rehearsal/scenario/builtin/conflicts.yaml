version: 1
name: conflicts
description: The first two updates or patches get 409 Conflict.
steps:
  - fault:
      name: conflict
      match: {verbs: [update, patch], except: {resources: [leases, events]}}
      respond: {code: 409}
      count: 2
  - fired: {within: 60s}
  - sleep: 10s
