//! Which shard gets a request, and under which path. No real kcp runs here, so its shards are mocks.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::json;

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::Client,
    mock::Mock,
};

/// `<shard> <target>`, or the gate's own status code.
async fn destination(client: &Client, target: &str) -> String {
    let reply = client.get(target).await;
    match reply.code {
        200 => format!(
            "{} {}",
            reply.json()["shard"].as_str().unwrap(),
            reply.json()["target"].as_str().unwrap()
        ),
        code => {
            reply.failure(code);
            code.to_string()
        }
    }
}

fn service_account(gate: &Gate, cluster: &str) -> Client {
    let claims =
        BASE64_URL_SAFE_NO_PAD.encode(json!({"kubernetes.io": {"clusterName": cluster}}).to_string());
    gate.client.token(&format!("e30.{claims}.c2ln"))
}

#[tokio::test]
async fn every_spelling_of_a_cluster_is_closed_and_then_moved() {
    let (a, b) = (Mock::start("a").await, Mock::start("b").await);
    let gate = Gate::start(&config("kcp", &[&a.url, &b.url])).await;
    let (anyone, in_cluster) = (&gate.client, &service_account(&gate, "team"));
    let spellings = [
        (anyone, "/clusters/team/api"),
        (anyone, "/clusters/team"),
        (anyone, "/%63lusters/t%65am%2Fapi"),
        (anyone, "/clusters/root:org:team/api"),
        (anyone, "/clusters/root%3Aorg%3Ateam/api"),
        (anyone, "/clusters/user:alice:mine/api"),
        (anyone, "/clusters/v1u4alow0iv9:mine/api"),
        (anyone, "/services/apiexport/root/clusters/clusters/team/api"),
        (anyone, "/clusters/other/services/initializingworkspaces/i/clusters/team/api"),
        (in_cluster, "/api/v1/pods"),
        (in_cluster, "/%63lusters/other/api"),
    ];
    let untouched = [
        (anyone, "/clusters/other/api"),
        (anyone, "/clusters/teams/api"),
        (anyone, "/clusters/root:org:team:child/api"),
        (anyone, "/clusters/*/api/v1/pods?resourceVersion=5"),
        (anyone, "/services/apiexport/team/e/clusters/*/api"),
        (anyone, "/metrics"),
        (in_cluster, "/clusters/other/api"),
    ];
    gate.try_close("root:org:team", json!({"destination": "b", "paths": ["user:alice:mine"]})).await.ok();
    for (client, target) in spellings {
        assert_eq!(destination(client, target).await, "503", "{target}");
    }
    for target in [
        "/clusters/other/../team/api",
        "//clusters/team/api",
        "/clusters/other/%2e%2e/team",
        "/clusters/Team/api",
    ] {
        assert_eq!(destination(&anyone.http1(), target).await, "400", "{target}");
    }
    for (client, target) in untouched {
        assert_eq!(destination(client, target).await, format!("a {target}"));
    }
    gate.finish("team").await;
    for (shard, requests) in [("b", &spellings[..]), ("a", &untouched[..])] {
        for (client, target) in requests {
            assert_eq!(destination(client, target).await, format!("{shard} {target}"));
        }
    }
}

#[tokio::test]
async fn plain_api_servers_lose_the_prefix_and_kcp_gains_it() {
    let (a, b) = (Mock::start("a").await, Mock::start("b").await);
    let mut config = config("kubernetes", &[&format!("{}/base/", a.url), &b.url]);
    config["shards"][1]["kind"] = "kcp".into();
    let gate = Gate::start(&config).await;
    for (target, expected) in [
        ("/clusters/team/api/v1/a%2Fb?x=%zz", "a /base/api/v1/a%2Fb?x=%zz"),
        ("/clusters/root%3Aorg%3Ateam%2Fapi", "a /base/api"),
        ("/clusters/other?x", "a /base/?x"),
        ("/api", "a /base/api"),
        ("/clusters/undeclared/api", "404"),
        ("/clusters/*/api", "404"),
    ] {
        assert_eq!(destination(&gate.client, target).await, expected);
    }
    gate.close_for("team", "b").await;
    // A plain API server ignores the claim, so the gate must too.
    assert_eq!(destination(&service_account(&gate, "other"), "/api").await, "503");
    gate.finish("team").await;
    assert_eq!(destination(&gate.client, "/api?x").await, "b /clusters/team/api?x");
}

#[tokio::test]
async fn start_warns_of_paths_that_it_cannot_resolve() {
    let (_mock, gate, client) = Mock::behind_gate().await;
    client.get("/clusters/root:mystery/api").await.ok();
    let warned = gate.run("migration start team").await.stderr;
    assert_contains(&warned, "warning");
    assert_contains(&warned, "root:mystery");
    assert_contains(&gate.run("migration start root:mystery").await.error(), "give the cluster's name");
    let declared = gate.run("migration start team --path root:mystery").await;
    assert!(!declared.stderr.contains("warning"), "{declared:#?}");
    assert_contains(&declared.ok(), "Migrating");
    client.get("/clusters/root:mystery/api").await.failure(503);
}

#[tokio::test]
async fn start_warns_when_the_data_can_be_reached_under_another_name() {
    let (mock, gate, client) = Mock::behind_gate().await;
    client.get("/api/v1/pods").await.ok();
    assert_contains(&gate.run("migration start default").await.stderr, "kind: kubernetes");
    let gate = Gate::start(&config("kubernetes", &[&mock.url])).await;
    assert_contains(&gate.run("migration start team").await.stderr, "also reachable as cluster other");
}

#[tokio::test]
async fn a_redirect_stays_in_its_cluster() {
    let mock = Mock::start("a").await;
    let gate = Gate::start(&config("kubernetes", &[&mock.url])).await;
    let client = gate.client.header("manual", "1");
    for (location, expected) in [("/openapi/v3?x", "/clusters/other/openapi/v3?x"), ("//host/x", "//host/x")]
    {
        let (reply, ()) = tokio::join!(client.get("/clusters/other/openapi"), async {
            let redirect = http::Response::builder().status(301).header("location", location);
            mock.next_call().await.reply.send(redirect.body("".into()).unwrap()).unwrap();
        });
        assert_eq!(reply.headers["location"], expected);
    }
}
