//! Which shard serves each cluster, and whether the cluster is open. Requests read a snapshot without a lock.

use std::{collections::HashMap, sync::Arc};

use config::{ShardId, Topology};
use wire::{ClusterName, Scope, ShardName, WorkspacePath};

use super::{
    Migration, State,
    paths::{NeedsRebuild, PathIndex},
    records::SharedMap,
};

/// Stored state that does not fit the config.
#[derive(Debug, thiserror::Error)]
#[error(
    "the migration of cluster {cluster} needs shard {shard}, which the config does not declare; \
     put the shard back, and move the cluster off it before removing it"
)]
pub(crate) struct MissingShard {
    cluster: ClusterName,
    shard: ShardName,
}

/// A request for a cluster that no shard has.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum NotServed {
    #[error("this gate does not serve cluster \"{0}\"; declare it under `clusters` in the gate's config")]
    Cluster(WorkspacePath),
    #[error("this gate does not serve requests across clusters, because its first shard is not kcp")]
    Wildcard,
    #[error(
        "the request names no cluster; put /clusters/<name> before the path, or set `defaultCluster` or `clusters[].hosts`"
    )]
    Unnamed,
}

/// Where a request belongs.
#[derive(Debug)]
pub(crate) struct Location<'a> {
    pub(crate) shard: ShardId,
    /// `None` for a wildcard, an unknown path, and a request to kcp that names no cluster.
    pub(crate) cluster: Option<ClusterName>,
    pub(crate) migration: Option<&'a Arc<Migration>>,
}

/// The topology and the migration state, indexed by cluster name and workspace path.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(crate) topology: Arc<Topology>,
    pub(crate) state: State,
    /// The config's routes. Snapshots share them, so that a change does not cost a copy.
    declared: Arc<HashMap<ClusterName, ShardId>>,
    /// The routes that migrations have set, which override `declared`.
    routes: SharedMap<ClusterName, (ShardId, Arc<Migration>)>,
    paths: PathIndex,
}

impl Snapshot {
    pub(crate) fn new(topology: Arc<Topology>, state: State) -> Result<Self, MissingShard> {
        let declared = Arc::new(topology.clusters.iter().map(|(name, c)| (name.clone(), c.shard)).collect());
        let mut this = Self {
            topology,
            state: State::default(),
            declared,
            routes: SharedMap::new(),
            paths: PathIndex::default(),
        };
        state.migrations.values().try_for_each(|migration| this.add_route(migration))?;
        this.state = state;
        this.index_paths();
        Ok(this)
    }

    /// The snapshot of a later state. It is cheaper than `new`, because only the records that differ are indexed.
    pub(crate) fn advanced_to(&self, state: State) -> Result<Self, MissingShard> {
        let mut this = self.clone();
        let mut indexed = Ok(());
        for (old, new) in state.differences(&self.state) {
            match (old, new) {
                (_, Some(record)) => this.add_route(record)?,
                (gone, None) => gone.iter().for_each(|gone| drop(this.routes.remove_cow(&gone.cluster))),
            }
            indexed = indexed.and_then(|()| this.replace_claims(old, new));
        }
        this.state = state;
        indexed.unwrap_or_else(|NeedsRebuild| this.index_paths());
        Ok(this)
    }

    /// Updates the snapshot for one changed record, which is cheaper than building a new snapshot.
    pub(crate) fn put(&mut self, migration: Arc<Migration>) -> Result<(), MissingShard> {
        self.add_route(&migration)?;
        self.state.revision = self.state.revision.max(migration.revision);
        let earlier = self.state.migrations.insert(migration.clone());
        self.replace_claims(earlier.as_ref(), Some(&migration))
            .unwrap_or_else(|NeedsRebuild| self.index_paths());
        Ok(())
    }

    /// Drops a cluster's record. That counts as a change, so the revision grows.
    pub(crate) fn forget(&mut self, cluster: &ClusterName) {
        self.state.revision += 1;
        self.routes.remove_cow(cluster);
        let forgotten = self.state.migrations.remove(cluster);
        self.replace_claims(forgotten.as_ref(), None).unwrap_or_else(|NeedsRebuild| self.index_paths());
    }

    fn replace_claims(
        &mut self,
        old: Option<&Arc<Migration>>,
        new: Option<&Arc<Migration>>,
    ) -> Result<(), NeedsRebuild> {
        let [old, new] = [old, new].map(|record| record.filter(|record| self.counts_paths_of(record)));
        if let Some((same, _)) = old.zip(new).filter(|(old, new)| old.paths == new.paths) {
            return same.paths.iter().try_for_each(|path| self.paths.rerank(path));
        }
        if let Some(new) = new {
            new.paths.iter().try_for_each(|path| self.paths.add((path, &new.cluster)))?;
        }
        old.iter().flat_map(|old| &old.paths).try_for_each(|path| self.paths.remove(path))
    }

    /// Whether to index the record's paths. If paths can be looked up, a shard's answer beats an ended migration's.
    fn counts_paths_of(&self, migration: &Migration) -> bool {
        !migration.paths.is_empty() && (migration.phase.is_closed() || !self.topology.has_lookup)
    }

    /// Whether routes, paths and the floor would stay the same without this ended migration's record. Never true for a
    /// cluster that has ever moved, so that a rollback of the config cannot send the cluster to the shard that it left.
    pub(crate) fn routes_alike_without(&self, ended: &Migration) -> bool {
        let declared = self.topology.clusters.get(&ended.cluster);
        let configured = declared.map(|cluster| cluster.shard).or(self.topology.catch_all());
        let is_known = |path| self.topology.has_lookup || declared.is_some_and(|c| c.paths.contains(path));
        !ended.has_changed_shard()
            && ended.floor.is_none()
            && configured == self.topology.shard_id(&ended.origin)
            && ended.paths.iter().all(is_known)
    }

    fn add_route(&mut self, migration: &Arc<Migration>) -> Result<(), MissingShard> {
        let topology = &self.topology;
        let cluster = &migration.cluster;
        let is_served = topology.catch_all().is_some() || topology.clusters.contains_key(cluster);
        if !is_served && !migration.phase.is_closed() {
            self.routes.remove_cow(cluster);
            return Ok(());
        }
        let shard_id = |shard: &ShardName| {
            topology
                .shard_id(shard)
                .ok_or_else(|| MissingShard { cluster: cluster.clone(), shard: shard.clone() })
        };
        migration.destination.as_ref().filter(|_| migration.phase.is_closed()).map(shard_id).transpose()?;
        self.routes.insert_cow(cluster.clone(), (shard_id(migration.route())?, migration.clone()));
        Ok(())
    }

    /// Rebuilds the path index. A workspace can be deleted and recreated, so the newest claim to a path wins. From
    /// weakest to strongest: ended migrations by age, the config, migrations in progress.
    fn index_paths(&mut self) {
        let mut migrations: Vec<_> =
            self.state.migrations.values().filter(|m| self.counts_paths_of(m)).collect();
        migrations.sort_by_key(|migration| migration.revision);
        let claims_of = |closed: bool| {
            let migrations = migrations.iter().filter(move |m| m.phase.is_closed() == closed);
            migrations.flat_map(|m| m.paths.iter().map(|path| (path, &m.cluster)))
        };
        let declared = self.topology.clusters.iter();
        let configured = declared.flat_map(|(name, c)| c.paths.iter().map(move |path| (path, name)));
        let claims: Vec<_> = claims_of(false).chain(configured).chain(claims_of(true)).collect();
        self.paths = PathIndex::new(&claims);
    }

    #[cfg(test)]
    pub(super) fn is_as_if_new(&self) -> bool {
        let new = Self::new(self.topology.clone(), self.state.clone()).unwrap();
        (&new.routes, new.paths.clusters()) == (&self.routes, self.paths.clusters())
    }

    /// The cluster name for a name or workspace path, if the gate knows it.
    pub(crate) fn resolve(&self, path: &WorkspacePath) -> Option<ClusterName> {
        self.paths.resolve(path)
    }

    /// The one cluster that `scope` reaches, if the gate knows it.
    pub(crate) fn cluster_of(&self, scope: &Scope) -> Option<ClusterName> {
        match scope {
            Scope::Cluster(path) => self.resolve(path),
            Scope::Unnamed => self.topology.default_cluster.clone(),
            Scope::Wildcard => None,
        }
    }

    /// Whether a `scope` that the gate cannot name is a path whose lookup failed, and so might be any cluster.
    pub(crate) fn may_be_any_cluster(&self, scope: &Scope) -> bool {
        self.topology.has_lookup && matches!(scope, Scope::Cluster(_))
    }

    pub(crate) fn may_reach(&self, scope: &Scope, cluster: &ClusterName) -> bool {
        self.cluster_of(scope).map_or(self.may_be_any_cluster(scope), |reached| reached == *cluster)
    }

    pub(crate) fn route(&self, cluster: &ClusterName) -> Option<ShardId> {
        let moved = self.routes.get(cluster).map(|(shard, _)| shard);
        moved.or_else(|| self.declared.get(cluster)).copied().or(self.topology.catch_all())
    }

    pub(crate) fn locate(&self, scope: &Scope) -> Result<Location<'_>, NotServed> {
        let cluster = self.cluster_of(scope);
        if let Some((shard, migration)) = cluster.as_ref().and_then(|name| self.routes.get(name)) {
            return Ok(Location { shard: *shard, cluster, migration: Some(migration) });
        }
        let declared = cluster.as_ref().and_then(|name| self.declared.get(name)).copied();
        let shard = declared.or_else(|| self.topology.catch_all()).ok_or_else(|| match scope {
            Scope::Cluster(path) => NotServed::Cluster(path.clone()),
            Scope::Wildcard => NotServed::Wildcard,
            Scope::Unnamed => NotServed::Unnamed,
        })?;
        Ok(Location { shard, cluster, migration: None })
    }
}

#[cfg(test)]
mod tests {
    use wire::ShardKind;

    use super::*;

    fn located(topology: Topology, scope: &str) -> Result<(usize, Option<String>), NotServed> {
        let scope = match scope {
            "" => Scope::Unnamed,
            "*" => Scope::Wildcard,
            path => Scope::Cluster(path.parse().unwrap()),
        };
        let snapshot = Snapshot::new(Arc::new(topology), State::default()).unwrap();
        snapshot.locate(&scope).map(|at| (at.shard.0, at.cluster.map(|name| name.to_string())))
    }

    #[test]
    fn the_first_kcp_shard_gets_whatever_is_not_declared() {
        for (scope, cluster) in [
            ("root:org:team", Some("team")),
            ("other", Some("other")),
            ("root:x", None),
            ("*", None),
            ("", None),
        ] {
            assert_eq!(
                located(crate::migration::state::example_topology(ShardKind::Kcp), scope),
                Ok((0, cluster.map(Into::into)))
            );
        }
    }

    #[test]
    fn plain_api_servers_serve_only_declared_clusters() {
        let plain = || crate::migration::state::example_topology(ShardKind::Kubernetes);
        assert_eq!(located(plain(), "root:org:team"), Ok((0, Some("team".into()))));
        assert!(matches!(located(plain(), "other"), Err(NotServed::Cluster(_))));
        assert_eq!(located(plain(), "*"), Err(NotServed::Wildcard));
        assert_eq!(located(plain(), ""), Err(NotServed::Unnamed));
        let bare = Topology::new(plain().shards, [].into(), None);
        assert_eq!(located(bare, ""), Ok((0, Some("default".into()))));
    }
}
