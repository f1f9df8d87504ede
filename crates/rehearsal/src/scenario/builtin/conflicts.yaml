version: 1
name: conflicts
description: The first two updates and the first two patches of each resource get 409 Conflict.
steps:
  - fault:
      name: conflict
      match: {verbs: [update, patch], locks: false, except: {resources: [events]}}
      respond: {code: 409}
      countEach: 2
  # One write leads to the next, so this goes on until no new kind of write has come for a while.
  - fired: {within: 60s, quiet: 10s}
