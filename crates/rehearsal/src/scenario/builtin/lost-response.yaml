version: 1
name: lost-response
description: The first write of each verb to each resource commits, and the client is told of a timeout.
steps:
  - fault:
      name: lose
      match:
        verbs: [create, update, patch, delete]
        locks: false
        except:
          resources: [events, tokenreviews, subjectaccessreviews, localsubjectaccessreviews, selfsubjectaccessreviews,
            selfsubjectrulesreviews, selfsubjectreviews]
      loseResponse: {code: 504}
      countEach: 1
  # One write leads to the next, so this goes on until no new kind of write has come for a while.
  - fired: {within: 60s, quiet: 10s}
