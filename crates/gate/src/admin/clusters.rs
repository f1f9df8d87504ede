//! `/v1/clusters`: where each cluster lives.

use std::collections::HashMap;

use api::{ClusterList, ClusterQuery, ClusterState, ClusterSummary, MAX_CLUSTERS_IN_PAGE, Owner, Phase};
use axum::{
    Json,
    extract::{Query, State, rejection::QueryRejection},
};
use itertools::Itertools;
use jiff::Timestamp;
use wire::{ClusterName, ShardName, Status, WorkspacePath};

use super::{Admin, AdminState, input::bad_request};
use crate::migration::{ActiveState, state::Migration};

const DEFAULT_LIMIT: usize = 500;

/// List the clusters, each with its shard and state.
#[utoipa::path(get, path = "/v1/clusters", operation_id = "listClusters", security(("token" = [])),
    params(ClusterQuery),
    responses(
        (status = 200, description = "One page", body = ClusterList),
        (status = "4XX", description = "A bad token (401) or parameter (400)", body = Status),
    )
)]
pub(super) async fn list(
    State(admin): AdminState,
    query: Result<Query<ClusterQuery>, QueryRejection>,
) -> Result<Json<ClusterList>, Status> {
    let Query(query) = query.map_err(|error| bad_request(error.body_text()))?;
    if query.limit.is_some_and(|limit| !(1..=MAX_CLUSTERS_IN_PAGE).contains(&limit)) {
        return Err(bad_request(format!("limit is a number from 1 to {MAX_CLUSTERS_IN_PAGE}")));
    }
    let mut warnings = admin.catch_up().await;
    let list = page(&admin, &query).await;
    let topology = &admin.coordinator.snapshot().topology;
    if list.total == 0
        && !query.shard.is_empty()
        && topology.shards.iter().all(|(name, _)| name.as_str() != query.shard)
    {
        warnings.push(format!("the config has no shard {:?}", query.shard));
    }
    Ok(Json(ClusterList { warnings, ..list }))
}

pub(super) async fn page(admin: &Admin, query: &ClusterQuery) -> ClusterList {
    let find = query.find.trim().to_lowercase();
    // The gate may know a whole path only from kcp. A word alone would pass for a cluster's name, so it is not resolved.
    let named = if find.contains(':') { resolve(admin, &find).await } else { None };
    let active = admin.coordinator.snapshot();
    let places = Places::of(&active);
    let known =
        active.topology.clusters.keys().merge(active.state.migrations.clusters()).merge(&named).dedup();
    let mut matching = known
        .filter_map(|name| places.place(name))
        .filter(|place| query.shard.is_empty() || place.shard.as_str() == query.shard)
        .filter(|place| Some(place.name) == named.as_ref() || places.has_text(place, &find))
        .peekable();
    let before = matching.peeking_take_while(|place| place.name.as_str() <= query.after.as_str()).count();
    let shown = matching.by_ref().take(query.limit.unwrap_or(DEFAULT_LIMIT));
    let items = Vec::from_iter(shown.map(|place| places.summary(&place)));
    let rest = matching.count();
    ClusterList {
        total: before + items.len() + rest,
        next: items.last().filter(|_| rest > 0).map(|last| last.name.clone()),
        items,
        default_shard: active.topology.catch_all().map(|shard| active.topology.shard_name(shard).clone()),
        warnings: Vec::new(),
    }
}

/// The cluster that a name or a workspace path stands for.
pub(super) async fn resolve(admin: &Admin, text: &str) -> Option<ClusterName> {
    let active = admin.coordinator.snapshot();
    let path = text.parse().ok()?;
    active.resolve(&active.look_up(&path, false).await.unwrap_or(path))
}

/// `None` if the gate does not serve the cluster.
pub(super) fn summary_of(active: &ActiveState, name: &ClusterName) -> Option<ClusterSummary> {
    let places = Places::of(active);
    places.place(name).map(|place| places.summary(&place))
}

struct Places<'a> {
    active: &'a ActiveState,
    hosts: HashMap<&'a ClusterName, Vec<&'a String>>,
}

/// What a search needs to know of a cluster. It copies nothing, because a search goes through all of them.
struct Place<'a> {
    name: &'a ClusterName,
    shard: &'a ShardName,
    is_away: bool,
    record: Option<&'a Migration>,
}

impl<'a> Places<'a> {
    fn of(active: &'a ActiveState) -> Self {
        let hosts = active.topology.hosts.iter().map(|(host, cluster)| (cluster, host));
        Self { active, hosts: hosts.into_group_map() }
    }

    fn place(&self, name: &'a ClusterName) -> Option<Place<'a>> {
        let route = self.active.topology.shard_name(self.active.route(name)?);
        let record = self.active.state.migrations.get(name).map(AsRef::as_ref);
        let away = record.and_then(|record| self.left_for(record));
        Some(Place { name, shard: away.unwrap_or(route), is_away: away.is_some(), record })
    }

    /// The other shard to which kcp has moved the cluster, or on which it has stayed after an abort.
    fn left_for(&self, record: &'a Migration) -> Option<&'a ShardName> {
        let kcp = record.kcp.as_ref().filter(|_| record.owner == Owner::kcp())?;
        let home = match record.phase {
            Phase::Completed => kcp.destination.as_ref()?,
            Phase::Aborted => kcp.origin.as_ref()?,
            Phase::Draining | Phase::Migrating => return None,
        };
        (*home != self.active.setup.kcp.as_ref()?.shard).then_some(home)
    }

    fn paths(&self, place: &Place<'a>) -> impl Iterator<Item = &'a WorkspacePath> {
        let declared =
            self.active.topology.clusters.get(place.name).into_iter().flat_map(|cluster| &cluster.paths);
        declared.chain(place.record.into_iter().flat_map(|record| &record.paths))
    }

    fn hosts(&self, place: &Place<'a>) -> impl Iterator<Item = &'a String> {
        self.hosts.get(place.name).into_iter().flatten().copied()
    }

    fn has_text(&self, place: &Place<'a>, text: &str) -> bool {
        place.name.as_str().contains(text)
            || self.paths(place).any(|path| path.as_str().contains(text))
            || self.hosts(place).any(|host| host.contains(text))
    }

    fn summary(&self, place: &Place<'a>) -> ClusterSummary {
        let setup = &self.active.setup;
        let is_sealed =
            self.active.route(place.name).is_some_and(|shard| setup.shards[shard.0].known_seal().is_some());
        let state = match place.record {
            Some(record) if record.phase == Phase::Draining => ClusterState::Draining,
            Some(record) if record.phase == Phase::Migrating => ClusterState::Migrating,
            _ if place.is_away => ClusterState::Away,
            _ if is_sealed => ClusterState::Sealed,
            Some(record) if record.fenced_until(&setup.settings, Timestamp::now()).is_some() => {
                ClusterState::Fenced
            }
            _ => ClusterState::Open,
        };
        // A path can have passed to a cluster that was created later.
        let paths =
            self.paths(place).filter(|path| self.active.resolve(path).is_none_or(|name| name == *place.name));
        ClusterSummary {
            name: place.name.clone(),
            shard: place.shard.clone(),
            state,
            paths: paths.unique().cloned().collect(),
            hosts: self.hosts(place).cloned().collect(),
            migration: place.record.map(Migration::id),
        }
    }
}
