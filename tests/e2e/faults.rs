//! Managing faults: the admin routes, the commands, budgets, metrics and logs.

use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::Client,
    mock::{JSON, Mock},
    until,
};

const PODS: &str = "/clusters/team/api/v1/pods";

pub(crate) async fn enabled() -> (Mock, Gate, Client) {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    config["faults"] = json!({"enabled": true});
    let gate = Gate::start(&config).await;
    let client = gate.client.token("secret-token");
    (mock, gate, client)
}

async fn codes(client: &Client, count: usize) -> Vec<u16> {
    let (client, mut codes) = (client.sharing().await, Vec::new());
    for _ in 0..count {
        codes.push(client.get(PODS).await.code);
    }
    codes
}

#[tokio::test]
async fn faults_are_off_unless_enabled_and_only_then_are_encodings_changed() {
    let watch = format!("{PODS}?watch=1");
    let asked = async |client: &Client| {
        let client = client.header("accept", "application/cbor-seq").header("accept-encoding", "gzip");
        let headers = client.get(&watch).await.ok()["headers"].take();
        json!([headers["accept"], headers["accept-encoding"]])
    };
    let (_mock, gate, client) = Mock::behind_gate().await;
    assert_contains(&gate.try_fault("f", "hang: {}").await.failure(403), "faults: {enabled: true}");
    assert_contains(&gate.run("fault list").await.error(), "not enabled");
    assert_eq!(asked(&client).await, json!([["application/cbor-seq"], ["gzip"]]));

    let (_mock, _gate, client) = enabled().await;
    assert_eq!(asked(&client).await, json!([["application/json"], null]));
}

#[tokio::test]
async fn the_oldest_fault_with_budget_left_acts() {
    let (mock, gate, client) = enabled().await;
    gate.try_fault("old", "respond: {code: 429}, skip: 1, count: 2").await.ok();
    gate.try_fault("young", "respond: {code: 500}, count: 2").await.ok();
    assert_eq!(gate.metric("active_faults").await, 2.0);
    assert_eq!(codes(&client, 5).await, [500, 429, 429, 500, 200]);
    assert_eq!([gate.fault_counts("old").await, gate.fault_counts("young").await], [[5, 2], [3, 2]]);
    assert_eq!(mock.echoed().len(), 1);

    assert_eq!(gate.metric(r#"faults_injected_total{action="respond"}"#).await, 4.0);
    assert_eq!(gate.metric(r#"decision="injected""#).await, 4.0);
    assert_eq!(gate.metric("active_faults").await, 0.0);
    let logged: Vec<_> =
        gate.logged("fault injected").iter().map(|line| json!([line["fault"], line["path"]])).collect();
    assert_eq!(logged, ["young", "old", "old", "young"].map(|name| json!([name, PODS])));
    assert!(!gate.process.output().contains("secret-token"));
}

#[tokio::test]
async fn an_older_watch_action_takes_a_watch_and_an_older_event_action_does_not() {
    let (mock, gate, client) = enabled().await;
    let watch = format!("{PODS}?watch=1");
    gate.try_fault("events", "dropEvents: {}").await.ok();
    gate.try_fault("watches", "endWatch: {how: expire}, count: 1").await.ok();
    gate.fault("respond: {code: 503}").await;
    let (stream, feed) = mock.open(&client, &watch, JSON).await;
    stream.assert_expires().await;
    feed.released().await;
    client.get(&watch).await.failure(503);
}

#[tokio::test]
async fn the_seed_that_a_fault_shows_repeats_its_run() {
    let (_mock, gate, client) = enabled().await;
    let seed = gate.fault("respond: {code: 500}, probability: 0.5").await["seed"].as_u64().unwrap();
    let first = codes(&client, 40).await;
    assert!(first.contains(&200) && first.contains(&500), "{first:?}");
    for (seed, is_same) in [(seed, true), (seed + 1, false)] {
        gate.fault(&format!("respond: {{code: 500}}, probability: 0.5, seed: {seed}")).await;
        assert_eq!(codes(&client, 40).await == first, is_same);
    }
}

#[tokio::test]
async fn a_fault_ends_by_itself_and_does_not_survive_a_restart() {
    let (_mock, gate, client) = enabled().await;
    gate.fault("hang: {}, for: 2s").await;
    assert!(client.begin("GET", PODS, "".into()).await.is_err());
    let ended = gate.admin.get("/v1/faults/f").await.ok();
    assert_eq!(json!([ended["state"], ended["secondsLeft"], ended["injected"]]), json!(["Ended", 0, 1]));
    client.get(PODS).await.ok();

    assert_eq!(gate.fault("reset: {}").await["for"], "10m");
    let gate = gate.crash_and_restart().await;
    gate.client.get(PODS).await.ok();
    assert_eq!(gate.admin.get("/v1/faults").await.ok(), json!({"items": []}));
}

#[tokio::test]
async fn a_hung_request_does_not_hold_up_a_shutdown() {
    let (_mock, mut gate, client) = enabled().await;
    gate.fault("hang: {}").await;
    let stop = async {
        gate.until_injected(1).await;
        gate.process.signal("TERM");
    };
    assert!(tokio::join!(client.begin("GET", PODS, "".into()), stop).0.is_err());
    assert_eq!(gate.process.exit_code().await, Some(0));
    assert_eq!(gate.logged("stopped")[0]["all_requests_finished"], true);
}

#[tokio::test]
async fn a_client_that_leaves_a_stalled_watch_releases_the_shard() {
    let (mock, gate, client) = enabled().await;
    gate.fault("stallWatch: {}").await;
    let watch = format!("{PODS}?watch=1");
    for client in [client.clone(), client.http1()] {
        let (stream, feed) = mock.open(&client, &watch, JSON).await;
        drop(stream);
        feed.released().await;
    }
    let websocket = client.websocket().header("manual", "1");
    let shard = async { mock.next_call().await.switch_protocols().await };
    let (tunnel, _shard) = tokio::join!(websocket.tunnel("GET", &watch), shard);
    until("the tunnel to count as a watch", async || gate.metric("open_watches").await == 1.0).await;
    drop(tunnel);
    until("the watches to go", async || gate.metric("open_watches").await == 0.0).await;
}

#[tokio::test]
async fn every_spelling_of_a_cluster_is_matched() {
    let (_mock, gate, client) = enabled().await;
    for spelling in ["team", "root:org:team"] {
        gate.fault(&format!("respond: {{code: 503}}, match: {{clusters: ['{spelling}']}}")).await;
        for (cluster, code) in [("team", 503), ("root%3Aorg%3Ateam", 503), ("other", 200), ("*", 200)] {
            assert_eq!(
                client.get(&format!("/clusters/{cluster}/api")).await.code,
                code,
                "{spelling} {cluster}"
            );
        }
    }
}

#[tokio::test]
async fn respond_can_be_reworded() {
    let (_mock, gate, client) = enabled().await;
    gate.fault("respond: {code: 429, format: text, retryAfter: 2500ms}").await;
    let reply = client.get(PODS).await;
    assert_eq!(reply.body, "Too many requests, please try again later.\n");
    assert_eq!(
        ["content-type", "retry-after"].map(|name| &reply.headers[name]),
        ["text/plain; charset=utf-8", "3"]
    );

    gate.fault(r#"respond: {code: 504, causes: false, retryAfter: 0s, reason: R, message: "<a>\n"}"#).await;
    let reply = client.get(PODS).await;
    assert_eq!((reply.failure(504).as_str(), reply.headers.get("retry-after")), ("<a>\n", None));
    assert_eq!((&reply.json()["reason"], &reply.json()["details"]), (&json!("R"), &json!({})));
}

#[tokio::test]
async fn a_bad_fault_is_refused_and_the_old_one_stays() {
    let (_mock, gate, client) = enabled().await;
    gate.fault("respond: {code: 503}").await;
    for (spec, reason) in [
        ("hang: {}, reset: {}", "exactly one action"),
        ("hang: {}, mach: {}", "unknown field `mach`"),
        ("hang: {}, match: {verbs: [read]}", "match.verbs[0]: unknown variant `read`"),
        ("dropEvents: {}, match: {verbs: [list]}", "fits no watch"),
        ("hang: {}, name: other", "name: the fault is added as \"f\""),
        ("hang: {}, for: soon", "not a duration"),
        ("", "no action"),
    ] {
        assert_contains(&gate.try_fault("f", spec).await.failure(422), reason);
    }
    assert_contains(&gate.try_fault("a%0Ab", "hang: {}").await.failure(400), "not a valid fault name");
    gate.admin.send("DELETE", "/v1/faults/absent", "").await.failure(404);
    client.get(PODS).await.failure(503);
}

#[tokio::test]
async fn flags_and_files_say_the_same() {
    let (_mock, gate, _) = enabled().await;
    let spec = |mut fault: Value| {
        fault.as_object_mut().unwrap().retain(|key, _| !["addedAt", "secondsLeft"].contains(&key.as_str()));
        fault
    };
    for (flags, yaml) in [
        (
            "--respond 429 --retry-after 2s --reason R --message M --format text --verb LIST,get --resource pods \
             --cluster team --api-group apps -n ns --name a --path /apis --user-agent ua --continued --resumes",
            "respond: {code: 429, retryAfter: 2s, reason: R, message: M, format: text}, match: {verbs: [list, get], \
             resources: [pods], clusters: [team], apiGroups: [apps], namespaces: [ns], names: [a], paths: [/apis], \
             userAgents: [ua], continued: true, resumes: true}",
        ),
        ("--delay 1s --jitter 2s --skip 1 --count 2", "delay: {duration: 1s, jitter: 2s}, skip: 1, count: 2"),
        ("--hang --probability 0.5 --for 3m", "hang: {}, probability: 0.5, for: 3m"),
        ("--reset", "reset: {}"),
        ("--go-away", "goAway: {}"),
        ("--lose-response", "loseResponse: {}"),
        ("--lose-response 500", "loseResponse: {code: 500}"),
        ("--throttle 9", "throttle: {bytesPerSecond: 9}"),
        ("--truncate 9", "truncate: {afterBytes: 9}"),
        ("--stale-list 9s", "staleList: {age: 9s}"),
        (
            "--end-watch expire --after 1s --after-events 2 --linger",
            "endWatch: {how: expire, after: 1s, afterEvents: 2, linger: true}",
        ),
        ("--stall-watch", "stallWatch: {}"),
        ("--drop-events deleted,added", "dropEvents: {types: [DELETED, ADDED]}"),
        ("--duplicate-events --status-only", "duplicateEvents: {statusOnly: true}"),
        ("--delay-events 1s --types BOOKMARK", "delayEvents: {duration: 1s, types: [BOOKMARK]}"),
    ] {
        std::fs::write(gate.path("f.yaml"), format!("\u{feff}---\r\n{{name: f, {yaml}}}\r\n")).unwrap();
        let add = async |arguments: &str| {
            spec(
                serde_json::from_str(
                    &gate.run(&format!("fault add {arguments} --seed 7 -o json")).await.ok(),
                )
                .unwrap(),
            )
        };
        let expected = spec(gate.fault(&format!("{yaml}, seed: 7")).await);
        assert_eq!([add(&format!("f {flags}")).await, add("-f f.yaml").await], [expected.clone(), expected]);
    }
}

#[tokio::test]
async fn the_commands_show_counts_and_time_left_and_name_mistakes() {
    let (_mock, gate, client) = enabled().await;
    gate.run("fault add outage --verb list,watch --resource pods --respond 503 --for 3m --count 5")
        .await
        .ok();
    codes(&client, 2).await;
    let listed = gate.run("fault list").await.ok().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_contains(&listed, "TIME LEFT outage respond code=503 resources=pods verbs=list,watch 2 2/5 ");
    assert!(listed.ends_with('s') || listed.ends_with("3m"), "{listed}");
    assert_contains(&gate.run("status").await.ok(), "Faults:          1");

    std::fs::write(gate.path("f.yaml"), "match:\n  verbs: [get]\nstallWatch: {}\n").unwrap();
    for (arguments, reason) in [
        ("add f -f f.yaml", "f.yaml:3: stallWatch: this acts on watches only"),
        ("add f --hang --reset", "exactly one action"),
        ("add f --hang --jitter 1s", "--jitter works only with --delay"),
        ("remove absent", "no fault \"absent\""),
    ] {
        assert_contains(&gate.run(&format!("fault {arguments}")).await.error(), reason);
    }
    assert_contains(&gate.run("fault clear").await.ok(), "outage");
    assert_contains(&gate.run("fault list").await.ok(), "No faults");
}

#[tokio::test]
async fn every_recipe_in_the_manual_is_accepted() {
    let (_mock, gate, _) = enabled().await;
    let recipes = include_str!("../../docs/reference/faults.md").split('`');
    let recipes: Vec<_> =
        recipes.filter(|code| code.starts_with("f --") || code.starts_with("cut --")).collect();
    assert!(recipes.len() >= 16);
    for recipe in recipes {
        gate.run(&format!("fault add {recipe}")).await.ok();
    }
}
