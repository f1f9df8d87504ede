//! Clients, reports and the history are the same on every replica.

use serde_json::{Value, json};

use super::fleet;
use crate::support::{assert_contains, columns, fleet::Replica, mock::JSON};

const PODS: &str = "/clusters/team/api/v1/pods";

async fn same_on_all(replicas: &[Replica], path: &str) -> Value {
    let first = replicas[0].admin.get(path).await.ok();
    for other in &replicas[1..] {
        assert_eq!(other.admin.get(path).await.ok(), first, "{}", other.name);
    }
    first
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn every_replica_tells_the_whole_story_also_after_all_have_restarted() {
    let (fleet, [a, b]) = fleet(json!({})).await;
    let mut replicas = fleet.start::<3>().await;
    let watch = format!("{PODS}?watch=1");
    let through =
        |index: usize, program| replicas[index].client.token("shared").header("user-agent", program);
    let _before = [
        a.open(&through(0, "wanderer/1"), &watch, JSON).await,
        a.open(&through(1, "gone/1"), &watch, JSON).await,
    ];
    for index in 0..3 {
        through(index, "wanderer/1").send("POST", PODS, "{}").await.ok();
    }
    let clients = same_on_all(&replicas, "/v1/clusters/team/clients").await;
    assert_eq!(
        columns(&clients["items"], &["userAgent", "openWatches", "writes"]),
        json!([["gone/1", 1, 0], ["wanderer/1", 1, 3]])
    );
    assert_contains(
        &clients["items"][0]["warnings"].to_string(),
        "2 watching processes share its credential",
    );

    replicas[1].try_close("team", json!({"destination": "b"})).await.ok();
    for index in 0..3 {
        through(index, "gone/1").get(PODS).await.failure(503);
    }
    replicas[2].finish("team").await;
    let _after = b.open(&through(2, "wanderer/1"), &watch, JSON).await;
    let report = same_on_all(&replicas, "/v1/clusters/team/report").await;
    let fields = ["startedBy", "endedBy", "requests/refused", "warnings"];
    assert_eq!(columns(&json!([report]), &fields), json!([["admin-token", "admin-token", 3, []]]));
    assert_eq!(
        columns(&report["watchers"], &["userAgent", "missing"]),
        json!([["gone/1", ["pods"]], ["wanderer/1", []]])
    );

    // Orders given to all replicas at once make them compete for the stored history.
    futures_util::future::join_all((0..12).map(async |n| replicas[n % 3].reopen(&format!("c{n}")).await))
        .await;
    let history = same_on_all(&replicas, "/v1/history").await;
    assert_eq!(columns(&history["items"], &["startedBy", "endedBy"]), json!(vec![["admin-token"; 2]; 13]));
    for replica in &mut replicas {
        replica.stop().await;
    }
    let mut fresh = fleet.start::<2>().await;
    assert_eq!(same_on_all(&fresh, "/v1/history").await, history);
    assert_eq!(same_on_all(&fresh, "/v1/clusters/team/report").await, report);

    fresh[1].gate.kill().await;
    assert_contains(
        &fresh[0].run("clients team --ca-file ca.crt").await.stderr,
        "what only replica \"r1\" has seen is missing",
    );
}
