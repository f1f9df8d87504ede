version: 1
name: status-only
description: An object's status changes and its generation does not. Needs --object and --status.
steps:
  - require: {match: {verbs: [watch]}, within: 60s}
  # For the work that the client does at its start.
  - sleep: 5s
  - setStatus: {}
  # Any write counts as a reaction. The star keeps --resource from narrowing that.
  - expect:
      match: {verbs: [create, update, patch, delete], resources: ["*"], locks: false, except: {resources: [events]}}
      within: 20s
