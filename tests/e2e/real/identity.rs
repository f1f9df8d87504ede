//! The shard sees the caller that it would see without the gate.

use rcgen::{DnType, ExtendedKeyUsagePurpose, date_time_ymd};
use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    http::Client,
    kube::Site,
    pki::{Authority, PROXIES, USERS, subject},
};

/// The user, or else the status code.
async fn whoami(client: &Client) -> Value {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let reply = client.send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review).await;
    if reply.code == 201 { reply.json()["status"]["userInfo"].clone() } else { reply.code.into() }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn kubectl_auth_whoami_says_the_same_through_the_gate() {
    let site = Site::new().await;
    let anonymous = &site.gate.client;
    let mut with_uid = subject("dora", &["devs"]);
    with_uid.distinguished_name.push(DnType::CustomDnType(vec![1, 3, 6, 1, 4, 1, 57683, 2]), "dora-uid");
    for (caller, flags, name) in [
        (site.alice.clone(), "", "alice"),
        (anonymous.certificate(USERS.client("carol", &["devs", "a, b"])), "", "carol"),
        (anonymous.certificate(USERS.client("Zoë Ünal", &[])), "", "Zoë Ünal"),
        (anonymous.certificate(USERS.sign(with_uid)), "", "dora"),
        (site.alice.certificate(USERS.client("carol", &[])), "", "carol"),
        (anonymous.token("actor-token"), "--as=erin --as-group=x --as-uid=7", "erin"),
        (anonymous.certificate(USERS.client("carol", &["actors"])), "--as=erin", "erin"),
    ] {
        let through = site.kubectl(&caller).whoami(flags).await;
        assert_eq!(through["username"], name);
        assert_eq!(through, site.kubectl(&caller.at(&site.a.url)).whoami(flags).await);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn only_an_allowed_front_proxy_is_believed() {
    let site = Site::new().await;
    let claiming = site.gate.client.header("x-remote-user", "frank").header("x-remote-uid", "f-uid");
    let claiming = claiming.header("x-remote-group", "system:masters").header("x-remote-group", "a, b");
    let claiming = claiming.header("x-remote-extra-acme.com%2fproject", "p");
    let look_alike = Authority::new("proxies");
    for (caller, expected) in [
        (claiming.certificate(PROXIES.client("front-proxy", &[])), json!("frank")),
        (site.alice.certificate(PROXIES.client("front-proxy", &[])), json!("alice")),
        (claiming.token("alice-token"), json!("alice")),
        (claiming.certificate(USERS.client("carol", &["devs"])), json!("carol")),
        (claiming.certificate(USERS.client("front-proxy", &[])), json!("front-proxy")),
        (claiming.certificate(look_alike.client("front-proxy", &[])).token("alice-token"), json!("alice")),
        (claiming.certificate(look_alike.client("front-proxy", &[])), json!(401)),
        (claiming.certificate(PROXIES.client("another-proxy", &[])), json!(401)),
        (claiming.clone(), json!(403)),
    ] {
        let direct = whoami(&caller.at(&site.a.url)).await;
        assert_eq!(direct.get("username").unwrap_or(&direct), &expected);
        assert_eq!(whoami(&caller).await, direct);
        assert_eq!(whoami(&caller.http1()).await, direct);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_certificate_that_the_server_would_refuse_gets_401_with_the_cause() {
    let site = Site::new().await;
    let (mut expired, mut for_servers) = (subject("carol", &["devs"]), subject("carol", &["devs"]));
    expired.not_after = date_time_ymd(2001, 1, 1);
    for_servers.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    for (leaf, cause) in [
        (USERS.sign(expired), "expired"),
        (USERS.sign(for_servers), "client authentication"),
        (Authority::new("strangers").client("carol", &["devs"]), "UnknownIssuer"),
    ] {
        let caller = site.gate.client.certificate(leaf);
        assert_eq!(caller.at(&site.a.url).get(&site.configmaps).await.code, 401);
        assert_contains(&caller.get(&site.configmaps).await.failure(401), cause);
    }
    // A header would lose the trailing space, and so put this user in `system:masters`.
    let padded = site.gate.client.certificate(USERS.client("carol", &["system:masters "]));
    assert_contains(&padded.get(&site.configmaps).await.failure(401), "cannot carry");
}
