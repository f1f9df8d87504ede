//! `--operator`, on an operator in kubebuilder's layout with webhooks, RBAC and leader election.

use std::{collections::BTreeSet, path::Path, process::Stdio};

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use crate::{
    matrix::client::launcher,
    support::{
        assert_contains,
        gate::shardgate,
        kube::{path_with_tools, tool},
        process::free_port,
    },
};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/go/operator");
const EXPLORE: &str = "explore --operator config/default --workload work.yaml --recover-within 4s";

/// A copy of the operator's manifests and workload.
struct Project(TempDir);

impl Project {
    async fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let mut copy = Command::new("cp");
        assert!(
            copy.current_dir(PROJECT)
                .args(["-r", "config", "work.yaml"])
                .arg(dir.path())
                .status()
                .await
                .unwrap()
                .success()
        );
        Self(dir)
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        std::fs::write(self.0.path().join(name), text).unwrap();
    }

    fn command(&self, arguments: &str, twin: &str) -> Command {
        let mut command =
            shardgate(self.0.path(), &format!("{arguments} --json r.json --junit r.xml --report r.html --"));
        command.arg(launcher(&format!("operator-{twin}"))).stdin(Stdio::null());
        command.env("PATH", path_with_tools()).env("HOME", self.0.path());
        command
    }

    /// Returns the JSON report, with the exit status as `status` and all output as `output`.
    async fn run(&self, command: &mut Command) -> Value {
        let finished = command.output().await.unwrap();
        let output = String::from_utf8([finished.stderr, finished.stdout].concat()).unwrap();
        println!("{output}");
        let mut report: Value = self.read("r.json").parse().unwrap();
        report["status"] = finished.status.code().into();
        report["output"] = output.into();
        report
    }

    async fn replay_from_report_on_mended_twin(&self) {
        let html = self.read("r.html");
        let replay = html.split_once("<pre>").unwrap().1.split_once("</pre>").unwrap().0;
        let replay = [
            ("&lt;", "<"),
            ("&gt;", ">"),
            ("&quot;", "\""),
            ("&amp;", "&"),
            ("operator-flawed", "operator-mended"),
        ]
        .iter()
        .fold(replay.to_owned(), |text, (from, to)| text.replace(from, to));
        let command = shardgate(self.0.path(), "");
        let binary = command.as_std().get_program().to_str().unwrap();
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(
            replay.replace("\nshardgate explore", &format!("\n{binary} explore --jobs 2 --json r.json")),
        );
        let replayed = self.run(shell.current_dir(self.0.path()).env("PATH", path_with_tools())).await;
        assert_eq!((&replayed["status"], &replayed["plans"][0]["result"]), (&0.into(), &"passed".into()));
    }

    /// Replaces the workload with one whose last step checks that everything the Pod has is there.
    fn check_the_pod(&self) {
        let script = r#"set -ex
            kubectl wait --for create configmap/w-parts
            [ "$(kubectl get configmap w-parts -o 'jsonpath={.data.*}' | tr ' ' '\n' | sort | xargs)" = "1 green hello" ]
            kubectl patch widget w --type merge -p '{"spec": {"replicas": 11}}' 2>&1 | grep 'the Widget is too large'
            kubectl get --raw /apis/stats.shardgate.test/v1 2>&1 | grep 'asked by admin'"#;
        self.write("check.sh", script);
        let first_step = self.read("work.yaml").lines().take(4).collect::<Vec<_>>().join("\n");
        self.write("work.yaml", &format!("{first_step}\n  - run: [sh, check.sh]\n"));
        self.write("s.yaml", "version: 1\nsteps: [sleep: 1ms]\n");
    }
}

fn text(field: &Value) -> &str {
    field.as_str().unwrap()
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, bubblewrap and client libraries; run scripts/test"]
async fn the_flaw_is_reported_at_once_and_the_report_alone_replays_it() {
    let project = Project::new().await;
    let mut command = project.command(
        &format!("{EXPLORE} --kinds failed-write --jobs 2 --report-log --requests requests"),
        "flawed",
    );
    let found = project.run(&mut command).await;
    assert_eq!((&found["status"], &found["complete"]), (&1.into(), &true.into()));
    let [finding] = &found["findings"].as_array().unwrap()[..] else { panic!("{found:#}") };
    assert_contains(
        text(&finding["message"]),
        r#"configmaps/default/w-parts: /data/size is "1", and should be "2""#,
    );
    assert_eq!(text(&found["output"]).matches("  Moment: In step 2").count(), 2);
    assert_contains(text(&found["output"]), "left out, for lack of a CRD: ServiceMonitor metrics-monitor");
    assert_contains(&project.read("requests"), r#""scenario":"without failed-write-"#);
    for path in ["/tmp/k8s-webhook-server", "/widgets-greeting.txt"] {
        assert!(!Path::new(path).exists(), "{path}");
    }
    let html = project.read("r.html");
    for part in [
        r#"class="moment""#,
        r#"<code class="fields">/spec/size"#,
        "the Widget stays as it is",
        "a line with a Secret",
    ] {
        assert_contains(&html, part);
    }
    assert!(!html.contains("not-for-reports") && !html.contains("nor-its-second-line"));

    project.replay_from_report_on_mended_twin().await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, bubblewrap and client libraries; run scripts/test"]
async fn a_sample_alone_shows_a_feature_that_cannot_be_switched_off() {
    let project = Project::new().await;
    project.write("quick.yaml", "{version: 1, settle: 1s}");
    std::fs::create_dir(project.0.path().join("made")).unwrap();
    project.write("made/widget-w-recreate.yaml", "edited");
    let explore = "explore --operator config/default --sample config/samples --workload quick.yaml --write-workloads made \
                   --kinds path --recover-within 4s --jobs 4";
    let found = project.run(&mut project.command(explore, "flawed")).await;
    assert_eq!((&found["status"], &found["complete"]), (&1.into(), &true.into()));
    let [finding] = &found["findings"].as_array().unwrap()[..] else { panic!("{found:#}") };
    assert_eq!(
        finding["message"],
        "after step 3, unlike when it is created afresh, configmaps/default/w-spare is extra"
    );
    assert_contains(&project.read(text(&finding["workload"])), "# set spec.spare to true in Widget w");

    // The webhook refuses a larger Widget, and `loud` draws no write.
    let files = project.0.path().join("made").read_dir().unwrap().map(|file| file.unwrap().file_name());
    let expected =
        ["lower-replicas", "recreate", "set-spare"].map(|name| format!("widget-w-{name}.yaml").into());
    assert_eq!(BTreeSet::from_iter(files), expected.into());
    assert_eq!(project.read("made/widget-w-recreate.yaml"), "edited");
    project.replay_from_report_on_mended_twin().await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, bubblewrap and client libraries; run scripts/test"]
async fn an_operator_that_cannot_reach_its_application_is_restarted_in_place_of_a_retry() {
    let project = Project::new().await;
    let write = "{verb: update, resource: configmaps, namespace: default, name: w-parts, nth: 1}";
    project.write("p.yaml", &format!("{{version: 1, kind: failed-write, step: 2, write: {write}}}"));
    // The flawed twin never retries that write, like one that has backed off for minutes.
    let script = r#"yes '{"error":"dial tcp: connection refused"}' | head -8; exec "$0" "$@""#;
    let mut command =
        shardgate(project.0.path(), &format!("{EXPLORE} --replay p.yaml --jobs 2 --json r.json -- sh -c"));
    command.arg(script).arg(launcher("operator-flawed")).arg("{args}");
    let found = project.run(command.env("PATH", path_with_tools()).env("HOME", project.0.path())).await;
    assert_eq!((&found["status"], &found["plans"][0]["result"]), (&0.into(), &"passed".into()));
    assert_contains(text(&found["output"]), "COMMAND is killed");
    assert_contains(&found["warnings"].to_string(), "keeps failing to reach its application");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, bubblewrap and client libraries; run scripts/test"]
async fn a_missing_permission_is_a_finding() {
    let project = Project::new().await;
    project.write("config/rbac/role.yaml", &project.read("config/rbac/role.yaml").replace("delete, ", ""));
    let found = project.run(&mut project.command(EXPLORE, "mended")).await;
    let finding = &found["findings"][0];
    assert_eq!(
        (&found["status"], &finding["kind"], &finding["resource"]),
        (&1.into(), &"forbidden".into(), &"configmaps".into())
    );
    assert_contains(
        text(&finding["message"]),
        r#""system:serviceaccount:widgets-system:controller-manager" cannot delete"#,
    );
    assert_contains(&project.read("r.xml"), r#"<failure type="forbidden""#);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd, bubblewrap and client libraries; run scripts/test"]
async fn the_mended_twin_has_what_its_pod_would_and_survives_a_crash() {
    let project = Project::new().await;
    project.check_the_pod();
    let found = project
        .run(
            project
                .command(&format!("{EXPLORE} --kinds crash --jobs 2"), "mended")
                .env("TMPDIR", project.0.path()),
        )
        .await;
    assert_eq!(
        (&found["status"], &found["complete"], &found["kinds"]["crash"]["run"]),
        (&0.into(), &true.into(), &1.into())
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and client libraries; run scripts/test"]
async fn without_namespaces_and_controllers_the_rest_of_the_pod_is_still_there() {
    let project = Project::new().await;
    project.check_the_pod();
    // The service account's rights are now those that are aggregated into its role.
    let aggregated = "kind: ClusterRole
metadata: {name: manager-role}
aggregationRule: {clusterRoleSelectors: [matchLabels: {part: manager}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: part, labels: {part: manager}}";
    let role = project
        .read("config/rbac/role.yaml")
        .replace("kind: ClusterRole\nmetadata: {name: manager-role}", aggregated);
    assert_contains(&role, "aggregationRule");
    project.write("config/rbac/role.yaml", &role);
    // It gets this machine's ports, so it needs a free one.
    let port = free_port().to_string();
    let manager = "config/manager/manager.yaml";
    project.write(manager, &project.read(manager).replace("9443", &port));
    let tools = project.0.path().join("tools");
    std::fs::create_dir(&tools).unwrap();
    for name in ["etcd", "kube-apiserver", "kubectl"] {
        std::os::unix::fs::symlink(tool(name), tools.join(name)).unwrap();
    }
    project
        .write("tools/bwrap", "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1");
    std::fs::set_permissions(tools.join("bwrap"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let mut command =
        project.command("test --operator config/default --workload work.yaml --scenario s.yaml", "mended");
    command.args(["{args}", "--leader-elect=false", "--metrics-bind-address=0", "--webhook-port", &port]);
    let found = project
        .run(
            command
                .env_remove("KUBEBUILDER_ASSETS")
                .env("PATH", format!("{}:/usr/bin:/bin", tools.display())),
        )
        .await;
    assert_eq!(found["status"], 0);
    assert_contains(text(&found["output"]), "cannot run in namespaces of its own (bwrap: No permissions");
}
