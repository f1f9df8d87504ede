//! Measures what clients feel in a move that carries watches, beside one with `--relist`. `scripts/bench-move` runs it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde_json::json;
use tokio::{task::JoinSet, time::sleep};

use super::{
    super::{
        Mover, Pair, Writers,
        controllers::{DEPLOYMENTS, control_plane, create_workload},
        number, report,
    },
    Informer,
};
use crate::support::{etcd::Etcd, gate::Gate, http::Client, kube::ApiServer, within};

const QUOTA: &str = "--quota-backend-bytes=8000000000";
const LIMIT: Duration = Duration::from_secs(600);
const WATCHES: u64 = 5000;
const WATCHES_A_CONNECTION: u64 = 50;
/// How long after the finish the counts are taken, unless the mover takes longer.
const AFTERMATH: Duration = Duration::from_secs(20);

#[derive(Default)]
struct Traffic {
    bytes: AtomicU64,
    open: AtomicU64,
}

/// Lists and watches one ConfigMap for ever, as a kubelet does, with client-go's first backoff.
async fn reflect(client: Client, name: u64, traffic: Arc<Traffic>) {
    let target = format!("/api/v1/namespaces/kube-public/configmaps?fieldSelector=metadata.name%3Dc{name}");
    loop {
        let list = client.get(&format!("{target}&resourceVersion=0")).await;
        traffic.bytes.fetch_add(list.body.len() as u64, Relaxed);
        if list.code == 200 {
            let watch =
                format!("{target}&watch=1&allowWatchBookmarks=true&resourceVersion={}", number(&list.json()));
            if let Ok(mut stream) = client.try_open(&watch).await {
                traffic.open.fetch_add(1, Relaxed);
                while let Some(bytes) = stream.skip().await {
                    traffic.bytes.fetch_add(bytes as u64, Relaxed);
                }
                traffic.open.fetch_sub(1, Relaxed);
            }
        }
        sleep(Duration::from_millis(fastrand::u64(800..1600))).await;
    }
}

/// The time from a scale-up until its Pod is scheduled, as `server` itself shows that.
async fn reaction(gate: &Client, server: &ApiServer, replicas: usize) -> Duration {
    let scheduled = "/api/v1/namespaces/default/pods?fieldSelector=spec.nodeName%3Dnode";
    let began = Instant::now();
    let scale =
        gate.merge_patch(&format!("{DEPLOYMENTS}/web"), json!({"spec": {"replicas": replicas}})).await;
    let mut pods = Informer::start_without_list(&server.root, scheduled, "&resourceVersion=0").await;
    while pods.cache.len() < replicas {
        assert!(pods.next().await.is_some(), "{scale}");
    }
    began.elapsed()
}

/// The lists and the conflicts that the gate has passed on.
async fn counts(gate: &Gate) -> [f64; 2] {
    let page = Client::new(&gate.admin.url).get("/metrics").await.body;
    let requests = Vec::from_iter(
        std::str::from_utf8(&page)
            .unwrap()
            .lines()
            .filter(|line| line.starts_with("shardgate_requests_total")),
    );
    [r#"verb="list""#, r#"code="409""#].map(|label| {
        requests
            .iter()
            .filter(|line| line.contains(label))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    })
}

fn peak_mib(server: &ApiServer) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.daemon.pid())).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap() / 1024
}

async fn measure(objects: u64, flags: &str) {
    let start = async || ApiServer::start_with(Etcd::start_with(QUOTA).await, "").await;
    let (a, b) = tokio::join!(start(), start());
    a.grant_to_users().await;
    a.etcd.load_configmaps("kube-public", objects as usize, 2000).await;
    let pair = Pair::of(a, b).await;
    let root = pair.gate.client.token("root-token").sharing().await;
    let _programs = control_plane(&pair.gate);
    create_workload(&root).await;
    let traffic = Arc::<Traffic>::default();
    let mut reflectors = JoinSet::new();
    for connection in 0..WATCHES / WATCHES_A_CONNECTION {
        let client = pair.gate.client.token(&format!("client{}-token", connection % 10)).sharing().await;
        for _ in 0..WATCHES_A_CONNECTION {
            reflectors.spawn(reflect(client.clone(), fastrand::u64(..objects), traffic.clone()));
        }
        sleep(Duration::from_millis(50)).await;
    }
    let all_watch = || within(LIMIT, "every watch", async || traffic.open.load(Relaxed) == WATCHES);
    all_watch().await;
    let mut usual = Vec::new();
    for replicas in 3..6 {
        sleep(Duration::from_secs(2)).await;
        usual.push(reaction(&root, &pair.a, replicas).await);
    }
    usual.sort();

    let moved = async {
        let mut mover = Mover::start(&pair.gate, &format!("--to b {flags}"));
        within(LIMIT, "the copy", async || mover.0.output().contains("verifying")).await;
        let before = counts(&pair.gate).await;
        traffic.bytes.store(0, Relaxed);
        mover.until_step("finished").await;
        let (felt, ()) = tokio::join!(reaction(&root, &pair.b, 6), sleep(AFTERMATH));
        (report(mover.end().await), felt, before)
    };
    let writers = Writers::default();
    let (moved, felt, before) =
        writers.around(&pair.alice.sharing().await, (2, Duration::from_millis(200)), moved).await;
    all_watch().await;
    writers.assert_none_failed();
    let after = counts(&pair.gate).await;
    println!(
        "| {objects} | {} | {:.2} | {:.2} | {} | {} | {:.1} | {} | {} | {} | {:.1} |",
        if moved["carriesWatches"] == true { "Carried" } else { "Relisted" },
        usual[1].as_secs_f64(),
        felt.as_secs_f64(),
        pair.gate.admin.get("/v1/clusters/team/report").await.ok()["requests"]["carried"],
        after[0] - before[0],
        traffic.bytes.load(Relaxed) as f64 / 1e6,
        after[1] - before[1],
        peak_mib(&pair.b),
        moved["pauseMs"],
        moved["rewriteMs"].as_f64().unwrap() / 1000.0,
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "takes about ten minutes; run scripts/bench-move"]
async fn what_clients_feel() {
    println!(
        "\n| Objects | Watches | Usual reaction (s) | Just after the finish (s) | Watches carried | Lists | To the 5,000 (MB) | 409s \
         | Destination's peak (MiB) | Pause (ms) | Second put (s) |\n{}|",
        "|---".repeat(11)
    );
    let sizes = std::env::var("BENCH_OBJECTS").unwrap_or("1000 100000".into());
    for objects in sizes.split_whitespace() {
        for flags in ["", "--relist"] {
            measure(objects.parse().unwrap(), flags).await;
        }
    }
}
