//! Real kcp: two shards, each behind a gate, kcp's front-proxy before them, and a migration under informers.
//! `scripts/matrix go` runs it if `KCP_BIN_DIR` holds `kcp`, `kcp-front-proxy` and `cache-server`.

use std::{path::PathBuf, time::Duration};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::client::{Library, Running};
use crate::support::{
    etcd::Etcd,
    gate::{Gate, config},
    http::Client,
    kube::{Kubectl, names},
    pki::{self, BYPASS, PROXIES, USERS},
    process::{Daemon, free_port},
    until, within,
};

const START_UP: Duration = Duration::from_secs(300);
const SHARDS: [&str; 2] = ["root", "beta"];

struct Program {
    dir: PathBuf,
    _daemon: Daemon,
}

impl Program {
    /// In `arguments`, `@` is its own folder, which has the certificates.
    fn start(name: &str, port: u16, arguments: &str) -> Self {
        let dir = TempDir::new().unwrap().keep();
        pki::write_all(&dir);
        USERS.client("shard", &["system:masters"]).write(&dir, "shard");
        let arguments = format!(
            "{arguments} --bind-address=127.0.0.1 --secure-port={port} --root-directory=@/root \
             --tls-cert-file=@/server.crt --tls-private-key-file=@/server.key --client-ca-file=@/client-ca.crt"
        );
        let program = PathBuf::from(std::env::var_os("KCP_BIN_DIR").expect("set KCP_BIN_DIR")).join(name);
        Self { _daemon: Daemon::start(&program, &arguments.replace('@', dir.to_str().unwrap()), &dir), dir }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let log = std::fs::read_to_string(self.dir.join("log")).unwrap_or_default();
        log.lines()
            .rev()
            .take(20)
            .filter(|_| std::thread::panicking())
            .for_each(|line| println!("{line:.400}"));
    }
}

fn url(port: u16) -> String {
    format!("https://127.0.0.1:{port}")
}

fn caller(url: &str, group: &str) -> Client {
    Client::new(url).certificate(USERS.client(&group.replace(':', "-"), &[group]))
}

async fn until_ready(port: u16) {
    let client = caller(&url(port), "system:masters");
    within(START_UP, "kcp to be ready", async || {
        client.connect().await.is_ok() && client.get("/readyz").await.code == 200
    })
    .await;
}

/// The running kcp installation. Dropping it stops all its programs.
struct Kcp {
    gates: Vec<Gate>,
    front_proxy: String,
    _programs: Vec<Program>,
    _files: Vec<Kubectl>,
    _etcds: Vec<Etcd>,
}

impl Kcp {
    async fn start() -> Self {
        let [cache, front_proxy, root, beta, root_gate, beta_gate] = [(); 6].map(|()| free_port());
        let (mut files, mut etcds) = (Vec::new(), vec![Etcd::start().await]);
        let mut kubeconfig = |server: String, group: &str| {
            files.push(Kubectl::new(&caller(&server, group), ""));
            let path = files.last().unwrap().kubeconfig.clone();
            // The context that kcp looks for in a root shard's kubeconfig.
            let text = std::fs::read_to_string(&path).unwrap().replace("\"test\"", "\"shard-base\"");
            std::fs::write(&path, text).unwrap();
            path.display().to_string()
        };
        let to_cache = kubeconfig(url(cache), "system:masters");
        let to_root = kubeconfig(url(root), "system:masters");
        let as_admin = kubeconfig(url(root_gate), "system:kcp:logical-cluster-admin");
        let as_external_admin = kubeconfig(url(front_proxy), BYPASS);
        let mut programs =
            vec![Program::start("cache-server", cache, &format!("--etcd-servers={}", etcds[0].client.url))];
        until_ready(cache).await;

        let mut gates = Vec::new();
        for (name, port, gate_port) in [(SHARDS[0], root, root_gate), (SHARDS[1], beta, beta_gate)] {
            let mut config = config("kcp", &[&url(port)]);
            config["clusters"] = json!([]);
            config["listen"]["address"] = format!("127.0.0.1:{gate_port}").into();
            config["shards"][0]["lookupKubeconfig"] = kubeconfig(url(port), BYPASS).into();
            let everywhere = format!("{}/services/cache/shards/*/clusters/*", url(cache));
            config["kcp"] = json!({"kubeconfig": kubeconfig(everywhere, "system:masters")});
            gates.push(Gate::start(&config).await);

            etcds.push(Etcd::start().await);
            let (etcd, base, external) =
                (&etcds.last().unwrap().client.url, url(gate_port), url(front_proxy));
            let root_shard = if name == "root" {
                String::new()
            } else {
                format!("--root-shard-kubeconfig-file={to_root}")
            };
            let arguments = format!(
                "start --shard-name={name} --etcd-servers={etcd} --feature-gates=LogicalClusterMigration=true {root_shard} \
                 --shard-base-url={base} --shard-external-url={external} --cache-kubeconfig={to_cache} \
                 --logical-cluster-admin-kubeconfig={as_admin} --external-logical-cluster-admin-kubeconfig={as_external_admin} \
                 --shard-client-cert-file=@/shard.crt --shard-client-key-file=@/shard.key --shard-virtual-workspace-ca-file=@/ca.crt \
                 --service-account-key-file=@/server.crt --service-account-private-key-file=@/server.key \
                 --service-account-signing-key-file=@/server.key --requestheader-client-ca-file=@/front-proxy-ca.crt \
                 --requestheader-allowed-names=shardgate --requestheader-username-headers=X-Remote-User \
                 --requestheader-group-headers=X-Remote-Group --requestheader-extra-headers-prefix=X-Remote-Extra-"
            );
            programs.push(Program::start("kcp", port, &arguments));
            until_ready(port).await;
        }

        let dir = &programs[1].dir;
        PROXIES.client("front-proxy", &[]).write(dir, "front-proxy");
        let mapping = json!([{
            "path": "/clusters/", "backend": url(root_gate), "backend_server_ca": dir.join("ca.crt"),
            "proxy_client_cert": dir.join("front-proxy.crt"), "proxy_client_key": dir.join("front-proxy.key"),
        }]);
        std::fs::write(dir.join("mapping.json"), mapping.to_string()).unwrap();
        let arguments = format!(
            "--mapping-file={}/mapping.json --root-kubeconfig={to_root} --shards-kubeconfig={to_root}",
            dir.display()
        );
        programs.push(Program::start("kcp-front-proxy", front_proxy, &arguments));
        until_ready(front_proxy).await;
        Self { gates, front_proxy: url(front_proxy), _programs: programs, _files: files, _etcds: etcds }
    }
}

/// kcp takes a while to serve what has just been made.
async fn create(client: &Client, path: &str, object: Value) {
    within(START_UP, path, async || [201, 409].contains(&client.send("POST", path, &object).await.code))
        .await;
}

async fn until_phase(client: &Client, path: &str, phase: &str) -> Value {
    within(START_UP, path, async || {
        let reply = client.get(path).await;
        reply.code == 200 && reply.json()["status"]["phase"] == phase
    })
    .await;
    client.get(path).await.ok()
}

#[tokio::test]
#[ignore = "needs kcp's programs; set KCP_BIN_DIR and run scripts/matrix go"]
async fn informers_stay_right_while_kcp_moves_their_workspace() {
    let kcp = Kcp::start().await;
    let admin = caller(&kcp.front_proxy, "system:kcp:admin");
    let workspaces = "/clusters/root/apis/tenancy.kcp.io/v1alpha1/workspaces";
    let spec = json!({"location": {"selector": {"matchLabels": {"name": SHARDS[0]}}}});
    create(&admin, workspaces, json!({"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "metadata": {"name": "team"}, "spec": spec})).await;
    let cluster = until_phase(&admin, &format!("{workspaces}/team"), "Ready").await["spec"]["cluster"]
        .as_str()
        .unwrap()
        .to_owned();
    let spec = json!({"reference": {"export": {"path": "root", "name": "migration.kcp.io"}}});
    let binding = json!({"apiVersion": "apis.kcp.io/v1alpha2", "kind": "APIBinding", "metadata": {"name": "migration"}, "spec": spec});
    create(&admin, "/clusters/root/apis/apis.kcp.io/v1alpha2/apibindings", binding).await;

    let configmaps = "/clusters/root:team/api/v1/namespaces/default/configmaps";
    let write = async |name: &str| {
        create(&admin, configmaps, json!({"metadata": {"name": name}, "data": {"v": "1"}})).await
    };
    tokio::join!(write("kept"), write("gone"));
    let workspace = admin.at(&format!("{}/clusters/root:team", kcp.front_proxy));
    let informers = ["client-go-json", "client-go-watchlist-json"].map(Library::named);
    let [awake, asleep] =
        [(); 2].map(|()| informers.map(|library| Running::start(library, &workspace, "default".into())));
    for informer in awake.iter().chain(&asleep) {
        until("the first list", async || informer.cache()["gone"] == "1").await;
    }
    asleep.iter().for_each(|informer| informer.process.signal("STOP"));
    // Past the front-proxy, so it is the gate that resolves the path.
    let direct = caller(&kcp.gates[0].client.url, "system:masters");
    let mut by_path = direct.open(&format!("{configmaps}?watch=1&fieldSelector=metadata.name=kept")).await;
    assert_eq!(by_path.event().await.unwrap()["type"], "ADDED");
    assert_eq!(
        kcp.gates[0].admin.get("/v1/migrations/root:team").await.failure(404),
        format!("cluster \"{cluster}\" has no migration; start one first")
    );

    let migrations = "/clusters/root/apis/migration.kcp.io/v1alpha1/logicalclustermigrations";
    let spec = json!({"logicalCluster": cluster, "destinationShard": SHARDS[1]});
    let migration = json!({"apiVersion": "migration.kcp.io/v1alpha1", "kind": "LogicalClusterMigration", "metadata": {"name": "move"}, "spec": spec});
    create(&admin, migrations, migration).await;
    until_phase(&admin, &format!("{migrations}/move"), "Completed").await;
    for gate in &kcp.gates {
        until("the reopening", async || {
            gate.admin.get(&format!("/v1/migrations/{cluster}")).await.json()["phase"] == "Completed"
        })
        .await;
        let phases: Vec<_> =
            gate.logged("migration changed").iter().map(|line| line["phase"].clone()).collect();
        println!("the gate went through {}", json!(phases));
        assert_eq!(phases[0], "Draining");
    }
    by_path.rest().await;

    write("new").await;
    admin.send("DELETE", &format!("{configmaps}/gone"), "").await.ok();
    asleep.iter().for_each(|informer| informer.process.signal("CONT"));
    let stored = admin.get(configmaps).await.ok();
    assert!(["kept", "new"].iter().all(|name| names(&stored).contains(name)), "{stored}");
    for informer in awake.iter().chain(&asleep) {
        let cached = || informer.cache().as_object().unwrap().keys().cloned().collect::<Vec<_>>();
        within(START_UP, informer.library.name, async || cached() == names(&stored)).await;
    }
    assert!(kcp.gates[1].metric(r#"decision="fenced""#).await >= asleep.len() as f64);
    // kcp does not wait for the gate, so the dump may come before it has closed.
    let requests = kcp.gates[0].logged("request");
    let dumps: Vec<_> = requests.iter().filter(|line| line["path"].to_string().contains("dump")).collect();
    println!("{}\n{}", json!(kcp.gates[0].logged("migration changed")), json!(dumps));
    assert!(!dumps.is_empty(), "the dump went round the gate");
    assert!(dumps.iter().all(|dump| ["bypassed", "forwarded"].contains(&dump["decision"].as_str().unwrap())));
}
