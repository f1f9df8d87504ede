//! The sandbox's network. Its API server makes every outgoing connection through this proxy, which leads only to
//! loopback, to the stand-in's kubelet, and to COMMAND behind a Service.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use tokio::net::{TcpStream, UnixListener};
use tokio_util::task::AbortOnDropHandle;

use super::{kubelet::Kubelet, pods::NODE_ADDRESS};
use crate::{
    Cluster,
    tunnel::{self, Connection},
    watchdog::ScratchDir,
};

/// The first minor version that calls the egress of URL webhooks `controlplane` instead of `master`.
const FIRST_MINOR_WITH_CONTROLPLANE: u32 = 20;

pub(crate) struct Network {
    routes: Arc<Routes>,
    _proxy: AbortOnDropHandle<()>,
    dir: ScratchDir,
}

struct Routes {
    cluster: Arc<Cluster>,
    kubelet: Kubelet,
    command: OnceLock<CommandPod>,
}

/// The Pod that COMMAND stands in for, and the way to its ports.
#[derive(Clone)]
pub(crate) struct CommandPod {
    pub(crate) pod: Arc<Value>,
    /// The tunnel into its network namespace. `None` if it shares the host's.
    pub(crate) socket: Option<PathBuf>,
}

impl Network {
    pub(super) fn start(cluster: Arc<Cluster>, kubelet: Kubelet) -> anyhow::Result<Self> {
        let dir = ScratchDir::for_sockets()?;
        let listener =
            UnixListener::bind(dir.path().join("egress")).context("cannot make the sandbox's socket")?;
        let routes = Arc::new(Routes { cluster, kubelet, command: OnceLock::new() });
        let shared = routes.clone();
        let proxy = tokio::spawn(tunnel::serve(listener, move |target| shared.clone().open(target)));
        Ok(Self { routes, _proxy: AbortOnDropHandle::new(proxy), dir })
    }

    /// The proxy's socket. Its folder has room for others.
    pub(crate) fn socket(&self) -> PathBuf {
        self.dir.path().join("egress")
    }

    /// The file for the API server's `--egress-selector-config-file`.
    pub(super) fn write_config(&self, file: &Path, minor: u32) -> anyhow::Result<()> {
        let connection = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": self.socket().to_string_lossy()}}});
        let names =
            ["cluster", if minor >= FIRST_MINOR_WITH_CONTROLPLANE { "controlplane" } else { "master" }];
        let config = json!({
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": names.map(|name| json!({"name": name, "connection": connection})),
        });
        transport::files::replace(file, config.to_string().as_bytes())
    }

    /// Makes the Services that select this Pod lead to COMMAND.
    pub(crate) fn attach(&self, command: CommandPod) {
        self.routes.command.get_or_init(|| command);
    }
}

impl Routes {
    async fn open(self: Arc<Self>, target: String) -> anyhow::Result<Connection> {
        let (host, port) = target.rsplit_once(':').context("there is no port")?;
        let host = host.trim_matches(['[', ']']);
        let port: u16 = port.parse()?;
        if host == NODE_ADDRESS {
            return Ok(self.kubelet.connect());
        }
        if host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
            return connect(host, port).await;
        }
        let services: Value = self.cluster.get("/api/v1/services").await?;
        let service =
            services["items"].as_array().into_iter().flatten().find(|each| each["spec"]["clusterIP"] == host);
        let service = service.context("a sandbox reaches nothing beyond loopback")?;
        let Some(command) = self.command.get() else {
            bail!(
                "no Pod runs in a sandbox; give --operator, so that COMMAND stands in for this Service's Pod"
            );
        };
        let target = command.port_behind(service, port.into());
        command
            .connect(
                target.context(
                    "this Service does not lead to COMMAND's Pod, and no other Pod runs in a sandbox",
                )?,
            )
            .await
    }
}

impl CommandPod {
    /// The Pod's port that a Service's port leads to. `None` if it leads to no port of this Pod.
    pub(crate) fn port_behind(&self, service: &Value, port: u64) -> Option<u16> {
        let metadata = &self.pod["metadata"];
        let selector = service["spec"]["selector"].as_object()?;
        let selects = service["metadata"]["namespace"] == metadata["namespace"]
            && selector.iter().all(|(key, value)| metadata["labels"][key] == *value);
        let served =
            service["spec"]["ports"].as_array()?.iter().find(|each| selects && each["port"] == port)?;
        let target = &served["targetPort"];
        let named = || self.ports().find(|declared| declared["name"] == *target)?["containerPort"].as_u64();
        target.as_u64().or_else(named)?.try_into().ok()
    }

    /// The `ports` of all its containers.
    pub(crate) fn ports(&self) -> impl Iterator<Item = &Value> {
        let containers = self.pod["spec"]["containers"].as_array().into_iter().flatten();
        containers.filter_map(|container| container["ports"].as_array()).flatten()
    }

    pub(crate) async fn connect(&self, port: u16) -> anyhow::Result<Connection> {
        let loopback = Ipv4Addr::LOCALHOST.to_string();
        let connected = match &self.socket {
            Some(socket) => tunnel::dial(socket, &format!("{loopback}:{port}")).await,
            None => connect(&loopback, port).await,
        };
        ensure!(connected.is_ok(), "COMMAND does not listen on port {port}");
        connected
    }
}

pub(crate) async fn connect(host: &str, port: u16) -> anyhow::Result<Connection> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}
