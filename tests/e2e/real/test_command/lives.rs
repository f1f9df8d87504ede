//! A COMMAND that ends: on purpose, or again and again.

use super::{Bench, LIST, OUTAGE};
use crate::support::assert_contains;

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn checks_still_run_after_command_has_exited_with_0() {
    let bench = Bench::new("exit-0").await;
    let scenario =
        format!("steps: [{OUTAGE}, sleep: 10m, clear: [], check: {{run: [test, -s, out], within: 1s}}]");
    assert_eq!(bench.verdict(&scenario, &format!("{LIST} >out; true")).await, "1 check-failed");
    assert_contains(bench.result()["findings"][0]["advice"].as_str().unwrap(), "had exited with 0");
    assert_eq!(bench.verdict(&scenario, &format!("{LIST}; echo done >out")).await, "0");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn once_starts_command_anew_for_each_phase() {
    let bench = Bench::new("once").await;
    let second = OUTAGE.replace("outage", "second").replace("503", "500");
    let scenario =
        format!("steps: [{OUTAGE}, sleep: 10m, clear: [], {second}, sleep: 10m, clear: [], sleep: 10m]");
    let script = format!("{LIST}; echo $? >>statuses");
    assert_eq!(bench.verdict_with("--once", &scenario, &script).await, "0");
    assert_eq!(bench.read("statuses"), "1\n1\n0\n");
    assert_eq!(bench.verdict(&scenario, &script).await, "2", "the second fault cannot fire");
    assert_eq!(bench.verdict_with("--once", &scenario, LIST).await, "1 client-exited");
    assert_eq!(bench.requests().len(), 3, "a failure does not end the later phases");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_crash_loop_is_found_although_each_life_is_long() {
    let scenario = "restart: onFailure\nrecoverWithin: 11s\nsteps: [sleep: 5s]";
    let (looping, restarted) = tokio::join!(Bench::new("crash-loop"), Bench::new("one-crash"));
    let verdicts = tokio::join!(
        looping.verdict(scenario, "sleep 4.5; false"),
        restarted.verdict(scenario, "[ -e lived ] && exec sleep 600; touch lived; sleep 1; false")
    );
    assert_eq!(verdicts, ("1 never-recovered".into(), "0".into()));
}
