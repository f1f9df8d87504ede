//! The gate's reading of a URL, from its log, against the server's, from its audit log.

use std::collections::{BTreeSet, HashMap};

use axum::body::Body;
use fastrand::Rng;
use serde_json::Value;

use crate::support::{kube::Site, until};

const REQUESTS: usize = 800;

fn generate(rng: &mut Rng) -> (&'static str, String) {
    let mut pick = |choices: &[&'static str]| choices[rng.usize(..choices.len())];
    let method =
        pick(&["GET", "GET", "GET", "GET", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]);
    let path = [
        pick(&[
            "/api/v1",
            "/api/v1",
            "/apis/apps/v1",
            "/apis/no.such/v9",
            "/%61pi%2Fv1",
            "/apis/apps",
            "/api",
            "/other/v1",
        ]),
        pick(&["", "", "", "", "/watch", "/w%61tch", "/proxy"]),
        pick(&["", "", "/namespaces/n", "/namespaces/watch", "/namespaces"]),
        pick(&["/pods", "/pods", "/configmaps", "/status", "/finalize", "/Pods"]),
        pick(&["", "", "", "", "/x", "/x/status", "/x%2Flog", "/x/proxy/a/b", "/a%20b", "/watch"]),
        pick(&["", "", "", "/"]),
    ];
    let watch = [
        "watch",
        "watch=",
        "watch=1",
        "watch=0",
        "watch=00",
        "watch=false",
        "watch=FALSE",
        "watch=fal%C5%BFe",
        "watch=no",
        "watch=+0",
        "watch=%30",
        "w%61tch=true",
        "Watch=1",
        "watch=%zz",
        "watch=1;x",
        "x=1;watch=1",
        "watch%3D1",
        "",
    ];
    let other = [
        "",
        "",
        "limit=5",
        "resourceVersion=7",
        "fieldSelector=metadata.name%3Dx",
        "fieldSelector=metadata.name==y,a=b",
        "fieldSelector=metadata.name!=x",
        "fieldSelector=metadata.name=a%2Fb",
        "fieldSelector=metadata.name=a%5C,b",
        "limit=bad",
    ];
    (method, format!("{}?{}&{}&{}", path.concat(), pick(&watch), pick(&other), pick(&watch)))
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_gate_reads_generated_urls_as_the_audit_log_does() {
    let site = Site::new().await;
    let client = site.gate.client.token("auditee-token").sharing().await;
    let mut rng = Rng::with_seed(410);
    let mut sent = Vec::new();
    for number in 0..REQUESTS {
        let (method, target) = generate(&mut rng);
        let prefix = ["", "/clusters/team", "/clusters/root%3Aorg:team"][number % 3];
        let client = client.header("audit-id", &number.to_string());
        let response = client.begin(method, &format!("{prefix}{target}"), Body::empty()).await.unwrap();
        // The server cannot classify a `/watch` with nothing after it, and fails before it audits.
        if response.status() != 500 {
            sent.push((number, method, target));
        }
    }
    assert!(sent.len() > REQUESTS * 9 / 10);
    let by_id = |lines: Vec<Value>, key: &str| -> HashMap<usize, Value> {
        lines.into_iter().map(|line| (line[key].as_str().unwrap().parse().unwrap(), line)).collect()
    };
    until("the audit log", async || by_id(site.a.audit_log(), "auditID").len() == sent.len()).await;
    let (audited, logged) =
        (by_id(site.a.audit_log(), "auditID"), by_id(site.gate.logged("request"), "audit_id"));

    let mut verbs = BTreeSet::new();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    for (number, method, target) in &sent {
        let (server, gate) = (&audited[number], &logged[number]);
        assert_eq!(server["requestURI"], *target, "the target goes on byte for byte");
        let verb = Some(text(&server["verb"])).filter(|verb| !["", "options"].contains(&verb.as_str()));
        assert_eq!(text(&gate["verb"]), verb.unwrap_or("other".into()), "{method} {target}");
        verbs.insert(text(&gate["verb"]));
        for (ours, theirs) in [
            ("group", "apiGroup"),
            ("resource", "resource"),
            ("subresource", "subresource"),
            ("namespace", "namespace"),
        ] {
            assert_eq!(text(&gate[ours]), text(&server["objectRef"][theirs]), "{ours} of {method} {target}");
        }
        // The server ignores the selector of a list that it is going to refuse for another option.
        if !target.contains("limit=bad") {
            assert_eq!(text(&gate["name"]), text(&server["objectRef"]["name"]), "name of {method} {target}");
        }
    }
    assert_eq!(verbs.len(), 13, "every verb is covered: {verbs:?}");
}
