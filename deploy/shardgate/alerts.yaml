# The rules of templates/prometheusrule.yaml, which replaces SELECTOR by the release's label matchers.
- alert: ShardgateDown
  expr: absent(up{SELECTOR} == 1)
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: No replica of the gate answers
    description: No replica can be scraped. If they are down, so are the shards behind them.

- alert: ShardgateShardFailing
  expr: sum(rate(shardgate_requests_total{SELECTOR, decision="failed"}[5m])) / sum(rate(shardgate_requests_total{SELECTOR}[5m])) > 0.05
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: A shard does not answer the gate
    description: "{{ $value | humanizePercentage }} of requests get no answer from their shard. `shardgate status` probes each."

- alert: ShardgateEndpointUnhealthy
  expr: min by (shard, url, address) (shardgate_endpoint_healthy{SELECTOR}) == 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: An API server of a shard stays unhealthy
    description: "Some replica finds {{ $labels.url }}{{ with $labels.address }} at {{ . }}{{ end }} of shard {{ $labels.shard }} unhealthy. See `shardgate status`."

- alert: ShardgateReplicaMissing
  expr: max(shardgate_replicas{SELECTOR}) - count(up{SELECTOR} == 1) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: A registered replica does not answer
    description: "{{ $value }} more replicas are registered than can be scraped. The next migration would wait for them."

- alert: ShardgateReplicasBehind
  expr: max(shardgate_replicas_behind{SELECTOR}) > 0
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: A migration waits for a replica
    description: "{{ $value }} replicas have not acknowledged the latest change. See `shardgate status`."

- alert: ShardgateReplicasUnlike
  expr: max(shardgate_replicas_unlike{SELECTOR}) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Replicas route differently
    description: "Their configs have other shards or clusters. See `shardgate replica list`."

- alert: ShardgateStoreBehind
  expr: shardgate_store_behind_seconds{SELECTOR} > 30
  for: 1m
  labels: {severity: critical}
  annotations:
    summary: A replica has lost the store
    description: "{{ $labels.instance }} last heard from it {{ $value | humanizeDuration }} ago, and stops serving at outOfTouchTimeout."

- alert: ShardgateStoreFailing
  expr: rate(shardgate_store_failures_total{SELECTOR}[5m]) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Calls to the store keep failing
    description: "The log of {{ $labels.instance }} has the cause."

- alert: ShardgateReloadFailing
  expr: max(shardgate_reload_problems{SELECTOR}) > 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: A changed certificate or token is not in force
    description: "The gate goes on with the old one. See `shardgate status`."

- alert: ShardgateDrainStuck
  expr: max(shardgate_migrations{SELECTOR, phase="Draining"}) > 0
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: A cluster is closed, and its drain does not end
    description: "{{ $value }} clusters are Draining. See `shardgate migration list`."

- alert: ShardgateClusterClosed
  expr: max(shardgate_migrations{SELECTOR, phase="Migrating"}) > 0
  for: 1h
  labels: {severity: warning}
  annotations:
    summary: Some cluster has been closed throughout the last hour
    description: "{{ $value }} clusters are Migrating. See `shardgate migration list`."

# Only a gate that follows kcp has the remaining series.
- alert: ShardgateFollowerBehind
  expr: shardgate_follower_behind_seconds{SELECTOR} > 30
  for: 1m
  labels: {severity: critical}
  annotations:
    summary: A replica has lost sight of kcp's migrations
    description: "{{ $labels.instance }} may be {{ $value | humanizeDuration }} behind kcp, and would close and fence late."

- alert: ShardgateFollowerNotSynced
  expr: shardgate_follower_synced{SELECTOR} == 0
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: A replica has never listed kcp's migrations
    description: "Check kcp.kubeconfig. The log of {{ $labels.instance }} has the cause."

- alert: ShardgateClusterAbandoned
  expr: max(shardgate_abandoned_clusters{SELECTOR}) > 0
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: A cluster stays closed because its LogicalClusterMigration was deleted
    description: "`shardgate status` names it, and `shardgate migration abort CLUSTER --force` reopens it."
