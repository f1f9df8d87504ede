//! `shardgate explore` on controllers whose flaws need one exact moment, and on their mended twin.

use std::{collections::BTreeSet, path::Path, process::Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    matrix::client::launcher,
    support::{assert_contains, gate::shardgate, kube::path_with_tools, process::run},
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Each flaw, and the kind of plan that it is there for.
const TWINS: [(&str, &str); 4] = [
    ("early-mark", "crash"),
    ("trusted-cache", "stale"),
    ("assumed-order", "lag"),
    ("ignored-tombstone", "missed"),
];

/// Returns the JSON report, with the exit status as `status`.
async fn explore(dir: &Path, flags: &str, controller: [&str; 2], streams_lists: bool) -> Value {
    let mut command = shardgate(dir, &format!("explore --json r.json --junit r.xml --report r.html {flags}"));
    command.args(["--recover-within", "4s", "--workload", &format!("{ROOT}/workloads/bindings.yaml"), "--"]);
    command.arg(launcher("controller")).args(controller).stdin(Stdio::null());
    command.env("PATH", path_with_tools()).env("HOME", dir).env("NAMESPACE", "default");
    let output =
        command.env("KUBE_FEATURE_WatchListClient", streams_lists.to_string()).output().await.unwrap();
    println!("{}{}", String::from_utf8_lossy(&output.stderr), String::from_utf8_lossy(&output.stdout));
    let mut report: Value = serde_json::from_slice(&std::fs::read(dir.join("r.json")).unwrap()).unwrap();
    assert_eq!(report["passed"], output.status.success());
    report["status"] = output.status.code().into();
    report
}

fn each<'a>(report: &'a Value, list: &str, key: &str) -> Vec<&'a str> {
    report[list].as_array().unwrap().iter().map(|item| item[key].as_str().unwrap()).collect()
}

fn fixtures(kinds: &[&str]) -> String {
    kinds.iter().map(|kind| format!(" --replay {ROOT}/tests/fixtures/plans-v1/{kind}.yaml")).collect()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and client libraries; run scripts/test"]
async fn each_flaw_is_found_once_and_its_plan_passes_when_it_is_mended() {
    let (flaw, kind) = TWINS[0];
    let dir = TempDir::new().unwrap();
    let found = explore(dir.path(), &format!("--kinds {kind} --jobs 2"), [flaw, "flawed"], true).await;
    assert_eq!((&found["status"], each(&found, "findings", "kind")), (&json!(1), vec!["end-state-differs"]));
    // Steps 2 and 4 both show it.
    let finding = &found["findings"][0];
    assert_eq!(
        finding["message"].as_str().unwrap().replace('4', "2"),
        "after step 2, secrets/default/w-binding is missing"
    );
    assert_eq!(
        (finding["alsoFoundBy"].as_array().unwrap().len(), &found["kinds"][kind]["failed"]),
        (1, &json!(2))
    );
    assert_contains(
        finding["story"]["moment"].as_str().unwrap(),
        "killed after its update of configmaps/default/w",
    );
    assert_contains(
        finding["story"]["did"].as_str().unwrap(),
        "It left out: create secrets/default/w-binding",
    );
    let read = |name: &str| std::fs::read_to_string(dir.path().join(name)).unwrap();
    assert_contains(&read("r.xml"), r#"failures="1""#);
    assert_contains(&read("r.html"), "written marked");

    let replay = format!("--jobs 2 --replay {}", finding["plan"].as_str().unwrap());
    assert_eq!(explore(dir.path(), &replay, [flaw, "mended"], true).await["status"], 0);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and client libraries; run scripts/test"]
async fn each_list_can_be_stale_and_a_streaming_one_is_refused_for_that() {
    let (flaw, kind) = TWINS[1];
    let replay = async |streams_lists| {
        let dir = TempDir::new().unwrap();
        let report = explore(dir.path(), &fixtures(&[kind]), [flaw, "flawed"], streams_lists).await;
        let tells_of_refusal =
            report["findings"][0]["story"]["saw"].to_string().contains("streaming list was refused");
        (each(&report, "findings", "message").concat(), tells_of_refusal)
    };
    let needless = "secrets/default/w-binding was deleted 2 times, and without faults once";
    assert_eq!(
        tokio::join!(replay(false), replay(true)),
        ((needless.into(), false), (needless.into(), true))
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and client libraries; run scripts/test"]
async fn each_kind_of_plan_passes_the_mended_twin_and_one_that_cannot_run_is_no_pass() {
    let dir = TempDir::new().unwrap();
    let unreached = "{version: 1, kind: crash, step: 1, write: {verb: create, resource: pods, nth: 1}}";
    std::fs::write(dir.path().join("unreached.yaml"), unreached).unwrap();
    let plans = fixtures(&["crash", "lost-answer", "failed-write", "stale", "lag", "missed", "path"]);
    let flags = format!("--jobs 2 --requests requests {plans} --replay unreached.yaml");
    let report = explore(dir.path(), &flags, ["early-mark", "mended"], false).await;
    assert_eq!(each(&report, "plans", "result"), [&["passed"; 7][..], &["not-run"]].concat());
    assert_eq!(report["status"], 2);
    assert_contains(report["error"].as_str().unwrap(), "its moment never came");
    assert_eq!(report["complete"], false);
    let junit = std::fs::read_to_string(dir.path().join("r.xml")).unwrap();
    assert_contains(&junit, r#"<skipped message="its moment never came"/>"#);

    let requests = std::fs::read_to_string(dir.path().join("requests")).unwrap();
    let requests = requests.lines().map(|line| line.parse::<Value>().unwrap());
    let disturbed = requests.filter(|request| request["faults"][0] == "plan" && request["verb"] != "list");
    assert_eq!(
        BTreeSet::from_iter(
            disturbed.map(|request| request["answer"]
                .as_str()
                .unwrap()
                .split(',')
                .next()
                .unwrap()
                .to_owned())
        ),
        ["503 (fault plan)", "504", "no answer"].map(String::from).into()
    );
}

#[tokio::test]
async fn a_bad_flag_is_refused_with_its_cause() {
    let dir = TempDir::new().unwrap();
    for (flags, cause) in [
        ("", "--workload"),
        ("--workload w --part 0/8", "from 1/8 to 8/8"),
        ("--workload w --part 9/8", "from 1/8 to 8/8"),
        ("--workload w --jobs 0", "from 1 to 64"),
        ("--workload w --kinds crash,stall", "stale"),
        ("--workload w --write-workloads made", "--sample"),
        ("--sample s --replay p", "cannot be used with"),
        ("--workload w --replay p --kinds lag", "cannot be used with"),
    ] {
        let finished = run(&mut shardgate(dir.path(), &format!("explore {flags} -- true"))).await;
        assert_eq!(finished.code, Some(2), "{flags}");
        assert_contains(&finished.stderr, cause);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver and etcd; run scripts/test"]
async fn each_bad_plan_is_refused_with_its_line() {
    let dir = TempDir::new().unwrap();
    for (keys, cause) in [
        ("kind: crash\nstep: 1", "a crash plan needs it"),
        ("kind: path\nstep: 0", "nothing to create"),
        ("kind: missed\nstep: 5", "p.yaml:3"),
        ("kind: missed\nstep: 2\nuntil: 1", "before `step`"),
        ("kind: missed\nstep: 2\nresource: pods", "a missed plan has no such key"),
        ("kind: lag\nstep: 2\nresources: [pods]", "resources"),
    ] {
        std::fs::write(dir.path().join("p.yaml"), format!("version: 1\n{keys}\n")).unwrap();
        let report = explore(dir.path(), "--replay p.yaml", ["early-mark", "mended"], true).await;
        assert_eq!(report["status"], 2);
        assert_contains(report["error"].as_str().unwrap(), cause);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and client libraries; run scripts/rehearse"]
async fn table_of_explored_twins() {
    let flawed = TWINS.map(|(flaw, kind)| ([flaw, "flawed"], Some(kind)));
    for (controller, kind) in flawed.into_iter().chain([(["early-mark", "mended"], None)]) {
        let dir = TempDir::new().unwrap();
        let kinds = kind.map(|kind| format!("--kinds {kind}")).unwrap_or_default();
        let report = explore(dir.path(), &format!("--jobs 4 --budget 30m {kinds}"), controller, false).await;
        let kinds = each(&report, "plans", "kind");
        let results = each(&report, "plans", "result");
        let failed = BTreeSet::from_iter(
            kinds.iter().zip(&results).filter(|(_, result)| **result == "failed").map(|(kind, _)| *kind),
        );
        let findings = each(&report, "findings", "kind");
        println!("| {controller:?} | {} plans | {findings:?} | {failed:?} |", results.len());
        match kind {
            Some(kind) => assert!(failed.contains(kind)),
            None => assert_eq!(BTreeSet::from_iter(results), ["passed"].into()),
        }
    }
}
