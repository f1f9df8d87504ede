version: 1
description: Discovery of one API group fails from the start. The client must still get to work.
steps:
  - fault: {name: broken, match: {paths: [/apis/batch/v1]}, respond: {code: 503}}
  - expect: {match: {verbs: [watch]}, within: 20s}
