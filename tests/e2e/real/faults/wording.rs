//! Injected errors beside the real ones.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};

use crate::support::{
    http::{Client, PROTOBUF, Pair, Reply},
    kube::{Site, named, version},
};

#[derive(Clone, PartialEq, Message)]
struct Status {
    #[prost(message, tag = "1")]
    metadata: Option<Details>,
    #[prost(string, tag = "2")]
    status: String,
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(message, tag = "5")]
    details: Option<Details>,
    #[prost(int32, tag = "6")]
    code: i32,
}

/// `ListMeta` fits too: its continue token is field 3.
#[derive(Clone, PartialEq, Message)]
struct Details {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    group: String,
    #[prost(string, tag = "3")]
    kind: String,
    #[prost(message, repeated, tag = "4")]
    causes: Vec<Cause>,
    #[prost(int32, tag = "5")]
    retry_after_seconds: i32,
}

#[derive(Clone, PartialEq, Message)]
struct Cause {
    #[prost(string, tag = "1")]
    reason: String,
    #[prost(string, tag = "2")]
    message: String,
}

fn decode(enveloped: Bytes) -> String {
    assert_eq!(&enveloped[..4], b"k8s\0");
    let envelope = Pair::decode(enveloped.slice(4..)).unwrap();
    format!("{:?} {:?}", envelope.first, Status::decode(envelope.second).unwrap())
}

/// The gate cannot know the server's current or oldest version, which ends two of the messages.
fn without_servers_version(text: &str) -> String {
    let markers = ["current: ", " ("];
    let Some((head, tail)) = markers.iter().find_map(|marker| text.split_once(marker)) else {
        return text.into();
    };
    format!("{head}…{}", tail.trim_start_matches(|c: char| c.is_ascii_digit()))
}

fn gist(reply: &Reply) -> String {
    let body = match reply.headers["content-type"] == PROTOBUF {
        true => decode(reply.body.clone()),
        false => String::from_utf8_lossy(&reply.body).trim_end().into(),
    };
    let headers = ["content-type", "retry-after", "cache-control"].map(|name| reply.headers.get(name));
    without_servers_version(&format!("{} {headers:?} {body}", reply.code))
}

fn encodings(client: &Client) -> [Client; 2] {
    [client.clone(), client.header("accept", PROTOBUF)]
}

/// The request must fail with `code` by itself. Then a fault answers it instead.
async fn compare(site: &Site, code: u16, method: &str, target: &str, body: &str) {
    site.gate.clear_faults().await;
    let [json, protobuf] = encodings(&site.alice);
    let both = async || tokio::join!(json.send(method, target, body), protobuf.send(method, target, body));
    let real = both().await;
    site.gate.fault(&format!("respond: {{code: {code}}}")).await;
    let injected = both().await;
    for (real, injected) in [(real.0, injected.0), (real.1, injected.1)] {
        assert_eq!((real.code, real.headers.get("shardgate-fault")), (code, None), "{real:?}");
        assert_eq!(injected.headers["shardgate-fault"], "f");
        assert_eq!(gist(&injected), gist(&real), "{method} {target}");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn conflicts_and_missing_objects_read_as_the_servers_do() {
    let site = Site::with_faults().await;
    let first = site.create("a").await;
    site.a.root.merge_patch(&site.object("a"), json!({"data": {"k": "v"}})).await;
    compare(&site, 409, "PUT", &site.object("a"), &first.to_string()).await;
    compare(&site, 409, "POST", &site.configmaps, &named("a").to_string()).await;
    compare(&site, 404, "GET", &site.object("absent"), "").await;

    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", site.namespace);
    let lease = site.a.root.send("POST", &leases, named("l")).await.ok();
    site.a.root.merge_patch(&format!("{leases}/l"), json!({"spec": {"holderIdentity": "x"}})).await;
    compare(&site, 409, "PUT", &format!("{leases}/l"), &lease.to_string()).await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_expired_list_or_page_and_a_too_large_version_read_as_the_servers_do() {
    let site = Site::with_faults().await;
    tokio::join!(site.create("a"), site.create("b"));
    let list = &site.configmaps;
    compare(&site, 410, "GET", &format!("{list}?resourceVersion=1&resourceVersionMatch=Exact"), "").await;

    let page = site.a.root.get(&format!("{list}?limit=1")).await.ok();
    let token = BASE64_URL_SAFE_NO_PAD.decode(page["metadata"]["continue"].as_str().unwrap()).unwrap();
    let mut token: Value = serde_json::from_slice(&token).unwrap();
    token["rv"] = 1.into();
    let token = BASE64_URL_SAFE_NO_PAD.encode(token.to_string());
    compare(&site, 410, "GET", &format!("{list}?limit=1&continue={token}"), "").await;

    let future = version(&page).parse::<u64>().unwrap() + 1_000_000;
    compare(&site, 504, "GET", &format!("{list}?resourceVersion={future}"), "").await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_expired_watch_reads_as_the_servers_does() {
    let site = Site::with_faults().await;
    let read = async |target: &str| {
        let [json, protobuf] = encodings(&site.alice);
        let (json, mut protobuf) = (json.open(target).await, protobuf.open(target).await);
        let event = Pair::decode(protobuf.frame().await.unwrap()).unwrap();
        let status = decode(Pair::decode(event.second).unwrap().first);
        let types = [&json, &protobuf].map(|stream| stream.headers["content-type"].clone());
        [
            format!("{:?}", json.rest().await),
            format!("{:?} {status} {:?} {types:?}", event.first, protobuf.rest().await),
        ]
        .map(|text| without_servers_version(&text))
    };
    let expired = format!("{}?watch=1&resourceVersion=1", site.configmaps);
    let real = read(&expired).await;
    assert!(real.iter().all(|text| text.contains("ERROR") && text.contains("Expired")), "{real:?}");
    // The server would serve a watch from this version, so only the fault can expire it.
    let now = version(&site.alice.get(&site.configmaps).await.ok()).to_owned();
    for fault in ["endWatch: {how: expire}", "respond: {code: 410, format: event}, match: {verbs: [watch]}"] {
        site.gate.fault(fault).await;
        let injected = read(&format!("{}?watch=1&resourceVersion={now}", site.configmaps)).await;
        assert_eq!(
            injected.map(|text| text.replace(&format!("version: {now}"), "version: 1")),
            real,
            "{fault}"
        );
    }
    site.gate.fault("respond: {code: 410}").await;
    assert_eq!(site.alice.get(&expired).await.failure(410), "too old resource version: 1 (2)");
}
