//! The watch and event actions, on every kind of watch. Each watch is open before its fault is added.

use std::time::{Duration, Instant};

use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};

use crate::support::{
    http::{End, Messages, PROTOBUF, Pair, Stream},
    kube::{Site, version},
};

enum Watch {
    Json(Stream),
    Protobuf(Stream),
    WebSocket(Messages),
}

fn of_json(event: &Value) -> String {
    let object = event["object"].pointer("/rows/0/object").unwrap_or(&event["object"]);
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    format!("{} {name}", event["type"].as_str().unwrap())
}

fn of_protobuf(event: Bytes) -> String {
    let pair = |bytes| Pair::decode(bytes).unwrap();
    let event = pair(event);
    let kind = String::from_utf8_lossy(&event.first).into_owned();
    if kind == "ERROR" {
        return "ERROR ".into();
    }
    let object = pair(pair(event.second).first.slice(4..)).second;
    format!("{kind} {}", String::from_utf8_lossy(&pair(pair(object).first).first))
}

impl Watch {
    async fn next(&mut self) -> String {
        let event = match self {
            Self::Json(stream) => stream.event().await.map(|event| of_json(&event)),
            Self::Protobuf(stream) => stream.frame().await.map(of_protobuf),
            Self::WebSocket(messages) => match messages.try_next().await {
                Some((0x81, text)) => Ok(of_json(&serde_json::from_slice(&text).unwrap())),
                Some((0x82, binary)) => Ok(of_protobuf(binary)),
                Some((0x88, _)) => Err(End::Clean),
                _ => Err(End::Cut),
            },
        };
        event.unwrap_or_else(|end| format!("{end:?}"))
    }
}

/// JSON and protobuf, over HTTP/2, HTTP/1.1 and WebSocket.
struct Watches(Vec<Watch>);

impl Watches {
    const COUNT: u64 = 5;

    async fn open(site: &Site) -> Self {
        let now = site.alice.get(&site.configmaps).await.ok();
        let target = format!("{}?watch=1&resourceVersion={}", site.configmaps, version(&now));
        let protobuf = site.alice.header("accept", PROTOBUF);
        Self(vec![
            Watch::Json(site.alice.open(&target).await),
            Watch::Json(site.alice.http1().open(&target).await),
            Watch::Protobuf(protobuf.open(&target).await),
            Watch::WebSocket(site.alice.open_websocket(&target).await),
            Watch::WebSocket(protobuf.open_websocket(&target).await),
        ])
    }

    async fn expect(&mut self, events: &[&str]) {
        for (index, watch) in self.0.iter_mut().enumerate() {
            for event in events {
                assert_eq!(watch.next().await, *event, "watch {index}");
            }
        }
    }

    /// Only a wait can show that nothing comes.
    async fn expect_silence(&mut self) {
        let any = futures_util::future::select_all(self.0.iter_mut().map(|watch| Box::pin(watch.next())));
        let heard = tokio::time::timeout(Duration::from_millis(500), any).await;
        assert_eq!(heard.ok().map(|(event, index, _)| (event, index)), None);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn end_watch_closes_resets_or_expires() {
    let site = Site::with_faults().await;
    for (how, end) in [("close", &["Clean"][..]), ("reset", &["Cut"]), ("expire", &["ERROR ", "Clean"])] {
        let mut watches = Watches::open(&site).await;
        site.gate.fault(&format!("endWatch: {{how: {how}}}")).await;
        watches.expect(end).await;
        assert_eq!(site.gate.fault_counts("f").await, [Watches::COUNT; 2]);

        // This time the watches are opened after the fault is added.
        site.gate.fault(&format!("endWatch: {{how: {how}, afterEvents: 1}}")).await;
        let mut watches = Watches::open(&site).await;
        site.create(how).await;
        site.create(&format!("{how}-unseen")).await;
        watches.expect(&[&[&*format!("ADDED {how}")], end].concat()).await;
        site.gate.clear_faults().await;
    }
    assert_eq!(site.stored().await, "close close-unseen expire expire-unseen reset reset-unseen");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_lingering_watch_stays_open_until_its_fault_ends() {
    let site = Site::with_faults().await;
    let mut watches = Watches::open(&site).await;
    site.gate.fault("endWatch: {how: expire, linger: true}").await;
    watches.expect(&["ERROR "]).await;
    site.create("unseen").await;
    watches.expect_silence().await;
    // A lingering watch also ends when its client closes it. Over WebSocket, the gate must answer the close frame.
    let Some(Watch::WebSocket(mut closing)) = watches.0.pop() else { unreachable!() };
    closing.close().await;
    assert_eq!(closing.next().await.0, 0x88);
    site.gate.clear_faults().await;
    watches.expect(&["Clean"]).await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_stalled_watch_is_silent_past_its_timeout_and_then_catches_up() {
    let site = Site::with_faults().await;
    let mut watches = Watches::open(&site).await;
    site.gate.fault("stallWatch: {}").await;
    let short = format!("{}?watch=1&timeoutSeconds=1", site.configmaps);
    let mut timed = Watches(vec![Watch::Json(site.alice.open(&short).await)]);
    site.gate.until_injected(Watches::COUNT + 1).await;
    site.create("a").await;
    // The same watch, opened directly at the server, shows when the timeout has passed.
    assert_eq!(site.a.root.open(&short).await.rest().await.1, End::Clean);
    tokio::join!(watches.expect_silence(), timed.expect_silence());
    assert_eq!(site.stored().await, "a");

    site.gate.clear_faults().await;
    watches.expect(&["ADDED a"]).await;
    timed.expect(&["ADDED a", "Clean"]).await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_migration_ends_a_stalled_watch() {
    let site = Site::with_faults().await;
    site.gate.fault("stallWatch: {}").await;
    let watch = site.alice.open(&format!("{}?watch=1", site.configmaps)).await;
    site.gate.until_injected(1).await;
    site.gate.close("team").await;
    watch.assert_expires().await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn events_are_dropped_or_duplicated_by_type_and_object() {
    let site = Site::with_faults().await;
    let mut watches = Watches::open(&site).await;
    site.gate.fault("dropEvents: {types: [DELETED]}, match: {names: [hidden]}").await;
    site.gate.try_fault("twice", "duplicateEvents: {types: [MODIFIED]}").await.ok();
    for name in ["hidden", "shown"] {
        site.create(name).await;
        site.a.root.merge_patch(&site.object(name), json!({"data": {"k": "v"}})).await;
        site.a.root.send("DELETE", &site.object(name), "").await.ok();
    }
    watches.expect(&["ADDED hidden", "MODIFIED hidden", "MODIFIED hidden"]).await;
    watches.expect(&["ADDED shown", "MODIFIED shown", "MODIFIED shown", "DELETED shown"]).await;
    assert_eq!(site.gate.fault_counts("f").await, [Watches::COUNT; 2]);
    assert_eq!(site.stored().await, "");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn nothing_overtakes_a_delayed_event() {
    let site = Site::with_faults().await;
    let mut watches = Watches::open(&site).await;
    site.gate.fault("delayEvents: {duration: 700ms}, match: {names: [slow]}").await;
    let began = Instant::now();
    site.create("slow").await;
    site.create("fast").await;
    assert_eq!(site.stored().await, "fast slow");
    let arrivals = watches.0.iter_mut().map(async |watch| (watch.next().await, began.elapsed()));
    for (event, after) in futures_util::future::join_all(arrivals).await {
        assert!(event == "ADDED slow" && after >= Duration::from_millis(700), "{event} {after:?}");
    }
    watches.expect(&["ADDED fast"]).await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn status_only_picks_changes_that_leave_the_generation_alone() {
    let site = Site::with_faults().await;
    site.a.install_widgets().await;
    let widgets = format!("/apis/example.com/v1/namespaces/{}/widgets", site.namespace);
    let change = async |name: &str, part: &str, to: u8| {
        let subresource = if part == "status" { "/status" } else { "" };
        site.a.root.merge_patch(&format!("{widgets}/{name}{subresource}"), json!({part: {"n": to}})).await;
    };
    for name in ["a", "b"] {
        site.a.create_widget(&site.namespace, name).await;
        change(name, "spec", 1).await;
    }
    // The watches begin after this list, so they never see the generations that the objects have now.
    let target =
        format!("{widgets}?watch=1&resourceVersion={}", version(&site.alice.get(&widgets).await.ok()));
    let (plain, websocket) = (site.alice.open(&target).await, site.alice.open_websocket(&target).await);
    let table =
        site.alice.header("accept", "application/json;as=Table;g=meta.k8s.io;v=v1").open(&target).await;
    let mut watches = Watches(vec![Watch::Json(plain), Watch::WebSocket(websocket), Watch::Json(table)]);
    site.gate.fault("dropEvents: {statusOnly: true}").await;
    for (name, part, to) in [("a", "status", 2), ("b", "spec", 3), ("b", "status", 4), ("a", "spec", 5)] {
        change(name, part, to).await;
    }
    watches.expect(&["MODIFIED b", "MODIFIED a"]).await;
    assert_eq!(site.gate.fault_counts("f").await, [6, 6]);
    assert_eq!(site.a.root.get(&format!("{widgets}/b")).await.ok()["status"]["n"], 4);
}
