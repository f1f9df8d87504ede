version: 1
name: write-outage
description: Writes fail with 503 for five seconds, except those of a leader election.
steps:
  - fault:
      name: outage
      match:
        verbs: [create, update, patch, delete, deletecollection]
        locks: false
        except:
          resources: [events, tokenreviews, subjectaccessreviews, localsubjectaccessreviews, selfsubjectaccessreviews,
            selfsubjectrulesreviews, selfsubjectreviews]
      respond: {code: 503}
  - fired: {within: 60s}
  - sleep: 5s
