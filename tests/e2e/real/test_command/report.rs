//! The three reports, read by a real browser.

use serde_json::{Value, json};

use super::Bench;
use crate::support::{assert_contains, browser::chromium, process::run};

const MARKUP: &str = r#"<img src=x onerror=alert(1)>"]]>&<script>alert(2)</script>"#;
const SECRET: &str = "body-of-an-object";

/// Runs in a page that frames the report, and answers with what it sees there.
const PROBE: &str = r#"
const frame = document.querySelector('iframe'), page = frame.contentDocument, all = s => [...page.querySelectorAll(s)];
const style = e => frame.contentWindow.getComputedStyle(e), box = e => e.getBoundingClientRect();
const lane = name => all('.lane').find(l => l.firstChild.textContent == name);
const bar = lane('configmaps').querySelector('.bar'), band = page.querySelector('.band.migration');
const seen = {
  foreign: all('script, img, link, iframe').length,
  lanes: all('.lane > .name').map(e => e.textContent),
  agents: all('td:last-child').map(e => e.textContent),
  deadLinks: all('a').filter(a => !page.getElementById(a.hash.slice(1))).length,
  markColours: new Set(all('.mark').map(e => style(e).backgroundColor)).size,
  barEndsAtMigration: box(bar).width > 5 && Math.abs(box(bar).right - box(band).left) < 40,
  faultBands: all('.band.fault').map(e => e.textContent),
  background: style(page.body).backgroundColor,
};
const width = box(page.querySelector('.canvas')).width;
page.querySelector('[value="4"]').click();
seen.zoom = Math.round(box(page.querySelector('.canvas')).width / width);
page.querySelector('td a').click();
seen.linkLeadsTo = page.querySelector(':target').closest('.lane').firstChild.textContent;
const xml = new DOMParser().parseFromString(JUNIT, 'text/xml');
seen.junit = [xml.querySelector('parsererror'), xml.querySelector('testsuite').getAttribute('failures'), xml.querySelector('failure').getAttribute('type')];
seen.junitText = xml.querySelector('failure').textContent;
document.title = encodeURIComponent(JSON.stringify(seen));
"#;

async fn look(bench: &Bench, probe: &str, scheme: u8) -> Value {
    let junit = json!(bench.read("r.xml"));
    std::fs::write(
        bench.files.path("probe.js"),
        format!("const JUNIT = {junit}; onload = () => {{ {probe} }};"),
    )
    .unwrap();
    let page = r#"<meta charset=utf-8><script src=probe.js></script><iframe src=r.html width=1200 height=900></iframe>"#;
    std::fs::write(bench.files.path("probe.html"), page).unwrap();
    let mut command = chromium(&bench.files.path("browser"));
    command.args(["--allow-file-access-from-files", "--dump-dom"]);
    command.arg(format!("--blink-settings=preferredColorScheme={scheme}"));
    let dom = run(command.arg(format!("file://{}", bench.files.path("probe.html").display()))).await.ok();
    let title = dom.split_once("<title>").and_then(|(_, rest)| rest.split_once("</title>")).expect(&dom).0;
    serde_json::from_str(&percent_encoding::percent_decode_str(title).decode_utf8().unwrap()).unwrap()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn reports_show_the_run_keep_markup_as_text_and_hold_no_secret() {
    let bench = Bench::new("report").await;
    let resource = "<b>bold&";
    // kubectl cannot set its User-Agent.
    let script = format!(
        r#"set -e
        field() {{ kubectl config view --raw -o "jsonpath={{..$1}}"; }}
        field token >gate-token; field certificate-authority-data | base64 -d >ca.crt; api=$(field server)/api/v1
        call() {{ curl -s -o /dev/null --cacert ca.crt -A '{MARKUP}' -H "Authorization: Bearer $(cat gate-token)" "$@"; }}
        call $api/namespaces/$NAMESPACE/configmaps -H 'Content-Type: application/json' -d '{{"metadata":{{"name":"a"}},"data":{{"k":"{SECRET}"}}}}'
        for n in 1 2 3 4; do call $api/%3Cb%3Ebold%26; done
        call "$api/namespaces/$NAMESPACE/configmaps?watch=1"
        exec sleep 600"#
    );
    let scenario = format!(
        "recoverWithin: 1s\nsteps:
          - fault: {{name: busy, match: {{verbs: [list]}}, respond: {{code: 429, retryAfter: 1m}}}}
          - expect: {{match: {{verbs: [watch]}}, within: 50s}}
          - run: [sh, -c, 'sleep 1 # {SECRET}']
          - migrate: {{window: 500ms}}"
    );
    let verdict = bench.verdict(&scenario, &script).await;
    assert_eq!(verdict, "1 ignored-retry-after never-recovered never-recovered");
    let finding = &bench.result()["findings"][0];
    assert_eq!(
        (&finding["resource"], &finding["evidence"][3]["userAgent"]),
        (&json!(resource), &json!(MARKUP))
    );
    assert_contains(finding["advice"].as_str().unwrap(), "wait at least");
    for report in ["r.json", "r.xml", "r.html", "requests"].map(|name| bench.read(name)) {
        for secret in [SECRET, "root-token", &bench.read("gate-token")] {
            assert!(!report.contains(secret), "{secret} in {report}");
        }
    }

    let (mut dark, mut light) = (look(&bench, PROBE, 0).await, look(&bench, PROBE, 1).await);
    assert_eq!(
        [light["background"].take(), dark["background"].take()],
        ["rgb(255, 255, 255)", "rgb(18, 22, 28)"]
    );
    assert_eq!(light, dark);
    assert_contains(light["junitText"].take().as_str().unwrap(), &format!("list {resource}: 429"));
    let agents: Vec<String> = serde_json::from_value(light["agents"].take()).unwrap();
    assert!(!agents.is_empty() && agents.iter().all(|agent| agent == MARKUP), "{agents:?}");
    let lanes = ["", "steps", "faults, migrations", "COMMAND", "findings", resource, "configmaps"];
    let expected = json!({
        "foreign": 0, "lanes": lanes, "deadLinks": 0, "markColours": 2, "barEndsAtMigration": true,
        "faultBands": ["busy"], "zoom": 4, "linkLeadsTo": resource, "junit": [null, "1", "ignored-retry-after"],
        "background": null, "junitText": null, "agents": null,
    });
    assert_eq!(light, expected);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn fifty_resources_are_folded_into_groups_below_those_with_findings() {
    let bench = Bench::new("fifty").await;
    let script = r#"field() { kubectl config view --raw -o "jsonpath={..$1}"; }
        curl -sk -H "Authorization: Bearer $(field token)" "$(field server)/apis/{a,b,c,d,z}.example/v1/things[0-9]" >/dev/null
        touch asked; exec sleep 600"#;
    let steps =
        "fault: {match: {apiGroups: [z.example]}, respond: {code: 503}}, check: {run: [test, -e, asked]}";
    let printed = bench.play(&format!("recoverWithin: 1ms\nsteps: [{steps}]"), script).await.stdout;
    assert_contains(&printed, "never-recovered: 7 more, on things3.z.example, ");
    assert_eq!((bench.requests().len(), bench.result()["findings"].as_array().unwrap().len()), (50, 10));

    let probe = "const page = document.querySelector('iframe').contentDocument;
        const visible = s => [...page.querySelectorAll(s)].filter(e => e.checkVisibility());
        const seen = {lanes: visible('.name').map(e => e.textContent).slice(5), cards: visible('article').length};
        page.querySelector('.group summary').click();
        seen.unfolded = visible('.name').length - 5 - seen.lanes.length;
        document.title = encodeURIComponent(JSON.stringify(seen));";
    let lanes = (0..10).map(|number| format!("things{number}.z.example"));
    let lanes =
        Vec::from_iter(lanes.chain(["a", "b", "c", "d"].map(|group| format!("{group}.example (10)"))));
    assert_eq!(look(&bench, probe, 1).await, json!({"lanes": lanes, "cards": 3, "unfolded": 10}));
}
