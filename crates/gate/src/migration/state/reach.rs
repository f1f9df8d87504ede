//! The ways in which the config lets requests name a closed cluster. A config that drops one of them would let such
//! requests reach the cluster, so both a reload and a restart refuse that config.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use config::Topology;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use wire::{ClusterName, WorkspacePath};

use super::Snapshot;

/// How requests can name a cluster, other than by its name and by the paths in its migration. It is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Reach {
    pub(crate) paths: Vec<WorkspacePath>,
    pub(crate) by_lookup: bool,
    pub(crate) is_default: bool,
}

impl Reach {
    /// `None` if the config gives the cluster no other name.
    pub(crate) fn of(cluster: &ClusterName, topology: &Topology) -> Option<Self> {
        let reach = Self {
            paths: topology.clusters.get(cluster).map(|declared| declared.paths.clone()).unwrap_or_default(),
            by_lookup: topology.has_lookup,
            is_default: topology.default_cluster.as_ref() == Some(cluster),
        };
        (reach != Self::default()).then_some(reach)
    }

    /// Fails if, under `now`, a request that names the closed `cluster` in one of these ways would get past the gate.
    pub(crate) fn ensure_kept(&self, cluster: &ClusterName, now: &Snapshot) -> anyhow::Result<()> {
        let has_lookup = now.topology.has_lookup;
        let is_lost =
            |path: &&WorkspacePath| now.resolve(path).map_or(!has_lookup, |named| named != *cluster);
        let lost = match self.paths.iter().find(is_lost) {
            Some(path) => format!("its path \"{path}\""),
            None if self.by_lookup && !has_lookup => "lookupKubeconfig".into(),
            None if self.is_default && now.topology.default_cluster.as_ref() != Some(cluster) => {
                "defaultCluster".into()
            }
            None => return Ok(()),
        };
        bail!(
            "cluster \"{cluster}\" is closed, and changing {lost} could let requests past; put that back until it reopens"
        )
    }
}

/// The contents of `reach.json` or the annotation `shardgate.io/reach`, which held the reach before records had that
/// field. The gate reads it but never writes it, and an entry counts only until its migration ends.
#[derive(Deserialize)]
pub(crate) struct ReachFile {
    version: u32,
    closed: BTreeMap<ClusterName, ReachEntry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReachEntry {
    /// Identifies the migration that the entry belongs to.
    started_at: Timestamp,
    #[serde(flatten)]
    reach: Reach,
}

impl ReachFile {
    pub(crate) fn decode(text: &str) -> anyhow::Result<Self> {
        let file: Self = serde_json::from_str(text)?;
        ensure!(file.version == 1, "it has format version {}, and this release reads 1", file.version);
        Ok(file)
    }
}

impl Snapshot {
    /// Fails if the config lacks one of the ways to name a closed cluster that were stored when the cluster closed.
    pub(crate) fn ensure_stored_reach(&self, file: Option<&ReachFile>) -> anyhow::Result<()> {
        for record in self.state.closed() {
            let entry = file.and_then(|file| file.closed.get(&record.cluster));
            let filed = entry.filter(|entry| entry.started_at == record.started_at).map(|entry| &entry.reach);
            record
                .reach
                .iter()
                .chain(filed)
                .try_for_each(|reach| reach.ensure_kept(&record.cluster, self))?;
        }
        Ok(())
    }
}
