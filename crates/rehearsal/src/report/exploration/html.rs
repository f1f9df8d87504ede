//! The HTML report of an exploration. Each finding has its story, and its transcript beside the reference's.

use std::time::Duration;

use maud::{Markup, html};

use super::{Tally, other_plans, reason, replay, result, summary};
use crate::{
    explore::{Cause, Exploration, PlanResult, Unusual},
    layers::intercept::{Change, Transcript, TranscriptEntry},
    report::{
        self, chart, count,
        html::{badge, card, page},
        seconds,
    },
};

/// The most lines that one side shows of one step, apart from the writes that are marked.
const MAX_LINES: usize = 200;
const MAX_PLANS: usize = 2000;

/// `subject` says what was explored, and when.
pub fn html(found: &Exploration, subject: &str) -> String {
    let body = html! {
        header {
            h1 { "shardgate explore " (badge(found.headline())) }
            p.muted { (subject) ". " (summary(found)) "." }
            @for note in found.error.iter().chain(&found.warnings) { p.note { (note) } }
            nav { @for (position, cause) in found.confirmed() { a href={ "#c" (position) } { (heading(cause)) } } }
        }
        main {
            @if let Some(reference) = &found.failed_reference { (report::html::section("reference", reference)) }
            @if let Some(learnt) = found.references.first() {
                @for (position, _) in found.confirmed().chain(found.unsteady()) { (section(found, position)) }
                (plans(found))
                section { h2 { "The reference" @if let Some(name) = &learnt.workload.name { " of " (name) } } (chart::render("reference", &learnt.outcome)) }
            }
        }
    };
    page("explore", found.headline(), &body)
}

fn heading(cause: &Cause) -> Markup {
    html! { (cause.plan.kind) ": " (cause.finding.kind) @if !cause.finding.resource.is_empty() { " on " (cause.finding.resource) } }
}

fn section(found: &Exploration, position: usize) -> Markup {
    let cause = &found.causes[position];
    let learnt = &cause.learnt;
    let workload = &learnt.workload;
    let id = format!("c{position}");
    let trial = &cause.trial;
    let unusual = Unusual::of(&cause.trial, learnt);
    html! {
        section id=(id) {
            h2 { (heading(cause)) @if !cause.is_confirmed { " " span.badge { "unsteady" } } }
            dl.story {
                @for (heading, text) in cause.story.parts() { dt { (heading) } dd { (text) } }
                dt { "Replay" } dd { pre { (replay::commands(found, cause)) } }
                @if let Some(others) = other_plans(found, position) { dt { "The same from" } dd { (others) } }
            }
            div.beside { h3 { "Without faults" } h3 { "Under " (cause.plan.name()) } }
            @for step in 0..=trial.transcript.step().min(workload.steps.len()) {
                details.turn open[step >= cause.plan.step] {
                    summary { (workload.step_title(step)) }
                    div.beside {
                        (lines(&learnt.transcripts[0], step, &unusual.omitted, None))
                        (lines(&trial.transcript, step, &unusual.extra, Some(cause)))
                    }
                }
            }
            p.muted { "Writes are bold, and events are grey. A marked write is one that the other side lacks." }
            @if !trial.output.is_empty() { (output(cause)) }
            (chart::render(&id, &trial.outcome))
            @for (number, finding) in (1..).zip(&trial.outcome.findings) { (card(&id, number, finding, &trial.outcome)) }
        }
    }
}

/// The events and writes of one step. `cause` is given for the disturbed run, to show where its moment fell.
fn lines(transcript: &Transcript, step: usize, marked: &[&TranscriptEntry], cause: Option<&Cause>) -> Markup {
    let entries = transcript.in_step(step);
    let moment = cause.filter(|cause| cause.trial.moment_step == step).map(|cause| cause.trial.moment);
    let (before, after) =
        entries.split_at(entries.partition_point(|entry| moment.is_none_or(|at| entry.at <= at)));
    let is_marked =
        |entry: &TranscriptEntry| marked.iter().take(MAX_LINES).any(|other| std::ptr::eq(*other, entry));
    let is_routine = |entry: &&TranscriptEntry| is_routine_conflict(transcript, entry, cause);
    let conflicts = Vec::from_iter(entries.iter().filter(is_routine));
    let line = |entry: &TranscriptEntry| {
        let fields = entry.version.and_then(|version| transcript.changed_fields.get(&version));
        html! {
            li.muted[entry.is_event()].written[entry.verb().is_some()].marked[is_marked(entry)].denied[matches!(entry.change, Change::Refused { .. })] {
                time { (format!("{:.2} s", seconds(entry.at))) } (entry)
                @if let Some(fields) = fields { " " code.fields { (fields) } }
            }
        }
    };
    let list = |entries: &[TranscriptEntry]| {
        let entries = Vec::from_iter(entries.iter().filter(|entry| !is_routine(entry)));
        html! {
            @for (index, entry) in entries.iter().enumerate() { @if index < MAX_LINES || is_marked(entry) { (line(entry)) } }
            @if entries.len() > MAX_LINES { li.muted { "This part has " (entries.len()) " lines; the first " (MAX_LINES) " are shown." } }
        }
    };
    html! {
        ol {
            (list(before))
            @if let (Some(cause), Some(_)) = (cause, moment) { li.note { (cause.story.moment) } }
            (list(after))
            @if !conflicts.is_empty() {
                li.muted { details {
                    summary { (count(conflicts.len() as u64, "routine conflict")) " (409)" }
                    ol { @for entry in conflicts.iter().take(MAX_LINES) { (line(entry)) } }
                } }
            }
        }
    }
}

/// Any controller with a cache meets conflicts. One matters only if it came after the moment, and the write was never made.
fn is_routine_conflict(transcript: &Transcript, entry: &TranscriptEntry, cause: Option<&Cause>) -> bool {
    let is_made_later = || {
        let mut later = transcript.in_step(entry.step).iter().filter(|other| other.at > entry.at);
        later.any(|other| other.verb().is_some() && other.object == entry.object)
    };
    matches!(entry.change, Change::Refused { code: 409, .. })
        && (cause.is_none_or(|cause| entry.at < cause.trial.moment) || is_made_later())
}

fn output(cause: &Cause) -> Markup {
    let lines = &cause.trial.output;
    let (before, after) = lines.split_at(lines.partition_point(|(at, _)| *at <= cause.trial.moment));
    let list = |lines: &[(Duration, String)]| {
        html! { @for (at, line) in lines { li { time { (format!("{:.2} s", seconds(*at))) } code { (line) } } } }
    };
    html! {
        details.turn {
            summary { "COMMAND's output around the moment" }
            ol.output { (list(before)) li.note { (cause.story.moment) } (list(after)) }
        }
    }
}

fn plans(found: &Exploration) -> Markup {
    let started = Vec::from_iter(found.plans.iter().filter(|tried| tried.result != PlanResult::NotStarted));
    html! {
        section {
            h2 { "Plans" }
            table.tally {
                thead { tr { @for heading in Tally::HEADINGS { th { (heading) } } } }
                tbody {
                    @for tally in Tally::of_each_kind(found) {
                        tr { td { (tally.kind) } @for number in tally.numbers() { td { (number) } } }
                    }
                }
            }
            details {
                summary { "Each plan that was started" }
                table.differences { tbody {
                    @for tried in started.iter().take(MAX_PLANS) {
                        tr {
                            td { code { (tried.plan.name()) } }
                            td { (tried.description()) }
                            td {
                                @if let PlanResult::Found(cause) = tried.result { a href={ "#c" (cause) } { (result(found, tried)) } }
                                @else { (result(found, tried)) @if let Some(reason) = reason(tried) { ": " (reason) } }
                            }
                        }
                    }
                } }
            }
        }
    }
}
