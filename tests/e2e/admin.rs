//! The admin API.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::{
    assert_contains,
    http::Client,
    mock::{JSON, Mock},
};

const TEAM: &str = "/v1/migrations/team";

#[tokio::test]
async fn every_documented_route_exists_and_only_v1_needs_the_token() {
    let (_mock, gate, _) = crate::faults::enabled().await;
    let stranger = Client::new(&gate.admin.url);
    let document = stranger.get("/openapi.json").await.ok();
    let mut operations = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let (method, target) = (
                method.to_uppercase(),
                path.replace("{cluster}", &format!("c{operations}"))
                    .replace("{name}", "f")
                    .replace("{shard}", "b"),
            );
            let is_guarded = path.starts_with("/v1/");
            assert_eq!(operation.get("security").is_some(), is_guarded, "{method} {path}");
            for caller in [stranger.clone(), stranger.token("wrong"), stranger.token("")] {
                assert_eq!(
                    caller.send(&method, &target, "").await.code == 401,
                    is_guarded,
                    "{method} {path}"
                );
            }
            if path.contains("{cluster}") {
                gate.close(&format!("c{operations}")).await;
            }
            gate.fault("hang: {}").await;
            let body = match path.as_str() {
                "/v1/peer/unknown-writes" | "/v1/peer/clients" | "/v1/peer/watches/confirm" => {
                    r#"{"cluster": "team", "revision": 1}"#
                }
                "/v1/clusters/{cluster}/watches/confirm" => r#"{"revision": 1}"#,
                path if path.contains("{name}") => r#"{"hang": {}}"#,
                _ => "",
            };
            let reply = gate.admin.send(&method, &target, body).await;
            match path.as_str() {
                "/v1/peer" | "/v1/replicas/{name}" => assert_contains(&reply.failure(404), "no replicas"),
                "/v1/gates/{shard}" => assert_contains(&reply.failure(404), "does not follow kcp"),
                "/v1/migrations/{cluster}/rewrite" => {
                    assert_contains(&reply.failure(409), "awaits no rewrite")
                }
                _ => assert_eq!(reply.code, 200, "{method} {path}"),
            }
            operations += 1;
        }
    }
    assert_eq!(operations, 37);
    let documented = document["components"]["schemas"]["Migration"]["properties"].as_object().unwrap();
    for field in gate.close("team").await.as_object().unwrap().keys() {
        assert!(documented.contains_key(field), "{field}");
    }
    stranger.get("/v1/unknown").await.failure(401);
    gate.admin.get("/v1/unknown").await.failure(404);
    gate.admin.send("PATCH", TEAM, "").await.failure(405);
}

#[tokio::test]
async fn of_racing_starts_one_wins_and_the_rest_learn_its_name() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let replies =
        join_all((0..16).map(|n| gate.try_close("team", json!({"owner": format!("racer-{n}.")})))).await;
    let (won, lost): (Vec<_>, Vec<_>) = replies.into_iter().partition(|reply| reply.code == 200);
    assert_eq!(won.len(), 1);
    for reply in lost {
        assert_contains(&reply.failure(409), won[0].json()["owner"].as_str().unwrap());
    }
}

#[tokio::test]
async fn changes_honour_the_owner_and_if_match_and_are_logged_once() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let first = gate.try_close("team", json!({"owner": "ann"})).await;
    assert_eq!(gate.try_close("team", json!({"owner": "ann"})).await.ok(), first.ok());
    gate.admin.send("DELETE", TEAM, "").await.failure(409);
    assert_eq!(
        gate.admin.send("DELETE", &format!("{TEAM}?owner=ben&force=true"), "").await.ok()["phase"],
        "Aborted"
    );

    gate.try_close("team", json!({"owner": "ann"})).await.ok();
    let finish = format!("{TEAM}/finish?owner=ann");
    let with_etag = |etag: &http::HeaderValue| gate.admin.header("if-match", etag.to_str().unwrap());
    with_etag(&first.headers["etag"]).send("POST", &finish, "").await.failure(412);
    let current = gate.admin.get(TEAM).await;
    assert_eq!(
        with_etag(&current.headers["etag"]).send("POST", &finish, "").await.ok()["phase"],
        "Completed"
    );

    let logged = gate.logged("migration changed");
    let changes: Vec<_> =
        logged.iter().map(|line| json!([line["phase"], line["by"], line["forced"]])).collect();
    let start = [json!(["Draining", "ann", false]), json!(["Migrating", "ann", false])];
    let expected = json!([
        start[0],
        start[1],
        ["Aborted", "ben", true],
        start[0],
        start[1],
        ["Completed", "ann", false]
    ]);
    assert_eq!(json!(changes), expected);
    assert_contains(logged[0]["from"].as_str().unwrap(), "127.0.0.1:");
}

#[tokio::test]
async fn bad_input_is_named_and_changes_nothing() {
    let (_mock, gate, _) = Mock::behind_gate().await;
    let huge = json!({"owner": "x".repeat(200_000)}).to_string();
    for (method, target, body, code, cause) in [
        ("PUT", TEAM, "{", 400, "not a JSON object"),
        ("PUT", TEAM, "[]", 400, "not a JSON object"),
        ("PUT", TEAM, r#"{"destinaton":"a"}"#, 422, "destinaton"),
        ("PUT", TEAM, r#"{"destination":"z"}"#, 422, "the config declares a"),
        ("PUT", TEAM, r#"{"paths":["Root"]}"#, 422, "paths[0]"),
        ("PUT", TEAM, r#"{"owner":"a\nb"}"#, 422, "control characters"),
        ("PUT", TEAM, &huge, 413, "over"),
        ("PUT", "/v1/migrations/team?owner=ann", "", 400, "JSON body"),
        ("PUT", "/v1/migrations/*", "", 400, "not a valid cluster"),
        ("PUT", "/v1/migrations/a%2F..%2Fb", "", 400, "not a valid cluster"),
        ("PUT", "/v1/migrations/%FF", "", 400, "UTF-8"),
        ("GET", TEAM, "", 404, "no migration"),
        ("DELETE", TEAM, "", 404, "no migration"),
        ("DELETE", "/v1/migrations/team?force=perhaps", "", 400, "true or false"),
        ("DELETE", "/v1/migrations/team?froce=true", "", 400, "froce"),
        ("POST", "/v1/migrations/team/finish", r#"{"owner":"ann"}"#, 400, "in the query"),
    ] {
        assert_contains(&gate.admin.send(method, target, body).await.failure(code), cause);
    }
    assert_eq!(gate.admin.get("/v1/migrations").await.ok(), json!({"items": []}));
    let as_curl_sends_it = gate.admin.header("content-type", "application/x-www-form-urlencoded");
    assert_eq!(as_curl_sends_it.send("PUT", TEAM, r#"{"owner":"ann"}"#).await.ok()["owner"], "ann");
}

#[tokio::test]
async fn metrics_count_what_happened_and_logs_hold_no_credential() {
    let (mock, gate, client) = Mock::behind_gate().await;
    let _watch = mock.open(&client, "/clusters/other/api/v1/pods?watch=1", JSON).await;
    gate.close("team").await;
    client.get("/clusters/team/api/v1/pods?resourceVersion=5").await.failure(410);
    client.send("POST", "/clusters/team/api/v1/pods", "{}").await.failure(503);
    client.send("INVENTED", "/clusters/other/api", "").await.ok();
    client.get("/clusters/a/../b").await.failure(400);
    for series in [
        r#"shardgate_requests_total{verb="watch",code="200",decision="forwarded"}"#,
        r#"shardgate_requests_total{verb="list",code="410",decision="expired"}"#,
        r#"shardgate_requests_total{verb="create",code="503",decision="refused"}"#,
        r#"shardgate_requests_total{verb="other",code="200",decision="forwarded"}"#,
        r#"shardgate_requests_total{verb="other",code="400",decision="rejected"}"#,
        r#"shardgate_request_duration_seconds_count{verb="list"}"#,
        r#"shardgate_migrations{phase="Migrating"}"#,
        r#"shardgate_upstream_connections{shard="a"}"#,
        "shardgate_open_watches",
    ] {
        assert_eq!(gate.metric(series).await, 1.0, "{series}");
    }
    let (log, admin_token) =
        (gate.process.output(), std::fs::read_to_string(gate.path("state/admin.token")).unwrap());
    assert_eq!(gate.logged("request").len(), 5);
    assert!(!log.contains("opaque") && !log.contains(admin_token.trim()), "{log}");
}

#[tokio::test]
async fn a_bad_floor_or_deadline_is_refused_and_a_repeated_finish_corrects_the_groups() {
    let (_mock, gate, client) = Mock::behind_gate().await;
    assert_contains(&gate.try_close("team", json!({"deadline": "0s"})).await.failure(422), "above zero");
    let only_if_new = gate.admin.header("if-none-match", "*");
    only_if_new.send("PUT", "/v1/migrations/team", "").await.ok();
    only_if_new.send("PUT", "/v1/migrations/team", "").await.failure(412);
    for (query, cause) in [
        ("floor=", "a whole number above zero"),
        ("floor=-1", "a whole number above zero"),
        ("floor=9223372036854775808", "a whole number above zero"),
        ("exemptGroups=metrics.k8s.io", "needs a floor"),
        ("floor=7&exemptGroups=metrics.k8s.io/v1", "holds API groups"),
    ] {
        let refused = gate.admin.send("POST", &format!("/v1/migrations/team/finish?{query}"), "").await;
        assert_contains(&refused.failure(400), cause);
    }
    gate.admin.send("DELETE", "/v1/migrations/team?floor=7", "").await.failure(400);

    let metrics = "/clusters/team/apis/metrics.k8s.io/v1/pods?resourceVersion=3";
    gate.run("migration finish team --floor 7").await.ok();
    client.get(metrics).await.failure(410);
    gate.run("migration finish team --floor 7 --exempt-group metrics.k8s.io").await.ok();
    client.get(metrics).await.ok();
    client.get("/clusters/team/api/v1/pods?resourceVersion=3").await.failure(410);
}
