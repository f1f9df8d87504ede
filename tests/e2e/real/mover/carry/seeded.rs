//! Compares each watcher's events with the writes that were made, across moves with stalled readers and a fault.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    super::{CONFIGMAPS, Mover, Pair, report},
    Informer, list,
};
use crate::support::{http::Client, until};

const WATCHERS: usize = 12;
/// A write's object has one of these colours, and a watcher sees one colour or all. The last is rare.
const COLOURS: [&str; 3] = ["red", "green", "blue"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// From the finish on, for longer than a proof may take.
    FrozenOrigin,
    KilledMover,
}

/// A write, as the event that it must cause: its type, the object's name, and the number of the write that last changed it.
type Change = (String, String, u64);

#[derive(Default)]
struct Writes {
    made: RefCell<Vec<(&'static str, Change)>>,
    is_over: Cell<bool>,
    /// How many watches have ended without a 410.
    ended: Cell<usize>,
}

/// How many watches the servers have ended because they could not send events quickly enough, as on a busy machine.
async fn dropped_by_servers(pair: &Pair) -> usize {
    let mut count = 0;
    for server in [&pair.a, &pair.b] {
        let metrics = server.root.get("/metrics").await.body;
        let metrics = String::from_utf8_lossy(&metrics);
        let lines = metrics.lines().filter(|line| line.starts_with("apiserver_terminated_watchers_total"));
        count += lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum::<usize>();
    }
    count
}

impl Writes {
    /// Creates, patches and deletes, one write at a time. In the end it creates one object of each colour, named `last-…`.
    async fn make(&self, client: &Client, round: u64, mut random: Rng) {
        let mut live: Vec<(String, &str, u64)> = Vec::new();
        let create = async |name: String, colour: &'static str, number: u64| {
            let labels = json!({"round": round.to_string(), "colour": colour});
            // Large enough that a stalled reader's events stay behind in the gate and the server.
            let data = json!({"number": number.to_string(), "ballast": "x".repeat(8000)});
            client
                .send("POST", CONFIGMAPS, json!({"metadata": {"name": name, "labels": labels}, "data": data}))
                .await
                .ok();
            self.made.borrow_mut().push((colour, ("ADDED".into(), name.clone(), number)));
            (name, colour, number)
        };
        for number in (1..).take_while(|_| !self.is_over.get()) {
            if live.len() < 5 || random.u8(..3) == 0 {
                let colour = COLOURS[if random.u8(..40) == 0 { 2 } else { random.usize(..2) }];
                live.push(create(format!("r{round}-{number}"), colour, number).await);
            } else {
                let (name, colour, last) = live.swap_remove(random.usize(..live.len()));
                let path = format!("{CONFIGMAPS}/{name}");
                let change = if random.bool() {
                    client.send("DELETE", &path, "").await.ok();
                    ("DELETED".into(), name, last)
                } else {
                    client.merge_patch(&path, json!({"data": {"number": number.to_string()}})).await;
                    live.push((name.clone(), colour, number));
                    ("MODIFIED".into(), name, number)
                };
                self.made.borrow_mut().push((colour, change));
            }
            sleep(Duration::from_millis(random.u64(..40))).await;
        }
        for colour in COLOURS {
            create(format!("last-{round}-{colour}"), colour, 0).await;
        }
    }
}

fn change_of(event: &Value) -> Change {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let object = &event["object"];
    (
        text(&event["type"]),
        text(&object["metadata"]["name"]),
        text(&object["data"]["number"]).parse().unwrap(),
    )
}

/// Reads up to the last write or a 410, stalling now and then. Returns when the 410 came.
async fn check(
    mut informer: Informer,
    colour: Option<&str>,
    writes: &Writes,
    client: &Client,
    mut random: Rng,
) -> Option<Instant> {
    let stalls = random.bool();
    let last = format!("-{}", colour.unwrap_or(COLOURS[2]));
    let mut seen: Vec<Change> = Vec::new();
    let mut puts_again = BTreeMap::<_, usize>::new();
    let mut expired_at = None;
    while expired_at.is_none() && !seen.last().is_some_and(|(_, name, _)| name.ends_with(&last)) {
        let Ok(event) = informer.stream.event().await else {
            writes.ended.set(writes.ended.get() + 1);
            assert!(writes.ended.get() < WATCHERS);
            informer.stream = client
                .open(&format!("{}&watch=1&resourceVersion={}", informer.target, informer.version))
                .await;
            continue;
        };
        match informer.apply(event) {
            None => expired_at = Some(Instant::now()),
            Some(event) if event["type"] == "BOOKMARK" => {}
            Some(event) => {
                let (kind, name, number) = change_of(&event);
                match kind == "MODIFIED" && seen.iter().any(|known| known.1 == name && known.2 == number) {
                    true => *puts_again.entry(name).or_default() += 1,
                    false => seen.push((kind, name, number)),
                }
            }
        }
        if stalls && !writes.is_over.get() && random.u8(..30) == 0 {
            sleep(Duration::from_millis(random.u64(500..3000))).await;
        }
    }
    assert!(puts_again.values().all(|count| *count == 1), "{puts_again:?}");
    match expired_at {
        Some(_) => {
            let resumed = format!("{}&watch=1&resourceVersion={}", informer.target, informer.version);
            client.open(&resumed).await.assert_expires().await;
        }
        None => assert_eq!(informer.cache, list(client, &informer.target).await.0),
    }
    let made = || {
        let made = writes.made.borrow();
        let visible = made.iter().filter(|(of, _)| colour.is_none_or(|colour| colour == *of));
        Vec::from_iter(visible.map(|(_, change)| change.clone()))
    };
    until("the answer to the last write seen", async || made().len() >= seen.len()).await;
    assert_eq!(seen, made()[..seen.len()], "{}", informer.target);
    expired_at
}

async fn round(pair: &Pair, round: u64, fault: Fault, random: &mut Rng) {
    let (origin, to) = if round.is_multiple_of(2) { (&pair.a, "b") } else { (&pair.b, "a") };
    let client = pair.alice.sharing().await;
    let writes = Writes::default();
    let mut watchers = Vec::new();
    for index in 0..WATCHERS {
        let colour = COLOURS.get(index % 4).copied();
        let selector = colour.map(|colour| format!(",colour%3D{colour}")).unwrap_or_default();
        let target = format!("{CONFIGMAPS}?labelSelector=round%3D{round}{selector}");
        let informer =
            Informer::start(&pair.alice, &target, ["", "&allowWatchBookmarks=true"][random.usize(..2)]).await;
        watchers.push(check(informer, colour, &writes, &pair.alice, random.fork()));
    }
    let arguments = format!("--to {to} --max-pause 30s");
    let operate = async {
        let mut mover = Mover::start(&pair.gate, &arguments);
        mover.until_step("putting every key").await;
        let finished_at = Instant::now();
        match fault {
            Fault::None => drop(report(mover.end().await)),
            Fault::FrozenOrigin => {
                origin.signal("STOP");
                sleep(Duration::from_secs(17)).await;
                origin.signal("CONT");
                report(mover.end().await);
            }
            Fault::KilledMover => {
                mover.0.signal("KILL");
                until("the relist", async || {
                    pair.gate.admin.get("/v1/migrations/team").await.ok()["relistsAt"].is_null()
                })
                .await;
                report(Mover::run(&pair.gate, &arguments).await);
            }
        }
        writes.is_over.set(true);
        finished_at
    };
    let (finished_at, (), expired) =
        tokio::join!(operate, writes.make(&client, round, random.fork()), join_all(watchers));
    let expired = Vec::from_iter(expired.into_iter().flatten().map(|at| at.duration_since(finished_at)));
    println!("round {round}, {fault:?}: {} writes; expired after {expired:.1?}", writes.made.borrow().len());
    let ended = writes.ended.get();
    assert!(ended <= dropped_by_servers(pair).await, "{ended} watches have ended");
    match fault {
        Fault::None => assert!(expired.len() <= ended, "{expired:?}"),
        Fault::FrozenOrigin => assert!(expired.len() < WATCHERS, "{expired:?}"),
        Fault::KilledMover => assert_eq!(expired.len(), WATCHERS),
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn each_watcher_has_all_its_events_or_a_410() {
    let seed = std::env::var("SOAK_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = Rng::with_seed(seed);
    let pair = Pair::start().await;
    // Putting these again takes a second, in which the mover can be killed.
    pair.a.etcd.load_configmaps("kube-public", 160, 100_000).await;
    for (number, fault) in (0..).zip([Fault::None, Fault::FrozenOrigin, Fault::KilledMover]) {
        round(&pair, number, fault, &mut random).await;
    }
}
