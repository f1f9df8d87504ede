version: 1
description: Later pages of a list get 410. The client must list more than one page.
steps:
  - fault: {name: expire, match: {continued: true}, respond: {code: 410}}
  - fired: {within: 60s}
  - sleep: 10s
