# What `shardgate move` creates after its checks. Replace CLUSTER with the Workspace's spec.cluster.
apiVersion: migration.kcp.io/v1alpha1
kind: LogicalClusterMigration
metadata:
  name: move-team
spec:
  logicalCluster: CLUSTER
  destinationShard: beta
