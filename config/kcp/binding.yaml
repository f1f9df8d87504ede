# Lets this workspace hold LogicalClusterMigrations.
apiVersion: apis.kcp.io/v1alpha2
kind: APIBinding
metadata:
  name: migration
spec:
  reference:
    export: {path: root, name: migration.kcp.io}
