//! Computes the findings, as a pure function of the recording. `docs/reference/findings.md` has each rule's thresholds.
//!
//! When in doubt, a rule reports nothing: a correct client must pass.

mod abandoned;
mod finding;
mod leaks;
mod loops;
mod recovery;
mod refusals;
mod resumes;
#[cfg(test)]
mod tests;
mod writes;

use std::{collections::BTreeMap, time::Duration};

pub(crate) use abandoned::{abandoned_write, refused_writes};
pub(crate) use finding::{Finding, Findings, Kind, advice_for_check};
pub(crate) use recovery::{never_recovered, unrecovered};
pub(crate) use refusals::{forbidden, lasting_failures};

use crate::layers::record::Exchange;

#[derive(Clone, Copy, Default)]
pub(crate) struct Recording<'a> {
    /// The exchanges in the order in which they began, numbered from 1.
    pub(crate) exchanges: &'a [Exchange],
    /// The times at which COMMAND, the client under test, exited with a failure.
    pub(crate) crashes: &'a [Duration],
    pub(crate) now: Duration,
}

pub(crate) fn judge(recording: Recording<'_>) -> Findings {
    let Recording { exchanges, now, .. } = recording;
    let unbroken = unbroken(exchanges);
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
    for collection in group(unbroken, |e| Some(e.target.collection())) {
        findings.extend(writes::duplicate_create(&collection));
    }
    for object in group(exchanges, |e| e.write.as_ref().map(|_| (e.target.collection(), &e.target.name))) {
        findings.extend(writes::blind_write(&object, since));
    }
    findings
}

/// The latest stretch of exchanges with no gap in its ids. Rules about sequences use only that stretch, because a long
/// run keeps only a sample of its older exchanges.
fn unbroken(exchanges: &[Exchange]) -> &[Exchange] {
    exchanges.chunk_by(|a, b| a.id + 1 == b.id).next_back().unwrap_or_default()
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

/// The evidence for a failure that the player observed. Of the requests that `concern` selects: the last three that
/// were disturbed, the last three lists or watches, and the last three of any kind.
pub(crate) fn leading_up(exchanges: &[Exchange], concern: impl Fn(&Exchange) -> bool) -> Vec<&Exchange> {
    let kinds: [fn(&Exchange) -> bool; 3] = [Exchange::is_disturbed, Exchange::is_list_or_watch, |_| true];
    let last = |is_of_kind: fn(&Exchange) -> bool| {
        Vec::from_iter(exchanges.iter().rev().filter(|e| concern(e) && is_of_kind(e)).take(3))
    };
    let mut evidence = kinds.map(last).concat();
    evidence.sort_by_key(|exchange| exchange.id);
    evidence.dedup_by_key(|exchange| exchange.id);
    evidence
}
