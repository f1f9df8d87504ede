version: 1
name: migration
description: The cluster closes for a move, briefly and then for longer, and old versions expire.
steps:
  - require: {match: {verbs: [watch]}, within: 60s}
  - sleep: 2s
  # Shorter than most retry delays, so that it is the fence that meets the client.
  - migrate: {window: 200ms}
  - recover: 90s
  # Shorter than the 10 s after which a leader gives up its Lease.
  - migrate: {window: 5s}
