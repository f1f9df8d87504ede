//! Field cases that need the real server. Each compares the gate with it, or relies on its very behaviour.

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use crate::support::{
    http::Client,
    kube::{Site, named, version},
    process::run,
    soon, until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_watch_brings_its_headers_its_one_event_and_its_bookmark_at_once() {
    let site = Site::new().await;
    for (name, client) in [("h2", site.alice.clone()), ("h1", site.alice.http1())] {
        let newest = client.get(&site.configmaps).await.ok();
        let mut watch =
            client.open(&format!("{}?watch=1&resourceVersion={}", site.configmaps, version(&newest))).await;
        let created = client.send("POST", &site.configmaps, named(name)).await.ok();
        assert_eq!(watch.event().await.unwrap()["object"], created);

        let query =
            "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
        let mut stream =
            client.open(&format!("{}?{query}&fieldSelector=metadata.name={name}", site.configmaps)).await;
        assert_eq!(stream.event().await.unwrap()["object"], created);
        assert_eq!(
            stream.event().await.unwrap()["object"]["metadata"]["annotations"]["k8s.io/initial-events-end"],
            "true"
        );
    }
    until("the watches to end with their clients", async || {
        site.gate.metric("shardgate_open_watches").await == 0.0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_secret_meets_only_the_servers_limits() {
    let site = Site::new().await;
    let (root, secrets) =
        (site.gate.client.token("root-token"), site.configmaps.replace("configmaps", "secrets"));
    for (size, code) in [(1_040_000, 201), (2_000_000, 422), (3_500_000, 413)] {
        let secret =
            json!({"metadata": {"generateName": "release-"}, "stringData": {"release": "x".repeat(size)}});
        let replies = join_all(
            [&site.a.root, &root, &root.http1()].map(|client| client.send("POST", &secrets, &secret)),
        )
        .await;
        assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.code)), [code; 3]);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, kubectl and curl; run scripts/test"]
async fn curl_selects_with_a_raw_greater_than() {
    let site = Site::new().await;
    for cores in ["2", "8"] {
        site.alice
            .send("POST", &site.configmaps, json!({"metadata": {"name": cores, "labels": {"cores": cores}}}))
            .await
            .ok();
    }
    for protocol in ["--http1.1", "--http2"] {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--show-error", "--fail", "--noproxy", "*", protocol]);
        curl.args(["--oauth2-bearer", "alice-token", "--cacert"]).arg(site.gate.path("ca.crt"));
        curl.arg(format!("{}{}?labelSelector=cores>4", site.gate.client.url, site.configmaps));
        let list: Value = serde_json::from_str(&run(&mut curl).await.ok()).unwrap();
        assert_eq!(
            Vec::from_iter(list["items"].as_array().unwrap().iter().map(|item| &item["metadata"]["name"])),
            ["8"]
        );
    }
}

/// The status lines of all that comes back on one connection.
async fn codes(client: &Client, request: &str) -> Vec<String> {
    let (mut socket, mut answer) = (client.http1().connect().await.unwrap(), Vec::new());
    socket.write_all(request.as_bytes()).await.unwrap();
    socket.flush().await.unwrap();
    let _ = soon(request, socket.read_to_end(&mut answer)).await;
    String::from_utf8_lossy(&answer).split("HTTP/1.").skip(1).map(|rest| rest[2..5].into()).collect()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn odd_but_valid_http_gets_the_servers_answer() {
    let site = Site::new().await;
    let (path, head) = (&site.configmaps, "Host: localhost\r\nAuthorization: Bearer alice-token\r\n");
    let (last, object) = (format!("{head}Connection: close\r\n"), r#"{"metadata":{"generateName":"x"}}"#);
    let post = format!("POST {path} HTTP/1.1\r\n{last}Content-Type: application/json\r\n");
    let mut differences = Vec::new();
    for request in [
        format!("HEAD /version HTTP/1.1\r\n{head}\r\nGET /api HTTP/1.1\r\n{last}\r\n"),
        format!("GET {path} HTTP/1.0\r\n{head}\r\n"),
        format!("GET https://localhost{path} HTTP/1.1\r\n{last}\r\n"),
        format!("GET {path}/ HTTP/1.1\r\n{last}\r\n"),
        format!("GET {path}? HTTP/1.1\n{}\n", last.replace('\r', "")),
        format!("GET {path}?labelSelector=a+in+(b,c),!d&x=[1]|{{2}}^`\\ HTTP/1.1\r\n{last}\r\n"),
        format!("GET {path}?labelSelector=a>1,b<2&x=\"y\" HTTP/1.1\r\n{last}\r\n"),
        format!("GET {path}/<`a`> HTTP/1.1\r\n{last}\r\n"),
        format!("GET {path}?labelSelector=é HTTP/1.1\r\n{last}User-Agent: é\r\nX-Empty:\r\n\r\n"),
        format!("GET {path} HTTP/1.1\r\n{last}Content-Length: 2\r\n\r\n{{}}"),
        format!(
            "GET {path} HTTP/1.1\r\n{last}TE: trailers, deflate\r\nKeep-Alive: 5\r\nAccept-Encoding: gzip\r\n\r\n"
        ),
        format!(
            "GET {path} HTTP/1.1\r\n{last}Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n"
        ),
        format!("OPTIONS {path} HTTP/1.1\r\n{last}\r\n"),
        format!("PURGE {path} HTTP/1.1\r\n{last}\r\n"),
        format!("DELETE {path}?labelSelector=none HTTP/1.1\r\n{last}Content-Length: 0\r\n\r\n"),
        format!(
            "{post}Transfer-Encoding: chunked\r\nTrailer: X\r\n\r\n21;a=b\r\n{object}\r\n0\r\nX: y\r\n\r\n"
        ),
        format!("{post}Expect: 100-continue\r\nContent-Length: 33\r\n\r\n{object}"),
        format!("{post}Content-Length: 33\r\nContent-Length: 33\r\n\r\n{object}"),
        format!("{post}\r\n"),
    ] {
        let (direct, gated) = (codes(&site.a.root, &request).await, codes(&site.gate.client, &request).await);
        assert!(!direct.is_empty());
        if direct != gated {
            differences.push(format!("{request:?}: {direct:?} directly, {gated:?} through the gate"));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}
