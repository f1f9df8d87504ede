//! Tests of the timing, order and memory bounds of watch faults, on paused time.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use proptest::prelude::*;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use wire::watch::Encoding;

use super::*;
use crate::layers::{
    fault::{Faults, past_lister::PastLister, registry::tests::add},
    forward::Forward,
};

fn event(kind: &str, version: usize) -> String {
    format!(
        "{}\n",
        json!({"type": kind, "object": {"metadata": {"name": "a", "resourceVersion": version.to_string()}}})
    )
}

/// Opens a watch that has not been matched against any fault yet.
fn open(faults: &Faults, source: impl futures_util::Stream<Item = Vec<u8>> + Send + 'static) -> Chunks {
    let past_lister = PastLister::new(Forward, &http::Request::new(()).into_parts().0);
    let opening = WatchContext {
        subject: Subject::of_line("GET /api/v1/pods?watch=1", ""),
        faults: faults.list.subscribe(),
        last_matched_serial: 0,
        claim: None,
        generations: Generations::new(past_lister),
        timeline: VersionTimeline::default(),
    };
    let body = Body::from_stream(source.map(Ok::<_, axum::Error>));
    opening.filter(Wire::Http(Encoding::Json), body).into_data_stream().boxed()
}

/// One event a second, from the first second on, and then the end.
fn ticking(kinds: &'static [&'static str]) -> impl futures_util::Stream<Item = Vec<u8>> {
    stream::iter(kinds.iter().zip(1..)).then(|(kind, version)| async move {
        sleep(Duration::from_secs(1)).await;
        event(kind, version).into_bytes()
    })
}

/// Lists what arrives as `<version or error message>@<second>`, followed by `end` or `cut`.
async fn transcript(mut watch: Chunks) -> String {
    let began = Instant::now();
    let mut lines = Vec::new();
    loop {
        let (what, is_last) = match watch.next().await {
            None => ("end".into(), true),
            Some(Err(_)) => ("cut".into(), true),
            Some(Ok(bytes)) => {
                let event: Value = serde_json::from_slice(&bytes).unwrap();
                let version = event["object"]["metadata"]["resourceVersion"].as_str();
                (version.or(event["object"]["message"].as_str()).unwrap().to_owned(), false)
            }
        };
        lines.push(format!("{what}@{}", began.elapsed().as_secs()));
        if is_last {
            return lines.join(" ");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_action_changes_what_arrives_and_when() {
    for (specs, expected) in [
        (&[][..], "1@1 2@2 3@3 4@4 end@4"),
        (&["dropEvents: {}"], "3@3 end@4"),
        (&["dropEvents: {types: [BOOKMARK, DELETED]}"], "1@1 2@2 end@4"),
        (&["dropEvents: {statusOnly: true}"], "1@1 3@3 4@4 end@4"),
        (&["duplicateEvents: {}, skip: 1, count: 1"], "1@1 2@2 2@2 3@3 4@4 end@4"),
        (&["delayEvents: {duration: 5s}"], "1@6 2@7 3@7 4@9 end@9"),
        (&["delayEvents: {duration: 5s, types: [ADDED]}"], "1@6 2@6 3@6 4@6 end@6"),
        (&["delayEvents: {duration: 1h}, for: 2500ms"], "1@2 2@2 3@3 4@4 end@4"),
        (&["dropEvents: {}, count: 1", "duplicateEvents: {}"], "2@2 2@2 3@3 4@4 4@4 end@4"),
        (&["endWatch: {}"], "end@0"),
        (&["endWatch: {how: reset, after: 1500ms}"], "1@1 cut@1"),
        (&["endWatch: {afterEvents: 3}"], "1@1 2@2 3@3 4@4 end@4"),
        (&["endWatch: {afterEvents: 1, after: 1h}"], "1@1 end@1"),
        (&["endWatch: {after: 2500ms, afterEvents: 9}, for: 2s"], "1@1 2@2 3@3 4@4 end@4"),
        (&["endWatch: {how: expire, afterEvents: 2}"], "1@1 2@2 too old resource version: 2 (3)@2 end@2"),
        (&["endWatch: {how: expire, linger: true}, for: 9s"], "too old resource version: 0 (1)@0 end@9"),
        (&["stallWatch: {}, for: 60s"], "1@61 2@62 3@63 4@64 end@64"),
        (&["stallWatch: {}", "endWatch: {after: 7s}"], "end@7"),
    ] {
        let faults = Faults::new();
        for (number, spec) in specs.iter().enumerate() {
            add(&faults, &format!("f{number}"), spec).unwrap();
        }
        let watch = open(&faults, ticking(&["ADDED", "MODIFIED", "BOOKMARK", "DELETED"]));
        assert_eq!(transcript(watch).await, expected, "{specs:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn delayed_events_stop_being_read_at_the_bound_and_none_is_lost() {
    let faults = Faults::new();
    let read = Arc::new(AtomicUsize::new(0));
    add(&faults, "f", "delayEvents: {duration: 1m}").unwrap();
    let count = 30_000;
    let counter = read.clone();
    let source = stream::iter(1..=count).map(move |version| {
        counter.fetch_add(1, Ordering::Relaxed);
        event("ADDED", version).into_bytes()
    });
    let mut watch = open(&faults, source);
    assert!(timeout(Duration::from_secs(59), watch.next()).await.is_err());
    let limit = MAX_QUEUED_BYTES / (OVERHEAD + event("ADDED", 1).len()) + 1;
    assert!((limit / 2..=limit).contains(&read.load(Ordering::Relaxed)) && limit < count);
    for version in 1..=count {
        assert_eq!(watch.next().await.unwrap().unwrap(), event("ADDED", version));
    }
    assert!(watch.next().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_waiting_event_does_not_keep_its_neighbours_in_memory() {
    let faults = Faults::new();
    add(&faults, "f", "delayEvents: {duration: 1m, types: [ADDED]}").unwrap();
    let chunk = [event("ADDED", 1), event("DELETED", 2)].concat().into_bytes();
    let watch = open(&faults, stream::iter([chunk]).chain(stream::pending()));
    assert_eq!(watch.take(2).map(|event| event.unwrap().is_unique()).collect::<Vec<_>>().await, [true, true]);
}

#[tokio::test(start_paused = true)]
async fn a_count_ends_that_many_watches_even_if_the_chosen_one_leaves() {
    let faults = Faults::new();
    add(&faults, "f", "endWatch: {after: 2500ms}, count: 1").unwrap();
    let [mut chosen, second, third] = [(); 3].map(|()| open(&faults, ticking(&["ADDED"; 4])));
    let leave = async move { drop(chosen.next().await) };
    let ((), second, third) = tokio::join!(biased; leave, transcript(second), transcript(third));
    assert_eq!([second, third], ["1@1 2@2 end@2", "1@1 2@2 3@3 4@4 end@4"]);
}

proptest! {
    #[test]
    fn chunk_boundaries_do_not_change_what_is_dropped(
        kinds in prop::collection::vec(prop::sample::select(vec!["ADDED", "DELETED"]), 0..9),
        chunk_len in 1..300usize,
    ) {
        let events: Vec<_> = kinds.iter().zip(1..).map(|(kind, version)| event(kind, version)).collect();
        let chunks: Vec<Vec<u8>> = events.concat().as_bytes().chunks(chunk_len).map(Into::into).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let received: Vec<_> = runtime.block_on(async {
            let faults = Faults::new();
            add(&faults, "f", "dropEvents: {types: [DELETED]}").unwrap();
            open(&faults, stream::iter(chunks)).map(Result::unwrap).collect().await
        });
        prop_assert_eq!(received, events.into_iter().filter(|event| event.contains("ADDED")).collect::<Vec<_>>());
    }
}
