//! The follower, on a real API server that serves a CRD of the shape of kcp's LogicalClusterMigration. The
//! shard is the mock, since only kcp serves `/clusters`.

mod dump;
mod gates;
mod mover;
mod page;
mod wildcards;

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::support::{
    assert_contains,
    gate::{Gate, config},
    http::{Client, Reply},
    kube::{ApiServer, Kubectl, Site, version},
    mock::{JSON, Mock},
    pki::{BYPASS, PROXIES, USERS},
    until,
};

const OBJECTS: &str = "/apis/migration.kcp.io/v1alpha1/logicalclustermigrations";
const DUMPS: &str = "/apis/migration.kcp.io/v1alpha1/logicalclusterdumps";

/// A gate that follows, and a cluster that no other test names.
struct Following {
    gate: Gate,
    mock: Mock,
    kcp: Client,
    cluster: &'static str,
    _files: Kubectl,
}

impl Following {
    async fn new(cluster: &'static str) -> Self {
        Self::through(cluster, &ApiServer::shared(0).await.root).await
    }

    async fn through(cluster: &'static str, access: &Client) -> Self {
        Self::with(cluster, ApiServer::shared(0).await, access, |_| {}).await
    }

    /// The follower reaches `server` as `access`.
    async fn with(
        cluster: &'static str,
        server: &ApiServer,
        access: &Client,
        adjust: impl FnOnce(&mut Value),
    ) -> Self {
        let (mock, files) = (Mock::start("a").await, Kubectl::new(access, ""));
        server.install("migration.kcp.io", "v1alpha1", "LogicalClusterMigration", "Cluster").await;
        let mut config = config("kcp", &[&mock.url]);
        config["kcp"] = json!({"kubeconfig": files.kubeconfig, "shardsWithoutGate": ["beta"]});
        config["migration"] = json!({"hold": "1h"});
        adjust(&mut config);
        Self { gate: Gate::start(&config).await, mock, kcp: server.root.clone(), cluster, _files: files }
    }

    async fn create(&self, name: &str) -> Value {
        let spec = json!({"logicalCluster": self.cluster, "destinationShard": "beta"});
        let metadata = json!({"name": format!("{}-{name}", self.cluster)});
        let object = json!({"apiVersion": "migration.kcp.io/v1alpha1", "kind": "LogicalClusterMigration", "metadata": metadata, "spec": spec});
        self.kcp.send("POST", OBJECTS, object).await.ok()
    }

    async fn set_status(&self, name: &str, status: Value) {
        let patched = self
            .kcp
            .merge_patch(&format!("{OBJECTS}/{}-{name}/status", self.cluster), json!({"status": status}))
            .await;
        assert_eq!(patched["metadata"]["generation"], 1);
    }

    async fn set_phase(&self, name: &str, phase: &str) {
        self.set_status(name, json!({"phase": phase, "originShard": "alpha"})).await;
    }

    async fn delete(&self, name: &str) {
        self.kcp.send("DELETE", &format!("{OBJECTS}/{}-{name}", self.cluster), "").await.ok();
    }

    /// A dump as the destination sends it, in a task of its own.
    fn dump(&self) -> JoinHandle<Reply> {
        let caller = self.gate.client.certificate(USERS.client("shard-beta", &[BYPASS]));
        let path = format!("/services/migratingworkspaces/clusters/{}{DUMPS}", self.cluster);
        tokio::spawn(async move { caller.send("POST", &path, "{}").await })
    }

    /// How many requests for this resource the shard has answered.
    fn at_shard(&self, resource: &str) -> usize {
        self.mock.echoed().iter().filter(|echo| echo["target"].as_str().unwrap().ends_with(resource)).count()
    }

    fn path(&self, query: &str) -> String {
        format!("/clusters/{}/api/v1/pods{query}", self.cluster)
    }

    /// The answers to a plain list and to one that resumes.
    async fn codes(&self) -> [u16; 2] {
        let (plain, resuming) = (self.path(""), self.path("?resourceVersion=7"));
        [self.gate.client.get(&plain).await.code, self.gate.client.get(&resuming).await.code]
    }

    async fn until_it_is(&self, codes: [u16; 2]) {
        until(&format!("{codes:?}"), async || self.codes().await == codes).await;
    }

    async fn record(&self) -> Value {
        self.gate.admin.get(&format!("/v1/migrations/{}", self.cluster)).await.json()
    }

    async fn follower(&self) -> Value {
        self.gate.admin.get("/v1/status").await.ok()["follower"].take()
    }

    /// Waits until the follower reports that it has seen every change made before this call.
    async fn until_current(&self) {
        let since = Instant::now();
        until("the follower to catch up", async || {
            let elapsed = since.elapsed().as_secs_f64();
            let follower = self.follower().await;
            follower["synced"] == true && follower["behindSeconds"].as_f64().unwrap() < elapsed
        })
        .await;
    }

    async fn restart(self, meanwhile: impl AsyncFnOnce(&Self)) -> Self {
        let mut this = self;
        this.gate.kill().await;
        meanwhile(&this).await;
        this.gate = Gate::serve(this.gate.dir, "--config gate.json".into()).await;
        until("the first list", async || this.follower().await["synced"] == true).await;
        this
    }
}

const OPEN: [u16; 2] = [200, 200];
const CLOSED: [u16; 2] = [503, 410];
const FENCED: [u16; 2] = [200, 410];

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn phases_close_reopen_and_fence_a_cluster() {
    let site = Following::new("phases").await;
    site.create("a").await;
    site.until_current().await;
    assert_eq!(site.codes().await, OPEN);
    let (watch, _feed) = site.mock.open(&site.gate.client, &site.path("?watch=1"), JSON).await;

    site.set_phase("a", "Preparing").await;
    watch.assert_expires().await;
    until("the drain", async || site.record().await["phase"] == "Migrating").await;
    let record = site.record().await;
    let shown = ["owner", "origin", "destination", "route", "kcpMigrations"].map(|key| &record[key]);
    assert_eq!(json!(shown), json!(["kcp", "alpha", "beta", "a", ["phases-a"]]));
    assert_contains(
        &site.gate.run("migration finish phases --owner kcp").await.error(),
        "\"phases-a\" keeps cluster",
    );

    // kcp fails a second migration of the same cluster. That failure must not reopen the cluster.
    site.create("b").await;
    for (name, phase) in
        [("a", "Migrating"), ("b", "Failed"), ("a", "OriginCleanup"), ("a", "NotYetInvented")]
    {
        site.set_phase(name, phase).await;
    }
    site.until_current().await;
    assert_eq!((site.codes().await, &site.record().await["revision"]), (CLOSED, &record["revision"]));

    site.gate.run("migration abort phases --force").await.ok();
    site.until_it_is(CLOSED).await;
    site.set_phase("a", "Completed").await;
    site.until_it_is(FENCED).await;
    assert_eq!(site.record().await["phase"], "Completed");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_migration_that_kcp_cancels_and_removes_is_an_abort() {
    let site = Following::new("cancelled").await;
    site.create("a").await;
    for phase in ["Migrating", "CancellationCleanup", "CancellationFinalize"] {
        site.set_phase("a", phase).await;
        site.until_it_is(CLOSED).await;
    }
    site.set_phase("a", "Cancelled").await;
    site.delete("a").await;
    site.until_current().await;
    assert_eq!((site.codes().await, &site.record().await["phase"]), (FENCED, &json!("Aborted")));
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn what_happened_while_the_gate_was_down_counts_once() {
    let site = Following::new("down").await;
    let completed = |at: &str| json!({"phase": "Completed", "conditions": [{"type": "Completed", "lastTransitionTime": at}]});
    let site = site
        .restart(async |site| {
            site.create("old").await;
            site.set_status("old", completed("2020-01-01T00:00:00Z")).await;
        })
        .await;
    assert_eq!(site.codes().await, OPEN);

    let site = site
        .restart(async |site| {
            site.create("new").await;
            site.set_status("new", completed(&jiff::Timestamp::now().to_string())).await;
        })
        .await;
    assert_eq!(site.codes().await, FENCED);
    let record = site.record().await;
    let site = site.restart(async |_| {}).await;
    assert_eq!(site.record().await, record);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_object_that_is_deleted_on_the_way_leaves_its_cluster_closed() {
    let mut site = Following::new("abandoned").await;
    for is_seen in [true, false] {
        site.create("a").await;
        site.set_phase("a", "Migrating").await;
        site.until_it_is(CLOSED).await;
        match is_seen {
            true => site.delete("a").await,
            false => site = site.restart(async |site| site.delete("a").await).await,
        }
        until("the deletion", async || site.follower().await["abandonedClusters"] == json!(["abandoned"]))
            .await;
        assert_eq!((site.codes().await, site.gate.metric("abandoned_clusters").await), (CLOSED, 1.0));
        assert_contains(&site.gate.run("status").await.ok(), "Cluster abandoned stays closed");
        site.gate.run("migration abort abandoned --force").await.ok();
        assert_eq!((site.codes().await, &site.follower().await["abandonedClusters"]), (FENCED, &json!([])));
    }
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn nothing_that_kcp_needs_during_a_move_is_blocked() {
    let site = Following::new("needs").await;
    let everywhere = "/clusters/*/apis/core.kcp.io/v1alpha1/logicalclusters?watch=1&resourceVersion=7";
    let index = site.gate.client.certificate(USERS.client("front-proxy-index", &["system:masters"]));
    let (mut wildcard, feed) = site.mock.open(&index, everywhere, JSON).await;
    site.create("a").await;
    site.set_phase("a", "Migrating").await;
    site.until_it_is(CLOSED).await;

    let dumps = "/clusters/needs/apis/migration.kcp.io/v1alpha1/logicalclusterdumps";
    let destination = site.gate.client.certificate(USERS.client("shard-beta", &[BYPASS]));
    destination.send("POST", &format!("/services/migratingworkspaces{dumps}"), "{}").await.ok();
    let virtual_workspace =
        site.gate.client.certificate(USERS.client("virtual-workspaces", &["system:masters"]));
    virtual_workspace.send("POST", dumps, "{}").await.failure(503);
    let second_hop =
        virtual_workspace.header("impersonate-user", "shard-beta").header("impersonate-group", BYPASS);
    second_hop.send("POST", dumps, "{}").await.ok();
    let front_proxy = site.gate.client.certificate(PROXIES.client("front-proxy", &[]));
    let controller = front_proxy.header("x-remote-user", "shard-beta").header("x-remote-group", BYPASS);
    controller
        .send("PUT", "/clusters/needs/apis/core.kcp.io/v1alpha1/logicalclusters/cluster", "{}")
        .await
        .ok();
    index.get(everywhere).await.ok();

    site.set_phase("a", "Completed").await;
    site.until_it_is(FENCED).await;
    feed.send("{\"type\":\"DELETED\"}\n").await;
    assert_eq!(wildcard.event().await.unwrap()["type"], "DELETED");
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_wrong_identity_hash_is_named_as_the_cause() {
    let server = ApiServer::shared(0).await;
    let site =
        Following::with("hashed", server, &server.root, |config| config["kcp"]["identityHash"] = "0a".into())
            .await;
    until("the first attempt", async || site.follower().await["problem"].is_string()).await;
    assert_contains(&site.gate.run("status").await.ok(), "kcp.identityHash must be status.identityHash");
}

/// The follower's requests to a gate with faults, since that gate had logged `before` of them.
fn requests_since(between: &Gate, before: usize) -> usize {
    between.logged("request").len() - before
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn an_outage_at_start_up_that_outlasts_every_timeout_is_waited_out() {
    let between = Site::with_faults().await.gate;
    between.fault("match: {verbs: [list, watch]}, respond: {code: 503}").await;
    let site = Following::through("outage", &between.client.token("root-token")).await;
    site.create("a").await;
    site.set_phase("a", "Migrating").await;
    until("the longest timeout", async || site.gate.metric("follower_behind_seconds").await > 16.0).await;
    let follower = site.follower().await;
    assert_eq!((&follower["synced"], site.codes().await), (&json!(false), OPEN));
    assert_contains(&site.gate.run("status").await.ok(), "cannot list: 503");
    let behind = site.gate.metric("follower_behind_seconds").await as usize;
    assert!((3..5 + behind / 2).contains(&requests_since(&between, 0)), "{follower}");

    between.clear_faults().await;
    site.until_it_is(CLOSED).await;
    site.until_current().await;
    assert_eq!(site.follower().await["problem"], Value::Null);
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn watches_that_close_expire_or_stall_cost_a_pause_and_a_list() {
    let faults = [
        ("closing", "endWatch: {}", "closed early"),
        ("cutting", "endWatch: {after: 4s}", "closed early"),
        ("expiring", "endWatch: {how: expire, linger: true}", "410"),
        ("gone", "match: {verbs: [watch]}, respond: {code: 410}", "410"),
        ("stalling", "stallWatch: {}", "stalled"),
    ];
    let runs = faults.into_iter().map(async |(cluster, fault, problem)| {
        let between = Site::with_faults().await.gate;
        let site = Following::through(cluster, &between.client.token("root-token")).await;
        site.create("a").await;
        let (before, began) = (between.logged("request").len(), Instant::now());
        between.fault(fault).await;
        // The follower learns of the new phase from a list, although no watch works.
        between.until_injected(1).await;
        site.set_phase("a", "Migrating").await;
        site.until_it_is(CLOSED).await;
        until("more failures", async || {
            site.gate.metric("follower_failures").await
                >= if ["stalling", "cutting"].contains(&cluster) { 2.0 } else { 5.0 }
        })
        .await;
        assert_contains(
            &site.gate.logged("cannot follow kcp's migrations; trying again")[0].to_string(),
            problem,
        );
        // The first expiry after each pause is routine, and costs one more list and watch.
        let most = (10 + began.elapsed().as_secs() as usize) * if problem == "410" { 2 } else { 1 };
        assert!(requests_since(&between, before) <= most, "{cluster}");
        until("its old watches to be closed", async || between.metric("open_watches").await <= 1.0).await;

        between.clear_faults().await;
        site.set_phase("a", "Completed").await;
        site.until_it_is(FENCED).await;
    });
    futures_util::future::join_all(runs.map(Box::pin)).await;
}

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_watch_that_expires_once_is_a_relist_and_no_failure() {
    let between = Site::with_faults().await.gate;
    let site = Following::through("compacted", &between.client.token("root-token")).await;
    site.create("a").await;
    site.until_current().await;
    let failures = site.gate.metric("follower_failures").await;
    between.fault("endWatch: {how: expire}, count: 1").await;
    between.until_injected(1).await;
    site.set_phase("a", "Migrating").await;
    site.until_it_is(CLOSED).await;
    assert_eq!(site.gate.metric("follower_failures").await, failures);
}

/// With `--nocapture` it prints how long each took, from the event's arrival at another watcher.
#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn fifty_phase_changes_each_take_effect() {
    let site = Following::new("timed").await;
    let client = site.gate.client.sharing().await;
    let mut delays = Vec::new();
    site.until_current().await;
    for round in 0..25 {
        let name = round.to_string();
        let from = version(&site.create(&name).await).to_owned();
        let target =
            format!("{OBJECTS}?watch=1&resourceVersion={from}&fieldSelector=metadata.name=timed-{name}");
        let mut events = site.kcp.open(&target).await;
        for (phase, code) in [("Preparing", 503), ("Completed", 200)] {
            let effect = async {
                assert_eq!(events.event().await.unwrap()["object"]["status"]["phase"], phase);
                let event = Instant::now();
                crate::support::soon(phase, async { while client.get(&site.path("")).await.code != code {} })
                    .await;
                event.elapsed()
            };
            delays.push(tokio::join!(site.set_phase(&name, phase), effect).1);
        }
    }
    delays.sort();
    let [median, longest]: [Duration; 2] = [delays[delays.len() / 2], delays[delays.len() - 1]];
    println!("from event to effect: median {median:?}, longest {longest:?}");
    assert_eq!(site.record().await["phase"], "Completed");
}
