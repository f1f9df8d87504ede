apiVersion: tenancy.kcp.io/v1alpha1
kind: Workspace
metadata:
  name: team
spec:
  location:
    selector:
      matchLabels: {name: root} # the shard that it starts on
