//! Moves back and forth under all kinds of clients, with one random fault in each. `clients` checks what they saw.

mod clients;
mod site;

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use clients::History;
use fastrand::Rng;
use site::{SHARDS, Site};
use tokio::time::sleep;

use super::{Mover, lose_state, mend_as_status_says};

/// One state folder in so many is lost after its move.
const STATE_LOSS: u64 = 10;
const MAX_REPEATS: usize = 30;

/// Counts by name, over all lanes.
#[derive(Default)]
pub(super) struct Tally(RefCell<BTreeMap<String, u64>>);

impl Tally {
    /// Returns the new count.
    fn add(&self, name: &str, count: u64) -> u64 {
        let mut counts = self.0.borrow_mut();
        let sum = counts.entry(name.into()).or_default();
        *sum += count;
        *sum
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.borrow().iter().try_for_each(|(name, count)| write!(f, "\n{count:>8} {name}"))
    }
}

/// Moves a cluster of its own, until all lanes together have begun `moves` moves.
pub(super) async fn lane(seed: u64, has_replicas: bool, moves: u64, tally: &Tally) {
    let mut site = Site::start(has_replicas).await;
    let history = History::start(&site).await;
    let mut random = Rng::with_seed(seed);
    for round in 0..moves {
        if tally.add("moves", 0) == moves {
            break;
        }
        let number = tally.add("moves", 1);
        let origin = round as usize % 2;
        let arguments = format!("--to {}", SHARDS[1 - origin]);
        history.deny_anew(&site.servers[origin], round).await;
        let direct = site.servers[origin].root.clone();
        let one_move = async {
            let mover = Mover::start(&site.gates[0], &arguments);
            // The close is short, so it gets a share of the faults of its own.
            let (step, most_ms) = *random
                .choice(&[("copying", 2000), ("closing", 30), ("closing", 60), ("closing", 120)])
                .unwrap();
            history.until_step(&mover, step).await;
            let disturb = async {
                sleep(Duration::from_millis(random.u64(..most_ms))).await;
                site.disturb(&mover, origin, &mut random).await
            };
            let fault = tokio::join!(disturb, history.hurry_in_the_close(&mover)).0;
            println!("move {number}, round {round} of seed {seed}: {fault} after {step}");
            tally.add(&fault, 1);
            let first = mover.end().await;
            history.note_run(&first);
            site.until_healthy().await;
            if !matches!(first.code, Some(0 | 3)) {
                tally.add("moves that had to be repeated", 1);
                complete(&site, &arguments, &history).await;
            }
            if !has_replicas && tally.add("moves behind a state folder", 1) % STATE_LOSS == 1 {
                site.configure_route(origin);
                lose_state(&mut site.gates[0]).await;
                history.hurry(Duration::from_millis(300)).await;
                mend_as_status_says(&site.gates[0]).await;
                tally.add("state folders lost", 1);
            }
        };
        history.around(&direct, round, one_move).await;
        // Every direct write has had its answer, so this run must name all that are missing.
        complete(&site, &arguments, &history).await;
        history.check(&site.servers[1 - origin], tally).await;
        // The API servers compact only every five minutes.
        site.servers[origin].etcd.compact().await;
    }
}

/// Runs the move until it says that the cluster has arrived.
async fn complete(site: &Site, arguments: &str, history: &History) {
    let mut last = None;
    for _ in 0..MAX_REPEATS {
        let mover = Mover::start(&site.gates[0], arguments);
        history.hurry_in_the_close(&mover).await;
        let run = last.insert(mover.end().await);
        history.note_run(run);
        if matches!(run.code, Some(0 | 3)) && !run.stderr.contains("could not be checked") {
            return;
        }
        println!("a repeat failed: {}", run.stderr.lines().last().unwrap_or_default());
        sleep(Duration::from_secs(1)).await;
    }
    panic!("the move cannot be completed: {last:#?}");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_sample_behind_a_state_folder_loses_nothing() {
    let tally = Tally::default();
    lane(1, false, 3, &tally).await;
    assert_eq!(tally.add("state folders lost", 0), 1);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_sample_behind_replicas_loses_nothing() {
    lane(2, true, 3, &Tally::default()).await;
}
