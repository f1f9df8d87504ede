//! `shardgate test` on real controllers: it finds each flaw, and passes correct clients. `scripts/rehearse` prints
//! the tables, and `scripts/matrix` runs the short subset.

use std::{
    fmt::Write,
    path::Path,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering},
};

use futures_util::{StreamExt, stream};
use serde_json::Value;

use crate::{
    matrix::client::{Library, launcher},
    support::{
        gate::shardgate,
        kube::{ApiServer, Kubectl, named, path_with_tools},
    },
};

/// How many rehearsals run at once. They can be many, because most of a rehearsal is waiting.
const SIDE_BY_SIDE: usize = 18;
const PASSED: &str = "passed";
const NOT_APPLICABLE: &str = "n/a";

const BUILT_IN: [&str; 10] = [
    "list-outage",
    "expired-watch",
    "migration",
    "watch-drops",
    "throttling",
    "write-outage",
    "lost-response",
    "conflicts",
    "status-only",
    "lease-hang",
];
/// The first this many scenarios of `BUILT_IN` apply to a client that only reads.
const READING: usize = 5;

/// The controller, its flaw, the scenario, and the findings.
const FLAWS: [(&str, &str, &str, &str); 17] = [
    ("sync-timeout", "Never retries a failed cache sync", "list-outage", "never-recovered"),
    (
        "naive-loop",
        "Reconnects without a pause, and leaks its watches",
        "expired-watch",
        "hot-loop, leaked-watch",
    ),
    ("no-pause", "Only reconnects without a pause", "watch-drops", "hot-loop"),
    ("leak", "Only leaks its watches", "expired-watch", "leaked-watch"),
    ("generation-filter", "Filters on `generation`", "status-only", "expectation-failed"),
    ("forced-apply", "Forces an apply after a conflict", "conflicts", "blind-write"),
    ("retry-watcher", "Keeps its version after an HTTP 410", "expired-watch", "stale-resume"),
    ("fatal-gone", "Dies on an HTTP 410", "expired-watch", "client-exited"),
    ("relist-dies", "Loses its watcher when a relist fails", "expired-watch", "never-recovered"),
    ("page-token", "Repeats an expired page token", "expired-page.yaml", "stale-resume"),
    ("too-large", "Loops on a too-large version", "too-large-version.yaml", "stale-resume"),
    ("impatient", "Ignores `Retry-After`", "throttling", "ignored-retry-after"),
    ("silent-watch", "Trusts a silent watch", "silent-watch.yaml", "check-failed"),
    ("repeated-create", "Repeats a create with a generated name", "lost-response", "duplicate-create"),
    ("lease-timeout", "Renews its Lease without a timeout", "lease-hang", "client-exited"),
    ("missed-delete", "Panics on a missed delete", "missed-delete.yaml", "client-exited"),
    ("full-discovery", "Needs every API group to start", "broken-group.yaml", "expectation-failed"),
];

/// The kinds found, `passed` or `n/a`. `client` is a launcher and its arguments, and `scenario` is built in,
/// a file in `scenarios`, or a file's text.
async fn rehearse(client: &str, scenario: &str) -> String {
    // Boxed, because dozens of these large futures at once would overflow the stack.
    Box::pin(run_one(client, scenario)).await
}

async fn run_one(client: &str, scenario: &str) -> String {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let server = ApiServer::shared(0).await;
    let namespace = format!("rehearsal-{}", COUNT.fetch_add(1, Ordering::Relaxed));
    tokio::join!(server.create_namespace(&namespace), server.install_widgets());
    server.create_widget(&namespace, "w").await;
    for name in ["a", "b", "c"] {
        server
            .root
            .send("POST", &format!("/api/v1/namespaces/{namespace}/configmaps"), named(name))
            .await
            .ok();
    }
    let files = Kubectl::new(&server.root, &namespace);
    std::fs::write(files.path("inline.yaml"), scenario).unwrap();
    let source = match scenario {
        text if text.contains('\n') => files.path("inline.yaml"),
        file if file.ends_with(".yaml") => Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios").join(file),
        name => name.into(),
    };
    let flags =
        r#"test --object widgets/w --status {"phase":"Ready"} --json result.json --log log --scenario"#;
    let mut command = shardgate(&files.path(""), flags);
    let mut client_words = client.split(' ');
    command.arg(source).arg("--").arg(launcher(client_words.next().unwrap())).args(client_words);
    command.env("KUBECONFIG", &files.kubeconfig).env("NAMESPACE", &namespace);
    let output = command
        .env("PATH", path_with_tools())
        .env("HOME", files.path(""))
        .stdin(Stdio::null())
        .output()
        .await
        .unwrap();

    let result: Value = serde_json::from_slice(&std::fs::read(files.path("result.json")).unwrap()).unwrap();
    let mut kinds: Vec<_> =
        result["findings"].as_array().unwrap().iter().map(|f| f["kind"].as_str().unwrap()).collect();
    kinds.sort_unstable();
    kinds.dedup();
    println!("{client}, {}", String::from_utf8_lossy(&output.stdout).trim_end());
    match (output.status.code(), result["scenarios"][0]["error"].as_str()) {
        (Some(0), None) if kinds.is_empty() => PASSED.into(),
        (Some(1), None) => kinds.join(", "),
        (Some(2), Some(error)) if error.contains("never fired") || error.contains("does not apply") => {
            NOT_APPLICABLE.into()
        }
        _ => panic!("{client}: {output:#?}"),
    }
}

async fn side_by_side<T>(runs: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    let numbered = runs.into_iter().enumerate().map(async |(number, run)| (number, run.await));
    let mut results: Vec<_> = stream::iter(numbered).buffer_unordered(SIDE_BY_SIDE).collect().await;
    results.sort_by_key(|(number, _)| *number);
    results.into_iter().map(|(_, result)| result).collect()
}

async fn twins(controller: &str, scenario: &str) -> [String; 2] {
    let [flawed, mended] = ["flawed", "mended"].map(|twin| format!("controller {controller} {twin}"));
    tokio::join!(rehearse(&flawed, scenario), rehearse(&mended, scenario)).into()
}

fn versions(launchers: &[&str]) -> String {
    launchers
        .iter()
        .map(|name| std::fs::read_to_string(launcher(&format!("{name}.version"))).unwrap())
        .collect()
}

fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = format!("\n| {} |\n{}|\n", header.join(" | "), "|---".repeat(header.len()));
    rows.into_iter().for_each(|row| writeln!(table, "| {} |", row.join(" | ")).unwrap());
    table
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/matrix"]
async fn short_subset() {
    let printed =
        crate::support::process::run(&mut shardgate(Path::new("."), "scenario show list-outage")).await.ok();
    let short_outage = printed.replace("sleep: 3m", "sleep: 5s") + "recoverWithin: 15s\n";
    let stock = side_by_side(
        [("client-go-protobuf", "migration"), ("controller generation-filter mended", "lease-hang")]
            .map(|(c, s)| rehearse(c, s)),
    );
    let scenario = |scenario| if scenario == "list-outage" { short_outage.as_str() } else { scenario };
    let first = [0, 2, 3, 4, 5].map(|row| FLAWS[row]);
    let (stock, found) = tokio::join!(
        stock,
        side_by_side(first.map(|(controller, _, name, _)| twins(controller, scenario(name))))
    );
    assert_eq!(found, first.map(|(.., finding)| [finding, PASSED]));
    assert_eq!(stock, [PASSED; 2]);
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/rehearse"]
async fn table_of_flaws() {
    let found = side_by_side(FLAWS.map(|(controller, _, scenario, _)| twins(controller, scenario))).await;
    let rows = FLAWS.iter().zip(&found).map(|((controller, flaw, scenario, _), [flawed, mended])| {
        vec![
            format!("`{controller}`"),
            flaw.to_string(),
            format!("`{scenario}`"),
            flawed.clone(),
            mended.clone(),
        ]
    });
    println!("{}", table(&["Controller", "Flaw", "Scenario", "Flawed", "Mended"], rows));
    assert_eq!(found, FLAWS.map(|(.., finding)| [finding, PASSED]));
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/rehearse"]
async fn table_of_stock_clients() {
    let clients = ["client-go-watchlist-protobuf", "client-go-json", "controller generation-filter mended"];
    let thrice = async |client, scenario| {
        let first = rehearse(client, scenario).await;
        match first.as_str() {
            NOT_APPLICABLE => first,
            _ => [first, rehearse(client, scenario).await, rehearse(client, scenario).await].join(" / "),
        }
    };
    let found =
        side_by_side(BUILT_IN.iter().flat_map(|scenario| clients.map(|client| thrice(client, scenario))))
            .await;
    let rows = BUILT_IN
        .iter()
        .zip(found.chunks(clients.len()))
        .map(|(name, cells)| [&[format!("`{name}`")], cells].concat());
    let header =
        ["Scenario", "client-go informer", "The same without WatchList", "controller-runtime manager"];
    println!("{}\n{}", table(&header, rows), versions(&["client-go-json", "controller-runtime"]));
    let passed = [PASSED; 3].join(" / ");
    let expected = (0..BUILT_IN.len()).flat_map(|row| {
        let informer = if row < READING { &*passed } else { NOT_APPLICABLE };
        [informer, informer, &passed]
    });
    assert_eq!(found, expected.collect::<Vec<_>>());
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/rehearse"]
async fn table_of_libraries() {
    let chosen = Library::chosen().into_iter().map(|library| library.name);
    let libraries: Vec<_> =
        chosen.filter(|name| !name.starts_with("client-go") && *name != "controller-runtime").collect();
    let scenarios = &BUILT_IN[..READING];
    let found =
        side_by_side(scenarios.iter().flat_map(|s| libraries.iter().map(|library| rehearse(library, s))))
            .await;
    let rows = scenarios
        .iter()
        .zip(found.chunks(libraries.len()))
        .map(|(name, cells)| [&[format!("`{name}`")], cells].concat());
    println!("{}\n{}", table(&[&["Scenario"], &libraries[..]].concat(), rows), versions(&libraries));
    let kube_rs = libraries.iter().position(|name| *name == "kube-rs").unwrap();
    assert_eq!(found[libraries.len() + kube_rs], "stale-resume", "kube-rs under expired-watch");
}
