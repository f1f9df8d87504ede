//! The faults that have been added, and each one's budget. They live in this process's memory only.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use compact_str::CompactString;
use jiff::Timestamp;
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tracing::info;
use transport::sync::lock;
use utoipa::ToSchema;
use wire::{FaultName, Scope, Verb, WorkspacePath, duration, event::Event};

use super::{Invalid, Match, Spec, Subject, action::FaultAction};
use crate::migration::state::Snapshot;

const MAX_FAULTS: usize = 1000;
/// The most kinds of request that `countEach` tracks. The fault does not act on further kinds.
const MAX_REQUEST_KINDS: usize = 1000;
/// How long a fault whose time has run out can still be read, for its counts.
const KEPT_FOR: Duration = Duration::from_secs(10 * 60);

/// The faults that have been added, oldest first.
pub(super) type List = Arc<[Arc<Fault>]>;

#[derive(Debug, thiserror::Error)]
pub enum FaultRefusal {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("the gate has {MAX_FAULTS} faults in force, which is its limit; remove some")]
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum FaultState {
    Active,
    /// The fault has acted `count` times. Its ongoing effects, such as a stall, last until it ends.
    Spent,
    /// The fault's time has run out, or it has been removed.
    Ended,
}

/// A fault that has been added to the gate, with its counts and its deadline.
pub struct Fault {
    pub name: FaultName,
    /// The spec as it was given, with its seed and lifetime filled in.
    pub spec: Spec,
    pub(crate) action_key: &'static str,
    pub(crate) added_at: Timestamp,
    /// Cancelled when the fault ends, which also ends its delays, hangs and stalls.
    pub(crate) ended: CancellationToken,
    pub(super) action: FaultAction,
    /// The spec's match, with workspace paths resolved to cluster names where the gate knows them.
    pub(super) matcher: Match,
    /// A newer fault has a higher serial number.
    pub(super) serial: u64,
    deadline: Instant,
    counts: Mutex<FaultCounts>,
    metric: Counter,
}

/// A verb, a resource with its group, and a subresource.
type RequestKind = (Verb, CompactString, CompactString);

struct FaultCounts {
    matched: u64,
    /// The budget in use: injections, and claims that have not fired yet.
    claimed: u64,
    injected: u64,
    /// The budget of `countEach` in use.
    claimed_each: HashMap<RequestKind, u64>,
    /// Under the same lock as `matched`, so that a given seed always makes the same choice for the nth match.
    rng: fastrand::Rng,
}

impl Fault {
    /// Returns `(matched, injected)`.
    pub fn counts(&self) -> (u64, u64) {
        let counts = lock(&self.counts);
        (counts.matched, counts.injected)
    }

    pub(crate) fn state(&self) -> FaultState {
        match self.spec.count {
            _ if self.ended.is_cancelled() => FaultState::Ended,
            Some(count) if self.counts().1 >= count.get() => FaultState::Spent,
            _ => FaultState::Active,
        }
    }

    pub(crate) fn time_left(&self) -> Duration {
        if self.ended.is_cancelled() { Duration::ZERO } else { self.deadline - Instant::now() }
    }

    /// Counts a match, and returns a claim if `skip`, `probability` and `count` let the fault act on it.
    pub(super) fn try_claim(self: &Arc<Self>) -> Option<BudgetClaim> {
        self.claim_or_defer().filter(|claim| claim.is_reserved)
    }

    /// Like `try_claim`, but also enforces `countEach`.
    pub(super) fn try_claim_for(self: &Arc<Self>, subject: &Subject) -> Option<BudgetClaim> {
        let mut claim = self.try_claim()?;
        if let Some(most) = self.spec.count_each {
            let info = &subject.info;
            let kind = (info.verb, info.qualified_resource(), info.subresource.as_str().into());
            let each = &mut lock(&self.counts).claimed_each;
            let has_room = each.get(&kind).map_or(each.len() < MAX_REQUEST_KINDS, |used| *used < most.get());
            if !has_room {
                return None;
            }
            *each.entry(kind.clone()).or_default() += 1;
            claim.kind = Some(kind);
        }
        Some(claim)
    }

    /// Like `try_claim`, but returns an unreserved claim if the budget is used up. Such a claim can call `try_reserve`
    /// later, in case another claim has returned its unit.
    pub(super) fn claim_or_defer(self: &Arc<Self>) -> Option<BudgetClaim> {
        if self.ended.is_cancelled() {
            return None;
        }
        let mut counts = lock(&self.counts);
        counts.matched += 1;
        let chance = counts.rng.f64();
        let share = counts.rng.f64();
        let takes =
            counts.matched > self.spec.skip.unwrap_or(0) && chance < self.spec.probability.unwrap_or(1.0);
        takes.then(|| BudgetClaim {
            fault: self.clone(),
            share,
            is_reserved: self.reserve(&mut counts),
            kind: None,
            has_fired: false,
        })
    }

    fn reserve(&self, counts: &mut FaultCounts) -> bool {
        let has_budget = self.spec.count.is_none_or(|count| counts.claimed < count.get());
        counts.claimed += u64::from(has_budget);
        has_budget
    }
}

/// A reservation of one unit of a fault's `count`. Dropping the claim before it fires returns the unit.
pub(super) struct BudgetClaim {
    pub(super) fault: Arc<Fault>,
    /// A seeded random number from 0 to 1: the fraction of the jitter that a delay adds.
    pub(super) share: f64,
    is_reserved: bool,
    /// Set if the claim also holds a unit of `countEach`.
    kind: Option<RequestKind>,
    has_fired: bool,
}

impl BudgetClaim {
    /// Reserves a unit of the budget if the claim has none yet, and returns whether it now has one.
    pub(super) fn try_reserve(&mut self) -> bool {
        self.is_reserved = self.is_reserved || self.fault.reserve(&mut lock(&self.fault.counts));
        self.is_reserved
    }

    /// Spends the claim: counts and logs the injection. The caller carries out the action.
    pub(super) fn fire(self, subject: &Subject) -> Arc<Fault> {
        self.fire_on(subject, None)
    }

    pub(super) fn fire_on(mut self, subject: &Subject, event: Option<&Event>) -> Arc<Fault> {
        self.has_fired = true;
        let fault = &self.fault;
        let request = &subject.info;
        subject.note_injection(&fault.name, fault.action_key);
        lock(&fault.counts).injected += 1;
        fault.metric.inc();
        info!(
            fault = fault.name.as_str(),
            action = fault.action_key,
            verb = request.verb.as_str(),
            path = subject.path,
            resource = request.resource.as_str(),
            name = event.map_or(request.name.as_str(), |event| &event.object.name),
            event = event.map(|event| event.kind.as_str()),
            audit_id = subject.audit_id,
            "fault injected"
        );
        fault.clone()
    }
}

impl Drop for BudgetClaim {
    fn drop(&mut self) {
        if self.is_reserved && !self.has_fired {
            let mut counts = lock(&self.fault.counts);
            counts.claimed -= 1;
            if let Some(kind) = self.kind.take() {
                counts.claimed_each.entry(kind).and_modify(|used| *used -= 1);
            }
        }
    }
}

/// The registry of a gate's faults. Open watches subscribe to `list`.
pub struct Faults {
    pub(super) list: watch::Sender<List>,
    serial: AtomicU64,
    /// The number of injections, by action.
    pub(crate) injected: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Faults {
    pub(crate) fn new() -> Arc<Self> {
        let faults =
            Self { list: watch::Sender::default(), serial: AtomicU64::new(1), injected: Family::default() };
        // Create every series at 0, so that Prometheus' `rate` sees the first injection.
        Spec::action_keys()
            .into_iter()
            .for_each(|key| drop(faults.injected.get_or_create(&[("action", key)])));
        Arc::new(faults)
    }

    pub(crate) fn all(&self) -> List {
        self.list.borrow().clone()
    }

    pub(crate) fn get(&self, name: &FaultName) -> Option<Arc<Fault>> {
        self.all().iter().find(|fault| fault.name == *name).cloned()
    }

    /// The number of `Active` faults, by action.
    pub(crate) fn active(&self) -> Vec<(String, usize)> {
        let all = self.all();
        let count =
            |key| all.iter().filter(|f| f.action_key == key && f.state() == FaultState::Active).count();
        Spec::action_keys().map(|key| (key.into(), count(key))).into()
    }

    /// Adds a fault as the newest, in place of any that has its name.
    pub fn add(
        self: &Arc<Self>,
        name: FaultName,
        mut spec: Spec,
        snapshot: &Snapshot,
    ) -> Result<Arc<Fault>, FaultRefusal> {
        let (action_key, action) = spec.check()?;
        let cause = format!("the fault is added as \"{name}\"; give the same name here, or none");
        Invalid::unless(*spec.name.get_or_insert(name.clone()) == name, "name", cause)?;
        let mut matcher = spec.matcher.clone().unwrap_or_default();
        matcher.resolve_clusters(&|cluster| resolve(cluster, snapshot)).map_err(|e| e.under("match"))?;
        // A default seed has 32 bits, so that every JSON library reads it back exactly.
        let seed = *spec.seed.get_or_insert_with(|| fastrand::u32(..).into());
        let lifetime = *spec.lifetime.insert(spec.lifetime());
        let counts = FaultCounts {
            matched: 0,
            claimed: 0,
            injected: 0,
            claimed_each: HashMap::new(),
            rng: fastrand::Rng::with_seed(seed),
        };
        let mut fault = Fault {
            name,
            spec,
            action_key,
            added_at: Timestamp::now(),
            ended: CancellationToken::new(),
            action,
            matcher,
            serial: 0,
            deadline: Instant::now() + lifetime,
            counts: Mutex::new(counts),
            metric: self.injected.get_or_create(&[("action", action_key)]).clone(),
        };
        let mut added = Err(FaultRefusal::Full);
        self.list.send_modify(|list| {
            let (same, mut others): (Vec<_>, Vec<_>) =
                list.iter().cloned().partition(|f| f.name == fault.name);
            if others.len() >= MAX_FAULTS {
                let Some(oldest) = others.iter().position(|f| f.ended.is_cancelled()) else { return };
                others.remove(oldest);
            }
            same.iter().for_each(|replaced| replaced.ended.cancel());
            fault.serial = self.serial.fetch_add(1, Ordering::Relaxed);
            let fault = Arc::new(fault);
            *list = others.into_iter().chain([fault.clone()]).collect();
            added = Ok(fault);
        });
        let fault = added?;
        info!(
            fault = fault.name.as_str(),
            action = action_key,
            "for" = duration::format(lifetime),
            seed,
            "fault added"
        );
        tokio::spawn(self.clone().expire(fault.clone()));
        Ok(fault)
    }

    async fn expire(self: Arc<Self>, fault: Arc<Fault>) {
        fault.ended.run_until_cancelled(tokio::time::sleep_until(fault.deadline)).await;
        fault.ended.cancel();
        let (matched, injected) = fault.counts();
        info!(fault = fault.name.as_str(), matched, injected, "fault ended");
        let mut list = self.list.subscribe();
        tokio::select! {
            _ = list.wait_for(|list| list.iter().all(|other| other.serial != fault.serial)) => return,
            () = sleep(KEPT_FOR) => {}
        }
        self.remove(|other| other.serial == fault.serial);
    }

    /// Ends and forgets the faults that are `unwanted`, and returns them.
    pub fn remove(&self, unwanted: impl Fn(&Fault) -> bool) -> Vec<Arc<Fault>> {
        let mut removed = Vec::new();
        self.list.send_modify(|list| {
            let kept;
            (removed, kept) = list.iter().cloned().partition::<Vec<_>, _>(|fault| unwanted(fault));
            removed.iter().for_each(|fault| fault.ended.cancel());
            *list = kept.into();
        });
        removed
    }
}

/// Resolves a workspace path to its cluster's name if the gate knows it, so that the fault matches however a request
/// addresses the cluster.
fn resolve(cluster: &WorkspacePath, snapshot: &Snapshot) -> Result<WorkspacePath, Invalid> {
    let location = snapshot.locate(&Scope::Cluster(cluster.clone()));
    let name = location.map_err(|error| Invalid::new("clusters", error))?.cluster;
    Ok(name.map_or_else(|| cluster.clone(), Into::into))
}

#[cfg(test)]
pub(super) mod tests {
    use config::Topology;
    use wire::ShardKind;

    use super::*;

    pub(in crate::layers::fault) fn add(
        faults: &Arc<Faults>,
        name: &str,
        yaml: &str,
    ) -> Result<Arc<Fault>, FaultRefusal> {
        let topology = Topology::new(vec![("a".parse().unwrap(), ShardKind::Kcp)], [].into(), None);
        let snapshot = Snapshot::new(Arc::new(topology), Default::default()).unwrap();
        faults.add(name.parse().unwrap(), serde_saphyr::from_str(&format!("{{{yaml}}}")).unwrap(), &snapshot)
    }

    /// One character for each of 40 matches: `x` if the fault acts, and `.` if not.
    fn choices(yaml: &str) -> String {
        let fault = add(&Faults::new(), "f", yaml).unwrap();
        let subject = Subject::of_line("GET /", "");
        (0..40).map(|_| fault.try_claim().map(|claim| claim.fire(&subject)).map_or('.', |_| 'x')).collect()
    }

    #[tokio::test]
    async fn skip_count_and_seed_decide_which_matches_are_taken() {
        assert_eq!(choices("hang: {}, skip: 2, count: 3").trim_end_matches('.'), "..xxx");
        assert_eq!(choices("hang: {}, probability: 0").trim_end_matches('.'), "");
        let seeded = |seed: u8| choices(&format!("hang: {{}}, probability: 0.5, seed: {seed}"));
        assert_eq!(seeded(1), seeded(1));
        assert_ne!(seeded(1), seeded(2));
        assert!((10..=30).contains(&seeded(1).matches('x').count()));
    }

    #[tokio::test]
    async fn count_each_gives_every_verb_and_resource_its_own_budget() {
        let fault = add(&Faults::new(), "f", "hang: {}, countEach: 1").unwrap();
        let acts = |line: &str| {
            let subject = Subject::of_line(line, "");
            fault.try_claim_for(&subject).map(|claim| claim.fire(&subject)).map_or('.', |_| 'x')
        };
        drop(fault.try_claim_for(&Subject::of_line("PUT /api/v1/nodes/a", "")));
        let lines =
            ["PUT nodes/a", "PUT nodes/b", "PUT nodes/a/status", "PATCH nodes/a", "PUT pods/a", "PUT pods/a"];
        assert_eq!(String::from_iter(lines.map(|line| acts(&line.replace(' ', " /api/v1/")))), "x.xxx.");
    }

    #[tokio::test]
    async fn a_claim_that_never_fires_goes_back() {
        let fault = add(&Faults::new(), "f", "hang: {}, count: 1").unwrap();
        let claim = fault.try_claim().unwrap();
        assert!(fault.try_claim().is_none());
        drop(claim);
        fault.try_claim().unwrap().fire(&Subject::of_line("GET /", ""));
        assert_eq!((fault.counts(), fault.state()), ((3, 1), FaultState::Spent));
    }

    #[tokio::test(start_paused = true)]
    async fn a_forgotten_fault_ends_after_ten_minutes_and_is_gone_after_twenty() {
        let faults = Faults::new();
        let fault = add(&faults, "f", "hang: {}").unwrap();
        sleep(Duration::from_secs(599)).await;
        assert_eq!((fault.state(), fault.time_left()), (FaultState::Active, Duration::from_secs(1)));
        sleep(Duration::from_secs(2)).await;
        assert!(fault.try_claim().is_none());
        assert_eq!(faults.all().len(), 1);
        sleep(KEPT_FOR).await;
        assert!(faults.all().is_empty());
    }

    #[tokio::test]
    async fn a_full_gate_makes_room_only_by_forgetting_an_ended_fault() {
        let faults = Faults::new();
        let added: Vec<_> =
            (0..MAX_FAULTS).map(|n| add(&faults, &format!("f{n}"), "hang: {}").unwrap()).collect();
        assert!(matches!(add(&faults, "more", "hang: {}"), Err(FaultRefusal::Full)));
        add(&faults, "f0", "reset: {}").unwrap();
        assert_eq!(added[0].state(), FaultState::Ended);
        added[5].ended.cancel();
        add(&faults, "more", "hang: {}").unwrap();
        assert!(faults.all().len() == MAX_FAULTS && faults.get(&added[5].name).is_none());
    }
}
