namespace: widgets-system
resources: [../crd, ../rbac, ../manager, ../webhook, ../certmanager, ../prometheus]
