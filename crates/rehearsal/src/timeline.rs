//! The data for the report's chart, and the sampling that bounds the memory of a long run.

use std::{
    collections::{HashMap, HashSet},
    process::ExitStatus,
    time::Duration,
};

use wire::Verb;

use crate::layers::record::Exchange;

/// Once the log has more exchanges than this, they are judged, and the older half is reduced to a sample.
pub(super) const MAX_JUDGED: usize = 20_000;
/// The most exchanges kept for the report's chart.
const MAX_DRAWN: usize = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BandKind {
    Step,
    /// A step of the workload.
    Work,
    Fault,
    Migration,
    /// One run of COMMAND, from its start to its exit.
    Process,
}

/// A labelled span of time on the chart.
#[derive(Clone, Debug)]
pub(super) struct Band {
    pub(super) kind: BandKind,
    pub(super) label: String,
    pub(super) detail: String,
    pub(super) from: Duration,
    /// `None` if the band lasts until the end of the run.
    pub(super) to: Option<Duration>,
    /// How COMMAND ended, if it did so by itself.
    pub(super) exit: Option<ExitStatus>,
}

#[derive(Clone, Default)]
pub(super) struct Timeline {
    /// When a plan first disturbed COMMAND.
    pub(super) moment: Option<Duration>,
    pub(super) bands: Vec<Band>,
    /// Every exchange of a short run, or a sample from a long run.
    pub(super) exchanges: Vec<Exchange>,
}

impl Timeline {
    /// Whether COMMAND has ended by itself.
    pub(super) fn has_exit(&self) -> bool {
        self.bands.iter().any(|band| band.exit.is_some())
    }

    /// Whether COMMAND has exited with a failure before any fault acted on it.
    pub(super) fn has_unprovoked_failure(&self) -> bool {
        let first_fault = self
            .exchanges
            .iter()
            .filter(|e| e.is_disturbed())
            .map(|e| e.failure().map_or(e.began, |(at, _)| at))
            .min();
        self.bands.iter().any(|band| {
            let has_failed = band.exit.is_some_and(|status| !status.success());
            has_failed && first_fault.is_none_or(|at| band.to < Some(at))
        })
    }

    /// Adds exchanges. Above `MAX_DRAWN`, it keeps only one of each group of similar exchanges at about the same time.
    pub(super) fn draw(&mut self, more: impl IntoIterator<Item = Exchange>, now: Duration) {
        self.exchanges.extend(more);
        self.exchanges.sort_by_key(|exchange| exchange.id);
        let mut slots = 4096;
        while self.exchanges.len() > MAX_DRAWN && slots > 0 {
            let slot = |at: Duration| at.as_micros() * slots / now.as_micros().max(1);
            let mut taken = HashSet::new();
            self.exchanges.retain(|e| {
                let kind = (
                    e.target.resource.clone(),
                    e.verb == Verb::Watch,
                    e.code(),
                    e.error.map(|(_, code)| code),
                );
                taken.insert((kind, slot(e.began), e.ended().map(slot)))
            });
            slots /= 2;
        }
        self.exchanges.truncate(MAX_DRAWN);
    }
}

/// Removes and returns the older half of `exchanges`, except what the judge still needs: open exchanges, the last
/// attempts of each list and watch (for `never-recovered`), and the last write of each kind (for `blind-write`).
pub(super) fn take_oldest(exchanges: &mut Vec<Exchange>) -> Vec<Exchange> {
    let mut last = HashMap::new();
    for exchange in exchanges
        .iter()
        .rev()
        .filter(|e| e.is_list_or_watch() || matches!(e.verb, Verb::Update | Verb::Patch))
    {
        if last.len() < MAX_JUDGED / 4 {
            let write_kind = exchange.write.as_ref().map(|write| (write.has_precondition, write.is_forced));
            last.entry((&exchange.target, exchange.verb, write_kind, exchange.is_served()))
                .or_insert(exchange.id);
        }
    }
    let needed: HashSet<u64> = last.into_values().collect();
    let older = ..exchanges.len().saturating_sub(MAX_JUDGED / 2);
    exchanges.extract_if(older, |exchange| exchange.end.is_some() && !needed.contains(&exchange.id)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        judge::{Recording, unrecovered},
        layers::record::{End, Target},
    };

    #[test]
    fn an_hour_of_requests_stays_bounded_and_keeps_what_recovery_needs() {
        let mut timeline = Timeline::default();
        let mut exchanges = Vec::new();
        let count = 200_000;
        let hour = Duration::from_secs(3600);
        for id in 1..=count {
            let at = hour * id / count;
            let (verb, end) = if id == 1 { (Verb::Watch, End::Broken) } else { (Verb::List, End::Complete) };
            // Every request has a selector of its own, until there are more than can be kept.
            let selectors = if id < count / 2 { "".into() } else { format!("n={}", id % 3000).into() };
            let target = Target {
                resource: if id == 1 { "pods" } else { "nodes" }.into(),
                selectors,
                ..Target::default()
            };
            let marks = vec![crate::layers::record::Mark { fault: "f".parse().unwrap(), action: "endWatch" }];
            let answer = Some((at, 200));
            let end = Some((at, end));
            exchanges.push(Exchange {
                id: id.into(),
                verb,
                target,
                began: at,
                answer,
                end,
                marks,
                ..Exchange::default()
            });
            if exchanges.len() > MAX_JUDGED {
                timeline.draw(take_oldest(&mut exchanges), at);
                assert!(exchanges.len() <= MAX_JUDGED * 3 / 4 && timeline.exchanges.len() <= MAX_DRAWN);
            }
        }
        let pending = unrecovered(Recording { exchanges: &exchanges, now: hour, ..Recording::default() });
        assert_eq!(pending.concat().iter().map(|exchange| exchange.id).collect::<Vec<_>>(), [1]);
        timeline.draw(exchanges, hour);
        let minutes: HashSet<_> = timeline.exchanges.iter().map(|e| e.began.as_secs() / 60).collect();
        assert!(minutes.len() >= 60, "{}", minutes.len());
    }
}
