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
        "migration list-outage watch-drops expired-watch throttling lost-response conflicts status-only lease-hang"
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
    let manual = include_str!("../../docs/testing-clients.md")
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
