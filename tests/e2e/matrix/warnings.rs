//! The warnings of `shardgate clients` come true, and a library without one is unharmed.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    client::{Library, Running},
    relay::Relay,
};
use crate::support::{
    gate::{Gate, config},
    kube::{ApiServer, named},
    until,
};

/// Longer than any library waits before it lists.
const WINDOW: Duration = Duration::from_secs(8);

/// Has a client resume its watch while its cluster is closed. Returns its row of the table in `docs/figures.md`.
async fn reconnect_while_closed(library: Library, watch_expiry: &str) -> String {
    let (server, namespace) = (ApiServer::shared(0).await, format!("{}-{watch_expiry}", library.name));
    let (relay, ()) = tokio::join!(Relay::start(&server.url), server.create_namespace(&namespace));
    let mut config = config("kubernetes", &[]);
    config["shards"] = json!([{"name": "a", "kind": "kubernetes", "url": relay.url}]);
    (config["authentication"], config["migration"]) = (Value::Null, json!({"watchExpiry": watch_expiry}));
    let gate = Gate::start(&config).await;
    let mut client = Running::start(library, &gate.client.token("alice-token"), namespace.clone());
    let watches = async || gate.metric("shardgate_open_watches").await as usize;
    until("the watch", async || watches().await == 1).await;
    server.root.send("POST", &format!("/api/v1/namespaces/{namespace}/configmaps"), named("seen")).await.ok();
    until("its event", async || client.cache()["seen"].is_string()).await;
    // client-go treats a watch that ends within a second as a failure, and controller-runtime renews every two.
    sleep(Duration::from_millis(2500)).await;
    let listed = gate.admin.get("/v1/clusters/team/clients?move=other").await.ok()["items"].take();
    let is_warned = |words| listed.to_string().contains(words);
    assert_eq!(is_warned("it leads by Lease"), library.name == "controller-runtime", "{listed}");
    assert_eq!(is_warned("keeps objects"), library.keeps_deleted, "{listed}");
    assert!(!is_warned("share its credential"), "{listed}");

    if library.name == "controller-runtime" {
        // Its renewals would get the 503 that is taken for a list below. Its informer is client-go's.
        return String::new();
    }
    client.process.signal("STOP");
    relay.end_watches();
    // A tunnel stays until its client closes too, and has then had the server's Close frame.
    until("the watch to end", async || watches().await == usize::from(library.tunnels)).await;
    sleep(Duration::from_millis(200)).await;
    gate.close("team").await;
    client.process.signal("CONT");
    let counted = async |kind: &str| {
        gate.admin.get("/v1/clusters/team/report").await.ok()["requests"][kind].as_u64().unwrap()
    };
    // A client that has given up its version asks without one, and gets 503.
    let deadline = Instant::now() + WINDOW;
    while counted("refused").await == 0 && !client.has_exited() && Instant::now() < deadline {
        sleep(Duration::from_millis(200)).await;
    }
    let outcome = match (client.has_exited(), counted("refused").await) {
        (true, _) => "exits",
        (false, 0) => "repeats its version",
        (false, _) => "lists",
    };
    let warned = match (is_warned("exits on the HTTP 410"), is_warned("repeats its old version")) {
        (true, _) => "exits",
        (false, true) => "repeats its version",
        (false, false) => "lists",
    };
    assert!(
        counted("expired").await > 0 && outcome == warned,
        "{namespace} {outcome}; {listed}\n{}",
        client.process.output()
    );
    format!("| {} | {watch_expiry} | {outcome} |\n", library.name)
}

#[tokio::test]
#[ignore = "needs real API servers and client libraries; run scripts/matrix"]
async fn each_library_does_what_it_is_warned_of() {
    // The protobuf informers differ from their JSON twins only in their encoding.
    let libraries =
        Vec::from_iter(Library::chosen().into_iter().filter(|library| !library.name.contains("protobuf")));
    for watch_expiry in ["status", "event"] {
        let rows =
            join_all(libraries.iter().map(|library| reconnect_while_closed(*library, watch_expiry))).await;
        print!("{}", rows.concat());
    }
}
