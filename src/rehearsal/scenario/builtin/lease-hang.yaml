version: 1
name: lease-hang
description: One renewal of the leader's Lease is never answered.
steps:
  - require: {match: {verbs: [update, patch], resources: [leases]}, within: 60s}
  - sleep: 1s
  - fault: {name: hang, match: {verbs: [update, patch], resources: [leases]}, hang: {}, count: 1}
  - fired: {within: 60s}
  - sleep: 1s
  - expect: {match: {verbs: [update, patch], resources: [leases]}, within: 30s}
  # Past the usual renew deadline.
  - sleep: 12s
