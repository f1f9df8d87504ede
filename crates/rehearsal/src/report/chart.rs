//! The timeline: a lane for each resource, watches as bars, other requests as marks, and bands behind them.

use std::{collections::BTreeMap, time::Duration};

use maud::{Markup, html};
use wire::Verb;

use super::{answer, request, seconds};
use crate::{
    Outcome,
    layers::record::{End, Exchange},
    timeline::{Band, BandKind},
};

const MAX_LANES: usize = 300;
/// With more lanes than this, only those with findings or writes stay open. The others are folded into groups.
const MAX_OPEN_LANES: usize = 12;
/// Concurrent watches beyond this many share the last row.
const MAX_ROWS: usize = 16;
const ZOOMS: [u32; 4] = [1, 4, 16, 64];
const OUTSIDE: &str = "discovery, other paths";
/// The leading space sorts this group first.
const MORE_WITH_FINDINGS: &str = " more with findings";
const OVERFLOW: &str = "other resources";

/// The CSS class of each colour, and its meaning.
const LEGEND: [(&str, &str); 6] = [
    ("ok", "served"),
    ("expired", "410"),
    ("throttled", "429"),
    ("refused", "other 4xx"),
    ("broken", "5xx, or broken"),
    ("silent", "no answer"),
];

fn colour(code: u16) -> &'static str {
    match code {
        0 => "silent",
        410 => "expired",
        429 => "throttled",
        400..500 => "refused",
        500.. => "broken",
        _ => "ok",
    }
}

type Lanes<'a> = BTreeMap<&'a str, Vec<&'a Exchange>>;

struct Chart<'a> {
    /// The HTML id of the scenario's section, which prefixes every anchor.
    id: &'a str,
    outcome: &'a Outcome,
}

pub(super) fn render(id: &str, outcome: &Outcome) -> Markup {
    let chart = Chart { id, outcome };
    let lanes = chart.lanes();
    let (open, folded) = chart.arrange(&lanes);
    let drawn = lanes.values().map(Vec::len).sum::<usize>() as u64;
    let shades = outcome
        .timeline
        .bands
        .iter()
        .filter(|band| matches!(band.kind, BandKind::Fault | BandKind::Migration));
    html! {
        figure.chart {
            figcaption {
                span.legend { @for (class, meaning) in LEGEND { span { i class=(class) {} (meaning) } } }
                span.zoom {
                    "Zoom"
                    @for zoom in ZOOMS {
                        label { input type="radio" name={ (id) "-zoom" } value=(zoom) checked[zoom == 1]; (zoom) "×" }
                    }
                }
            }
            div.scroll { div.canvas {
                div.shades { @for band in shades { div class={ "shade " (class_of(band.kind)) } style=(chart.span(band.from, band.to)) {} } }
                (lane("", 1, chart.axis()))
                @if let Some(at) = outcome.timeline.moment {
                    div.shades { div.moment style=(chart.point(at)) {} }
                    (lane("the plan's moment", 2, html! { span.at-moment style=(chart.point(at)) { (format!("{:.2} s", seconds(at))) } }))
                }
                (chart.bands("steps", &[BandKind::Step]))
                (chart.bands("workload", &[BandKind::Work]))
                (chart.bands("faults, migrations", &[BandKind::Fault, BandKind::Migration]))
                (chart.bands("COMMAND", &[BandKind::Process]))
                (chart.pins())
                @for name in open { (chart.resource(name, &lanes[name])) }
                @for (group, names) in folded {
                    details.group {
                        summary { (chart.summary(group, &names, &lanes)) }
                        @for name in names { (chart.resource(name, &lanes[name])) }
                    }
                }
            } }
            p.muted {
                "Bars are watches, and marks are other requests. Point at one for its details."
                @if drawn < outcome.requests { " " (drawn) " of " (outcome.requests) " requests are drawn; each stands for those like it at about the same time." }
            }
        }
    }
}

fn class_of(kind: BandKind) -> &'static str {
    match kind {
        BandKind::Step => "step",
        BandKind::Work => "work",
        BandKind::Fault => "fault",
        BandKind::Migration => "migration",
        BandKind::Process => "process",
    }
}

fn lane(name: &str, rows: usize, content: Markup) -> Markup {
    html! { div.lane style={ "--rows:" (rows) } { div.name title=(name) { (name) } div.track { (content) } } }
}

/// Gives each span the first row that is free when it begins.
#[derive(Default)]
struct Rows(Vec<Duration>);

impl Rows {
    fn place(&mut self, from: Duration, to: Duration) -> usize {
        let row = self
            .0
            .iter()
            .position(|busy_until| *busy_until <= from)
            .unwrap_or(self.0.len())
            .min(MAX_ROWS - 1);
        self.0.resize(self.0.len().max(row + 1), Duration::ZERO);
        self.0[row] = self.0[row].max(to);
        row
    }
}

impl<'a> Chart<'a> {
    /// Groups the exchanges into lanes by resource. A finding's evidence is always included, so that its links have a
    /// target.
    fn lanes(&self) -> Lanes<'a> {
        let evidence = self.outcome.findings.iter().flat_map(|finding| &finding.evidence);
        let all: BTreeMap<_, _> =
            evidence.chain(&self.outcome.timeline.exchanges).map(|e| (e.id, e)).collect();
        let mut lanes: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        for exchange in all.into_values() {
            let name = match exchange.target.resource.as_str() {
                "" => OUTSIDE,
                name if lanes.len() < MAX_LANES || lanes.contains_key(name) => name,
                _ => OVERFLOW,
            };
            lanes.entry(name).or_default().push(exchange);
        }
        lanes
    }

    /// Returns the open lanes, with findings first and writes next, and the folded lanes by API group.
    fn arrange(&self, lanes: &Lanes<'a>) -> (Vec<&'a str>, BTreeMap<&'a str, Vec<&'a str>>) {
        let first_finding =
            |name: &str| self.outcome.findings.iter().position(|finding| finding.resource == name);
        let has_finding = |name: &str| first_finding(name).is_some();
        let is_written = |name: &str| lanes[name].iter().any(|exchange| exchange.is_work());
        let mut open = Vec::from_iter(lanes.keys().copied());
        open.sort_by_cached_key(|name| (first_finding(name).unwrap_or(usize::MAX), !is_written(name)));
        let mut folded: BTreeMap<_, Vec<_>> = BTreeMap::new();
        if open.len() > MAX_OPEN_LANES {
            let notable =
                open.iter().take(MAX_OPEN_LANES).take_while(|name| has_finding(name) || is_written(name));
            for name in open.split_off(notable.count()) {
                let group = name
                    .split_once('.')
                    .map_or(if name.contains(' ') { "other" } else { "core" }, |(_, group)| group);
                folded
                    .entry(if has_finding(name) { MORE_WITH_FINDINGS } else { group })
                    .or_default()
                    .push(name);
            }
        }
        (open, folded)
    }

    /// The lane that stands for a folded group. It marks only the requests that failed.
    fn summary(&self, group: &str, names: &[&str], lanes: &Lanes<'a>) -> Markup {
        let failures = names.iter().flat_map(|name| &lanes[name]).filter_map(|exchange| exchange.failure());
        let marks = BTreeMap::from_iter(
            failures.map(|(at, code)| ((colour(code), (self.share(at) * 5.0) as u32), at)),
        );
        let content = html! { @for ((class, _), at) in marks { div.mark.(class) style=(self.point(at)) {} } };
        lane(&format!("{} ({})", group.trim(), names.len()), 2, content)
    }

    fn share(&self, time: Duration) -> f64 {
        100.0 * time.div_duration_f64(self.outcome.duration).min(1.0)
    }

    fn point(&self, at: Duration) -> String {
        format!("left:{:.4}%;", self.share(at))
    }

    fn span(&self, from: Duration, to: Option<Duration>) -> String {
        format!(
            "{}width:{:.4}%;",
            self.point(from),
            self.share(to.unwrap_or(self.outcome.duration).saturating_sub(from))
        )
    }

    /// The time axis. Only every fifth tick is labelled until the chart is zoomed.
    fn axis(&self) -> Markup {
        let total = self.outcome.duration.as_millis() as u64;
        let mut steps = (1..12).flat_map(|power| [1, 2, 4].map(|factor| factor * 10u64.pow(power)));
        let step = steps.find(|step| total / step <= 60).unwrap_or(total);
        html! {
            @for tick in 0..total * 97 / 100 / step + 1 {
                @let at = Duration::from_millis(tick * step);
                span.tick.minor[tick % 5 != 0] style=(self.point(at)) { (seconds(at)) " s" }
            }
        }
    }

    fn bands(&self, name: &str, kinds: &[BandKind]) -> Markup {
        let mut rows = Rows::default();
        let bands = self.outcome.timeline.bands.iter().filter(|band| kinds.contains(&band.kind));
        let placed: Vec<(&Band, usize)> =
            bands.map(|b| (b, rows.place(b.from, b.to.unwrap_or(Duration::MAX)))).collect();
        let content = html! {
            @for (band, row) in &placed {
                div class={ "band " (class_of(band.kind)) } title=(band.detail)
                    style={ (self.span(band.from, band.to)) "--row:" (2 * row) } { (band.label) }
            }
        };
        html! { @if !placed.is_empty() { (lane(name, 2 * rows.0.len(), content)) } }
    }

    fn pins(&self) -> Markup {
        let mut rows = Rows::default();
        let room = self.outcome.duration / 40;
        let content = html! {
            @for (finding, number) in self.outcome.findings.iter().zip(1..) {
                a.number.pin.allowed[self.outcome.allows(finding)] id={ (self.id) "-p" (number) } href={ "#" (self.id) "-f" (number) }
                    title={ (finding.kind) " " (finding.resource) }
                    style={ (self.point(finding.at)) "--row:" (2 * rows.place(finding.at, finding.at + room)) } { (number) }
            }
        };
        html! { @if !rows.0.is_empty() { (lane("findings", 2 * rows.0.len(), content)) } }
    }

    /// One resource's lane: marks for ordinary requests in the first two rows, and bars for watches below them.
    fn resource(&self, name: &str, exchanges: &[&Exchange]) -> Markup {
        let mut rows = Rows::default();
        let findings = &self.outcome.findings;
        let content = html! {
            @for exchange in exchanges {
                @let id = format!("{}-r{}", self.id, exchange.id);
                @let title = format!("{:.3} s  {}\n{}\n{}", seconds(exchange.began), request(exchange), answer(exchange), exchange.target.user_agent);
                @let is_evidence = findings.iter().flat_map(|finding| &finding.evidence).any(|e| e.id == exchange.id);
                @let code = if exchange.ended_as(End::Broken) && exchange.is_accepted() { 500 } else { exchange.code().unwrap_or(0) };
                @if exchange.verb == Verb::Watch && exchange.is_accepted() {
                    @let row = 2 + rows.place(exchange.began, exchange.ended().unwrap_or(Duration::MAX));
                    div.bar.ok.evidence[is_evidence] id=(id) title=(title) style={ (self.span(exchange.began, exchange.ended())) "--row:" (row) } {}
                    // Overlay the part of the watch from its failure to its end.
                    @if let Some((at, code)) = exchange.error.or(exchange.ended().filter(|_| code == 500).map(|at| (at, code))) {
                        div.bar.(colour(code)) title=(title) style={ (self.span(at, exchange.ended())) "--row:" (row) } {}
                    }
                } @else {
                    @let is_hung = code == 0;
                    div.mark.(colour(code)).evidence[is_evidence] id=(id) title=(title)
                        style=(if is_hung { self.span(exchange.began, exchange.ended()) } else { self.point(exchange.began) }) {}
                }
            }
        };
        lane(name, 2 + rows.0.len(), content)
    }
}
