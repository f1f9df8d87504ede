//! The client matrix: real, unmodified client libraries, taken through moves between real API servers.
//! `scripts/matrix` builds the clients and runs this.

mod cell;
pub(crate) mod client;
mod faults;
mod kcp;
mod lease;
mod relay;
mod replicas;
mod streaming;
mod warnings;

use std::{cell::RefCell, collections::BTreeMap, fmt::Write, slice::Iter};

use cell::{Counter, Outcome, Results, Row, Window};
use client::Library;
use futures_util::future::join_all;

use crate::support::kube::ApiServer;

/// The seconds that a client may take to catch up, on top of its library's own retry delay.
const ALLOWANCE: f64 = 2.0;
const MAX_LIBRARIES_IN_TWO_LANES: usize = 6;

fn rows() -> Vec<Row> {
    let windows = [Window::Short, Window::Long, Window::Paused].into_iter();
    let counters = [Counter::Behind, Counter::Ahead, Counter::Passing];
    let crossed =
        windows.flat_map(|window| counters.map(|counter| Row { window, counter, is_shared: false }));
    let shared = Row { window: Window::Paused, counter: Counter::Passing, is_shared: true };
    crossed
        .chain([shared, Row { window: Window::NoMove, counter: Counter::Behind, is_shared: false }])
        .collect()
}

fn label(row: Row) -> String {
    let window = match row.window {
        Window::Short => "0.2 s",
        Window::Long => "5 s",
        Window::Paused => "paused",
        Window::NoMove => return "no move; the server's own 410".into(),
    };
    format!("{window}, {:?}{}", row.counter, if row.is_shared { ", one credential" } else { "" })
        .to_lowercase()
}

fn cell(outcome: Outcome) -> String {
    match outcome {
        Outcome::Right(seconds) => format!("{seconds:.1}"),
        Outcome::KeepsDeleted(seconds) => format!("{seconds:.1} **D**"),
        Outcome::Stale => "**S**".into(),
        Outcome::Exited => "**X**".into(),
    }
}

fn is_in_time(outcome: Outcome, library: &Library, row: Row) -> bool {
    let limit = library.retry_delay[usize::from(row.window == Window::Long)] + ALLOWANCE;
    match outcome {
        Outcome::Right(seconds) => !library.keeps_deleted && seconds <= limit,
        Outcome::KeepsDeleted(seconds) => library.keeps_deleted && seconds <= limit,
        Outcome::Stale | Outcome::Exited => false,
    }
}

/// Plays waiting rows until none is left. A row sets the servers' etcd revisions, so each lane has servers of its own.
async fn play_lane(
    waiting: &RefCell<Iter<'_, (usize, Row)>>,
    libraries: &[Library],
) -> Vec<(usize, Results)> {
    let (origin, destination) = tokio::join!(ApiServer::start(), ApiServer::start());
    let mut played = Vec::new();
    for &(id, row) in std::iter::from_fn(|| waiting.borrow_mut().next()) {
        played.push((id, cell::play(id, row, libraries, [&origin, &destination]).await));
        println!("played: {}", label(row));
    }
    played
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/matrix"]
async fn with_the_fence_every_client_catches_up() {
    let libraries = Library::chosen();
    let rows = Vec::from_iter(rows().into_iter().enumerate());
    // A row mostly waits. Two can be played at once, unless so many clients start together that they delay the others.
    let lanes = if libraries.len() <= MAX_LIBRARIES_IN_TWO_LANES { 2 } else { 1 };
    let waiting = RefCell::new(rows.iter());
    let played = join_all((0..lanes).map(|_| Box::pin(play_lane(&waiting, &libraries)))).await;
    let mut played = BTreeMap::from_iter(played.into_iter().flatten());
    let names: Vec<_> = libraries.iter().map(|library| library.name).collect();
    let header =
        format!("| Window, destination | {} |\n|---{}|\n", names.join(" | "), "|---".repeat(names.len()));
    let mut tables = [header.clone(), header];
    let mut faults = Vec::new();
    for (id, row) in rows {
        let results = played.remove(&id).unwrap();
        for (side, table) in tables.iter_mut().enumerate() {
            let cells: Vec<_> = results.outcomes.iter().map(|outcomes| cell(outcomes[side])).collect();
            writeln!(table, "| {} | {} |", label(row), cells.join(" | ")).unwrap();
        }
        for (library, [fenced, unfenced]) in libraries.iter().zip(results.outcomes) {
            if !is_in_time(fenced, library, row) {
                faults.push(format!("{}: {}: {fenced:?}", label(row), library.name));
            }
            if row.window == Window::Paused && matches!(unfenced, Outcome::Right(_)) {
                faults.push(format!(
                    "{}: {} is right without the fence, so the row shows nothing",
                    label(row),
                    library.name
                ));
            }
        }
        faults.extend(results.faults.iter().map(|fault| format!("{}: {fault}", label(row))));
    }
    let mut versions: Vec<_> =
        libraries.iter().map(|l| std::fs::read_to_string(l.file(".version")).unwrap()).collect();
    versions.dedup();
    println!("\nWith the fence:\n\n{}\nWith `fence: 0s`:\n\n{}\n{}", tables[0], tables[1], versions.concat());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
