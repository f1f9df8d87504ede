//! Explains in a few sentences what happened in a run that has a finding.

use std::collections::HashMap;

use serde::Serialize;

use super::Symptoms;
use crate::{
    Plan, PlanKind,
    layers::intercept::{Change, TranscriptEntry},
    plan::SteadyNames,
    player::{Learnt, Trial},
    timeline::BandKind,
};

/// The most events, writes or findings that one sentence names.
const MAX_NAMED: usize = 4;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Story {
    pub(crate) moment: String,
    saw: String,
    did: String,
    end: String,
    in_production: &'static str,
}

/// How the writes of a run differ from the reference's, in the steps from the plan's moment on.
pub(crate) struct Unusual<'a> {
    /// The run's writes in excess of how often either reference run made the same write.
    pub(crate) extra: Vec<&'a TranscriptEntry>,
    /// For each kind of write that both references made more often than the run, the first that the run lacks.
    pub(crate) omitted: Vec<&'a TranscriptEntry>,
}

impl<'a> Unusual<'a> {
    pub(crate) fn of(trial: &'a Trial, learnt: &'a Learnt) -> Self {
        let [first, second] = &learnt.transcripts;
        let run = &trial.transcript;
        let names = SteadyNames::of([first, second]);
        let from = trial.moment_step;
        let [first, second, run] = [first, second, run].map(|transcript| {
            let entries = transcript.entries.iter().filter(|entry| (from..=run.step()).contains(&entry.step));
            let mut writes: HashMap<_, Vec<_>> = HashMap::new();
            entries
                .filter_map(|entry| Some((names.id_of(entry)?, entry)))
                .for_each(|(id, entry)| writes.entry(id).or_default().push(entry));
            writes
        });
        let mut extra = Vec::from_iter(run.iter().flat_map(|(id, writes)| {
            let usual = [&first, &second].map(|reference| reference.get(id).map_or(0, Vec::len));
            writes.iter().skip(usual[0].max(usual[1])).filter(|write| write.at >= trial.moment).copied()
        }));
        let mut omitted = Vec::from_iter(first.iter().filter_map(|(id, writes)| {
            let made = run.get(id).map_or(0, Vec::len);
            writes.get(made).filter(|_| second.get(id).is_some_and(|also| also.len() > made)).copied()
        }));
        extra.sort_by_key(|write| write.at);
        omitted.sort_by_key(|write| write.at);
        Self { extra, omitted }
    }
}

impl Story {
    pub(super) fn of(plan: &Plan, trial: &Trial, symptoms: &Symptoms, learnt: &Learnt) -> Self {
        let findings = symptoms.findings(trial);
        let others = some_of(findings[1..].iter().map(|finding| &finding.resource), ", ");
        let others = others.map(|resources| format!(" It also shows in {resources}.")).unwrap_or_default();
        Self {
            moment: plan.describe(&learnt.workload),
            saw: saw(plan, trial, learnt),
            did: if plan.kind == PlanKind::Path { did_at_change(plan, learnt) } else { did(trial, learnt) },
            end: format!("{}.{others}", findings[0].message),
            in_production: plan.kind.in_production(),
        }
    }

    pub(crate) fn parts(&self) -> [(&'static str, &str); 5] {
        [
            ("Moment", &self.moment),
            ("It saw", &self.saw),
            ("It did", &self.did),
            ("The end", &self.end),
            ("In production", self.in_production),
        ]
    }
}

/// The first few distinct items, and how many more there are. `None` if there are none.
fn some_of(items: impl Iterator<Item = impl ToString>, separator: &str) -> Option<String> {
    let mut seen = std::collections::HashSet::new();
    let all = Vec::from_iter(items.map(|item| item.to_string()).filter(|item| seen.insert(item.clone())));
    let (named, rest) = all.split_at(all.len().min(MAX_NAMED));
    let more = if rest.is_empty() { String::new() } else { format!("{separator}and {} more", rest.len()) };
    (!named.is_empty()).then(|| named.join(separator) + &more)
}

fn saw(plan: &Plan, trial: &Trial, learnt: &Learnt) -> String {
    let transcript = &trial.transcript;
    let is_affected = |event: &&TranscriptEntry| {
        event.is_event() && plan.resource.as_ref().is_none_or(|only| event.object.resource == only)
    };
    let since_moment = || transcript.entries.iter().filter(|entry| entry.at >= trial.moment);
    let prompt = || {
        let last = transcript
            .in_step(plan.step)
            .iter()
            .rfind(|entry| transcript.is_news(entry) && entry.at < trial.moment);
        last.map(|event| format!("The last news that it had was {event}. ")).unwrap_or_default()
    };
    let events = |events: &mut dyn Iterator<Item = &TranscriptEntry>| {
        some_of(events, ", ").unwrap_or("nothing".into())
    };
    match plan.kind {
        PlanKind::Crash => {
            format!("{}After the restart, it saw that write done, and none that was to follow.", prompt())
        }
        PlanKind::LostAnswer => format!("{}It saw an error, though the write had been made.", prompt()),
        PlanKind::FailedWrite => format!("{}It saw an error, and nothing had changed.", prompt()),
        PlanKind::Stale => {
            let old = plan.write.as_ref().and_then(|write| transcript.find(plan.step, write));
            let is_later = |entry: &&TranscriptEntry| {
                old.map_or(entry.step > plan.step, |old| entry.at >= old.at) && entry.at < trial.moment
            };
            let undone = events(&mut transcript.entries.iter().filter(is_later).filter(is_affected));
            let refusal = match transcript.has_refused_streaming_list {
                true => {
                    "Its streaming list was refused, as by a server that has none, so it listed from the server's cache. "
                }
                false => "",
            };
            format!("{refusal}At first it saw a state from before these events: {undone}.")
        }
        PlanKind::Lag => {
            let hold = trial.outcome.timeline.bands.iter().find(|band| band.kind == BandKind::Fault);
            let is_meanwhile =
                |entry: &&TranscriptEntry| hold.and_then(|band| band.to).is_none_or(|end| entry.at < end);
            let others = events(
                &mut since_moment()
                    .filter(|entry| entry.is_event() && !is_affected(entry))
                    .filter(is_meanwhile),
            );
            format!(
                "First it saw {others}. Only then came {}.",
                events(&mut since_moment().filter(is_affected))
            )
        }
        PlanKind::Missed => {
            let reference = &learnt.transcripts[0];
            let lost = (plan.step..=plan.until())
                .filter_map(|step| reference.in_step(step).iter().find(|entry| reference.is_news(entry)));
            format!("It saw only a list of the later state, and never {}.", events(&mut { lost }))
        }
        PlanKind::Path => {
            "It saw the same spec in two runs: in one after the steps' changes, and in one from the start."
                .into()
        }
    }
}

fn did_at_change(plan: &Plan, learnt: &Learnt) -> String {
    let writes = learnt.transcripts[0].in_step(plan.step).iter().filter(|entry| entry.verb().is_some());
    format!("Its writes for the last change were: {}.", some_of(writes, ", ").unwrap_or("none".into()))
}

fn did(trial: &Trial, learnt: &Learnt) -> String {
    let Unusual { mut extra, mut omitted } = Unusual::of(trial, learnt);
    for writes in [&mut extra, &mut omitted] {
        writes.sort_by_key(|write| !write.object.subresource.is_empty());
    }
    let has_nothing_else = extra.is_empty() && omitted.is_empty();
    let is_refusal = |entry: &&TranscriptEntry| match entry.change {
        Change::Refused { code: 404 | 409, .. } => entry.at > trial.moment && has_nothing_else,
        Change::Refused { .. } => entry.at > trial.moment,
        _ => false,
    };
    let sentences = [
        some_of(extra.iter(), ", ").map(|writes| format!("Beyond its usual writes: {writes}.")),
        some_of(omitted.iter(), ", ").map(|writes| format!("It left out: {writes}.")),
        some_of(trial.transcript.entries.iter().filter(is_refusal), "; ")
            .map(|writes| format!("It tried: {writes}.")),
        trial.outcome.timeline.has_exit().then(|| "COMMAND ended by itself.".into()),
    ];
    let told = Vec::from_iter(sentences.into_iter().flatten());
    if told.is_empty() {
        "It made the usual writes, but with other content or in another order.".into()
    } else {
        told.join(" ")
    }
}
