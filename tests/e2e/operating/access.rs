//! Operators and viewers.

use serde_json::{Value, json};

use super::with_roles;
use crate::support::{
    assert_contains, columns,
    gate::{config, folder_with, shardgate},
    http::Client,
    pki::{self, Authority, USERS},
    process::run,
    until,
};

const TEAM: &str = "/v1/migrations/team";

#[tokio::test]
async fn each_credential_allows_exactly_its_role_on_every_route() {
    let (_mock, gate) = with_roles().await;
    let stranger = Client::new(&gate.admin.url);
    let user = |name, groups| stranger.certificate(USERS.client(name, groups));
    let mut expired = pki::subject("ann", &[]);
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let foreign = Authority::new("users").client("ann", &[]);
    // The refusals of a read and of a change, with 0 for none.
    let callers = [
        ("an operator", user("ann", &[]), [0, 0]),
        ("an operators' group", user("bo", &["sre"]), [0, 0]),
        ("a user named as that group", user("sre", &[]), [403, 403]),
        ("a viewers' group", user("cy", &["support"]), [0, 403]),
        ("the read token", stranger.token("read-only"), [0, 403]),
        (
            "another site's page in an operator's browser",
            user("ann", &[]).header("origin", "https://example.com"),
            [0, 403],
        ),
        ("an expired certificate", stranger.certificate(USERS.sign(expired)), [401, 401]),
        ("another CA", stranger.certificate(foreign.clone()), [401, 401]),
        ("the admin token beside a bad certificate", gate.admin.certificate(foreign), [0, 0]),
        ("a header that names a user", stranger.header("x-remote-user", "ann"), [401, 401]),
    ];
    let document = stranger.get("/openapi.json").await.ok();
    for (who, caller, refusals) in callers {
        let caller = caller.sharing().await;
        for (path, methods) in
            document["paths"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with("/v1"))
        {
            for method in methods.as_object().unwrap().keys() {
                let target = path.replace("{cluster}", "team").replace("{name}", "f");
                let code = caller.send(&method.to_uppercase(), &target, "").await.code;
                let is_change = method != "get" || path.starts_with("/v1/peer");
                let refusal = if [401, 403].contains(&code) { code } else { 0 };
                assert_eq!(refusal, refusals[usize::from(is_change)], "{who}: {method} {path}");
            }
        }
    }
}

#[tokio::test]
async fn the_log_and_the_history_name_who_gave_an_order_whatever_the_owner() {
    let (_mock, gate) = with_roles().await;
    let as_ann = "--ca-file ca.crt --cert-file ann.crt --key-file ann.key";
    gate.run(&format!("migration start team --owner admin-token {as_ann}")).await.ok();
    let refused =
        gate.run("migration abort team --force --ca-file ca.crt --token-file read.token").await.error();
    assert_contains(&refused, "read-token can only read");
    gate.run("migration abort team --force --ca-file ca.crt").await.ok();
    let history: Value =
        serde_json::from_str(&gate.run(&format!("migration history -o json {as_ann}")).await.ok()).unwrap();
    let expected = json!([["admin-token", "user:ann", "admin-token", true]]);
    assert_eq!(columns(&history["items"], &["owner", "startedBy", "endedBy", "forced"]), expected);
    let expected = json!([["Draining", "user:ann"], ["Migrating", "the gate"], ["Aborted", "admin-token"]]);
    assert_eq!(columns(&gate.logged("migration changed").into(), &["phase", "identity"]), expected);
    let refusals =
        columns(&gate.logged("admin call refused").into(), &["identity", "method", "path", "code"]);
    assert_eq!(refusals, json!([["read-token", "DELETE", TEAM, 403]]));

    let mut by_environment = gate.command("migration start other --ca-file ca.crt");
    run(by_environment.env("SHARDGATE_CERT_FILE", "ann.crt").env("SHARDGATE_KEY_FILE", "ann.key")).await.ok();
    assert_eq!(gate.admin.get("/v1/clusters/other/report").await.ok()["startedBy"], "user:ann");

    // A certificate is used in place of the token that the environment names, so its refusal shows.
    Authority::new("other").client("ann", &[]).write(gate.dir.path(), "ann");
    assert_contains(
        &gate.run(&format!("status {as_ann}")).await.error(),
        "the client certificate is not accepted",
    );
    assert_contains(
        &gate.run(&format!("status {as_ann} --admin http://127.0.0.1:1")).await.error(),
        "needs https",
    );

    let guesser = Client::new(&gate.admin.url).token("a-wrong-guess").sharing().await;
    for _ in 0..300 {
        guesser.get(TEAM).await.failure(401);
    }
    assert!((20..30).contains(&gate.logged("admin call refused").len()));
    assert!(!["a-wrong-guess", "read-only"].iter().any(|token| gate.process.output().contains(token)));
}

#[tokio::test]
async fn a_changed_file_takes_access_away_from_an_open_connection() {
    let (_mock, gate) = with_roles().await;
    let stranger = Client::new(&gate.admin.url);
    let connect = async |user| stranger.certificate(USERS.client(user, &["support"])).sharing().await;
    let (ann, viewer, reader) =
        (connect("ann").await, connect("cy").await, stranger.token("read-only").sharing().await);
    ann.send("PUT", TEAM, "").await.ok();

    let config = std::fs::read_to_string(gate.path("gate.json")).unwrap();
    std::fs::write(gate.path("gate.json"), config.replace("\"ann\",", "")).unwrap();
    gate.process.signal("HUP");
    until("ann to be a viewer", async || ann.send("PUT", TEAM, "").await.code == 403).await;
    std::fs::write(gate.path("read.token"), "renewed").unwrap();
    until("the old token to end", async || reader.get(TEAM).await.code == 401).await;
    stranger.token("renewed").get(TEAM).await.ok();
    viewer.get(TEAM).await.ok();
    let next = Authority::new("next");
    std::fs::write(gate.path("client-ca.crt"), next.pem()).unwrap();
    until("the old CA to end", async || viewer.get(TEAM).await.code == 401).await;
    stranger.certificate(next.client("cy", &["support"])).get(TEAM).await.ok();
}

#[tokio::test]
async fn roles_that_cannot_work_are_refused_with_their_key() {
    for (keys, cause) in [
        (json!({"clientCAFile": "client-ca.crt"}), "admin.clientCAFile: a certificate alone allows nothing"),
        (json!({"viewers": ["support"]}), "admin.viewers: these are names in client certificates"),
        (
            json!({"clientCAFile": "client-ca.crt", "operators": ["ann", "group:"]}),
            "admin.operators[1]: name a user",
        ),
        (
            json!({"clientCAFile": "client-ca.crt", "operators": ["ann"], "certFile": null, "keyFile": null}),
            "need TLS",
        ),
        (
            json!({"tokenFile": "same", "readTokenFile": "same"}),
            "admin.readTokenFile: this is the admin token",
        ),
        (json!({"readTokenFile": "absent"}), "admin.readTokenFile: cannot read"),
    ] {
        let mut config = config("kcp", &["https://127.0.0.1:1"]);
        config["admin"] = json!({"certFile": "server.crt", "keyFile": "server.key"});
        config["admin"].as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let dir = folder_with(&config);
        std::fs::write(dir.path().join("same"), "token").unwrap();
        assert_contains(&run(&mut shardgate(dir.path(), "check --config gate.json")).await.error(), cause);
    }
}
