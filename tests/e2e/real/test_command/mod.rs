//! `shardgate test` as a command: its steps, exit statuses, processes and reports. The clients are shell
//! scripts around kubectl; `rehearsals` has the real controllers.

mod clusters;
mod explore;
mod jobs;
mod lives;
mod manifests;
mod pod;
mod report;
mod sandbox;
mod verdicts;
mod workload;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::{
    assert_contains,
    gate::shardgate,
    kube::{ApiServer, Kubectl, path_with_tools},
    process::{Background, Finished, run},
    until,
};

/// A namespace of its own, and a folder to run in.
struct Bench {
    files: Kubectl,
    namespace: String,
    server: &'static ApiServer,
}

impl Bench {
    async fn new(name: &str) -> Self {
        let (server, namespace) = (ApiServer::shared(0).await, format!("bench-{name}"));
        server.create_namespace(&namespace).await;
        Self { files: Kubectl::new(&server.root, &namespace), namespace, server }
    }

    /// `scenario` is a file's keys after its version, and `script` is for `sh`.
    fn command(&self, flags: &str, scenario: &str, script: &str) -> Command {
        std::fs::write(self.files.path("s.yaml"), format!("version: 1\n{scenario}\n")).unwrap();
        let flags = format!(
            "test --scenario s.yaml --json r.json --junit r.xml --report r.html --requests requests {flags} -- sh -c"
        );
        let mut command = shardgate(&self.files.path(""), &flags);
        command.arg(script).env("KUBECONFIG", &self.files.kubeconfig).env("PATH", path_with_tools());
        command.env("HOME", self.files.path("")).env("NAMESPACE", &self.namespace);
        command
    }

    async fn play(&self, scenario: &str, script: &str) -> Finished {
        run(&mut self.command("", scenario, script)).await
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.files.path(name)).unwrap_or_default()
    }

    fn result(&self) -> Value {
        serde_json::from_str(&self.read("r.json")).unwrap()
    }

    /// The lines of the file from `--requests requests`.
    fn requests(&self) -> Vec<Value> {
        self.read("requests").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The exit status, and the kinds found.
    async fn verdict(&self, scenario: &str, script: &str) -> String {
        self.verdict_with("", scenario, script).await
    }

    async fn verdict_with(&self, flags: &str, scenario: &str, script: &str) -> String {
        let (finished, result) = (run(&mut self.command(flags, scenario, script)).await, self.result());
        println!("{}{}", finished.stderr, finished.stdout);
        assert_eq!(result["passed"], finished.code == Some(0), "{finished:#?}");
        let kinds = result["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|finding| format!(" {}", finding["kind"].as_str().unwrap()));
        format!("{}{}", finished.code.unwrap(), kinds.collect::<String>())
    }

    /// Of the processes whose IDs are in the file `pids`, those that still run.
    fn survivors(&self) -> Vec<String> {
        let is_running = |pid: &&str| {
            std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
        };
        self.read("pids").split_whitespace().filter(is_running).map(Into::into).collect()
    }
}

const LIST: &str = "kubectl get --raw /api/v1/namespaces/$NAMESPACE/configmaps";
const OUTAGE: &str = "fault: {name: outage, match: {verbs: [list]}, respond: {code: 503}}";

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_exit_status_tells_a_pass_from_findings_and_from_a_run_that_tested_nothing() {
    let (fired, stuck) =
        (format!("steps: [{OUTAGE}, fired: {{}}]\nrecoverWithin: 1s"), format!("{LIST}; sleep 600"));
    let retries = format!("until {LIST}; do sleep 0.5; done; sleep 600");
    let expects = "steps: [expect: {match: {verbs: [delete]}, within: 10m}]";
    let cases: [(&str, String, &str); 17] = [
        ("0", fired.replace("1s", "50s"), retries.as_str()),
        ("1 never-recovered", fired.clone(), &stuck),
        ("0 never-recovered", format!("{fired}\nallow: [never-recovered]"), &stuck),
        ("1 client-exited", format!("steps: [{OUTAGE}, sleep: 10m]"), LIST),
        // A COMMAND that exits 0 is judged on what was seen.
        ("0", format!("steps: [{OUTAGE}, sleep: 10m]"), &format!("{LIST}; true")),
        ("2", format!("steps: [{OUTAGE}, sleep: 10m]"), "true"),
        ("1 expectation-failed", expects.into(), LIST),
        ("0", expects.replace("delete", "list"), LIST),
        ("1 expectation-failed", expects.replace("10m", "200ms"), "sleep 600"),
        ("2", expects.replace("10m", "200ms").replace("expect", "require"), "sleep 600"),
        ("2", format!("steps: [{OUTAGE}, sleep: 200ms]"), "sleep 600"),
        ("2", "steps: [sleep: 10m, migrate: {}]".into(), LIST),
        ("1 check-failed", "steps: [sleep: 10m, check: {run: ['false'], within: 200ms}]".into(), LIST),
        ("2 client-exited", format!("steps: [{OUTAGE}, sleep: 10m]"), "exit 127"),
        (
            "1 never-recovered",
            "restart: onFailure\nrecoverWithin: 1s\nsteps: [sleep: 1s]".into(),
            "sleep 0.5; false",
        ),
        ("2", "steps: [run: ['false']]".into(), "sleep 600"),
        ("1 check-failed", "steps: [check: {run: ['false'], within: 200ms}]".into(), "sleep 600"),
    ];
    // Most of each run is waiting, so a few go side by side, each in a folder of its own.
    let runs = cases.into_iter().enumerate().map(async |(number, (expected, scenario, script))| {
        let bench = Bench::new(&format!("status-{number}")).await;
        assert_eq!(bench.verdict(&scenario, script).await, expected, "{scenario}; {script}");
    });
    stream::iter(runs).buffer_unordered(4).count().await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn run_and_check_reach_the_cluster_past_the_faults_and_a_failed_command_is_restarted() {
    let bench = Bench::new("steps").await;
    std::fs::create_dir(bench.files.path("beside")).unwrap();
    std::os::unix::fs::symlink(crate::support::kube::tool("kubectl"), bench.files.path("beside/k")).unwrap();
    let scenario = "version: 1\nrestart: onFailure\nsteps:
      - fault: {name: all, respond: {code: 500}}
      - fired: {}
      - run: [./k, create, configmap, direct]
      - clear: [all]
      - check: {run: [./k, get, configmap, by-client], within: 50s}";
    std::fs::write(bench.files.path("beside/s.yaml"), scenario).unwrap();
    let script = "echo >>lives; kubectl get configmap direct && kubectl apply -f made.json && exec sleep 600";
    let made = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "by-client"}});
    std::fs::write(bench.files.path("made.json"), made.to_string()).unwrap();
    let mut command = bench.command(
        "--scenario beside/s.yaml",
        "steps: [check: {run: [test, -e, second], within: 50s}]",
        &format!("[ -e second ] || {{ touch second; exec sleep 600; }}; {script}"),
    );
    assert_contains(&run(&mut command).await.ok(), "s: passed");
    assert!(bench.read("lives").lines().count() >= 2);
    assert_eq!(bench.result()["scenarios"].as_array().unwrap().len(), 2);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_expectation_is_met_by_an_open_watch_but_not_by_an_old_request() {
    let bench = Bench::new("expect").await;
    let script = format!("{LIST}; exec {LIST}?watch=1");
    let steps = |verb: &str| {
        format!(
            "steps: [expect: {{match: {{verbs: [watch]}}, within: 50s}}, sleep: 300ms, expect: {{match: {{verbs: [{verb}]}}, within: 300ms}}]"
        )
    };
    assert_eq!(bench.verdict(&steps("watch"), &script).await, "0");
    assert_eq!(bench.verdict(&steps("list"), &script).await, "1 expectation-failed");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_whole_process_group_is_stopped_at_the_end_and_on_ctrl_c() {
    let bench = Bench::new("group").await;
    // The grandchild ignores SIGTERM, and has no pipe by which its end would show.
    let script = "(trap '' TERM; exec sleep 600 >/dev/null 2>&1) & echo $! $$ >pids; trap 'echo >termed; exit' TERM; echo ready; sleep 600 & wait";
    bench.play("steps: [check: {run: [test, -s, pids]}]", script).await.ok();
    assert_eq!((bench.read("pids").split_whitespace().count(), bench.read("termed")), (2, "\n".into()));
    until("the group to end", async || bench.survivors().is_empty()).await;

    let step = "steps: [run: [sh, -c, 'sleep 1; echo $$ >>pids; echo stepping; exec sleep 600']]";
    let mut rehearsal = Background::start(&mut bench.command("", step, script), bench.files.path("out"));
    rehearsal.line_with("stepping").await;
    assert_eq!(bench.survivors().len(), 3);
    rehearsal.signal("INT");
    assert_eq!(rehearsal.exit_code().await, Some(2));
    until("the groups to end", async || bench.survivors().is_empty()).await;
    assert_eq!(bench.result()["scenarios"][0]["error"], "interrupted");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn the_kubeconfig_is_found_as_kubectl_finds_it_and_its_context_is_printed_first() {
    let bench = Bench::new("context").await;
    let other = json!({"current-context": "other", "contexts": [{"name": "other", "context": {"cluster": "test", "user": "test", "namespace": "elsewhere"}}]});
    std::fs::write(bench.files.path("other"), other.to_string()).unwrap();
    std::fs::create_dir(bench.files.path(".kube")).unwrap();
    std::fs::copy(&bench.files.kubeconfig, bench.files.path(".kube/config")).unwrap();
    let namespace = "kubectl config view --minify -o jsonpath={..namespace}";
    let scenario =
        format!("steps: [run: [sh, -c, '{namespace} >direct'], check: {{run: [test, -s, gated]}}]");
    for (flags, list, context, expected) in [
        ("", "absent:other:kubeconfig", "other", "elsewhere"),
        ("--context test", "other:kubeconfig", "test", "bench-context"),
        ("--kubeconfig kubeconfig", "other", "test", "bench-context"),
        ("", "", "test", "bench-context"),
    ] {
        let _ = std::fs::remove_file(bench.files.path("gated"));
        let mut command = bench.command(flags, &scenario, &format!("{namespace} >gated; exec sleep 600"));
        let finished = run(command.env("KUBECONFIG", list)).await;
        assert!(
            finished.stderr.starts_with(&format!("context \"{context}\", at {}\n", bench.server.url)),
            "{finished:#?}"
        );
        assert_eq!([bench.read("direct"), bench.read("gated")], [expected; 2], "{finished:#?}");
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn resource_narrows_a_scenario() {
    let bench = Bench::new("narrow").await;
    let script = "kubectl get leases && ! kubectl get configmaps";
    let scenario = format!("steps: [{OUTAGE}, sleep: 10m]");
    run(&mut bench.command("--resource configmaps", &scenario, script)).await.ok();
    assert_eq!(bench.verdict(&scenario, script).await, "1 client-exited");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_status_that_cannot_be_changed_is_no_finding() {
    let bench = Bench::new("set-status").await;
    bench.server.install_widgets().await;
    bench.server.create_widget(&bench.namespace, "w").await;
    for (object, code, output) in [
        ("widgets/w", 0, "passed"),
        ("widgets.example.com/bench-set-status/w", 2, "the status is as it was"),
        ("widgets.example.com/absent", 2, "\"absent\" not found"),
        ("configmaps/w", 2, "has no configmaps/status"),
        ("pods/w", 2, "has not asked for pods"),
    ] {
        let flags = format!(r#"--object {object} --status {{"phase":"Ready"}}"#);
        let script = format!("kubectl get --raw /apis/example.com/v1/widgets; {LIST}; exec sleep 600");
        let steps = "steps: [require: {match: {resources: [configmaps]}}, setStatus: {}]";
        let finished = run(&mut bench.command(&flags, steps, &script)).await;
        assert_eq!(finished.code, Some(code), "{finished:#?}");
        assert_contains(&finished.stdout, output);
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn lost_response_hits_each_resource_and_verb_once() {
    let bench = Bench::new("each").await;
    let script = "for name in a b; do for kind in configmap serviceaccount; do
        kubectl create $kind $name; kubectl label $kind $name a=b; done; done; true";
    let scenario = run(&mut shardgate(&bench.files.path(""), "scenario show lost-response")).await.ok();
    assert_eq!(bench.verdict(&scenario.replace("version: 1", ""), script).await, "0");
    let hit = bench.requests().into_iter().filter(|request| request["faults"] == json!(["lose"]));
    assert_eq!(
        Vec::from_iter(hit.map(|request| json!([request["verb"], request["resource"], request["name"]]))),
        ["configmaps", "serviceaccounts"]
            .map(|resource| ["create", "patch"].map(|verb| json!([verb, resource, "a"])))
            .concat()
    );
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_optional_fault_that_never_fired_is_reported_and_the_wait_for_a_client_can_be_set() {
    let bench = Bench::new("optional").await;
    let unmet = "{fault: {name: idle, match: {verbs: [delete]}, hang: {}}, optional: true}";
    let scenario = format!(
        "steps: [{OUTAGE}, {unmet}, {{fired: {{fault: idle, within: 100ms}}, optional: true}}, fired: {{}}]"
    );
    assert_eq!(bench.verdict(&scenario, &format!("{LIST}; true")).await, "0");
    assert_contains(
        &bench.result()["scenarios"][0]["warnings"].to_string(),
        "the optional fault idle never fired",
    );

    assert_eq!(
        bench.verdict_with("--require-within 300ms", "steps: [require: {within: 10m}]", "sleep 600").await,
        "2"
    );
    assert_contains(bench.result()["scenarios"][0]["error"].as_str().unwrap(), "within 300ms");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_refused_write_is_abandoned_unless_somebody_deletes_its_object() {
    let bench = Bench::new("abandoned").await;
    bench.files.run("create configmap a").await.ok();
    let script = "kubectl label configmap a x=y; exec sleep 600";
    let steps =
        "recoverWithin: 1s\nsteps: [fault: {match: {verbs: [patch]}, respond: {code: 500}}, fired: {}";
    assert_eq!(bench.verdict(&format!("{steps}]"), script).await, "1 abandoned-write");
    assert_eq!(bench.verdict(&format!("{steps}, run: [kubectl, delete, configmap, a]]"), script).await, "0");
}
