//! Merges what each replica has seen of a cluster's clients, and says what a move will do to each. Pure functions.
//!
//! Every warning rests on a measurement in `docs/figures.md`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use api::{ClientName, ClientSummary};
use config::WatchExpiry;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_ADDRESSES: usize = 8;
/// Where kubelets renew their nodes' Leases, which elect no leader.
const NODE_LEASES: &str = "kube-node-lease/";

/// Between replicas: the clients of one cluster, as one replica has seen them.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Sightings {
    pub(super) items: Vec<Sighting>,
    pub(crate) omitted: usize,
    pub(crate) leases: Vec<String>,
    pub(crate) pod_hosts: BTreeSet<String>,
}

/// A client, with one token or certificate and at one address.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sighting {
    pub(super) name: ClientName,
    pub(super) fingerprint: String,
    #[schema(value_type = Option<String>)]
    pub(super) address: Option<IpAddr>,
    #[schema(value_type = String, format = DateTime)]
    pub(super) last_seen: Timestamp,
    pub(super) open_watches: usize,
    pub(super) has_watched: bool,
    pub(super) writes: u64,
    pub(super) leases: Vec<String>,
}

/// Clients with warnings come first.
pub(crate) fn summarize(replicas: &[Sightings], watch_expiry: WatchExpiry) -> Vec<ClientSummary> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    let mut processes = BTreeMap::<_, BTreeSet<_>>::new();
    for seen in replicas.iter().flat_map(|replica| &replica.items) {
        by_name.entry(&seen.name).or_default().push(seen);
        // One process can have many User-Agents, as kube-controller-manager has, but they share the product name.
        if seen.open_watches > 0 {
            processes.entry(&seen.fingerprint).or_default().insert((seen.name.product(), seen.address));
        }
    }
    let summaries = by_name.into_iter().map(|(name, all)| {
        let leases = Vec::from_iter(BTreeSet::from_iter(all.iter().flat_map(|seen| seen.leases.clone())));
        let watching = all.iter().filter(|seen| seen.open_watches > 0);
        let sharers = watching.map(|seen| processes[&seen.fingerprint].len()).max().unwrap_or(0);
        let mut warnings = Vec::new();
        if all.iter().any(|seen| seen.has_watched) {
            warnings.extend(about_library(&name.user_agent, watch_expiry));
        }
        warnings.extend(about_leases(&leases).into_iter().chain(about_sharing(sharers)));
        let addresses = BTreeSet::from_iter(all.iter().filter_map(|seen| seen.address));
        ClientSummary {
            name: name.clone(),
            addresses: addresses.into_iter().take(MAX_ADDRESSES).collect(),
            last_seen: all.iter().map(|seen| seen.last_seen).max().unwrap_or_default(),
            open_watches: all.iter().map(|seen| seen.open_watches).sum(),
            writes: all.iter().map(|seen| seen.writes).sum(),
            leases,
            warnings,
        }
    });
    let mut summaries = Vec::from_iter(summaries);
    summaries.sort_by_key(|client| (client.warnings.is_empty(), client.open_watches == 0));
    summaries
}

fn about_library(user_agent: &str, watch_expiry: WatchExpiry) -> Vec<String> {
    let on_http_410 = |effect: &str| {
        (watch_expiry == WatchExpiry::Status).then(|| {
            format!("{effect} on the HTTP 410 that it gets if it reconnects during the pause; set `migration.watchExpiry: event`")
        })
    };
    let warnings = match user_agent.split('/').next().unwrap_or_default() {
        "kopf" => [
            on_http_410("kopf exits"),
            Some(
                "kopf keeps objects that are deleted before it lists again; restart it after the move".into(),
            ),
        ],
        "fabric8-kubernetes-client" => {
            [on_http_410("fabric8 repeats its old version, and so lists late,"), None]
        }
        "" => [on_http_410("if this is kube-rs, it repeats its old version, and so lists late,"), None],
        _ => [None, None],
    };
    warnings.into_iter().flatten().collect()
}

fn about_leases(leases: &[String]) -> Option<String> {
    let lease = leases.iter().find(|lease| !lease.starts_with(NODE_LEASES))?;
    Some(format!(
        "it leads by Lease {lease}; with the usual timings, a pause of about 10 s deposes it, and it exits"
    ))
}

fn about_sharing(processes: usize) -> Option<String> {
    (processes > 1).then(|| {
        format!(
            "{processes} watching processes share its credential; after a move without a floor, one can let another resume \
             from an old version, so give each its own"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn watcher(token: &str, user_agent: &str, host: u8) -> Sighting {
        Sighting {
            name: ClientName {
                user: None,
                credential: token.into(),
                impersonates: None,
                user_agent: user_agent.into(),
            },
            fingerprint: token.into(),
            address: Some([10, 0, 0, host].into()),
            last_seen: Timestamp::UNIX_EPOCH,
            open_watches: 1,
            has_watched: true,
            writes: 0,
            leases: Vec::new(),
        }
    }

    #[test]
    fn each_warning_needs_its_cause() {
        use WatchExpiry::{Event, Status};
        let reader =
            |user_agent| Sighting { open_watches: 0, has_watched: false, ..watcher("t", user_agent, 1) };
        let renews = |lease: &str| Sighting { leases: vec![lease.into()], ..reader("manager/v1") };
        for (items, watch_expiry, expected) in [
            (vec![watcher("t", "kopf/1", 1)], Status, vec!["kopf exits", "kopf keeps"]),
            (vec![watcher("t", "kopf/1", 1)], Event, vec!["kopf keeps"]),
            (vec![reader("kopf/1")], Status, vec![]),
            (vec![watcher("t", "kopfish/1", 1)], Status, vec![]),
            (vec![renews("team/lock")], Status, vec!["it leads"]),
            (vec![renews("kube-node-lease/n1")], Status, vec![]),
            (vec![watcher("t", "a/1", 1), watcher("t", "a/1", 2)], Status, vec!["2 watching"]),
            (vec![watcher("t", "a/1", 1), watcher("t", "b/1", 1)], Status, vec!["2 watching", "2 watching"]),
            (vec![watcher("t", "a/1 x/informers", 1), watcher("t", "a/1 x/metadata", 1)], Status, vec![]),
            (vec![watcher("t", "a/1", 1), watcher("u", "a/1", 2), reader("kubectl/1")], Status, vec![]),
        ] {
            // Each sighting comes from a different replica.
            let replicas = Vec::from_iter(
                items.into_iter().map(|item| Sightings { items: vec![item], ..Sightings::default() }),
            );
            let warnings = Vec::from_iter(
                summarize(&replicas, watch_expiry).into_iter().flat_map(|client| client.warnings),
            );
            assert_eq!(
                Vec::from_iter(warnings.iter().map(|w| w.split(' ').take(2).collect::<Vec<_>>().join(" "))),
                expected
            );
        }
    }
}
