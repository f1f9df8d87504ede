//! `/ui`, in a real browser.

use serde_json::{Value, json};

use super::{HOSTILE, HOSTILE_AS_TEXT, with_read_token, with_roles};
use crate::support::{assert_contains, browser::Browser, mock::JSON, pki::USERS, process::free_port};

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
    tab.go_to(&format!("{}/ui", gate.admin.url));
    tab.until_it_shows("#login", "Paste the read token").await;
    tab.enter("#token", "a-wrong-guess");
    tab.until_it_shows("#refusal", "does not accept this token").await;
    assert_eq!(tab.evaluate("document.querySelector('main').textContent"), "");
    tab.enter("#token", " read-only ");
    tab.until_it_shows("#shards", &format!("b kcp {down} 0 cannot be reached")).await;
    tab.until_it_shows("#clusters", "other a Fenced").await;
    assert_eq!(tab.text("#login"), "");
    let refusal = gate.run("status --check").await.error();
    assert_contains(&tab.text("#health"), refusal.trim().strip_prefix("error: unhealthy: ").unwrap());

    gate.fault("match: {resources: [secrets]}, respond: {code: 429}").await;
    gate.try_close("team", json!({"owner": "<i>x</i>"})).await.ok();
    tab.until_it_shows("#closed", "team Migrating <i>x</i>").await;
    tab.until_title_is("Unhealthy: shard b. Active: fault f").await;
    tab.resize(1200, 600);
    assert_eq!(
        tab.evaluate("document.querySelector('#health').getBoundingClientRect().bottom < innerHeight"),
        true
    );
    tab.click("#closed a");
    tab.until_it_shows("#clients", "kopf keeps objects").await;
    gate.run("migration finish team --force").await.ok();
    let _again = mock.open(&watcher, WATCH, JSON).await;
    tab.until_it_shows("#timeline", "(kopf/1) back after").await;
    assert_contains(&tab.text("#timeline"), &format!("({HOSTILE_AS_TEXT}) not yet back"));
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
        tab.resize(width, 700);
        let overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth";
        assert_eq!(tab.evaluate(overflow), 0, "at {width} pixels");
    }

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
    tab.until_it_shows("#notice", "the gate cannot be read").await;
    tab.evaluate("document.querySelector('#forget').click()");
    assert_eq!(tab.evaluate("document.querySelector('main').textContent + sessionStorage.length"), "0");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/test"]
async fn a_refresh_disturbs_no_focus_click_selection_or_scrolling_and_old_data_say_so() {
    let (_mock, gate) = with_read_token(|_| {}).await;
    gate.close("team").await;
    let mut tab = Browser::on_page(&gate, "").await;
    tab.resize(1200, 400);
    tab.until_it_shows("#shards", "ok").await;
    tab.until_it_shows("#history", "team").await;
    let top = "Math.round(document.activeElement.getBoundingClientRect().top)";
    tab.evaluate("document.querySelector('#history a').focus(); scrollTo(0, 10000)");
    let before = tab.evaluate(top);
    // Each table above gets a new first row.
    gate.close("a-new-one").await;
    tab.until_it_shows("#history", "a-new-one").await;
    assert_eq!(tab.evaluate("document.activeElement.innerText"), "team");
    assert!(tab.evaluate("scrollY").as_f64() > Some(200.0), "from {before}");
    tab.press_enter();
    tab.until_it_shows("#cluster", "Cluster team Migrating").await;

    tab.evaluate("getSelection().selectAllChildren(document.querySelector('#report .facts'))");
    let selected = tab.evaluate("getSelection().toString()");
    gate.finish("team").await;
    tab.until_it_shows("#notice", "s old, because it is paused while text is selected").await;
    assert_eq!(tab.evaluate("getSelection().toString()"), selected);
    tab.click("h1 a");
    tab.until_it_shows("#clusters", "team a Fenced").await;

    let mouse = tab.press("#clusters a[href='#cluster=other']");
    gate.reopen("another").await;
    tab.until_it_shows("#notice", "paused while a button is down").await;
    tab.release(mouse);
    tab.until_it_shows("#cluster", "Cluster other Open").await;

    gate.process.signal("STOP");
    tab.until_it_shows("#notice", "s old, because the gate has not answered yet").await;
    tab.until_title_is("Out of date · Healthy").await;
    gate.process.signal("CONT");
    tab.until_title_is("Healthy").await;
    assert_eq!(tab.text("#notice"), "");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/test"]
async fn a_viewer_with_a_certificate_can_open_every_view_by_its_address() {
    let (mock, gate) = with_roles().await;
    let mut watches = Vec::new();
    for number in 0..22 {
        let watcher = gate.client.header("user-agent", &format!("watcher/{number}"));
        watches.push(mock.open(&watcher, WATCH, JSON).await);
        gate.close(&format!("many-{number:02}")).await;
    }
    let first = gate.close_for("team", "b").await["id"].as_str().unwrap().to_owned();
    gate.finish("team").await;
    gate.reopen("team").await;
    let mut tab = Browser::with_certificate(&USERS.client("cy", &["support"])).await;
    tab.go_to(&format!("{}/#find=MANY", gate.admin.url));
    tab.until_it_shows("#clusters", "22 clusters with MANY").await;
    assert_eq!(tab.evaluate("document.querySelector('#find').value"), "MANY");
    tab.click("#next a");
    tab.until_it_shows("#clusters tbody tr", "many-20 a Migrating").await;
    assert_eq!(tab.evaluate("location.hash"), "#find=MANY&after=many-19");

    tab.enter("#find", "org:te");
    tab.until_it_shows("#clusters tbody tr", "team b Fenced").await;
    assert_eq!(tab.evaluate("location.hash"), "#find=org%3Ate");
    assert_contains(&tab.text("#counts"), "Closed clusters 22");
    tab.go_to(&format!("{}/ui/#cluster=team&id={first}", gate.admin.url));
    tab.until_it_shows("#report", &format!("Migration {first} Completed This is an earlier migration")).await;
    assert_contains(&tab.text("#report"), "0 of 22 back");
    tab.click("#watchers-footer a");
    tab.until_it_shows("#watchers-footer", "22 of 22 shown").await;
    assert_eq!(tab.text("#timeline").matches("watcher/").count(), 22);
    tab.go_to(&format!("{}/ui#cluster=taem", gate.admin.url));
    tab.until_it_shows("#cluster", "The gate knows no cluster taem").await;

    let mut stranger = Browser::with_certificate(&USERS.client("dee", &[])).await;
    stranger.go_to(&format!("{}/ui", gate.admin.url));
    stranger.until_it_shows("#refusal", "user:dee is named in neither").await;
}
