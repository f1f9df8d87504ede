version: 1
name: watch-drops
description: Every watch is closed as soon as it opens, and then broken after a second.
steps:
  - require: {match: {verbs: [watch]}, within: 60s}
  - sleep: 2s
  - fault: {name: close, match: {verbs: [watch]}, endWatch: {how: close}}
  - sleep: 10s
  - clear: [close]
  - recover: 90s
  - fault: {name: reset, match: {verbs: [watch]}, endWatch: {how: reset, after: 1s}}
  - sleep: 5s
