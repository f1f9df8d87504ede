//! Derives plans from what a controller saw and did in two runs without faults, and puts the most promising first.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Duration,
};

use wire::{Verb, event::EventType};

use super::{Plan, PlanKind};
use crate::{
    layers::{
        intercept::{Change, Transcript, TranscriptEntry, WriteId},
        record::Target,
    },
    oracle::{ClusterState, Key},
    player::Learnt,
};

/// Writes this close together count as parts of one reconcile.
const CLOSE: Duration = Duration::from_secs(1);
/// Of a step's writes that differ only in `nth`, the first this many and the last get plans.
const MAX_REPEATS: usize = 2;

/// How likely a plan is to find something.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    High,
    Middle,
    Low,
}

impl Priority {
    fn of(is_high: bool, is_middle: bool) -> Self {
        match (is_high, is_middle) {
            (true, _) => Self::High,
            (_, true) => Self::Middle,
            _ => Self::Low,
        }
    }
}

/// The objects that have the same name in both reference transcripts. Any other name counts as random.
pub(crate) struct SteadyNames(HashSet<Key>);

impl SteadyNames {
    pub(crate) fn of(transcripts: [&Transcript; 2]) -> Self {
        let [first, second] = transcripts.map(|transcript| {
            HashSet::from_iter(transcript.entries.iter().map(|entry| Key::of_target(&entry.object)))
        });
        Self(&first & &second)
    }

    /// The `WriteId` that fits `entry`, with `nth` set to 1. `None` unless `entry` is a write that changed its object.
    pub(crate) fn id_of(&self, entry: &TranscriptEntry) -> Option<WriteId> {
        let Target { resource, subresource, namespace, name, .. } = &entry.object;
        Some(WriteId {
            verb: entry.verb()?,
            resource: resource.to_string(),
            subresource: subresource.to_string(),
            namespace: namespace.to_string(),
            name: self.0.contains(&Key::of_target(&entry.object)).then(|| name.to_string()),
            nth: 1,
        })
    }
}

/// A write that both reference runs made.
struct Write<'a> {
    id: WriteId,
    entry: &'a TranscriptEntry,
    /// The nearest earlier and later writes to other objects, within `CLOSE`.
    previous: Option<&'a TranscriptEntry>,
    next: Option<&'a TranscriptEntry>,
    /// The last event for another writer's change that came before this write, in the same step.
    prompt: Option<&'a TranscriptEntry>,
}

struct Deriver<'a> {
    transcripts: [&'a Transcript; 2],
    /// The first reference's state at the end of each step.
    states: &'a [ClusterState],
    names: SteadyNames,
    plans: HashMap<Plan, Priority>,
}

/// Where a plan stands in the order. One plan of each class comes first, and then the rest, each by priority. Within a
/// priority the kinds take turns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) is_repeat: bool,
    pub(crate) priority: Priority,
    pub(crate) turn: usize,
}

/// The plans of every kind, in their order. `seed` orders those that are equally promising.
pub(crate) fn derive_all(learnt: &Learnt, seed: u64) -> Vec<(Place, Plan)> {
    // After step 1, the objects have been created afresh anyway.
    let steps = (2..learnt.declared.len()).filter(|step| !learnt.declared[*step].is_empty());
    let afresh = steps.enumerate().map(|(turn, step)| {
        let is_repeat = learnt.declared[2..step].contains(&learnt.declared[step]);
        (Place { is_repeat, priority: Priority::High, turn }, Plan::new(PlanKind::Path, step))
    });
    let mut plans = derive(learnt.transcripts.each_ref(), &learnt.reference[0].states, seed);
    plans.extend(afresh);
    plans.sort_by_key(|(place, plan)| (*place, plan.kind));
    plans.into_iter().map(|(place, plan)| (place, plan.in_workload(&learnt.workload))).collect()
}

/// The plans that disturb COMMAND.
pub(super) fn derive(
    transcripts: [&Transcript; 2],
    states: &[ClusterState],
    seed: u64,
) -> Vec<(Place, Plan)> {
    let mut deriver =
        Deriver { transcripts, states, names: SteadyNames::of(transcripts), plans: HashMap::new() };
    for step in 0..states.len() {
        for write in deriver.writes(step) {
            deriver.at_write(&write);
            deriver.stale_before(&write);
            deriver.lag_behind(&write);
        }
        if step > 0 {
            deriver.stale_after(step - 1);
            deriver.late_and_lost_events(step);
        }
    }
    let mut plans = Vec::from_iter(deriver.plans);
    plans.sort_by_cached_key(|(plan, priority)| (*priority, plan.digest(seed)));
    let mut classes = HashSet::new();
    let mut turns = BTreeMap::new();
    Vec::from_iter(plans.into_iter().map(|(plan, priority)| {
        let is_repeat = !classes.insert(class_of(&plan));
        let turn = *turns.entry((is_repeat, priority, plan.kind)).and_modify(|turn| *turn += 1).or_insert(0);
        (Place { is_repeat, priority, turn }, plan)
    }))
}

/// What alike plans share. Those at a write differ only in the object, and in how often it has been written.
fn class_of(plan: &Plan) -> Plan {
    let write =
        plan.write.clone().map(|write| WriteId { name: None, namespace: String::new(), nth: 1, ..write });
    Plan { write, code: None, ..plan.clone() }
}

impl<'a> Deriver<'a> {
    fn add(&mut self, priority: Priority, plan: Plan) {
        let known = self.plans.entry(plan).or_insert(priority);
        *known = priority.min(*known);
    }

    fn last_step(&self) -> usize {
        self.states.len() - 1
    }

    fn writes(&self, step: usize) -> Vec<Write<'a>> {
        let [first, second] = self.transcripts;
        let mut numbers = HashMap::new();
        let entries = first.in_step(step);
        let found = entries.iter().enumerate().filter_map(|(index, entry)| {
            let id = self.names.id_of(entry)?;
            let (fitting, in_both) = numbers.entry(id.clone()).or_insert_with(|| {
                let fitting = Vec::from_iter(first.fitting(step, &id).map(std::ptr::from_ref));
                let in_both = fitting.len().min(second.fitting(step, &id).count());
                (fitting, in_both)
            });
            let nth = 1 + fitting.binary_search(&std::ptr::from_ref(entry)).ok()?;
            if nth > *in_both || (nth > MAX_REPEATS && nth < *in_both) {
                return None;
            }
            let is_close = |other: &&TranscriptEntry| other.at.abs_diff(entry.at) < CLOSE;
            let is_other_write =
                |other: &&TranscriptEntry| other.verb().is_some() && other.object != entry.object;
            Some(Write {
                id: WriteId { nth, ..id },
                entry,
                previous: entries[..index].iter().rev().take_while(is_close).find(is_other_write),
                next: entries[index..].iter().take_while(is_close).find(is_other_write),
                prompt: entries[..index].iter().rfind(|other| first.is_news(other)),
            })
        });
        found.collect()
    }

    fn events(&self, step: usize) -> impl Iterator<Item = &'a TranscriptEntry> + use<'a> {
        self.transcripts[0].in_step(step).iter().filter(|entry| entry.is_event())
    }

    fn resources_with_events(&self, step: usize) -> BTreeSet<&'a str> {
        self.events(step).map(|event| event.object.resource.as_str()).collect()
    }

    /// The resource through which the controller first learnt of a step.
    fn trigger(&self, step: usize) -> Option<&'a str> {
        self.events(step)
            .find(|event| self.transcripts[0].is_news(event))
            .filter(|_| step > 0)
            .map(|event| event.object.resource.as_str())
    }

    fn has_writes(&self, step: usize) -> bool {
        self.transcripts[0].in_step(step).iter().any(|entry| entry.verb().is_some())
    }

    fn has_deletion(&self, step: usize) -> bool {
        let entries = self.transcripts[0].in_step(step);
        entries.iter().any(|entry| entry.is_deletion() || entry.change == Change::Event(EventType::Deleted))
    }

    /// Adds the `crash`, `lost-answer` and `failed-write` plans for one write.
    fn at_write(&mut self, Write { id, entry, previous, next, .. }: &Write<'_>) {
        let plan = |kind| Plan { write: Some(id.clone()), ..Plan::new(kind, entry.step) };
        let is_own_work = id.subresource.is_empty();
        let makes_random_name = id.verb == Verb::Create && id.name.is_none();
        let is_critical = entry.is_deletion() || makes_random_name;
        // A controller often takes the first of two objects as the sign that it has made both.
        let is_create = |other: &TranscriptEntry| other.verb() == Some(Verb::Create);
        let [follows_create, precedes_create] =
            [previous, next].map(|other| is_create(entry) && other.is_some_and(is_create));
        let is_middle = is_own_work || self.has_deletion(entry.step);
        let precedes_work = next.is_some_and(|next| next.object.subresource.is_empty());
        self.add(
            Priority::of(
                is_critical || precedes_create || next.is_some_and(TranscriptEntry::is_deletion),
                (is_middle && next.is_some()) || precedes_work,
            ),
            plan(PlanKind::Crash),
        );
        self.add(
            Priority::of(is_critical || precedes_create, id.verb == Verb::Create),
            plan(PlanKind::LostAnswer),
        );
        let failure = plan(PlanKind::FailedWrite);
        let code = Some(if failure.digest(0).is_multiple_of(2) { 500 } else { 503 });
        self.add(
            Priority::of(
                entry.is_deletion() || follows_create || previous.is_some_and(TranscriptEntry::is_deletion),
                is_middle,
            ),
            Plan { code, ..failure },
        );
    }

    /// Only a list at resourceVersion 0 can be stale. `resource` is `None` for all.
    fn add_stale(&mut self, priority: Priority, plan: &Plan, resource: Option<&str>) {
        let listed = &self.transcripts[0].listed_at_any_version;
        if resource.map_or(!listed.is_empty(), |resource| listed.contains(resource)) {
            let resource = resource.filter(|_| listed.len() > 1).map(String::from);
            self.add(priority, Plan { resource, ..plan.clone() });
        }
    }

    /// Adds `stale` plans that go back to just before a write, so that the controller repeats it. A repeat does harm
    /// only once the write has been undone, and only without a precondition, which would make the server refuse it.
    fn stale_before(&mut self, Write { id, entry, prompt, .. }: &Write<'_>) {
        let Change::Write { has_precondition: false, .. } = entry.change else { return };
        let step = entry.step;
        let key = Key::of_target(&entry.object);
        let first_step = |is_undone: &dyn Fn(&ClusterState) -> bool| {
            (step..self.states.len()).find(|step| is_undone(&self.states[*step]))
        };
        let (until, priority) = match (id.verb, id.name.is_some()) {
            (Verb::Delete, true) => (first_step(&|state| state.contains_key(&key)), Priority::High),
            (Verb::Delete | Verb::DeleteCollection, _) => {
                (Some(self.last_step().min(step + 1)), Priority::Middle)
            }
            (Verb::Create, true) => (first_step(&|state| !state.contains_key(&key)), Priority::Middle),
            (Verb::Create, false) => (Some(step), Priority::Middle),
            _ => (first_step(&|state| state.get(&key) != self.states[step].get(&key)), Priority::Low),
        };
        let plan = Plan { write: Some(id.clone()), until, ..Plan::new(PlanKind::Stale, step) };
        if until.is_some() {
            self.add_stale(priority, &plan, None);
            self.trigger(step).inspect(|resource| self.add_stale(priority, &plan, Some(resource)));
            prompt.inspect(|event| self.add_stale(Priority::Low, &plan, Some(&event.object.resource)));
        }
    }

    /// Adds `stale` plans that show the state at the end of `step` to a controller restarted after the next step.
    fn stale_after(&mut self, step: usize) {
        let until = step + 1;
        if !self.has_writes(until) {
            return;
        }
        let plan = Plan { until: Some(until), ..Plan::new(PlanKind::Stale, step) };
        let is_near_deletion = self.has_deletion(step) || self.has_deletion(until);
        self.add_stale(Priority::Low, &plan, None);
        for resource in self.resources_with_events(until) {
            let is_trigger = self.trigger(until) == Some(resource);
            self.add_stale(Priority::of(is_trigger && is_near_deletion, is_trigger), &plan, Some(resource));
        }
    }

    /// Adds `lag` plans that delay the event of the controller's own write, which matters most if its next write is to
    /// another resource.
    fn lag_behind(&mut self, Write { id, entry, next, .. }: &Write<'_>) {
        let step = entry.step;
        let resource = id.resource.as_str();
        let precedes_other = next.is_some_and(|next| next.object.resource != resource);
        if (id.nth > 1 && !precedes_other) || !self.resources_with_events(step).contains(resource) {
            return;
        }
        let plan = Plan {
            write: Some(id.clone()),
            resource: Some(resource.into()),
            ..Plan::new(PlanKind::Lag, step)
        };
        let makes_random_name = id.verb == Verb::Create && id.name.is_none();
        let priority =
            Priority::of(makes_random_name || entry.is_deletion(), precedes_other && id.verb != Verb::Create);
        self.add(priority, plan.clone());
        // A lag that lasts through the next step tests something only if another resource triggers that step.
        if step < self.last_step()
            && self.trigger(step + 1).is_some_and(|next| next != resource)
            && self.has_writes(step + 1)
        {
            self.add(priority, Plan { until: Some(step + 1), ..plan });
        }
    }

    fn late_and_lost_events(&mut self, step: usize) {
        let resources = self.resources_with_events(step);
        if resources.is_empty() {
            return;
        }
        for until in step..=self.last_step().min(step + 1) {
            if !self.has_writes(step) && !self.has_writes(until) {
                continue;
            }
            let is_longer = until > step;
            let has_deletion = self.has_deletion(step) || self.has_deletion(until);
            let plan = |kind| Plan { until: is_longer.then_some(until), ..Plan::new(kind, step) };
            self.add(Priority::of(is_longer || has_deletion, true), plan(PlanKind::Missed));
            // Delaying the resource that triggers step `until` would only make the controller start late.
            for resource in
                resources.iter().filter(|resource| self.trigger(until) != Some(resource)).collect::<Vec<_>>()
            {
                let priority = Priority::of(self.trigger(step) == Some(resource), has_deletion || !is_longer);
                self.add(priority, Plan { resource: Some(resource.to_string()), ..plan(PlanKind::Lag) });
            }
        }
    }
}
