//! `/ui`, in a real browser.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::{HOSTILE, HOSTILE_AS_TEXT, with_read_token};
use crate::support::{assert_contains, browser::Browser, gate::Gate, mock::JSON, process::free_port, until};

const WATCH: &str = "/clusters/team/api/v1/pods?watch=1";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/test"]
async fn the_page_follows_a_migration_for_a_viewer_and_for_nobody_else() {
    let down = format!("https://127.0.0.1:{}", free_port());
    let (mock, mut gate) = with_read_token(|config| config["shards"][1]["url"] = down.clone().into()).await;
    let (watcher, hostile) =
        (gate.client.token("t").header("user-agent", "kopf/1"), gate.client.header("user-agent", HOSTILE));
    let _watches = [mock.open(&watcher, WATCH, JSON).await, mock.open(&hostile, WATCH, JSON).await];
    gate.reopen("other").await;
    let mut tab = Browser::start().await;
    for domain in ["Network", "Log", "Runtime"] {
        tab.call(&format!("{domain}.enable"), json!({}));
    }
    tab.call("Page.navigate", json!({"url": format!("{}/ui", gate.admin.url)}));
    tab.until_it_shows("#login", "Paste the read token").await;
    tab.enter("#token", "a-wrong-guess");
    tab.until_it_shows("#problem", "does not accept this token").await;
    assert_eq!(tab.evaluate("document.querySelector('main').textContent"), "");
    tab.enter("#token", " read-only ");
    tab.until_it_shows("#shards", &format!("b kcp {down} - 0 cannot be reached")).await;
    tab.until_it_shows("#fenced", "other").await;
    assert_eq!((tab.text("#login"), tab.text("#problem")), (String::new(), String::new()));

    // From here on nobody touches the page.
    gate.fault("match: {resources: [secrets]}, respond: {code: 429}").await;
    gate.try_close("team", json!({"owner": "<i>x</i>"})).await.ok();
    tab.until_it_shows("#closed", "team Migrating <i>x</i>").await;
    tab.until_it_shows("#clients", "kopf keeps objects").await;
    gate.run("migration finish team --force").await.ok();
    let _again = mock.open(&watcher, WATCH, JSON).await;
    tab.until_it_shows(".timeline", "(kopf/1) back after").await;
    assert_contains(&tab.text(".timeline"), &format!("({HOSTILE_AS_TEXT}) not yet back"));
    tab.until_it_shows("#faults", "f respond code=429 resources=secrets").await;
    assert_eq!(tab.evaluate("document.querySelectorAll('main :is(img, i, script)').length"), 0);
    let ends = tab.evaluate(
        "[...document.querySelectorAll('.lane rect')].map(bar => bar.getBoundingClientRect().right)",
    );
    let [draining, migrating, away, back] = [0, 1, 2, 3].map(|lane| ends[lane].as_f64().unwrap());
    assert!(draining < migrating && migrating <= back && back < away, "{ends}");

    for (scheme, background) in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(18, 22, 28)")] {
        tab.call(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
        assert_eq!(tab.evaluate("getComputedStyle(document.body).backgroundColor"), background);
    }
    for width in [320, 850, 1400] {
        tab.call(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": false}),
        );
        let overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth";
        assert_eq!(tab.evaluate(overflow), 0, "at {width} pixels");
    }
    tab.evaluate("document.querySelector('#history a[href*=other]').click()");
    tab.until_it_shows("#report", "Cluster other").await;
    tab.enter("#find", "TEA");
    until("the search", async || !tab.text("#history").contains("other")).await;
    tab.until_it_shows("#report", "Cluster team").await;

    let events = |method: &'static str| {
        tab.events.iter().filter(move |event| event["method"] == method).map(|event| &event["params"])
    };
    let requests = Vec::from_iter(events("Network.requestWillBeSent").map(|event| &event["request"]));
    let is_own = |url: &str| url.starts_with(&gate.admin.url) || url.starts_with("data:");
    assert!(
        requests.len() > 5
            && requests
                .iter()
                .all(|request| is_own(request["url"].as_str().unwrap()) && request["method"] == "GET")
    );
    let complaints = events("Log.entryAdded").filter(|event| event["entry"]["source"] == "security");
    assert_eq!(Vec::from_iter(complaints.chain(events("Runtime.exceptionThrown"))), [] as [&Value; 0]);
    gate.kill().await;
    tab.until_it_shows("#problem", "out of date").await;
    tab.evaluate("document.querySelector('#forget').click()");
    assert_eq!(tab.evaluate("document.querySelector('main').textContent + sessionStorage.length"), "0");
}

#[tokio::test]
async fn the_page_stays_small_with_a_hundred_thousand_fenced_clusters() {
    let (_mock, mut gate) = with_read_token(|_| {}).await;
    gate.kill().await;
    let now = jiff::Timestamp::now();
    let records = (0..100_000).map(|n| {
        format!(
            r#""c{n}":{{"cluster":"c{n}","phase":"Completed","owner":"admin","origin":"a","destination":null,"paths":[],"hold":null,"fence":null,"revision":{n},"startedAt":"{now}","endedAt":"{now}"}}"#
        )
    });
    let state = format!(r#"{{"revision":100000,"migrations":{{{}}}}}"#, Vec::from_iter(records).join(","));
    let checksum = String::from_iter(
        digest(&SHA256, state.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")),
    );
    std::fs::write(
        gate.path("state/state.json"),
        format!(r#"{{"version":1,"sha256":"{checksum}","state":{state}}}"#),
    )
    .unwrap();
    let gate = Gate::serve(gate.dir, "--config gate.json".into()).await;
    let section =
        async |tail| String::from_utf8(gate.admin.get(&format!("/v1/ui/{tail}")).await.body.into()).unwrap();
    let whole = section("migrations").await + &section("gate").await;
    assert!(whole.len() < 64 << 10, "{}", whole.len());
    assert_contains(&whole, "And 99950 more.");
    assert_contains(&section("migrations?find=c54321").await, "Clients of c54321");
    assert_eq!(gate.admin.get("/v1/history").await.ok()["items"].as_array().unwrap().len(), 500);
}
