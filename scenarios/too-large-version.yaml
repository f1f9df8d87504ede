version: 1
description: The client's version is ahead of the server's, which says so without the cause.
steps:
  - require: {match: {verbs: [watch]}, within: 60s}
  - sleep: 2s
  - fault: {name: behind, match: {resumes: true}, respond: {code: 504, causes: false}}
  - fault: {name: cut, match: {verbs: [watch]}, endWatch: {how: close}, for: 1s}
  # Outlasts the ten retries that client-go makes by itself.
  - sleep: 25s
