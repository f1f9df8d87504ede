//! A disposable cluster on loopback: etcd, kube-apiserver, kube-controller-manager if there is one, and a stand-in for
//! nodes and storage. Dropping it leaves no process and no file.

mod daemon;
mod exec;
mod kubelet;
mod network;
mod pod_status;
mod pods;
mod programs;
mod snapshot;
mod stand_in;
mod volumes;

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use daemon::Daemon;
use futures_util::future::LocalBoxFuture;
use gate::kubeconfig;
use kubelet::Kubelet;
pub(crate) use network::{CommandPod, Network, connect};
pub(crate) use pods::{NODE, NODE_ADDRESS, address_of};
pub use programs::Programs;
use serde_json::{Value, json};
use snapshot::{Snapshot, Undone};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use transport::{files, http::tls::issue::Issued, kube_client::ApiError};

use crate::{Cluster, watchdog::ScratchDir};

/// Another program can take a free port before a server binds it.
const PORT_ATTEMPTS: usize = 3;
/// The admin's kubeconfig for a run and for the controller manager. It has a token, because an API server verifies a
/// client certificate anew for each request, which can take half of its CPU.
const OWN_KUBECONFIG: &str = "kubeconfig-with-token";

/// A start keeps a core about half busy. More at once would end no sooner, and on a busy machine all could miss their deadline.
static STARTS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(2 * std::thread::available_parallelism().map_or(1, usize::from)));

/// The fields are dropped in this order, so the folder goes last.
pub struct Sandbox {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) programs: Arc<Programs>,
    pub(crate) network: Network,
    _stand_in: AbortOnDropHandle<()>,
    controller_manager: Option<Daemon>,
    /// The resources that were served when the controller manager started.
    known_resources: BTreeSet<String>,
    /// A client of etcd's JSON gateway.
    etcd: Cluster,
    /// What `rewind` goes back to.
    remembered: Option<Snapshot>,
    servers: [Daemon; 2],
    dir: ScratchDir,
}

impl Sandbox {
    /// Returns once the API server is ready. `update_controllers` starts the controller manager.
    ///
    /// The first `skipped_versions` resourceVersions are used up. Otherwise two reference runs could give an object the same
    /// version, and a copy of that version, as in an annotation, would look like a value that every run must reproduce.
    pub fn start(
        programs: &Arc<Programs>,
        skipped_versions: usize,
    ) -> LocalBoxFuture<'_, anyhow::Result<Self>> {
        Box::pin(async move {
            let _turn = STARTS.acquire().await?;
            for attempt in 1..PORT_ATTEMPTS {
                match Self::start_once(programs, skipped_versions).await {
                    // On an overloaded machine, an API server can miss deadlines of its own, and never get ready.
                    Err(error) if attempt == 1 || format!("{error:#}").contains("address already in use") => {
                    }
                    outcome => return outcome,
                }
            }
            Self::start_once(programs, skipped_versions).await
        })
    }

    async fn start_once(programs: &Arc<Programs>, skipped_versions: usize) -> anyhow::Result<Self> {
        let dir = ScratchDir::new("shardgate-sandbox-")?;
        let [port, etcd_port] = free_ports()?;
        write_credentials(dir.path(), port)?;
        let cluster = Arc::new(Cluster::find(Some(dir.path().join(OWN_KUBECONFIG)), None).await?);
        let network = Network::start(cluster.clone(), Kubelet::new(dir.path())?)?;
        network.write_config(&dir.path().join("egress.json"), programs.minor())?;
        // An etcd that does not know a variable ignores it, whereas it would refuse the flag. `rewind` is one transaction.
        let settings = [
            ("ETCD_UNSAFE_NO_FSYNC", "true"),
            ("ETCD_MAX_TXN_OPS", "100000"),
            ("ETCD_MAX_REQUEST_BYTES", "10000000"),
        ];
        let mut etcd = Daemon::start(
            &programs.etcd(dir.path(), etcd_port),
            &settings.map(|(name, value)| (name, value.into())),
        )?;
        etcd.until(async || tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, etcd_port)).await.is_ok())
            .await?;
        let etcd_client = etcd_client(dir.path(), etcd_port).await?;
        // The API server never sees this key.
        let put = json!({"key": BASE64_STANDARD.encode("/skipped")});
        for _ in 0..skipped_versions {
            // The first put also waits until etcd serves.
            etcd.until(async || etcd_client.create("/v3/kv/put", &put).await.is_ok()).await?;
        }
        let mut api_server =
            Daemon::start(&programs.api_server(dir.path(), port, etcd_port), &[("NO_PROXY", "*".into())])?;
        let is_ready = async || {
            cluster.is_ready().await && cluster.get::<Value>("/api/v1/namespaces/default").await.is_ok()
        };
        tokio::select! {
            ready = api_server.until(is_ready) => ready?,
            failure = etcd.failure() => return Err(failure),
        }
        Ok(Self {
            _stand_in: stand_in::start(cluster.clone(), programs.minor()).await?,
            cluster,
            programs: programs.clone(),
            network,
            controller_manager: None,
            known_resources: BTreeSet::new(),
            etcd: etcd_client,
            remembered: None,
            servers: [api_server, etcd],
            dir,
        })
    }

    /// Starts the controller manager, or restarts it if new resources are served. Its garbage collector would take up
    /// to 30 s to discover them, so the same steps could give different states.
    pub async fn update_controllers(&mut self) -> anyhow::Result<()> {
        let Some(command) = self.programs.controller_manager(self.dir.path()) else { return Ok(()) };
        let served =
            BTreeSet::from_iter(self.cluster.discover().await?.iter().map(|found| found.name.clone()));
        if served.is_subset(&self.known_resources) {
            return Ok(());
        }
        self.controller_manager = None;
        self.known_resources = served;
        let daemon = self.controller_manager.insert(Daemon::start(&command, &[])?);
        if !self.programs.collects_garbage() {
            return Ok(());
        }
        // The garbage collector is the slowest controller to start. It is ready once it has deleted this orphan.
        let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "nobody", "uid": uuid::Uuid::nil().to_string()});
        let collection = "/api/v1/namespaces/default/configmaps";
        let orphan = json!({"metadata": {"name": "shardgate-orphan", "ownerReferences": [owner]}});
        // A policy, or a webhook that is down, may refuse it. The garbage collector is then not waited for.
        match self.cluster.create(collection, &orphan).await {
            Err(error) if error.downcast_ref::<ApiError>().is_some_and(|refusal| refusal.code.is_some()) => {
                return Ok(());
            }
            created => created.context("cannot tell whether the garbage collector runs")?,
        };
        let path = format!("{collection}/shardgate-orphan");
        daemon.until(async || matches!(self.cluster.object(&path).await, Ok(None))).await
    }

    /// Notes the present state for `rewind`.
    pub(crate) async fn remember(&mut self) -> anyhow::Result<()> {
        self.remembered = Some(Snapshot::take(&self.etcd).await?);
        Ok(())
    }

    /// Goes back to the remembered state. A controller manager that could remember anything of the time since is restarted.
    pub(crate) async fn rewind(&mut self) -> anyhow::Result<()> {
        let snapshot = self.remembered.as_mut().context("no state was remembered")?;
        let etcd = &self.etcd;
        let is_clean = snapshot.restore(etcd).await? <= Undone::Forgettable
            && snapshot.restore(etcd).await? == Undone::Nothing;
        if is_clean {
            return Ok(());
        }
        self.controller_manager = None;
        self.known_resources.clear();
        snapshot.restore_for_good(etcd).await?;
        self.update_controllers().await
    }

    /// Completes when one of the programs has ended, and says why.
    pub async fn failure(&mut self) -> anyhow::Error {
        let daemons = self.servers.iter_mut().chain(&mut self.controller_manager);
        futures_util::future::select_all(daemons.map(|daemon| Box::pin(daemon.failure()))).await.0
    }

    /// Writes a kubeconfig for the user with this token, and returns its path.
    pub(crate) fn kubeconfig_for(&self, token: &str, namespace: &str) -> anyhow::Result<PathBuf> {
        let path = self.dir.path().join("kubeconfig-of-command");
        let authority = self.dir.path().join("ca.crt");
        let server =
            json!({"server": self.cluster.server(), "certificate-authority": authority.to_string_lossy()});
        kubeconfig::write(&path, server, json!({"token": token}), namespace).map(|()| path)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.path().join("kubeconfig")
    }
}

async fn etcd_client(dir: &Path, port: u16) -> anyhow::Result<Cluster> {
    let file = dir.join("kubeconfig-of-etcd");
    kubeconfig::write(&file, json!({"server": format!("http://127.0.0.1:{port}")}), json!({}), "")?;
    Cluster::find(Some(file), None).await
}

fn free_ports() -> std::io::Result<[u16; 2]> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let first = bind()?;
    let second = bind()?;
    Ok([first.local_addr()?.port(), second.local_addr()?.port()])
}

/// Writes the credentials. The user's kubeconfig refers to the admin's key file, and so holds no secret itself.
fn write_credentials(dir: &Path, port: u16) -> anyhow::Result<()> {
    let authority = Issued::authority("shardgate sandbox")?;
    files::replace(&dir.join("ca.crt"), authority.certificate.as_bytes())?;
    authority.server("kube-apiserver", vec!["localhost".into(), "127.0.0.1".into()])?.write(dir, "server")?;
    authority.client("admin", Some("system:masters"))?.write(dir, "admin")?;
    // With these, the API server names its callers to an aggregated API.
    let front_proxies = Issued::authority("front proxies")?;
    files::replace(&dir.join("front-proxy-ca.crt"), front_proxies.certificate.as_bytes())?;
    front_proxies.client("front-proxy-client", None)?.write(dir, "front-proxy-client")?;
    Issued::authority("service accounts")?.write(dir, "service-accounts")?;
    let file = |name: &str| dir.join(name).display().to_string();
    let server =
        json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": file("ca.crt")});
    let token = uuid::Uuid::new_v4().to_string();
    files::replace(&dir.join("tokens.csv"), format!("{token},admin,admin,system:masters\n").as_bytes())?;
    kubeconfig::write(&dir.join(OWN_KUBECONFIG), server.clone(), json!({"token": token}), "default")?;
    kubeconfig::write(
        &dir.join("kubeconfig"),
        server,
        json!({"client-certificate": file("admin.crt"), "client-key": file("admin.key")}),
        "default",
    )
}
