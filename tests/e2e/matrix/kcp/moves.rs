//! Many moves between shards of two processes, with gates and without. Each test prints its rows of a table.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    cached, informer,
    installation::{Kcp, MIGRATIONS, SHARDS, START_UP},
    stored,
};
use crate::support::{http::Client, kube::named, link::Line, within, writers::Writers};

const WRITERS: (usize, Duration) = (4, Duration::from_millis(100));
const STALL: Duration = Duration::from_secs(3);
/// The longest that client-go waits between two lists is a minute.
const SETTLING_TIME: Duration = Duration::from_secs(90);
/// Objects in each workspace before its move.
const OBJECTS: usize = 100;

#[derive(Debug, Default)]
struct Tally {
    acknowledged: usize,
    lost: usize,
    errors: Vec<String>,
    stale_informers: usize,
    ghosts: usize,
    pauses: Vec<Duration>,
}

/// Starts kcp with an APIExport that claims ConfigMaps, so that a controller of it can watch them in every workspace.
async fn start(has_gates: bool) -> Kcp {
    let kcp = Kcp::start(has_gates, 2).await;
    kcp.apply("binding.yaml", &[]).await;
    let spec = json!({"permissionClaims": [{"group": "", "resource": "configmaps", "verbs": ["*"]}]});
    let export = json!({"apiVersion": "apis.kcp.io/v1alpha2", "kind": "APIExport", "metadata": {"name": "maps"}, "spec": spec});
    kcp.create("/clusters/root/apis/apis.kcp.io/v1alpha2/apiexports", export).await;
    kcp
}

async fn prepare(kcp: &Kcp, name: &str, shard: &str) -> String {
    let cluster = kcp.workspace(name, shard).await;
    let claim = json!({"group": "", "resource": "configmaps", "verbs": ["*"], "selector": {"matchAll": true}, "state": "Accepted"});
    let spec =
        json!({"reference": {"export": {"path": "root", "name": "maps"}}, "permissionClaims": [claim]});
    let binding = json!({"apiVersion": "apis.kcp.io/v1alpha2", "kind": "APIBinding", "metadata": {"name": "maps"}, "spec": spec});
    let bindings = format!("/clusters/{cluster}/apis/apis.kcp.io/v1alpha2/apibindings");
    kcp.create(&bindings, binding).await;
    kcp.until_phase(&format!("{bindings}/maps"), "Bound").await;
    let path = format!("/clusters/{cluster}/api/v1/namespaces/default/configmaps");
    for tens in 0..OBJECTS / 10 {
        join_all((0..10).map(|ones| kcp.create(&path, named(&format!("{name}-{tens}{ones}"))))).await;
    }
    cluster
}

/// Moves a new workspace each time, because kcp gets stuck when a workspace returns to a process that it has left.
async fn moves(kcp: &Kcp, label: &str, by_command: bool) -> Tally {
    let count = std::env::var("KCP_MOVES").map_or(20, |count| count.parse().unwrap());
    let (mut tally, mut random) = (Tally::default(), fastrand::Rng::with_seed(16));
    let alice = kcp.caller("alice", "6443");
    let mut clusters = Vec::new();
    for index in 0..count {
        clusters.push(
            prepare(kcp, &format!("{}{index}", if by_command { "c" } else { "o" }), SHARDS[index % 2]).await,
        );
    }
    // On each shard: a controller of the APIExport, and a wildcard watcher of the shard itself.
    let mut wildcards = Vec::new();
    for shard in ["8444", "8445"].map(|port| kcp.caller("masters", port)) {
        for path in ["/services/apiexport/root/maps/clusters/*", "/clusters/*"] {
            let running = informer("client-go-json", &shard, path);
            within(START_UP, path, async || cached(&running).len() >= OBJECTS).await;
            wildcards.push((running, shard.clone(), path));
        }
    }

    let mut informers = Vec::new();
    for (index, cluster) in clusters.iter().enumerate() {
        let (origin, path) = (index % 2, format!("/clusters/{cluster}"));
        let pair =
            ["client-go-json", "client-go-watchlist-json"].map(|library| informer(library, &alice, &path));
        within(START_UP, "the first lists", async || {
            pair.iter().all(|running| cached(running).len() == OBJECTS)
        })
        .await;
        let asleep = &pair[index / 2 % 2];
        asleep.process.signal("STOP");
        let (writers, stalled) = (Writers::in_cluster(cluster), kcp.links.get(random.usize(..2)));
        // The stall begins anywhere from before the move until its end.
        let delay = Duration::from_millis(random.u64(..2000));
        let stall = async {
            sleep(delay).await;
            stalled.inspect(|link| link.set(Line::Stalled));
            sleep(STALL).await;
            stalled.inspect(|link| link.set(Line::Open));
        };
        let one_move = async {
            let order = async {
                sleep(Duration::from_millis(500)).await;
                move_once(kcp, cluster, origin, by_command).await
            };
            let pause = tokio::join!(stall, order).1;
            sleep(Duration::from_secs(1)).await;
            pause
        };
        tally.pauses.push(writers.around(&alice.sharing().await, WRITERS, one_move).await);
        let configmaps = format!("{path}/api/v1/namespaces/default/configmaps");
        within(START_UP, "the workspace", async || alice.get(&configmaps).await.code == 200).await;
        let first = stored(&alice, &path).await.pop_first().unwrap();
        alice.send("DELETE", &format!("{configmaps}/{first}"), "").await.ok();
        asleep.process.signal("CONT");
        let lost = writers.lost(&alice).await.len();
        tally.lost += lost;
        tally.acknowledged += writers.acknowledged.borrow().len();
        tally.errors.extend(writers.failures.take());
        informers.extend(pair.map(|running| (running, path.clone())));
    }

    let (deadline, mut expected) = (Instant::now() + SETTLING_TIME, Vec::new());
    for (_, path) in &informers {
        expected.push(stored(&alice, path).await);
    }
    loop {
        tally.stale_informers = informers
            .iter()
            .zip(&expected)
            .filter(|((running, _), stored)| cached(running) != **stored)
            .count();
        tally.ghosts = ghosts(&wildcards).await;
        if tally.stale_informers + tally.ghosts == 0 || Instant::now() > deadline {
            break;
        }
        sleep(Duration::from_secs(3)).await;
    }
    tally.pauses.sort();
    let Tally { acknowledged, lost, errors, stale_informers, ghosts, pauses } = &tally;
    println!(
        "| {label} | {lost} of {acknowledged} | {} | {stale_informers} of {} | {ghosts} | {:.1} s, {:.1} s |",
        errors.len(),
        informers.len(),
        pauses[count / 2].as_secs_f64(),
        pauses[count - 1].as_secs_f64()
    );
    errors.iter().take(5).for_each(|error| println!("{error:.700}"));
    tally
}

/// Objects that a wildcard informer has, and its shard has not.
async fn ghosts(wildcards: &[(super::Running, Client, &str)]) -> usize {
    let mut count = 0;
    for (running, shard, path) in wildcards {
        count += cached(running).difference(&stored(shard, path).await).count();
    }
    count
}

/// Returns the time from the order until kcp has completed the migration.
async fn move_once(kcp: &Kcp, cluster: &str, origin: usize, by_command: bool) -> Duration {
    let destination = SHARDS[1 - origin];
    if by_command {
        let moved = kcp.run_mover(origin, &format!("{cluster} --to {destination} -o json")).await.ok();
        return Duration::from_millis(
            serde_json::from_str::<Value>(&moved).unwrap()["pauseMs"].as_u64().unwrap(),
        );
    }
    let (began, spec) = (Instant::now(), json!({"logicalCluster": cluster, "destinationShard": destination}));
    let metadata = json!({"name": cluster});
    kcp.create(MIGRATIONS, json!({"apiVersion": "migration.kcp.io/v1alpha1", "kind": "LogicalClusterMigration", "metadata": metadata, "spec": spec})).await;
    kcp.until_phase(&format!("{MIGRATIONS}/{cluster}"), "Completed").await;
    began.elapsed()
}

#[tokio::test]
#[ignore = "needs kcp's programs; set KCP_BIN_DIR and run scripts/matrix go"]
async fn with_gates_nothing_is_lost_or_stale_although_a_follower_stalls() {
    let kcp = start(true).await;
    let by_command = moves(&kcp, "Gates, `shardgate move`", true).await;
    let by_object = moves(&kcp, "Gates, the object alone", false).await;
    for tally in [&by_command, &by_object] {
        assert!(tally.acknowledged > 0 && (tally.lost, tally.stale_informers, tally.ghosts) == (0, 0, 0));
    }
    assert_eq!(by_command.errors, [] as [String; 0]);
}

/// The control: it shows that the test above can see each kind of damage.
#[tokio::test]
#[ignore = "needs kcp's programs; set KCP_BIN_DIR and run scripts/matrix go"]
async fn without_gates_writes_are_lost_and_caches_go_stale() {
    let tally = moves(&start(false).await, "No gates", false).await;
    assert!(tally.lost > 0 && tally.stale_informers > 0 && tally.ghosts > 0 && !tally.errors.is_empty());
}
