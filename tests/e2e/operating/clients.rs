//! `shardgate clients`. `matrix::warnings` checks its warnings against real libraries.

use serde_json::{Value, json};

use super::{HOSTILE, HOSTILE_AS_TEXT};
use crate::support::{
    assert_contains, columns,
    gate::Gate,
    http::Client,
    kube::{Site, named},
    mock::{JSON, Mock},
    pki::USERS,
};

async fn clients(gate: &Gate, cluster: &str) -> Value {
    gate.admin.get(&format!("/v1/clusters/{cluster}/clients")).await.ok()["items"].take()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn clients_are_named_as_the_server_knows_them_and_no_credential_shows() {
    let Site { gate, a, namespace, configmaps, alice, .. } = Site::new().await;
    let accounts = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
    a.root.send("POST", &accounts, named("operator")).await.ok();
    let account = format!("system:serviceaccount:{namespace}:operator");
    let issue = async || {
        let issued =
            a.root.send("POST", &format!("{accounts}/operator/token"), json!({"spec": {}})).await.ok();
        issued["status"]["token"].as_str().unwrap().to_owned()
    };
    let tokens = [issue().await, issue().await];
    assert_ne!(tokens[0], tokens[1]);
    let program = |client: &Client, name| client.header("user-agent", name);
    for token in &tokens {
        program(&gate.client.token(token), "renewing/1").get("/api").await.ok();
    }
    let forged = format!("{}AAAA", &tokens[0][..tokens[0].len() - 4]);
    program(&gate.client.token(&forged), "forger/1").get("/api").await.failure(401);

    let manager = program(&gate.client.certificate(USERS.client("carol", &["devs"])), "manager/1");
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
    let lease = manager.send("POST", &leases, named("lock")).await.ok();
    manager.send("PUT", &format!("{leases}/lock"), lease).await.ok();
    manager.send("POST", &leases, named("lock")).await.failure(409);
    let watch = format!("{configmaps}?watch=1");
    let _watches =
        [manager.open(&watch).await, manager.open(&format!("/clusters/root:org:team{watch}")).await];
    let actor = program(&gate.client.token("actor-token"), "actor/1").header("impersonate-user", "dan");
    actor.get("/api").await.ok();
    program(&alice, "elsewhere/1").get(&format!("/clusters/other{configmaps}")).await.ok();

    let listed = clients(&gate, "root:org:team").await;
    let expected = json!([
        ["carol", null, "manager/1", ["127.0.0.1"], 2, 2, [format!("{namespace}/lock")]],
        [null, "dan", "actor/1", ["127.0.0.1"], 0, 0, []],
        [account, null, "renewing/1", ["127.0.0.1"], 0, 0, []],
    ]);
    assert_eq!(
        columns(
            &listed,
            &["user", "impersonates", "userAgent", "addresses", "openWatches", "writes", "leases"]
        ),
        expected
    );
    assert_eq!(columns(&clients(&gate, "other").await, &["userAgent"]), json!([["elsewhere/1"]]));
    assert!(!gate.run("clients team").await.ok().contains('!'));
    let table = gate.run("clients team --move other").await.ok();
    assert_contains(&table, &format!("\n  ! it leads by Lease {namespace}/lock"));
    assert_contains(&table, &format!("token {} as dan", listed[1]["credential"].as_str().unwrap()));
    for secret in tokens.iter().flat_map(|token| token.split('.')).chain(["actor-token"]) {
        assert!(!listed.to_string().contains(secret) && !table.contains(secret));
    }
    assert_contains(&gate.run("clients taem").await.error(), "does not serve cluster \"taem\"");
}

#[tokio::test]
async fn a_hash_is_keyed_and_a_user_agent_stays_text_in_the_terminal() {
    let ((mock, gate, client), (_, other_gate, same_client)) =
        (Mock::behind_gate().await, Mock::behind_gate().await);
    let long = format!("{HOSTILE} {}", "x".repeat(5000));
    let _watch =
        mock.open(&client.header("user-agent", &long), "/clusters/team/api/v1/pods?watch=1", JSON).await;
    same_client.get("/clusters/team/api").await.ok();
    let (here, there) = (clients(&gate, "team").await, clients(&other_gate, "team").await);
    assert_ne!(here[0]["credential"].as_str().unwrap(), there[0]["credential"].as_str().unwrap());
    assert_eq!(here[0]["userAgent"].as_str().unwrap().len(), 200);
    gate.try_close("team", json!({"owner": "<b>\u{202e}"})).await.ok();
    for command in [
        "clients team",
        "clients team -o json",
        "migration report team",
        "migration history",
        "migration list",
    ] {
        let shown = gate.run(command).await.ok();
        assert!(shown.chars().all(|c| c == '\n' || c == ' ' || c.is_ascii_graphic()), "{shown:?}");
    }
    assert_contains(&gate.run("migration report team").await.ok(), HOSTILE_AS_TEXT);
}

#[tokio::test]
async fn a_crowd_is_cut_short_and_those_at_risk_stay() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let _watch =
        mock.open(&client.header("user-agent", "kopf/1"), "/clusters/team/api/v1/pods?watch=1", JSON).await;
    let client = client.sharing().await;
    for batch in 0..41 {
        let calls = (0..50).map(async |n| {
            client.header("user-agent", &format!("crowd/{batch}.{n}")).get("/clusters/team/api").await.ok()
        });
        futures_util::future::join_all(calls).await;
    }
    let list = gate.admin.get("/v1/clusters/team/clients").await.ok();
    assert_eq!(
        (list["items"].as_array().unwrap().len(), &list["items"][0]["userAgent"]),
        (2000, &json!("kopf/1"))
    );
    assert_contains(list["warnings"][0].as_str().unwrap(), "up to 51 are left out");
}
