version: 1
name: expired-watch
description: Watches expire by an ERROR event, then by HTTP 410, and then while lists fail.
steps:
  - require: {match: {verbs: [watch]}, within: 60s}
  - sleep: 2s

  # The stream stays open after the event, so it is for the client to close it.
  - fault: {name: expire, match: {verbs: [watch]}, endWatch: {how: expire, after: 500ms, linger: true}}
  - sleep: 15s
  - clear: [expire]
  - recover: 90s

  # As kcp answers during a migration. It is optional, since a client may never resume.
  - fault: {name: gone, match: {verbs: [watch], resumes: true}, respond: {code: 410}}
    optional: true
  - fault: {name: cut, match: {verbs: [watch]}, endWatch: {how: close}, for: 1s}
  - sleep: 20s
  - clear: [gone]
  - recover: 90s

  # Optional, since a client may have given up by now.
  - fault: {name: busy, match: {verbs: [list, watch]}, respond: {code: 503}}
    optional: true
  - fault: {name: expire-again, match: {verbs: [watch]}, endWatch: {how: expire}}
  # After the phases above, client-go pauses for up to a minute before it lists again.
  - fired: {fault: busy, within: 70s}
    optional: true
  - sleep: 10s
