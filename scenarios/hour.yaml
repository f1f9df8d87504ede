version: 1
description: Every watch is closed after 10 ms, for an hour.
steps:
  - fault: {name: close, match: {verbs: [watch]}, endWatch: {how: close, after: 10ms}}
  - sleep: 1h
