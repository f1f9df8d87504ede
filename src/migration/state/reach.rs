//! The ways in which the config lets requests name each closed cluster. A config that lacks one of them would let those
//! requests past, so a reload and a restart both refuse it.

use std::collections::BTreeMap;

use anyhow::bail;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::kubernetes::{ClusterName, WorkspacePath};

/// It is stored beside the state and not in it, so that an earlier release can still take over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reach {
    version: u32,
    closed: BTreeMap<ClusterName, Spellings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spellings {
    /// Tells which of the cluster's migrations this is about.
    started_at: Timestamp,
    paths: Vec<WorkspacePath>,
    by_lookup: bool,
    is_default: bool,
}

impl Default for Reach {
    fn default() -> Self {
        Self { version: 1, closed: BTreeMap::new() }
    }
}

impl Reach {
    /// For the clusters that are closed in any of `snapshots`. Give the states before and after a change, and the result
    /// holds whether or not that change is then stored.
    pub(crate) fn of(snapshots: &[&Snapshot]) -> Self {
        let mut this = Self::default();
        for Snapshot { topology, state, .. } in snapshots {
            for record in state.migrations.values().filter(|record| record.phase.is_closed()) {
                let paths = topology
                    .clusters
                    .get(&record.cluster)
                    .map(|declared| declared.paths.clone())
                    .unwrap_or_default();
                let (by_lookup, is_default) =
                    (topology.has_lookup, topology.default_cluster.as_ref() == Some(&record.cluster));
                if !paths.is_empty() || by_lookup || is_default {
                    let spellings = Spellings { started_at: record.started_at, paths, by_lookup, is_default };
                    this.closed.insert(record.cluster.clone(), spellings);
                }
            }
        }
        this
    }

    pub(crate) fn decode(text: &str) -> anyhow::Result<Self> {
        let this: Self = serde_json::from_str(text)?;
        anyhow::ensure!(
            this.version == 1,
            "it has format version {}, and this release reads 1",
            this.version
        );
        Ok(this)
    }

    /// Leaves out clusters until the text has at most `limit` bytes.
    pub(crate) fn encode(&self, limit: usize) -> String {
        let mut kept = self.clone();
        loop {
            match serde_json::json!(kept).to_string() {
                text if text.len() <= limit || kept.closed.is_empty() => return text,
                _ => {
                    kept.closed =
                        BTreeMap::from_iter(kept.closed.clone().into_iter().take(kept.closed.len() / 2))
                }
            }
        }
    }

    /// Fails if a request that names a closed cluster in one of these ways would get past it under `now`.
    pub(crate) fn ensure_kept(&self, now: &Snapshot) -> anyhow::Result<()> {
        for (cluster, Spellings { started_at, paths, by_lookup, is_default }) in &self.closed {
            let record = now.state.migrations.get(cluster);
            if !record.is_some_and(|record| record.phase.is_closed() && record.started_at == *started_at) {
                continue;
            }
            let has_lookup = now.topology.has_lookup;
            let is_lost =
                |path: &&WorkspacePath| now.resolve(path).map_or(!has_lookup, |named| named != *cluster);
            let lost = match paths.iter().find(is_lost) {
                Some(path) => format!("its path \"{path}\""),
                None if *by_lookup && !has_lookup => "lookupKubeconfig".into(),
                None if *is_default && now.topology.default_cluster.as_ref() != Some(cluster) => {
                    "defaultCluster".into()
                }
                None => continue,
            };
            bail!(
                "cluster \"{cluster}\" is closed, and changing {lost} could let requests past; put that back until it reopens"
            );
        }
        Ok(())
    }
}
