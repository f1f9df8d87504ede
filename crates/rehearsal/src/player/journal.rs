//! What a run records besides the requests: timeline bands, COMMAND's starts and crashes, and the findings so far.

use std::{
    cell::{RefCell, RefMut},
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use wire::duration;

use super::lives::{Lives, MAX_CRASHES};
use crate::{
    Outcome, RunObserver,
    judge::{Finding, Findings, Kind, Recording, judge, leading_up, never_recovered, unrecovered},
    layers::record::{Exchange, Log},
    timeline::{Band, BandKind, MAX_JUDGED, Timeline, take_oldest},
};

/// The state of a running scenario. Only the futures of one task share it, so a `RefCell` is enough.
pub(super) struct Journal {
    pub(super) log: Arc<Log>,
    /// The run's name in the `--requests` file.
    run: String,
    observer: Arc<dyn RunObserver>,
    lives: RefCell<Lives>,
    notes: RefCell<Notes>,
}

#[derive(Default)]
struct Notes {
    timeline: Timeline,
    /// The findings so far. They are kept here, because a long run drops the exchanges that they came from.
    findings: Findings,
    warnings: Vec<String>,
    activity: String,
}

impl Journal {
    pub(super) fn new(run: String, log: Arc<Log>, observer: Arc<dyn RunObserver>) -> Self {
        Self { log, run, observer, lives: RefCell::default(), notes: RefCell::default() }
    }

    pub(super) fn say(&self, what: &str) {
        self.observer.say(&format!("{:>7.1}s  {what}", self.log.now().as_secs_f64()));
    }

    /// Sets the activity that the status line shows.
    pub(super) fn doing(&self, activity: String) {
        self.notes.borrow_mut().activity = activity;
    }

    /// Notes a reason to trust the verdict less.
    pub(super) fn warn(&self, warning: String) {
        let warnings = &mut self.notes.borrow_mut().warnings;
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }

    pub(super) fn lives(&self) -> RefMut<'_, Lives> {
        self.lives.borrow_mut()
    }

    /// The times at which COMMAND was started.
    pub(super) fn starts(&self) -> Vec<Duration> {
        let bands = &self.notes.borrow().timeline.bands;
        bands.iter().filter(|band| band.kind == BandKind::Process).map(|band| band.from).collect()
    }

    /// Begins a band on the timeline, and returns the index to pass to `end`.
    pub(super) fn begin(&self, kind: BandKind, label: String, detail: String) -> usize {
        if kind == BandKind::Process && self.lives().crashes.len() >= MAX_CRASHES {
            return usize::MAX;
        }
        let bands = &mut self.notes.borrow_mut().timeline.bands;
        bands.push(Band { kind, label, detail, from: self.log.now(), to: None, exit: None });
        bands.len() - 1
    }

    pub(super) fn end(&self, band: usize, more_detail: &str) {
        self.end_within(band, Duration::MAX, more_detail);
    }

    /// Ends the band of a COMMAND that has ended by itself.
    pub(super) fn end_with_exit(&self, band: usize, status: ExitStatus) {
        self.end(band, &format!(", and ends with {status}"));
        self.notes
            .borrow_mut()
            .timeline
            .bands
            .get_mut(band)
            .into_iter()
            .for_each(|band| band.exit = Some(status));
    }

    /// Ends a band no sooner than `length` after it began, so that a brief action is still visible.
    pub(super) fn end_after(&self, band: usize, length: Duration) {
        if let Some(band) = self.notes.borrow_mut().timeline.bands.get_mut(band) {
            band.to = Some(self.log.now().max(band.from + length));
        }
    }

    /// Ends a band now or, if that is earlier, `longest` after it began.
    pub(super) fn end_within(&self, band: usize, longest: Duration, more_detail: &str) {
        if let Some(band) =
            self.notes.borrow_mut().timeline.bands.get_mut(band).filter(|band| band.to.is_none())
        {
            band.to = Some(self.log.now().min(band.from.saturating_add(longest)));
            band.detail.push_str(more_detail);
        }
    }

    /// Calls `use_them` with the requests that began at `since` or later.
    pub(super) fn requests_since<T>(&self, since: Duration, use_them: impl FnOnce(&[Exchange]) -> T) -> T {
        self.log
            .with_exchanges(|all| use_them(&all[all.partition_point(|exchange| exchange.began < since)..]))
    }

    /// Builds a finding at the current time. Its evidence is the last requests for `resource`, or else for any.
    pub(super) fn finding(&self, kind: Kind, resource: &str, message: String) -> Finding {
        let found = self.log.with_exchanges(|exchanges| {
            let is_any =
                kind == Kind::ExpectationFailed || !exchanges.iter().any(|e| e.target.resource == resource);
            let concern = |e: &Exchange| is_any || resource.is_empty() || e.target.resource == resource;
            Finding::new(kind, message, &leading_up(exchanges, concern))
        });
        Finding { resource: resource.into(), at: self.log.now(), ..found }
    }

    pub(super) fn report(&self, findings: impl IntoIterator<Item = Finding>) {
        let findings = Vec::from_iter(findings);
        self.notes.borrow_mut().findings.extend(findings);
    }

    /// Calls `use_it` with the requests since COMMAND last exited for good or was killed.
    fn with_recording<T>(&self, use_it: impl FnOnce(Recording<'_>) -> T) -> T {
        let lives = self.lives.borrow();
        self.requests_since(lives.last_end, |exchanges| {
            use_it(Recording { exchanges, crashes: &lives.crashes, now: self.log.now() })
        })
    }

    /// The resources that the client has to list or watch again.
    pub(super) fn unrecovered(&self) -> Vec<String> {
        let resource = |attempts: &Vec<&Exchange>| attempts[0].target.resource.to_string();
        let mut resources: Vec<_> =
            self.with_recording(|all| unrecovered(all).iter().map(resource).collect());
        resources.sort();
        resources.dedup();
        resources
    }

    /// Reports what has not recovered within `limit`, and returns whether there was anything. The rule cannot wait for
    /// the final `judge`, because the client may have recovered by then.
    pub(super) fn judge_recovery(&self, limit: Duration) -> bool {
        let mut found = self.with_recording(|all| Vec::from_iter(never_recovered(all, limit)));
        let now = self.log.now();
        let crashes = self.lives().crashes.len();
        if self.lives().is_in_a_crash_loop(now.saturating_sub(limit), now) {
            let message =
                format!("COMMAND did not stay up within {}; failures: {crashes}", duration::format(limit));
            found.insert(0, self.finding(Kind::NeverRecovered, "", message));
        } else if !self.lives().is_stable(now) {
            self.warn("COMMAND has not yet run for longer than it did before its last failure".into());
        }
        let is_any = !found.is_empty();
        self.report(found);
        is_any
    }

    pub(super) fn tick(&self) {
        if self.log.with_exchanges(|exchanges| exchanges.len()) > MAX_JUDGED {
            self.judge();
            self.draw(self.log.with_exchanges(take_oldest));
        }
        let (requests, open) = self.log.counts();
        self.observer.status(format!("{}; requests: {requests}, open: {open}", self.notes.borrow().activity));
    }

    fn judge(&self) {
        let now = self.log.now();
        self.report(self.log.with_exchanges(|exchanges| judge(Recording { exchanges, crashes: &[], now })).0);
    }

    fn draw(&self, exchanges: Vec<Exchange>) {
        self.observer.requests(&self.run, &exchanges);
        self.notes.borrow_mut().timeline.draw(exchanges, self.log.now());
    }

    /// Judges the rest of the recording, and returns an `Outcome` with the findings, the timeline and the totals.
    pub(super) fn close(&self) -> Outcome {
        self.judge();
        self.draw(self.log.with_exchanges(std::mem::take));
        let Notes { timeline, findings: Findings(mut findings), warnings, .. } = self.notes.take();
        findings.sort_by_key(|finding| finding.at);
        let duration = self.log.now();
        let requests = self.log.counts().0;
        Outcome { duration, requests, findings, warnings, timeline, ..Outcome::default() }
    }
}
