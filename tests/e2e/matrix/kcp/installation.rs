//! Starts kcp from the files in `config/kcp`, with free ports in place of theirs.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::support::{
    etcd::Etcd,
    gate::{Gate, shardgate},
    http::Client,
    kube::tool,
    link::Link,
    pki::{Leaf, SERVERS},
    process::{Background, Finished, free_port, run},
    within,
};

pub(super) const START_UP: Duration = Duration::from_secs(120);
pub(super) const SHARDS: [&str; 2] = ["root", "beta"];
pub(super) const MIGRATIONS: &str = "/clusters/root/apis/migration.kcp.io/v1alpha1/logicalclustermigrations";
pub(super) const WORKSPACES: &str = "/clusters/root/apis/tenancy.kcp.io/v1alpha1/workspaces";

/// Balances each request between a shard's processes. It has to end TLS for that, so it names a caller who has a user's
/// certificate as a front proxy does.
const BALANCER: &str = "
defaults
  mode http
  timeout connect 5s
  timeout client 1h
  timeout server 1h
listen shard
  bind 127.0.0.1:PORT ssl crt certs/balancer.pem ca-file certs/callers.crt verify optional alpn h2,http/1.1
  acl is_user ssl_c_i_dn(CN) -m sub clients
  http-request set-header X-Remote-User %[ssl_c_s_dn(CN)] if is_user
  http-request set-header X-Remote-Group %[ssl_c_s_dn(O)] if is_user
  balance roundrobin
  option redispatch 1
  option httpchk
  http-check send meth GET uri /readyz hdr X-Remote-User balancer hdr X-Remote-Group system:masters
  default-server ssl ca-file certs/ca.crt crt certs/proxy-client.pem check inter 500ms fall 6 rise 1
  timeout check 10s
";

/// Dropping it stops all its programs.
pub(super) struct Kcp {
    /// Empty without gates, and so are the links of their followers.
    pub(super) gates: Vec<Gate>,
    pub(super) links: Vec<Link>,
    /// A member of `system:kcp:admin`, through the front-proxy.
    pub(super) admin: Client,
    /// The free port for each port in the files.
    ports: HashMap<&'static str, String>,
    programs: HashMap<String, Background>,
    _etcds: Vec<Etcd>,
    dir: TempDir,
}

impl Kcp {
    /// Without gates, each shard's base URL is its own.
    pub(super) async fn start(has_gates: bool, processes_per_shard: usize) -> Self {
        let etcds = vec![Etcd::start().await, Etcd::start().await, Etcd::start().await];
        let mut ports = HashMap::from(
            ["6440", "6443", "6444", "6445", "8444", "8445", "9444", "9445"]
                .map(|port| (port, free_port().to_string())),
        );
        ports.extend(
            ["2379", "2479", "2579"].into_iter().zip(etcds.iter().map(|etcd| port_of(&etcd.client.url))),
        );
        if !has_gates {
            ports.extend([("8444", ports["6444"].clone()), ("8445", ports["6445"].clone())]);
        }
        let dir = TempDir::new().unwrap();
        copy_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("config/kcp"), dir.path(), &ports);
        run(&mut shardgate(dir.path(), "certs")).await.ok();
        run(Command::new("bash").arg(dir.path().join("make-certs"))).await.ok();
        // The tests' clients trust only their own CA.
        let certs = dir.path().join("certs");
        std::fs::write(certs.join("ca.crt"), SERVERS.pem()).unwrap();
        ["server", "shard"].into_iter().for_each(|name| SERVERS.server().write(&certs, name));
        let admin = Client::new("");
        let mut this = Self {
            gates: Vec::new(),
            links: Vec::new(),
            admin,
            ports,
            programs: HashMap::new(),
            _etcds: etcds,
            dir,
        };
        this.admin = this.caller("admin", "6443");

        this.launch("cache-server", "cache", "", this.ports["6440"].clone()).await;
        for (shard, port) in SHARDS.into_iter().zip(["6444", "6445"]) {
            if has_gates {
                let link = Link::to(&this.url("6440")).await;
                let gate = this
                    .start_gate(shard, &HashMap::from([(&*this.ports["6440"], port_of(&link.url))]))
                    .await;
                this.gates.push(gate);
                this.links.push(link);
            }
            match processes_per_shard {
                1 => this.launch("kcp", shard, "", this.ports[port].clone()).await,
                _ => this.launch_balanced(shard, port, processes_per_shard).await,
            }
        }
        this.launch("kcp-front-proxy", "front-proxy", "", this.ports["6443"].clone()).await;
        this
    }

    /// A gate in a folder of its own, whose files have the `changes`.
    pub(super) async fn start_gate(&self, shard: &str, changes: &HashMap<&str, String>) -> Gate {
        let dir = TempDir::new().unwrap();
        copy_files(self.dir.path(), dir.path(), changes);
        std::os::unix::fs::symlink(self.dir.path().join("certs"), dir.path().join("certs")).unwrap();
        std::fs::create_dir_all(dir.path().join(format!("data/gate-{shard}"))).unwrap();
        std::os::unix::fs::symlink(format!("data/gate-{shard}"), dir.path().join("state")).unwrap();
        Gate::serve(dir, format!("--config gate-{shard}.yaml")).await
    }

    /// Starts a program with the flags in `NAME.flags`, or starts it again, and waits until it is ready at `port`.
    async fn launch(&mut self, program: &str, name: &str, more: &str, port: String) {
        self.programs.remove(&format!("{name}-{port}"));
        let flags =
            |name: &str| std::fs::read_to_string(self.dir.path().join(format!("{name}.flags"))).unwrap();
        let first = if program == "kcp" { format!("start {}", flags("shard")) } else { String::new() };
        let mut command = Command::new(
            PathBuf::from(std::env::var_os("KCP_BIN_DIR").expect("set KCP_BIN_DIR")).join(program),
        );
        command.current_dir(&self.dir).args(format!("{first} {} {more}", flags(name)).split_whitespace());
        let mut process = Background::start(&mut command, self.dir.path().join(format!("{name}-{port}.log")));
        let client = self.caller("masters", "6443").at(&format!("https://127.0.0.1:{port}"));
        within(START_UP, name, async || {
            assert!(process.child.try_wait().unwrap().is_none(), "{}", process.output());
            client.try_send("GET", "/readyz", "").await.is_some_and(|reply| reply.code == 200)
        })
        .await;
        self.programs.insert(format!("{name}-{port}"), process);
    }

    /// Restarts `SHARDS[index]`, which has one process, with `more` flags.
    pub(super) async fn restart_shard(&mut self, index: usize, more: &str) {
        let port = self.ports[["6444", "6445"][index]].clone();
        self.programs.get_mut(&format!("{}-{port}", SHARDS[index])).unwrap().child.kill().await.unwrap();
        self.launch("kcp", SHARDS[index], more, port).await;
    }

    async fn launch_balanced(&mut self, shard: &str, port: &str, processes: usize) {
        let (certs, own_ports) =
            (self.dir.path().join("certs"), Vec::from_iter((0..processes).map(|_| free_port())));
        for (file, parts) in [
            ("balancer.pem", ["shard.crt", "shard.key"]),
            ("proxy-client.pem", ["proxy-client.crt", "proxy-client.key"]),
            ("callers.crt", ["client-ca.crt", "front-proxy-ca.crt"]),
        ] {
            std::fs::write(
                certs.join(file),
                parts.map(|part| std::fs::read(certs.join(part)).unwrap()).concat(),
            )
            .unwrap();
        }
        let servers: String =
            own_ports.iter().map(|port| format!("  server p{port} 127.0.0.1:{port}\n")).collect();
        let (config, name) =
            (BALANCER.replace("PORT", &self.ports[port]) + &servers, format!("{shard}.haproxy"));
        std::fs::write(self.dir.path().join(&name), format!("global\n  maxconn 2000\n  nbthread 1{config}"))
            .unwrap();
        let mut command = Command::new("haproxy");
        let log = self.dir.path().join(format!("{name}.log"));
        self.programs.insert(
            name.clone(),
            Background::start(command.current_dir(&self.dir).args(["-db", "-f", &name]), log),
        );
        for port in own_ports {
            let more =
                format!("--secure-port={port} --root-directory=data/{shard}-{port} --enable-leader-election");
            self.launch("kcp", shard, &more, port.to_string()).await;
        }
    }

    /// The URL of what the files have at `port`.
    pub(super) fn url(&self, port: &str) -> String {
        format!("https://127.0.0.1:{}", self.ports[port])
    }

    /// The user of one of the certificates.
    pub(super) fn caller(&self, user: &str, port: &str) -> Client {
        let read =
            |ending| std::fs::read_to_string(self.dir.path().join(format!("certs/{user}.{ending}"))).unwrap();
        Client::new(&self.url(port)).certificate(Leaf { certificate: read("crt"), key: read("key") })
    }

    pub(super) fn write(&self, file: &str, text: &str) {
        std::fs::write(self.dir.path().join(file), text).unwrap();
    }

    /// Applies one of the files with kubectl, with some of its words replaced.
    pub(super) async fn apply(&self, file: &str, changes: &[(&str, &str)]) {
        let text = std::fs::read_to_string(self.dir.path().join(file)).unwrap();
        std::fs::write(
            self.dir.path().join("applied"),
            changes.iter().fold(text, |text, (from, to)| text.replace(from, to)),
        )
        .unwrap();
        let arguments = [
            "--kubeconfig",
            "admin.kubeconfig",
            "--cache-dir",
            "data/kubectl",
            "apply",
            "--validate=false",
            "-f",
            "applied",
        ];
        within(START_UP, file, async || {
            run(Command::new(tool("kubectl")).current_dir(&self.dir).args(arguments)).await.code == Some(0)
        })
        .await;
    }

    /// Creates a workspace under `root`, in which the ordinary user `alice` may do anything. Returns its cluster.
    pub(super) async fn workspace(&self, name: &str, shard: &str) -> String {
        self.apply(
            "workspace.yaml",
            &[("name: team", &format!("name: {name}")), ("{name: root}", &format!("{{name: {shard}}}"))],
        )
        .await;
        let cluster =
            self.until_phase(&format!("{WORKSPACES}/{name}"), "Ready").await["spec"]["cluster"].take();
        let (cluster, group) = (cluster.as_str().unwrap(), "rbac.authorization.k8s.io");
        let role = json!({"apiGroup": group, "kind": "ClusterRole", "name": "cluster-admin"});
        let binding = json!({"metadata": {"name": "alice"}, "roleRef": role, "subjects": [{"apiGroup": group, "kind": "User", "name": "alice"}]});
        self.create(&format!("/clusters/{cluster}/apis/{group}/v1/clusterrolebindings"), binding).await;
        cluster.into()
    }

    /// kcp takes a while to serve what has just been made.
    pub(super) async fn create(&self, path: &str, object: Value) {
        within(START_UP, path, async || {
            [201, 409].contains(&self.admin.send("POST", path, &object).await.code)
        })
        .await;
    }

    pub(super) async fn until_phase(&self, path: &str, phase: &str) -> Value {
        within(START_UP, &format!("{path} to be {phase}"), async || {
            let reply = self.admin.get(path).await;
            reply.code == 200 && reply.json()["status"]["phase"] == phase
        })
        .await;
        self.admin.get(path).await.ok()
    }

    /// `shardgate move`, with the config of the gate of `SHARDS[origin]`.
    pub(super) fn mover(&self, origin: usize, arguments: &str) -> Command {
        let config = format!("--kubeconfig admin.kubeconfig --config gate-{}.yaml", SHARDS[origin]);
        shardgate(self.gates[origin].dir.path(), &format!("move {arguments} {config}"))
    }

    pub(super) async fn run_mover(&self, origin: usize, arguments: &str) -> Finished {
        run(&mut self.mover(origin, arguments)).await
    }
}

impl Drop for Kcp {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.dir.disable_cleanup(true);
            self.gates.iter_mut().for_each(|gate| gate.dir.disable_cleanup(true));
            let gates = Vec::from_iter(self.gates.iter().map(|gate| gate.dir.path()));
            println!("the logs are in {:?} and {gates:?}", self.dir.path());
        }
    }
}

fn port_of(url: &str) -> String {
    url.rsplit(':').next().unwrap().into()
}

/// Copies the files of a folder, with each of the `changes` where it follows `:` or `=`.
fn copy_files(from: &Path, to: &Path, changes: &HashMap<&str, String>) {
    for file in std::fs::read_dir(from).unwrap().map(|entry| entry.unwrap().path()) {
        if file.is_file() && file.extension().is_none_or(|ending| ending != "log") {
            let text = std::fs::read_to_string(&file).unwrap();
            let parts = text.split_inclusive([':', '=']).map(|part| {
                let change =
                    changes.iter().find_map(|(old, new)| Some(format!("{new}{}", part.strip_prefix(old)?)));
                change.unwrap_or_else(|| part.into())
            });
            std::fs::write(to.join(file.file_name().unwrap()), parts.collect::<String>()).unwrap();
        }
    }
}
