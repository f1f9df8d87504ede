# For `promtool test rules`. scripts/lint-chart renders rules.yaml beside it, as release `alpha` in namespace `kcp`.
rule_files: [rules.yaml]
tests:
  - name: good health, a short migration, a rollout and another release's trouble raise nothing
    interval: 1m
    input_series:
      - {series: 'up{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 1x30}
      - {series: 'shardgate_replicas{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 1x14 2 2 1x14}
      - {series: 'shardgate_replicas_behind{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0x18 1 0x10}
      - {series: 'shardgate_reload_problems{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0x18 1 0x10}
      - {series: 'shardgate_replicas_unlike{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0x18 1 0x10}
      - {series: 'shardgate_store_behind_seconds{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 5x30}
      - {series: 'shardgate_store_failures_total{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0x5 1x25}
      - {series: 'shardgate_follower_behind_seconds{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 5x30}
      - {series: 'shardgate_follower_synced{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0 1x30}
      - {series: 'shardgate_abandoned_clusters{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0x30}
      - {series: 'shardgate_migrations{namespace="kcp", job="alpha-shardgate-admin", phase="Draining"}', values: 0x18 1 0x10}
      - {series: 'shardgate_migrations{namespace="kcp", job="alpha-shardgate-admin", phase="Migrating"}', values: 0x19 1x5 0x5}
      - {series: 'shardgate_requests_total{namespace="kcp", job="alpha-shardgate-admin", decision="forwarded"}', values: 0+100x30}
      - {series: 'shardgate_requests_total{namespace="kcp", job="alpha-shardgate-admin", decision="refused"}', values: 0+100x30}
      - {series: 'shardgate_requests_total{namespace="kcp", job="alpha-shardgate-admin", decision="failed"}', values: 0+1x30}
      - {series: 'shardgate_endpoint_healthy{namespace="kcp", job="alpha-shardgate-admin", pod="a", shard="alpha", url="https://alpha:6443", address="10.0.0.1"}', values: 1x15 0x2 1x11}
      - {series: 'shardgate_store_behind_seconds{namespace="kcp", job="beta-shardgate-admin", pod="b"}', values: 99x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: no replica answers
    interval: 1m
    input_series:
      - {series: 'up{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0x5}
      - {series: 'up{namespace="kcp", job="beta-shardgate-admin", pod="b"}', values: 1x5}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 3m
        exp_samples:
          - labels: 'ALERTS{alertname="ShardgateDown", alertstate="firing", severity="critical", namespace="kcp", gate="alpha-shardgate"}'
            value: 1

  - name: every other alert fires on its cause
    interval: 1m
    input_series:
      - {series: 'up{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 1x70}
      - {series: 'up{namespace="kcp", job="alpha-shardgate-admin", pod="b"}', values: 0x70}
      - {series: 'shardgate_replicas{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 2x70}
      - {series: 'shardgate_replicas_behind{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 1x70}
      - {series: 'shardgate_reload_problems{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 1x70}
      - {series: 'shardgate_replicas_unlike{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 1x70}
      - {series: 'shardgate_store_behind_seconds{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 31x70}
      - {series: 'shardgate_store_failures_total{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0+1x70}
      - {series: 'shardgate_follower_behind_seconds{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 31x70}
      - {series: 'shardgate_follower_synced{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 0x70}
      - {series: 'shardgate_abandoned_clusters{namespace="kcp", job="alpha-shardgate-admin", pod="a"}', values: 1x70}
      - {series: 'shardgate_migrations{namespace="kcp", job="alpha-shardgate-admin", phase="Draining"}', values: 1x70}
      - {series: 'shardgate_migrations{namespace="kcp", job="alpha-shardgate-admin", phase="Migrating"}', values: 1x70}
      - {series: 'shardgate_requests_total{namespace="kcp", job="alpha-shardgate-admin", decision="forwarded"}', values: 0+90x70}
      - {series: 'shardgate_requests_total{namespace="kcp", job="alpha-shardgate-admin", decision="failed"}', values: 0+10x70}
      - {series: 'shardgate_endpoint_healthy{namespace="kcp", job="alpha-shardgate-admin", pod="a", shard="alpha", url="https://alpha:6443", address="10.0.0.1"}', values: 0x70}
      - {series: 'shardgate_endpoint_healthy{namespace="kcp", job="alpha-shardgate-admin", pod="b", shard="alpha", url="https://alpha:6443", address="10.0.0.1"}', values: 0x70}
      - {series: 'shardgate_endpoint_healthy{namespace="kcp", job="alpha-shardgate-admin", pod="a", shard="alpha", url="https://alpha:6443", address="10.0.0.2"}', values: 1x70}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="ShardgateShardFailing"}', value: 1}
          - {labels: '{alertname="ShardgateEndpointUnhealthy"}', value: 1}
          - {labels: '{alertname="ShardgateReplicaMissing"}', value: 1}
          - {labels: '{alertname="ShardgateReplicasBehind"}', value: 1}
          - {labels: '{alertname="ShardgateReloadFailing"}', value: 1}
          - {labels: '{alertname="ShardgateReplicasUnlike"}', value: 1}
          - {labels: '{alertname="ShardgateStoreBehind"}', value: 1}
          - {labels: '{alertname="ShardgateStoreFailing"}', value: 1}
          - {labels: '{alertname="ShardgateDrainStuck"}', value: 1}
          - {labels: '{alertname="ShardgateClusterClosed"}', value: 1}
          - {labels: '{alertname="ShardgateFollowerBehind"}', value: 1}
          - {labels: '{alertname="ShardgateFollowerNotSynced"}', value: 1}
          - {labels: '{alertname="ShardgateClusterAbandoned"}', value: 1}
