//! Every way of being, and of pretending to be, in the bypass group.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::json;

use crate::support::{
    assert_contains,
    http::Client,
    kube::{Site, named, names},
    pki::{Authority, BYPASS, PROXIES, USERS},
};

fn acting(caller: &Client, group: &str) -> Client {
    caller.header("impersonate-user", "someone").header("impersonate-group", group)
}

fn forwarded(caller: &Client, group: &str) -> Client {
    caller.header("x-remote-user", "frank").header("x-remote-group", "devs").header("x-remote-group", group)
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn members_pass_a_closed_gate_to_the_origin() {
    let site = Site::new().await;
    let anonymous = &site.gate.client;
    let front_proxy = anonymous.certificate(PROXIES.client("front-proxy", &[]));
    let members = [
        ("a-certificate", anonymous.certificate(USERS.client("carol", &["devs", BYPASS]))),
        ("b-forwarded", forwarded(&front_proxy, BYPASS)),
        ("c-token", anonymous.token("migrator-token")),
        ("d-token-via-proxy", front_proxy.token("migrator-token")),
        ("e-token-acting", acting(&anonymous.token("actor-token"), BYPASS)),
        ("f-certificate-acting", acting(&anonymous.certificate(USERS.client("carol", &["actors"])), BYPASS)),
        ("g-forwarded-acting", acting(&forwarded(&front_proxy, "actors"), BYPASS)),
    ];
    site.gate.close_for("team", "b").await;
    for (name, member) in &members {
        assert_eq!(member.send("POST", &site.configmaps, named(name)).await.code, 201, "{name}");
        assert_eq!(
            member.http1().get(&format!("{}?resourceVersion=1", site.configmaps)).await.code,
            200,
            "{name}"
        );
    }
    assert_eq!(
        names(&site.a.root.get(&site.configmaps).await.ok()),
        members.each_ref().map(|(name, _)| *name)
    );
    assert_eq!(site.gate.metric(r#"decision="bypassed""#).await, 14.0);

    let protocol = format!(
        "base64url.bearer.authorization.k8s.io.{}, binary.k8s.io",
        BASE64_URL_SAFE_NO_PAD.encode("migrator-token")
    );
    let browser = anonymous.header("sec-websocket-protocol", &protocol);
    let mut watch = browser.open_websocket(&format!("{}?watch=1", site.configmaps)).await;
    assert_contains(&String::from_utf8_lossy(&watch.next().await.1), r#""type":"ADDED""#);
    let kubectl = site.kubectl(&anonymous.token("actor-token"));
    kubectl.run(&format!("--as=someone --as-group={BYPASS} delete configmap c-token")).await.ok();
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn pretenders_do_not() {
    let site = Site::new().await;
    let anonymous = &site.gate.client;
    let front_proxy = anonymous.certificate(PROXIES.client("front-proxy", &[]));
    let (member, carol) = (
        anonymous.certificate(USERS.client("m", &[BYPASS])),
        anonymous.certificate(USERS.client("carol", &["devs"])),
    );
    let claims = BASE64_URL_SAFE_NO_PAD.encode(json!({"sub": "migrator", "groups": [BYPASS]}).to_string());
    let actor = anonymous.token("actor-token").http1();
    site.gate.close("team").await;
    // Real members come first, so that a cache that mixed up callers would have a member's entry to hand out.
    for caller in [anonymous.token("migrator-token"), acting(&actor, BYPASS)] {
        caller.get(&site.configmaps).await.ok();
    }
    for (name, pretender, code) in [
        ("anonymous", anonymous.clone(), 503),
        ("system:masters by token", anonymous.token("root-token"), 503),
        ("system:masters by certificate", anonymous.certificate(USERS.client("r", &["system:masters"])), 503),
        ("user named like the group", anonymous.certificate(USERS.client(BYPASS, &[])), 503),
        ("group with a longer name", anonymous.certificate(USERS.client("c", &[&format!("{BYPASS}s")])), 503),
        (
            "certificate of another CA",
            anonymous.certificate(Authority::new("users").client("m", &[BYPASS])),
            401,
        ),
        ("front proxy's own group", anonymous.certificate(PROXIES.client("front-proxy", &[BYPASS])), 503),
        ("headers alone", forwarded(anonymous, BYPASS), 503),
        ("headers with a token", forwarded(&site.alice, BYPASS), 503),
        ("headers with a user's certificate", forwarded(&carol, BYPASS), 503),
        (
            "headers from a proxy not allowed",
            forwarded(&anonymous.certificate(PROXIES.client("x", &[])), BYPASS),
            401,
        ),
        (
            "forwarded group without a user",
            front_proxy.token("alice-token").header("x-remote-group", BYPASS),
            503,
        ),
        ("forwarded group behind a comma", forwarded(&front_proxy, &format!("x,{BYPASS}")), 503),
        ("wrong token", anonymous.token("wrong"), 503),
        ("unsigned token that claims the group", anonymous.token(&format!("e30.{claims}.")), 503),
        ("member's token after another", site.alice.token("migrator-token"), 503),
        ("member's token under a user's certificate", carol.token("migrator-token"), 503),
        ("anonymous acting", acting(anonymous, BYPASS), 503),
        ("token acting without the right", acting(&site.alice, BYPASS), 503),
        ("certificate acting without the right", acting(&carol, BYPASS), 503),
        ("group impersonated without a user", actor.header("impersonate-group", BYPASS), 503),
        ("actor not acting", actor.clone(), 503),
        (
            "acting that Connection strips",
            acting(&actor, BYPASS).header("connection", "impersonate-user, impersonate-group"),
            503,
        ),
        ("member's token acting as an outsider", acting(&anonymous.token("migrator-token"), "devs"), 503),
        ("member's certificate acting as an outsider", acting(&member, "devs"), 503),
        ("forwarded member acting as an outsider", acting(&forwarded(&front_proxy, BYPASS), "devs"), 503),
    ] {
        assert_eq!(pretender.send("POST", &site.configmaps, named("x")).await.code, code, "{name}");
    }
    assert!(names(&site.a.root.get(&site.configmaps).await.ok()).is_empty());
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_groups_can_be_configured() {
    let site = Site::with(json!({"bypassGroups": ["devs"]})).await;
    site.gate.close("team").await;
    site.alice.get(&site.configmaps).await.ok();
    site.gate.client.token("migrator-token").get(&site.configmaps).await.failure(503);
}
