//! What a run records besides the requests: timeline bands, crashes, incidents, and the findings so far.

use std::{cell::RefCell, sync::Arc, time::Duration};

use crate::{
    layers::record::Log,
    rehearsal::{
        Outcome, RunObserver,
        judge::{Findings, Incident, IncidentKind, Kind, Recording, judge, unrecovered},
        timeline::{Band, BandKind, MAX_JUDGED, Timeline, take_oldest},
    },
    util::duration,
};

/// If COMMAND keeps crashing, only this many of its first runs are drawn, and this many of its last crashes are judged.
const MAX_PROCESS_RUNS: usize = 1000;

/// After a crash, COMMAND counts as running once it has lived this long.
const STABLE: Duration = Duration::from_secs(3);

/// The state of a running scenario. Only the futures of one task share it, so a `RefCell` is enough.
pub(super) struct Journal {
    pub(super) log: Arc<Log>,
    observer: Arc<dyn RunObserver>,
    notes: RefCell<Notes>,
}

#[derive(Default)]
struct Notes {
    timeline: Timeline,
    /// The findings so far. They are kept here, because a long run drops the exchanges that they came from.
    findings: Findings,
    incidents: Vec<Incident>,
    crashes: Vec<Duration>,
    running_since: Option<Duration>,
    activity: String,
}

impl Notes {
    fn is_stable(&self, now: Duration) -> bool {
        self.running_since.is_some_and(|since| self.crashes.is_empty() || since + STABLE <= now)
    }
}

impl Journal {
    pub(super) fn new(log: Arc<Log>, observer: Arc<dyn RunObserver>) -> Self {
        Self { log, observer, notes: RefCell::default() }
    }

    pub(super) fn say(&self, what: &str) {
        self.observer.say(&format!("{:>7.1}s  {what}", self.log.now().as_secs_f64()));
    }

    /// Sets the activity that the status line shows.
    pub(super) fn doing(&self, activity: String) {
        self.notes.borrow_mut().activity = activity;
    }

    /// Begins a band on the timeline, and returns the index to pass to `end`.
    pub(super) fn begin(&self, kind: BandKind, label: String, detail: String) -> usize {
        let mut notes = self.notes.borrow_mut();
        if kind == BandKind::Process {
            notes.running_since = Some(self.log.now());
        }
        let number = notes.timeline.bands.len();
        if kind == BandKind::Process && notes.crashes.len() >= MAX_PROCESS_RUNS {
            return usize::MAX;
        }
        notes.timeline.bands.push(Band { kind, label, detail, from: self.log.now(), to: None });
        number
    }

    pub(super) fn end(&self, band: usize, more_detail: &str) {
        self.end_within(band, Duration::MAX, more_detail);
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

    pub(super) fn crashed(&self) {
        let mut notes = self.notes.borrow_mut();
        notes.running_since = None;
        if notes.crashes.len() >= MAX_PROCESS_RUNS {
            notes.crashes.remove(0);
        }
        notes.crashes.push(self.log.now());
    }

    pub(super) fn record_incident(&self, kind: Kind, resource: String, message: String) {
        let what = IncidentKind::Plain { kind, resource, message };
        self.notes.borrow_mut().incidents.push(Incident { at: self.log.now(), what });
    }

    /// Records that the client did not recover within `limit`. This is judged at once, because the client may recover
    /// later.
    pub(super) fn no_recovery(&self, limit: Duration) {
        if !self.notes.borrow().is_stable(self.log.now()) {
            let (crashes, limit) = (self.notes.borrow().crashes.len(), duration::format(limit));
            let message = format!("COMMAND did not stay up within {limit}; failures: {crashes}");
            self.record_incident(Kind::NeverRecovered, String::new(), message);
        }
        self.judge(&[Incident { at: self.log.now(), what: IncidentKind::NoRecovery(limit) }]);
    }

    /// What the run still waits for: resources that the client has not recovered, and COMMAND staying up.
    pub(super) fn pending(&self) -> Vec<String> {
        let (notes, now) = (self.notes.borrow(), self.log.now());
        let mut pending: Vec<_> = self.log.with_exchanges(|exchanges| {
            let recording = Recording { exchanges, crashes: &notes.crashes, incidents: &[], now };
            unrecovered(recording).iter().map(|attempts| attempts[0].target.resource.to_string()).collect()
        });
        pending.sort();
        pending.dedup();
        pending.extend((!notes.is_stable(now)).then(|| "COMMAND to stay up".into()));
        pending
    }

    pub(super) fn tick(&self) {
        if self.log.with_exchanges(|exchanges| exchanges.len()) > MAX_JUDGED {
            self.judge(&[]);
            let oldest = self.log.with_exchanges(take_oldest);
            self.notes.borrow_mut().timeline.draw(oldest, self.log.now());
        }
        let (requests, open) = self.log.counts();
        self.observer.status(format!("{}; requests: {requests}, open: {open}", self.notes.borrow().activity));
    }

    fn judge(&self, more: &[Incident]) {
        let notes = &mut *self.notes.borrow_mut();
        let incidents = [std::mem::take(&mut notes.incidents).as_slice(), more].concat();
        let found = self.log.with_exchanges(|exchanges| {
            judge(Recording {
                exchanges,
                crashes: &notes.crashes,
                incidents: &incidents,
                now: self.log.now(),
            })
        });
        notes.findings.extend(found.0);
    }

    /// Judges the rest of the recording, and returns an `Outcome` with the findings, the timeline and the totals.
    pub(super) fn close(&self) -> Outcome {
        self.judge(&[]);
        let (exchanges, duration) = (self.log.with_exchanges(std::mem::take), self.log.now());
        let Notes { mut timeline, findings: Findings(mut findings), .. } = self.notes.take();
        timeline.draw(exchanges, duration);
        findings.sort_by_key(|finding| finding.at);
        Outcome { duration, requests: self.log.counts().0, findings, timeline, ..Outcome::default() }
    }
}
