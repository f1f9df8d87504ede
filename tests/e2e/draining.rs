//! What passes while a cluster drains with a hold, and the writes that a drain cannot wait for.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    link::{Line, Link},
    mock::{Feed, Mock},
    pki::{BYPASS, USERS},
    until,
};

const PODS: &str = "/clusters/team/api/v1/pods";
const REVIEWS: [&str; 2] = [
    "/clusters/team/apis/authentication.k8s.io/v1/tokenreviews",
    "/clusters/team/apis/authorization.k8s.io/v1/subjectaccessreviews",
];

async fn until_draining(gate: &Gate) {
    until("the drain", async || gate.metric(r#"phase="Draining""#).await == 1.0).await;
}

#[tokio::test]
async fn with_a_hold_only_short_reads_and_reviews_pass_and_only_until_the_drain_ends() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let manual = client.header("manual", "1");
    tokio::join!(manual.send("POST", PODS, "{}"), async {
        let write = mock.next_call().await;
        let waiting = async {
            until_draining(&gate).await;
            for target in
                [PODS, &format!("{PODS}?resourceVersion=0"), &format!("{PODS}/one"), "/clusters/team/api"]
            {
                client.get(target).await.ok();
            }
            for target in REVIEWS {
                client.send("POST", target, "{}").await.ok();
            }
            for resumed in ["resourceVersion=5", "continue=x"] {
                client.get(&format!("{PODS}?{resumed}")).await.failure(410);
            }
            let (upgrading, pod) =
                (client.upgrading("SPDY/3.1"), "/clusters/team/api/v1/namespaces/n/pods/p");
            let held = [
                (&client, "GET", format!("{PODS}?watch=1&resourceVersion=5")),
                (&client, "GET", format!("{PODS}?watch=1")),
                (&client, "GET", format!("{pod}/log")),
                (&client, "GET", format!("{pod}/proxy/page")),
                (&client, "POST", PODS.into()),
                (&upgrading, "GET", pod.into()),
            ];
            let (replies, ()) =
                tokio::join!(join_all(held.iter().map(|(by, method, to)| by.send(method, to, ""))), async {
                    until("all to be held", async || gate.metric("held_requests").await == 6.0).await;
                    write.answer(200, "{}");
                    until("the drain to end", async || gate.metric(r#"phase="Migrating""#).await == 1.0)
                        .await;
                    tokio::join!(client.get(PODS), async {
                        until("the list to be held", async || gate.metric("held_requests").await == 7.0)
                            .await;
                        gate.finish("team").await;
                    });
                });
            assert_eq!(replies[0].ok()["object"]["code"], 410);
        };
        tokio::join!(async { gate.try_close("team", json!({"hold": "50s"})).await.ok() }, waiting);
    });
}

#[tokio::test]
async fn without_a_hold_nothing_passes() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let manual = client.header("manual", "1");
    tokio::join!(manual.send("POST", PODS, "{}"), async {
        let write = mock.next_call().await;
        tokio::join!(gate.close("team"), async {
            until_draining(&gate).await;
            client.get(PODS).await.failure(503);
            client.send("POST", REVIEWS[0], "{}").await.failure(503);
            client.get(&format!("{PODS}?watch=1&resourceVersion=5")).await.failure(410);
            write.answer(200, "{}");
        });
    });
}

#[tokio::test]
async fn a_start_warns_of_writes_that_have_ended_without_an_answer() {
    let mock = Mock::start("a").await;
    let link = Link::to(&mock.url).await;
    let mut config = config("kcp", &[&link.url]);
    config["limits"] = json!({"answerTimeout": "3s"});
    let gate = Gate::start(&config).await;
    let client = gate.client.token("t").header("manual", "1");

    // None of these can commit later: a refusal, a read, and a write whose body has broken off.
    tokio::join!(client.send("POST", PODS, "{}"), async { mock.next_call().await.answer(500, "{}") });
    tokio::join!(client.get(PODS), async { mock.next_call().await.answer(504, "{}") });
    let (feed, body) = Feed::new();
    let _ = tokio::join!(client.begin("POST", PODS, body), async {
        let call = mock.next_call().await;
        feed.0.send(Err("gone".into())).await.unwrap();
        until("the write to end", async || gate.metric("outstanding_writes").await == 0.0).await;
        call
    });
    let none = json!({"count": 0, "secondsLeft": 0.0, "silentReplicas": 0});
    assert_eq!(gate.admin.get("/v1/clusters/team/unknown-writes").await.ok(), none);

    let (timed_out, _call) = tokio::join!(client.send("POST", PODS, "{}"), mock.next_call());
    timed_out.failure(504);
    let (broken, _call) =
        tokio::join!(client.send("POST", "/clusters/root:org:team/api/v1/pods", "{}"), async {
            let call = mock.next_call().await;
            link.set(Line::Cut);
            call
        });
    broken.failure(502);
    client.send("POST", PODS, "never sent").await.failure(503);

    assert_contains(
        &gate.run("migration start team").await.stderr,
        "2 writes have timed out or lost the connection",
    );
    assert_eq!(gate.close("team").await["unknownWrites"], 2);
    assert_eq!(gate.admin.get("/v1/clusters/other/unknown-writes").await.ok(), none);
}

#[tokio::test]
async fn a_write_whose_cluster_has_moved_meanwhile_is_not_acknowledged() {
    let (a, b) = (Mock::start("a").await, Mock::start("b").await);
    let gate = Gate::start(&config("kcp", &[&a.url, &b.url])).await;
    // No drain waits for a write that bypasses the gate.
    let bypassing = gate.client.certificate(USERS.client("copier", &[BYPASS])).header("manual", "1");
    for (ending, expected) in [("DELETE team", 201), ("POST team/finish", 504)] {
        gate.close_for("team", "b").await;
        let (reply, ()) = tokio::join!(bypassing.send("POST", PODS, "{}"), async {
            let write = a.next_call().await;
            let (method, tail) = ending.split_once(' ').unwrap();
            gate.patiently(method, tail, json!({})).await;
            write.answer(201, "{}");
        });
        assert_eq!(reply.code, expected, "{ending}");
    }
}
