//! Computes the findings, as a pure function of the recording. `docs/findings.md` has each rule's thresholds.
//!
//! When in doubt, a rule reports nothing: a correct client must pass.

mod finding;
mod leaks;
mod loops;
mod recovery;
mod resumes;
#[cfg(test)]
mod tests;
mod writes;

use std::{collections::BTreeMap, time::Duration};

pub(crate) use finding::{Finding, Findings, Kind};
pub(crate) use recovery::unrecovered;

use crate::layers::record::Exchange;

/// The whole input of `judge`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Recording<'a> {
    /// The exchanges in the order in which they began, numbered from 1.
    pub(crate) exchanges: &'a [Exchange],
    /// The times at which COMMAND, the client under test, exited with a failure.
    pub(crate) crashes: &'a [Duration],
    pub(crate) incidents: &'a [Incident],
    pub(crate) now: Duration,
}

/// A failure that the player observed, as opposed to one that the rules find in the requests.
#[derive(Clone, Debug)]
pub(crate) struct Incident {
    pub(crate) at: Duration,
    pub(crate) what: IncidentKind,
}

/// The kind of an [`Incident`].
#[derive(Clone, Debug)]
pub(crate) enum IncidentKind {
    /// An `expect` or a `check` ran out of time, or COMMAND failed and did not come back.
    Plain { kind: Kind, resource: String, message: String },
    /// The client had this long to recover, and did not.
    NoRecovery(Duration),
}

pub(crate) fn judge(recording: Recording<'_>) -> Findings {
    let Recording { exchanges, now, .. } = recording;
    // A long run keeps only a sample of its older exchanges. Rules about sequences use only the latest stretch with no
    // gap in its ids.
    let unbroken = exchanges.chunk_by(|a, b| a.id + 1 == b.id).next_back().unwrap_or_default();
    let since = unbroken.first().map_or(1, |first| first.id);
    let mut findings = Findings::default();
    for stream in group(exchanges, |e| e.is_list_or_watch().then_some(&e.target)) {
        let recent = &stream[stream.partition_point(|e| e.id < since)..];
        findings.extend(loops::hot_loop(recent));
        findings.extend(resumes::stale_resume(recent));
        findings.extend(leaks::leaked_watch(&stream, since == 1, now));
    }
    for same in
        group(unbroken, |e| Some((&e.target, e.verb.as_str(), e.write.as_ref().map(|w| w.fingerprint))))
    {
        findings.extend(loops::ignored_retry_after(&same));
    }
    for collection in group(unbroken, |e| Some((&e.target.resource, &e.target.namespace))) {
        findings.extend(writes::duplicate_create(&collection));
    }
    for object in group(exchanges, |e| {
        e.write.as_ref().map(|_| (&e.target.resource, &e.target.namespace, &e.target.name))
    }) {
        findings.extend(writes::blind_write(&object, since));
    }
    for Incident { at, what } in recording.incidents {
        match what {
            IncidentKind::NoRecovery(limit) => findings.extend(recovery::never_recovered(recording, *limit)),
            IncidentKind::Plain { kind, resource, message } => {
                let evidence = leading_up_to(*at, exchanges);
                findings.extend([Finding {
                    resource: resource.clone(),
                    at: *at,
                    ..Finding::new(*kind, message.clone(), &evidence)
                }]);
            }
        }
    }
    findings
}

/// Groups the exchanges by `key`, keeping their order. Exchanges without a key are left out.
fn group<'a, K: Ord>(
    exchanges: &'a [Exchange],
    key: impl Fn(&'a Exchange) -> Option<K>,
) -> Vec<Vec<&'a Exchange>> {
    let mut groups: BTreeMap<K, Vec<_>> = BTreeMap::new();
    for (key, exchange) in exchanges.iter().filter_map(|exchange| Some((key(exchange)?, exchange))) {
        groups.entry(key).or_default().push(exchange);
    }
    groups.into_values().collect()
}

/// The evidence for an incident at `at`: the last three each of disturbed requests, lists and watches, and all
/// requests.
fn leading_up_to(at: Duration, exchanges: &[Exchange]) -> Vec<&Exchange> {
    let last = |wanted: fn(&Exchange) -> bool| {
        exchanges.iter().rev().filter(move |e| e.began <= at && wanted(e)).take(3)
    };
    let mut evidence: Vec<_> =
        last(Exchange::is_disturbed).chain(last(Exchange::is_list_or_watch)).chain(last(|_| true)).collect();
    evidence.sort_by_key(|exchange| exchange.id);
    evidence.dedup_by_key(|exchange| exchange.id);
    evidence
}
