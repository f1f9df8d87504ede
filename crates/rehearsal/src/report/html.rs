//! The HTML report: one file, with no script and nothing to fetch. maud escapes every string.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{SHOWN_OF_A_KIND, answer, by_kind, chart, count, request, seconds, the_rest};
use crate::{Outcome, Verdict, judge::Finding};

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// `subject` says what was tested, and where.
pub fn render(outcomes: &[Outcome], subject: &str) -> String {
    let verdict = Verdict::of_all(outcomes);
    let body = html! {
        header {
            h1 { "shardgate test " (badge(verdict.as_str())) }
            p.muted { (subject) }
            @if outcomes.len() > 1 {
                nav {
                    @for (number, outcome) in outcomes.iter().enumerate() {
                        a href={ "#s" (number) } { (outcome.scenario) " " (badge(outcome.headline())) }
                    }
                }
            }
        }
        main { @for (number, outcome) in outcomes.iter().enumerate() { (section(&format!("s{number}"), outcome)) } }
    };
    page("test", verdict.as_str(), &body)
}

pub(super) fn page(command: &str, verdict: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "shardgate " (command) ": " (verdict) }
                style { (PreEscaped(include_str!("report.css"))) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

pub(super) fn badge(verdict: &str) -> Markup {
    html! { span class={ "badge " (verdict.replace(' ', "-")) } { (verdict) } }
}

pub(super) fn section(id: &str, outcome: &Outcome) -> Markup {
    html! {
        section id=(id) {
            h2 { (outcome.scenario) " " (badge(outcome.headline())) }
            p.muted {
                (outcome.description) " "
                (format!("{:.0} s, {}.", outcome.duration.as_secs_f64(), count(outcome.requests, "request")))
            }
            @for note in outcome.error.iter().chain(&outcome.skipped).chain(&outcome.warnings) { p.note { (note) } }
            @if !outcome.duration.is_zero() { (chart::render(id, outcome)) }
            @for same in by_kind(&outcome.findings) {
                @let (shown, rest) = same.split_at(same.len().min(SHOWN_OF_A_KIND));
                @for (number, finding) in shown { (card(id, *number, finding, outcome)) }
                @if !rest.is_empty() {
                    details {
                        summary { code { (rest[0].1.kind) } ": " (the_rest(rest)) }
                        @for (number, finding) in rest { (card(id, *number, finding, outcome)) }
                    }
                }
            }
        }
    }
}

pub(super) fn card(section: &str, number: usize, finding: &Finding, outcome: &Outcome) -> Markup {
    html! {
        article.finding.allowed[outcome.allows(finding)] id={ (section) "-f" (number) } {
            h3 {
                a.number href={ "#" (section) "-p" (number) } title="Show it on the timeline" { (number) }
                " " code { (finding.kind) }
                @if !finding.resource.is_empty() { " on " (finding.resource) }
                @if outcome.allows(finding) { span.muted { " (allowed)" } }
            }
            p { (finding.message) }
            p.advice { (finding.advice) }
            @if !finding.differences.is_empty() {
                div.scroll { table.differences {
                    thead { tr { th { "Object" } th { "Field" } th { "Without faults" } th { "In this run" } } }
                    tbody {
                        @for difference in &finding.differences {
                            tr {
                                td { (difference.object) }
                                td { code { (difference.path) } }
                                @for value in [&difference.expected, &difference.found] {
                                    td { @if let Some(value) = value { code { (value) } } @else { span.muted { "absent" } } }
                                }
                            }
                        }
                    }
                } }
            }
            @if !finding.evidence.is_empty() {
                div.scroll { table {
                    thead { tr { th { "At" } th { "Request" } th { "Answer" } th { "User-Agent" } } }
                    tbody {
                        @for exchange in &finding.evidence {
                            tr {
                                td { a href={ "#" (section) "-r" (exchange.id) } { (format!("{:.3} s", seconds(exchange.began))) } }
                                td { (request(exchange)) }
                                td { (answer(exchange)) }
                                td.muted { (exchange.target.user_agent) }
                            }
                        }
                    }
                } }
            }
        }
    }
}
