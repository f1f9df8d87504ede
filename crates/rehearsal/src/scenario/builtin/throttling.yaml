version: 1
name: throttling
description: From the start, requests for resources get 429 with Retry-After for 15 seconds.
steps:
  # Priority and fairness sets room aside for leader election.
  - fault:
      name: throttle
      match: {apiGroups: ["*"], locks: false}
      respond: {code: 429, retryAfter: 3s, format: text}
  - fired: {within: 60s}
  - sleep: 15s
