version: 1
name: lease-hang
description: One renewal of the leader's lock is never answered.
steps:
  # The star keeps --resource from narrowing these matches.
  - require: {match: {verbs: [update, patch], resources: ["*"], locks: true}, within: 60s}
  - sleep: 1s
  - fault: {name: hang, match: {verbs: [update, patch], resources: ["*"], locks: true}, hang: {}, count: 1}
  - fired: {within: 60s}
  - sleep: 1s
  - expect: {match: {verbs: [update, patch], resources: ["*"], locks: true}, within: 30s}
  # Past the usual renew deadline.
  - sleep: 12s
