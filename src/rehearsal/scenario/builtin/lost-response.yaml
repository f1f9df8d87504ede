version: 1
name: lost-response
description: The first create and the first other write commit, and the client is told of a timeout.
steps:
  - fault:
      name: lose-create
      match:
        verbs: [create]
        except:
          resources: [leases, events, tokenreviews, subjectaccessreviews, localsubjectaccessreviews,
            selfsubjectaccessreviews, selfsubjectrulesreviews, selfsubjectreviews]
      loseResponse: {code: 504}
      count: 1
    optional: true
  - fault:
      name: lose-change
      match: {verbs: [update, patch, delete], except: {resources: [leases, events]}}
      loseResponse: {code: 504}
      count: 1
    optional: true
  - fired: {within: 60s}
  - sleep: 10s
