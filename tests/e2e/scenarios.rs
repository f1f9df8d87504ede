//! Scenario files, as far as they go without a cluster.

use tempfile::TempDir;

use crate::support::{assert_contains, gate::shardgate, process::run};

/// Why `shardgate test` could not run. A scenario that is valid gets as far as the kubeconfig.
async fn refusal(dir: &TempDir, flags: &str) -> String {
    let finished =
        run(&mut shardgate(dir.path(), &format!("test --kubeconfig absent {flags} -- true"))).await;
    assert_eq!(finished.code, Some(2), "{finished:#?}");
    finished.stderr
}

const IS_VALID: &str = "there is no kubeconfig";

#[tokio::test]
async fn every_scenario_can_be_printed_copied_and_loaded() {
    let dir = TempDir::new().unwrap();
    let listed = run(&mut shardgate(dir.path(), "scenario list")).await.ok();
    let names: Vec<_> = listed.lines().skip(1).filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(
        names.join(" "),
        "migration list-outage watch-drops expired-watch throttling write-outage lost-response conflicts status-only lease-hang"
    );
    let mut sources = Vec::new();
    for name in names {
        let text = run(&mut shardgate(dir.path(), &format!("scenario show {name}"))).await.ok();
        std::fs::write(dir.path().join(format!("{name}.yaml")), text).unwrap();
        sources.extend([name.to_owned(), format!("{name}.yaml")]);
    }
    for example in
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios")).unwrap().map(Result::unwrap)
    {
        std::fs::copy(example.path(), dir.path().join(example.file_name())).unwrap();
        sources.push(example.file_name().into_string().unwrap());
    }
    let manual = include_str!("../../docs/reference/scenarios.md")
        .split("```yaml\n")
        .find(|block| block.starts_with("version: 1"));
    std::fs::write(dir.path().join("manual"), manual.unwrap().split("```").next().unwrap()).unwrap();
    let flags = format!(
        "--object widgets/w --status {{}} --resource pods --scenario manual --scenario {}",
        sources.join(" --scenario ")
    );
    assert_contains(&refusal(&dir, &flags).await, IS_VALID);
}

#[tokio::test]
async fn a_mistake_is_named_with_its_line_and_leaves_no_old_report() {
    let dir = TempDir::new().unwrap();
    for (steps, reason) in [
        ("  - sleep: 1s\n  - slep: 1s", "s.yaml:4: steps[1].slep: unknown field"),
        ("  - sleep: 1", "s.yaml:3: steps[0].sleep: \"1\" is not a duration"),
        ("  - sleep: 1s\n    run: [a]", "s.yaml:4: steps[0].run: this step is also a sleep"),
        ("  - clear: [outage]", "s.yaml:3: steps[0].clear: no earlier step adds a fault \"outage\""),
        (
            "  - fault:\n      hang: {}\n      reset: {}",
            "s.yaml:5: steps[0].fault.reset: a fault has exactly one action",
        ),
        (
            "  - expect: {match: {resources: [Pod]}}",
            "s.yaml:3: steps[0].expect.match.resources: \"Pod\" is not",
        ),
        ("  - sleep", "s.yaml:3: steps[0]: expected a key and a value"),
        ("  - work", "s.yaml:3: steps[0].work: this step needs --workload"),
        ("  - work: 0", "s.yaml:3: steps[0].work: give a number of steps"),
        ("  - run: []", "s.yaml:3: steps[0].run: give a program"),
        ("  - migrate:", "s.yaml:3: steps[0]: the step is empty"),
        ("  - sleep: 1s\nallow: [hot-lop]", "s.yaml:4: allow[0]: unknown variant"),
        ("  []", "s.yaml:2: steps: a scenario needs at least one step"),
    ] {
        std::fs::write(dir.path().join("s.yaml"), format!("version: 1\nsteps:\n{steps}\n")).unwrap();
        std::fs::write(dir.path().join("r.json"), r#"{"passed": true}"#).unwrap();
        assert_contains(&refusal(&dir, "--scenario s.yaml --json r.json").await, reason);
        assert_contains(&std::fs::read_to_string(dir.path().join("r.json")).unwrap(), r#""passed": false"#);
    }
    assert_contains(
        &refusal(&dir, "--scenario status-only").await,
        "--object widgets.example.com/my-widget --status",
    );
    assert_contains(&refusal(&dir, "--scenario outage").await, "those are migration, list-outage");
    assert_contains(
        &refusal(&dir, "--scenario migration --report no/folder").await,
        "cannot write no/folder",
    );
}

#[tokio::test]
async fn every_workload_and_every_way_to_place_it_can_be_loaded() {
    let dir = TempDir::new().unwrap();
    let steps = "steps:\n- work\n- work:\n- work: {}\n- work: all\n- work: 2\n- work: {steps: 2}";
    std::fs::write(dir.path().join("s.yaml"), format!("version: 1\n{steps}")).unwrap();
    std::fs::create_dir(dir.path().join("crds")).unwrap();
    let object = "\u{feff}---\r\n# nothing\r\n---\r\napiVersion: v1\r\nkind: List\r\nitems: [{apiVersion: v1, kind: Pod, metadata: {name: a}}]";
    for (name, text) in
        [("a.YML", object), ("._a.yaml", "\0"), ("kustomization.yaml", "resources: []"), ("README", "x")]
    {
        std::fs::write(dir.path().join("crds").join(name), text).unwrap();
    }
    let manual = include_str!("../../docs/reference/workloads.md")
        .split("```yaml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let examples =
        [include_str!("../../workloads/apps.yaml"), manual].map(|text| format!("{text}\nreset: []"));
    for workload in examples.iter().map(String::as_str).chain([include_str!("../../workloads/copies.yaml")]) {
        std::fs::write(dir.path().join("w.yaml"), workload).unwrap();
        assert_contains(&refusal(&dir, "--scenario s.yaml --workload w.yaml").await, IS_VALID);
    }
}

#[tokio::test]
async fn a_mistake_in_a_workload_is_named_with_its_line() {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("bad.yaml"), "kind: Secret\nstringData: {a: hunter22\n").unwrap();
    for (rest, reason) in [
        ("[delete: pods/a]", "w.yaml:1: reset: missing; every run must start from the same state"),
        ("[]", "w.yaml:2: steps: a workload needs at least one step"),
        ("[delete: a]", "w.yaml:2: steps[0].delete: \"a\" is not RESOURCE"),
        ("\n- delete: pods/a\n  run: [a]\nreset: []", "w.yaml:4: steps[0].run: this step is also a delete"),
        ("\n- apply: absent/\nreset: []", "w.yaml:3: steps[0].apply: cannot read"),
        ("\n- apply: bad.yaml\nreset: []", "w.yaml:3: steps[0].apply: ./bad.yaml:"),
        ("\n- apply: {apiVersion: v1, kind: Pod}\nreset: []", "metadata.name is missing"),
        ("\n- {delete: pods/a, cluster: kcp}\nreset: []", "steps[0].cluster: there is no cluster \"kcp\""),
        ("[run: [a]]\nreset: []\nsettle: 0s", "w.yaml:4: settle: give the controller some time"),
        (
            "[run: [a]]\nreset: []\nignore: [{resource: pods, path: a.b}]",
            "w.yaml:4: ignore[0].path: give a JSON pointer",
        ),
        (
            "[run: [a]]\nreset: []\nignore: [{resource: Pod}]",
            "w.yaml:4: ignore[0].resource: \"Pod\" is not a resource",
        ),
    ] {
        std::fs::write(dir.path().join("w.yaml"), format!("version: 1\nsteps: {rest}\n")).unwrap();
        let error = refusal(&dir, "--scenario migration --workload w.yaml").await;
        assert_contains(&error, reason);
        assert!(!error.contains("hunter22"), "{error}");
    }
    assert_contains(&refusal(&dir, "--scenario migration --without job").await, "--without needs --sandbox");
    assert_contains(
        &refusal(&dir, "--scenario migration --cluster default=a").await,
        "another cluster has that name",
    );
}
