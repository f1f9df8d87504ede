//! The actions on requests.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::{
    assert_contains,
    http::{Client, End},
    kube::{Site, named, names},
    until,
};

fn protocols(client: &Client) -> [Client; 2] {
    [client.clone(), client.http1()]
}

/// `Err` is a broken stream.
async fn try_create(site: &Site, client: &Client, name: &str) -> Result<u16, axum::BoxError> {
    Ok(client.begin("POST", &site.configmaps, named(name).to_string().into()).await?.status().as_u16())
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn respond_fails_one_resource_while_the_rest_is_served() {
    let site = Site::with_faults().await;
    let add = "fault add outage --verb list,watch,create --resource configmaps --respond 503 --for 3m";
    site.gate.run(add).await.ok();
    let kubectl = site.kubectl(&site.alice);
    for command in ["get configmaps", "get configmaps --watch-only", "create configmap a"] {
        assert_contains(&kubectl.run(command).await.error(), "unable to handle the request");
    }
    kubectl.run("get leases").await.ok();
    assert_eq!(site.stored().await, "");

    site.gate.run("fault remove outage").await.ok();
    kubectl.run("create configmap a").await.ok();
    assert_eq!(site.stored().await, "a");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_delayed_write_is_stored_late_and_a_drain_waits_for_it() {
    let site = Site::with_faults().await;
    site.gate.fault("delay: {duration: 300ms, jitter: 100ms}").await;
    let began = Instant::now();
    assert_eq!(try_create(&site, &site.alice, "a").await.unwrap(), 201);
    assert!(began.elapsed() >= Duration::from_millis(300));

    site.gate.fault("delay: {duration: 1h}").await;
    let release = async {
        until("the drain", async || site.gate.metric(r#"phase="Draining""#).await == 1.0).await;
        assert_eq!(site.stored().await, "a");
        site.gate.clear_faults().await;
    };
    let close = async {
        site.gate.until_injected(1).await;
        site.gate.close("team").await;
        assert_eq!(site.stored().await, "a b");
    };
    assert_eq!(tokio::join!(try_create(&site, &site.alice, "b"), release, close).0.unwrap(), 201);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_large_delayed_write_is_stored_after_its_client_has_left() {
    let site = Site::with_faults().await;
    site.gate.fault("delay: {duration: 1h}").await;
    // The body exceeds the HTTP/2 stream's window, so the upload can finish only if the gate reads it.
    let (feed, body) = crate::support::mock::Feed::new();
    let large = json!({"metadata": {"name": "a"}, "data": {"k": "x".repeat(900_000)}}).to_string();
    let upload = async move {
        for chunk in large.as_bytes().chunks(8192) {
            feed.send(chunk.to_vec()).await;
        }
        drop(feed);
        tokio::time::sleep(Duration::from_millis(500)).await;
    };
    tokio::select! {
        answer = site.alice.begin("POST", &site.configmaps, body) => panic!("{answer:?}"),
        () = upload => site.gate.clear_faults().await,
    }
    until("the write", async || site.stored().await == "a").await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_hung_write_is_never_stored_and_holds_up_no_drain() {
    let site = Site::with_faults().await;
    for client in protocols(&site.alice) {
        site.gate.fault("hang: {}").await;
        let mut write = std::pin::pin!(try_create(&site, &client, "a"));
        tokio::select! {
            answer = &mut write => panic!("{answer:?}"),
            () = async { site.gate.until_injected(1).await; site.gate.reopen("team").await } => {}
        }
        site.gate.clear_faults().await;
        assert!(write.await.is_err());
    }
    assert_eq!(site.stored().await, "");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn reset_breaks_one_stream_and_go_away_the_whole_connection() {
    let site = Site::with_faults().await;
    let shared = site.alice.sharing().await;
    let mut watch = shared.open(&format!("{}?watch=1", site.configmaps)).await;
    site.gate.fault("reset: {}, match: {names: [a]}").await;
    for client in [&shared, &site.alice.http1()] {
        assert!(try_create(&site, client, "a").await.is_err());
    }
    assert_eq!(try_create(&site, &shared, "b").await.unwrap(), 201);
    assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], "b");

    site.gate.fault("goAway: {}").await;
    for client in [&shared, &site.alice.http1()] {
        assert!(try_create(&site, client, "a").await.is_err());
    }
    assert_eq!(watch.rest().await.1, End::Cut);
    assert_eq!(site.stored().await, "b");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_graceful_go_away_serves_what_is_open_and_takes_nothing_new() {
    let site = Site::with_faults().await;
    let shared = site.alice.sharing().await;
    let mut watch = shared.open(&format!("{}?watch=1", site.configmaps)).await;
    site.gate.fault("goAway: {graceful: true}, count: 1").await;
    assert_eq!(try_create(&site, &shared, "a").await.unwrap(), 201);
    until("the GOAWAY", async || shared.begin("GET", "/api", "".into()).await.is_err()).await;
    site.create("b").await;
    for name in ["a", "b"] {
        assert_eq!(watch.event().await.unwrap()["object"]["metadata"]["name"], name);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_write_whose_response_is_lost_is_stored() {
    let site = Site::with_faults().await;
    site.gate.fault("loseResponse: {code: 504}").await;
    let reply = site.alice.send("POST", &site.configmaps, named("a")).await;
    assert_contains(&reply.failure(504), "did not complete");
    assert_eq!(
        (reply.headers.get("retry-after"), &reply.headers["shardgate-fault"]),
        (None, &"f".parse().unwrap())
    );
    site.gate.fault("loseResponse: {}").await;
    for (client, name) in protocols(&site.alice).iter().zip(["b", "c"]) {
        assert!(try_create(&site, client, name).await.is_err());
    }
    assert_eq!(site.stored().await, "a b c");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn throttle_slows_a_body_and_truncate_cuts_it() {
    let site = Site::with_faults().await;
    let large = json!({"metadata": {"name": "a"}, "data": {"k": "x".repeat(20_000)}});
    site.a.root.send("POST", &site.configmaps, large).await.ok();
    let whole = site.a.root.get(&site.object("a")).await.body;

    site.gate.fault("throttle: {bytesPerSecond: 40000}").await;
    let began = Instant::now();
    assert_eq!(site.alice.get(&site.object("a")).await.body, whole);
    assert!(began.elapsed() >= Duration::from_millis(500));

    site.gate.fault("truncate: {afterBytes: 5000}").await;
    for client in protocols(&site.alice) {
        assert_eq!(client.open(&site.object("a")).await.rest().await, (whole.slice(..5000), End::Cut));
    }
    site.alice.send("POST", &site.configmaps, named("small")).await.ok();
    assert_eq!(site.gate.fault_counts("f").await, [3, 2]);
    assert_eq!(site.stored().await, "a small");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_stale_list_is_the_servers_own_earlier_state() {
    let site = Site::with_faults().await;
    let any_version = format!("{}?resourceVersion=0&limit=1", site.configmaps);
    site.gate.fault("staleList: {age: 1m}").await;
    // The gate has seen no version yet.
    let usual = site.alice.get(&any_version).await;
    assert_eq!((usual.headers.get("shardgate-fault"), site.gate.fault_counts("f").await), (None, [1, 0]));

    for name in ["gone", "kept"] {
        site.alice.send("POST", &site.configmaps, named(name)).await.ok();
    }
    let dry = json!({"metadata": {"name": "dry", "resourceVersion": "99999999"}});
    site.alice.send("POST", &format!("{}?dryRun=All", site.configmaps), dry).await.ok();
    let then = site.alice.get(&site.configmaps).await.ok();
    let seen = Instant::now();
    tokio::time::sleep(Duration::from_secs(2)).await;
    let age = seen.elapsed().as_millis();
    site.alice.send("DELETE", &site.object("gone"), "").await.ok();
    site.alice.send("POST", &site.configmaps, named("new")).await.ok();
    site.gate.fault(&format!("staleList: {{age: {age}ms}}")).await;

    let stale = site.alice.get(&any_version).await;
    assert_eq!((stale.ok(), &stale.headers["shardgate-fault"]), (then, &"f".parse().unwrap()));
    assert_eq!(names(&site.alice.get(&site.configmaps).await.ok()), ["kept", "new"]);
    assert_eq!(site.stored().await, "kept new");
}
