//! Makes a stored state or a reloaded config active: swaps the snapshot, ends the changed clusters' streams, and finds
//! the writes that a drain must wait for. A replica may have missed any number of states between two snapshots.

use std::{collections::HashMap, sync::Arc};

use anyhow::ensure;
use api::{Owner, Phase};
use config::Topology;
use jiff::Timestamp;
use tracing::info;
use wire::{ClusterName, Scope};

use super::{
    ActiveState, Actor, Coordinator, Setup, barrier, carry, deadline,
    ending::end,
    state::{Migration, Reach, Snapshot},
    traffic::{EndReason, RequestKind, Traffic},
};

/// Makes `after` the active snapshot. Returns the number of streams ended for each cluster that changed.
pub(super) fn publish(coordinator: &Arc<Coordinator>, after: Snapshot) -> HashMap<ClusterName, usize> {
    let before = coordinator.snapshot();
    let after = Arc::new(ActiveState { snapshot: after, setup: before.setup.clone(), ..*before });
    coordinator.active.store(after.clone());
    let old = &before.state.migrations;
    let new = &after.state.migrations;
    let changed = new.changed_after(before.state.revision);
    // A closed cluster's record vanishes only on a replica whose acknowledgement the others did not wait for.
    let vanished = before.state.closed().filter(|record| new.get(&record.cluster).is_none());
    let mut found: HashMap<_, _> = changed.chain(vanished).map(|r| (r.cluster.clone(), Vec::new())).collect();
    for entry in coordinator.traffic.find(|entry| entry.admitted_at < after.state.revision) {
        match after.cluster_of(&entry.scope) {
            Some(cluster) => found.get_mut(&cluster).into_iter().for_each(|all| all.push(entry.clone())),
            None if after.may_be_any_cluster(&entry.scope) => {
                found.values_mut().for_each(|all| all.push(entry.clone()))
            }
            None => {}
        }
    }

    let mut ended = HashMap::new();
    let mut drains = Vec::new();
    for (cluster, entries) in found {
        let (writes, mut others): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|e| e.kind == RequestKind::Write);
        if let Some((record, observer)) = new.get(&cluster).zip(coordinator.observer.as_ref()) {
            let is_new = record.is_other_than(old.get(&cluster).map(Arc::as_ref));
            let open = others
                .iter()
                .filter(|entry| is_new && entry.is_live() && after.cluster_of(&entry.scope).is_some());
            observer.note_change(record, &Vec::from_iter(open.map(Arc::as_ref)));
        }
        // A change that leaves the cluster closed does not end the streams that bypassed the gate.
        if old.get(&cluster).zip(new.get(&cluster)).is_some_and(|(old, new)| stays_closed(old, new)) {
            others.retain(|entry| before.cluster_of(&entry.scope).as_ref() != Some(&cluster));
        }
        if let Some(record) = new.get(&cluster) {
            carry::spare(coordinator, [&before, &after], record, &mut others);
        }
        if let Some(draining) = new.get(&cluster).filter(|record| record.phase == Phase::Draining) {
            drains.push((draining.clone(), writes));
        }
        ended.insert(cluster, end(others, EndReason::Changed));
    }
    coordinator.progress.send_modify(|progress| {
        progress.revision = after.state.revision;
        progress.draining.retain(|cluster, _| !ended.contains_key(cluster));
        let busy = drains.iter().filter(|(_, writes)| !writes.is_empty());
        progress.draining.extend(busy.map(|(record, _)| (record.cluster.clone(), record.revision)));
    });
    ended
        .keys()
        .filter_map(|cluster| new.get(cluster))
        .for_each(|record| deadline::watch(coordinator, record));
    for (draining, writes) in drains {
        tokio::spawn(barrier::drain(coordinator.clone(), draining, writes));
    }
    ended
}

/// Applies a reloaded config, unless the state does not fit `topology`, a closed cluster would become reachable, or a
/// cluster would change its shard.
pub(crate) async fn reconfigure(
    coordinator: &Coordinator,
    topology: Topology,
    setup: Setup,
) -> anyhow::Result<()> {
    let _committer = coordinator.committer.lock().await;
    let before = coordinator.snapshot();
    let fingerprint = topology.fingerprint();
    let snapshot = Snapshot::new(Arc::new(topology), before.state.clone())?;
    for record in before.state.closed() {
        if let Some(reach) = Reach::of(&record.cluster, &before.topology) {
            reach.ensure_kept(&record.cluster, &snapshot)?;
        }
    }
    let after = Arc::new(ActiveState { snapshot, setup: Arc::new(setup.after(&before.setup)), ..*before });
    ensure_none_moves(&before, &after, &coordinator.traffic)?;
    coordinator.active.store(after.clone());
    // A stream that now maps to another shard or migration cannot continue from its version, so it is ended.
    let stays =
        |scope: &Scope| match [&before, &after].map(|active| Some((active, active.locate(scope).ok()?))) {
            [Some((before, from)), Some((after, to))] => {
                let [old, new] = [from.migration, to.migration].map(|record| Some(record?.revision));
                old == new && before.setup.shards[from.shard.0].has_data_of(&after.setup.shards[to.shard.0])
            }
            [from, to] => from.is_none() && to.is_none(),
        };
    let moved = coordinator.traffic.find(|entry| entry.kind != RequestKind::Write).into_iter();
    let moved = moved.filter(|entry| !stays(&entry.scope));
    end(moved.collect(), EndReason::Changed);
    coordinator.progress.send_modify(|progress| {
        progress.topology = fingerprint;
        progress.holds_by_default = !after.setup.settings.hold.is_zero();
    });
    Ok(())
}

/// Refuses a config that moves a serving cluster with no drain and no fence: one that is declared, or that has a request
/// open. A sealed shard serves none.
fn ensure_none_moves(before: &ActiveState, after: &ActiveState, traffic: &Traffic) -> anyhow::Result<()> {
    let declared = before.topology.clusters.keys().map(|name| Scope::Cluster(name.clone().into()));
    let in_use = traffic.find(|entry| entry.is_live() && entry.scope != Scope::Wildcard);
    for scope in declared.chain(in_use.iter().map(|entry| entry.scope.clone())) {
        let (Ok(from), Ok(to)) = (before.locate(&scope), after.locate(&scope)) else { continue };
        // A path or `defaultCluster` that comes to name another cluster moves no data.
        let is_same_cluster = from.cluster.is_none() || from.cluster == to.cluster;
        let is_sealed = before.setup.shards[from.shard.0].known_seal().is_some();
        let name = before.topology.shard_name(from.shard);
        ensure!(
            !is_same_cluster || is_sealed || !before.is_other_shard(from.shard, after, to.shard),
            "the config moves cluster \"{}\" from shard \"{name}\" to \"{}\" without a migration, which can lose writes; leave it on \
             \"{name}\", and use `shardgate move` or `shardgate migration start`",
            scope.as_str(),
            after.topology.shard_name(to.shard)
        );
    }
    Ok(())
}

/// Ends the wildcard watches, and fences their versions. The snapshot is replaced first, so that no watch slips past.
pub(crate) async fn relist_wildcards(coordinator: &Coordinator, at: Timestamp) {
    let _committer = coordinator.committer.lock().await;
    let before = coordinator.snapshot();
    let snapshot = before.snapshot.clone();
    let setup = before.setup.clone();
    coordinator.active.store(Arc::new(ActiveState { snapshot, setup, wildcards_relisted: Some(at) }));
    let streams_ended = end(coordinator.traffic.find(|entry| entry.is_relisted), EndReason::Changed);
    info!(streams_ended, "wildcard watches must list again");
}

fn stays_closed(old: &Migration, new: &Migration) -> bool {
    old.phase.is_closed() && new.phase.is_closed() && old.started_at == new.started_at
}

/// `order` is the command's owner and actor, or `None` for a change that another replica made.
pub(super) fn log_change(
    migration: &Migration,
    order: Option<(&Owner, &Actor)>,
    forced: bool,
    streams: usize,
) {
    info!(
        cluster = %migration.cluster,
        phase = %migration.phase,
        owner = migration.owner.as_str(),
        identity = order.map(|(_, actor)| actor.identity.as_str()),
        by = order.map(|(owner, _)| owner.as_str()),
        from = order.map_or("another replica", |(_, actor)| &actor.from),
        forced,
        origin = %migration.origin,
        destination = migration.destination.as_ref().map(|shard| shard.as_str()),
        revision = migration.revision,
        floor = migration.floor.as_ref().map(|floor| floor.revision),
        streams_ended = streams,
        "migration changed"
    );
}
