//! Merges what each replica has seen of a cluster's clients, and says what a move will do to each. Pure functions.
//!
//! Every warning rests on a measurement in `docs/figures.md`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use api::{ClientName, ClientSummary, MoveKind};
use config::WatchExpiry;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

const MAX_ADDRESSES: usize = 8;
/// Where kubelets renew their nodes' Leases, which elect no leader.
const NODE_LEASES: &str = "kube-node-lease/";
/// A leader gives up after 10 s without a renewal, and tries every 2 s.
const RISKY_PAUSE: Duration = Duration::from_secs(8);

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
    #[serde(default)]
    pub(super) uncarriable_watches: usize,
    pub(super) has_watched: bool,
    pub(super) writes: u64,
    pub(super) leases: Vec<String>,
}

/// The move of which to warn.
#[derive(Clone, Copy)]
pub(crate) struct PlannedMove {
    pub(crate) kind: MoveKind,
    /// `None` if the pause has no bound.
    pub(crate) max_pause: Option<Duration>,
    pub(crate) watch_expiry: WatchExpiry,
}

/// Clients with warnings come first.
pub(crate) fn summarize(replicas: &[Sightings], planned: PlannedMove) -> Vec<ClientSummary> {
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
        let uncarriable = all.iter().map(|seen| seen.uncarriable_watches).sum();
        match planned.kind {
            MoveKind::Carry if uncarriable > 0 => {
                warnings.push(about_uncarriable(uncarriable));
                warnings.extend(about_library(&name.user_agent, WatchExpiry::Event));
            }
            MoveKind::Relist | MoveKind::Other if all.iter().any(|seen| seen.has_watched) => {
                warnings.extend(about_library(&name.user_agent, planned.watch_expiry));
            }
            _ => {}
        }
        if planned.max_pause.is_none_or(|pause| pause >= RISKY_PAUSE) {
            warnings.extend(about_leases(&leases));
        }
        if planned.kind == MoveKind::Other {
            warnings.extend(about_sharing(sharers));
        }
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

fn about_uncarriable(watches: usize) -> String {
    format!("{watches} of its watches will be expired, as those of Events, over WebSocket or in CBOR are")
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
            uncarriable_watches: 0,
            has_watched: true,
            writes: 0,
            leases: Vec::new(),
        }
    }

    #[test]
    fn each_warning_needs_its_cause() {
        let other = PlannedMove { kind: MoveKind::Other, max_pause: None, watch_expiry: WatchExpiry::Status };
        let by_event = PlannedMove { watch_expiry: WatchExpiry::Event, ..other };
        let carry = PlannedMove { kind: MoveKind::Carry, max_pause: Some(Duration::from_secs(5)), ..other };
        let relist = PlannedMove { kind: MoveKind::Relist, ..carry };
        let patient = PlannedMove { max_pause: Some(RISKY_PAUSE), ..carry };
        let reader =
            |user_agent| Sighting { open_watches: 0, has_watched: false, ..watcher("t", user_agent, 1) };
        let renews = |lease: &str| Sighting { leases: vec![lease.into()], ..reader("manager/v1") };
        let kopf = || watcher("t", "kopf/1", 1);
        let sharers = || vec![watcher("t", "a/1", 1), watcher("t", "a/1", 2)];
        for (items, planned, expected) in [
            (vec![kopf()], other, vec!["kopf exits", "kopf keeps"]),
            (vec![kopf()], relist, vec!["kopf exits", "kopf keeps"]),
            (vec![kopf()], by_event, vec!["kopf keeps"]),
            (vec![kopf()], carry, vec![]),
            (vec![Sighting { uncarriable_watches: 1, ..kopf() }], carry, vec!["1 of", "kopf keeps"]),
            (vec![reader("kopf/1")], other, vec![]),
            (vec![watcher("t", "kopfish/1", 1)], other, vec![]),
            (vec![renews("team/lock")], other, vec!["it leads"]),
            (vec![renews("team/lock")], carry, vec![]),
            (vec![renews("team/lock")], patient, vec!["it leads"]),
            (vec![renews("kube-node-lease/n1")], other, vec![]),
            (sharers(), other, vec!["2 watching"]),
            (sharers(), relist, vec![]),
            (vec![watcher("t", "a/1", 1), watcher("t", "b/1", 1)], other, vec!["2 watching", "2 watching"]),
            (vec![watcher("t", "a/1 x/informers", 1), watcher("t", "a/1 x/metadata", 1)], other, vec![]),
            (vec![watcher("t", "a/1", 1), watcher("u", "a/1", 2), reader("kubectl/1")], other, vec![]),
        ] {
            // Each sighting comes from a different replica.
            let replicas = Vec::from_iter(
                items.into_iter().map(|item| Sightings { items: vec![item], ..Sightings::default() }),
            );
            let warnings =
                Vec::from_iter(summarize(&replicas, planned).into_iter().flat_map(|client| client.warnings));
            assert_eq!(
                Vec::from_iter(warnings.iter().map(|w| w.split(' ').take(2).collect::<Vec<_>>().join(" "))),
                expected
            );
        }
    }
}
