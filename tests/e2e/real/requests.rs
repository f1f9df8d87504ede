//! Odd requests, sent to a real API server directly and through the gate.

use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    http::Reply,
    kube::{Site, named},
    pki::{SERVERS, USERS, subject},
};

/// A target near one that works: with other segments, escapes and options.
fn target(random: &mut fastrand::Rng, namespace: &str) -> String {
    let paths = [
        "api/v1/namespaces/NS/configmaps",
        "api/v1/namespaces/NS/configmaps/one",
        "api/v1/configmaps",
        "apis/apps/v1",
        "api",
        "version",
    ];
    let mut segments = Vec::from_iter(
        random.choice(paths).unwrap().split('/').map(|segment| segment.replace("NS", namespace)),
    );
    for _ in 0..random.u8(..3) {
        let (at, odd) = (
            random.usize(..segments.len()),
            *random.choice(&["", "", ".", "..", "%2e", "%2F", "%20", "é", "a;b", "*", "%00"]).unwrap(),
        );
        match random.u8(..4) {
            0 => segments.insert(at, odd.into()),
            1 => segments[at] = odd.into(),
            2 => segments.push(odd.into()),
            _ => segments[at] = segments[at].bytes().map(|byte| format!("%{byte:02X}")).collect(),
        }
    }
    let options = [
        "",
        "limit=1",
        "limit=x",
        "a=%zz",
        "a;b",
        "=",
        "watch=false",
        "resourceVersion=0",
        "resourceVersion=x",
        "continue=x",
        "labelSelector=a%20in%20(b)",
        "labelSelector=!a",
        "pretty",
    ];
    let options = Vec::from_iter((0..random.u8(..3)).map(|_| *random.choice(&options).unwrap()));
    // The selector keeps other tests' objects out of the answer.
    format!("/{}?fieldSelector=metadata.namespace%3D{namespace}&{}", segments.join("/"), options.join("&"))
        .replace('é', "%C3%A9")
}

/// The status and the body, without a list's version.
fn outcome(reply: Reply) -> (u16, Value) {
    let mut body =
        serde_json::from_slice(&reply.body).unwrap_or_else(|_| json!(String::from_utf8_lossy(&reply.body)));
    if body["items"].is_array() {
        body["metadata"].take();
    }
    (reply.code, body)
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_target_gets_the_servers_answer_or_a_400_and_none_reaches_a_closed_cluster() {
    let site = Site::new().await;
    site.alice.send("POST", &site.configmaps, named("one")).await.ok();
    site.gate.close("other").await;
    let (through, direct) = (site.alice.sharing().await, site.alice.at(&site.a.url).sharing().await);
    let (mut random, mut served, mut refused) = (fastrand::Rng::with_seed(410), 0, 0);
    let count = std::env::var("TARGETS").map_or(400, |count| count.parse().unwrap());
    let known = ["/api/v1/namespaces//configmaps?labelSelector=absent".into()];
    for target in known.into_iter().chain((0..count).map(|_| target(&mut random, &site.namespace))) {
        let (expected, actual) = (outcome(direct.get(&target).await), outcome(through.get(&target).await));
        if actual != expected {
            // The server lists a namespace named `..` as empty. The gate refuses that segment wherever it stands.
            assert!(
                actual.0 == 400 && (expected.0 >= 300 || target.contains("..") || target.contains("%2E%2E")),
                "{target}: {actual:?} in place of {expected:?}"
            );
            refused += 1;
        }
        served += usize::from(actual.0 == 200);
        let closed = through.get(&format!("/clusters/other{target}")).await.code;
        assert!([400, 410, 503].contains(&closed), "{target}: {closed}");
    }
    println!("of {count} targets, {served} were served and {refused} refused by the gate alone");
    assert!(served > count / 5 && refused > 0);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn kubectl_gets_an_answer_to_a_long_selector_and_shows_an_error_for_one_that_is_too_long() {
    let site = Site::new().await;
    site.alice
        .send("POST", &site.configmaps, json!({"metadata": {"name": "found", "labels": {"a": "v0"}}}))
        .await
        .ok();
    let kubectl = site.kubectl(&site.alice);
    let get = async |values: usize| {
        let selector =
            format!("a in ({})", Vec::from_iter((0..values).map(|number| format!("v{number}"))).join(","));
        crate::support::process::run(kubectl.command("get configmaps -o name -l").arg(selector)).await
    };
    assert_eq!(get(7000).await.ok(), "configmap/found\n");
    assert_contains(&get(13_000).await.error(), "over 64 KiB");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_client_certificate_that_says_it_is_a_ca_is_verified_like_any_other() {
    let site = Site::new().await;
    let mut params = subject("carol", &["devs"]);
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let good = site.gate.client.certificate(USERS.sign(params.clone()));
    let user = site.kubectl(&good).whoami("").await;
    assert_eq!(
        (&user["username"], &user),
        (&json!("carol"), &site.kubectl(&good.at(&site.a.url)).whoami("").await)
    );

    let (mut expired, mut for_servers) = (params.clone(), params.clone());
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    for_servers.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    // This issuer has the right name, and another key.
    let forged = crate::support::pki::Authority::new("users").sign(params.clone());
    for leaf in [SERVERS.sign(params), forged, USERS.sign(expired), USERS.sign(for_servers)] {
        let caller = site.gate.client.certificate(leaf);
        caller.get(&site.configmaps).await.failure(401);
        caller.at(&site.a.url).get(&site.configmaps).await.failure(401);
    }
}
