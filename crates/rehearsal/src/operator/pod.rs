//! The Pod that COMMAND stands in for, in one sandbox: how COMMAND is started, and a kubelet's care while it runs.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    convert::Infallible,
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use http::Uri;
use serde_json::Value;
use tokio::time::sleep;
use transport::files;

use super::{
    ARGS, Operator, arguments_of,
    environment::{Lookup, Variables, expand},
    install::Served,
    isolation::listeners,
    items,
    root::Root,
    text,
    volumes::{ACCOUNT_FOLDER, File, Mounts},
};
use crate::{Cluster, Sandbox, cluster::escaped, sandbox::CommandPod, watchdog::ScratchDir};

/// How often volumes are refreshed and ports are tried: until COMMAND serves, and after that.
const STARTING_POLL: Duration = Duration::from_millis(100);
const RUNNING_POLL: Duration = Duration::from_millis(500);

pub(crate) struct OperatorPod {
    operator: Arc<Operator>,
    cluster: Arc<Cluster>,
    /// The same cluster, as the Pod's service account.
    pub(crate) identity: Cluster,
    /// That account's token.
    pub(crate) token: String,
    command: CommandPod,
    /// The socket of the sandbox's proxy.
    egress: PathBuf,
    served: Served,
    is_serving: Cell<bool>,
    root: Root,
    /// What the volumes under `root` hold now.
    volumes: RefCell<Mounts>,
}

/// How to start COMMAND.
pub(crate) struct Launch {
    pub(crate) command: Vec<OsString>,
    pub(crate) variables: Variables,
}

impl OperatorPod {
    pub(super) fn new(
        operator: Arc<Operator>,
        sandbox: &Sandbox,
        command: CommandPod,
        identity: Cluster,
        token: String,
        served: Served,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            operator,
            cluster: sandbox.cluster.clone(),
            identity,
            token,
            command,
            egress: sandbox.network.socket(),
            served,
            is_serving: false.into(),
            root: Root::new()?,
            volumes: RefCell::default(),
        })
    }

    /// Drops the files that COMMAND has written.
    pub(crate) fn rewind(&mut self) -> anyhow::Result<()> {
        self.volumes.take();
        self.root = Root::new()?;
        Ok(())
    }

    /// Prepares a start of COMMAND. `kubeconfig` leads to the gate, and lies in `stage`.
    pub(crate) async fn launch(
        &self,
        command: &[OsString],
        kubeconfig: &Path,
        stage: &ScratchDir,
    ) -> anyhow::Result<Launch> {
        self.is_serving.set(false);
        let mut variables = self.lookup().variables().await?;
        // The image's folders are not there, and the gate is the only way to the cluster.
        variables.retain(|name, _| {
            !["PATH", "KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"].contains(&&**name)
        });
        variables.entry("HOSTNAME".into()).or_insert(self.name().into());
        let mut arguments = Vec::from_iter(
            arguments_of(self.lookup().container).into_iter().map(|word| expand(word, &variables)),
        );
        self.refresh_volumes().await?;
        let is_isolated = self.operator.isolation.bubblewrap.is_some();
        if !is_isolated {
            arguments.iter_mut().chain(variables.values_mut()).for_each(|word| self.redirect(word));
            let temporary = self.root.place_of(Path::new("/tmp"));
            std::fs::create_dir_all(&temporary)?;
            variables.insert("TMPDIR".into(), temporary.to_string_lossy().into());
        }
        let mut words = Vec::new();
        for word in command.iter().cloned().chain((command.len() == 1).then(|| ARGS.into())) {
            words.extend(if word == ARGS { arguments.iter().map(Into::into).collect() } else { vec![word] });
        }
        if is_isolated {
            let prefix = self
                .isolate(command, &words, kubeconfig, stage, &mut variables)
                .context("cannot lay out the Pod's files")?;
            words.splice(..0, prefix);
        }
        Ok(Launch { command: words, variables })
    }

    /// Whether the COMMAND that runs now has begun to answer its webhooks and APIServices.
    pub(crate) fn is_serving(&self) -> bool {
        self.is_serving.get()
    }

    /// Runs beside COMMAND. It keeps the volumes up to date, for an operator that fills its own Secret.
    pub(crate) async fn tend(&self) -> Infallible {
        loop {
            // As under a kubelet, a volume whose source is gone keeps its files.
            let _ = self.refresh_volumes().await;
            self.is_serving.set(self.is_serving() || self.answers().await);
            sleep(if self.is_serving() { RUNNING_POLL } else { STARTING_POLL }).await;
        }
    }

    async fn answers(&self) -> bool {
        for port in &self.served.ports {
            if self.command.connect(*port).await.is_err() {
                return false;
            }
        }
        for name in &self.served.api_services {
            let path = format!("/apis/apiregistration.k8s.io/v1/apiservices/{}", escaped(name));
            let found: Value = self.cluster.get(&path).await.unwrap_or_default();
            if !items(&found["status"]["conditions"])
                .any(|each| each["type"] == "Available" && each["status"] == "True")
            {
                return false;
            }
        }
        true
    }

    async fn refresh_volumes(&self) -> anyhow::Result<()> {
        let present = Mounts::of(self.lookup(), &self.token).await?;
        self.root.update(&self.volumes.borrow(), &present)?;
        self.volumes.replace(present);
        Ok(())
    }

    /// Without a mount namespace: points a path in a volume, alone or after `=`, to where the host sees it.
    fn redirect(&self, word: &mut String) {
        let at = if word.starts_with('/') { 0 } else { word.find("=/").map_or(word.len(), |at| at + 1) };
        let path = Path::new(&word[at..]);
        let volumes = self.volumes.borrow();
        if volumes.folders.iter().chain(volumes.files.keys()).any(|mount| path.starts_with(mount)) {
            word.replace_range(at.., &self.root.place_of(path).to_string_lossy());
        }
    }

    /// Completes the root folder, and returns the words that run `command` in it. `given` is the user's part of that.
    fn isolate(
        &self,
        given: &[OsString],
        command: &[OsString],
        kubeconfig: &Path,
        stage: &ScratchDir,
        variables: &mut Variables,
    ) -> anyhow::Result<Vec<OsString>> {
        // Programs look for some volumes under TMPDIR, which an image leaves unset.
        variables.entry("TMPDIR".into()).or_insert("/tmp".into());
        let written: Value = files::read_text(kubeconfig)?.parse()?;
        let gate = &written["clusters"][0]["cluster"];
        let url: Uri = text(&gate["server"]).parse()?;
        variables.insert("KUBERNETES_SERVICE_HOST".into(), url.host().unwrap_or_default().into());
        variables.insert("KUBERNETES_SERVICE_PORT".into(), url.port_u16().unwrap_or_default().to_string());

        let mut mounts =
            self.kubelet_files(BASE64_STANDARD.decode(text(&gate["certificate-authority-data"]))?);
        self.root.update(&Mounts::default(), &mounts)?;
        let Mounts { folders, files } = self.volumes.borrow().clone();
        mounts.folders.extend(folders);
        mounts.files.extend(files);
        let own_program = std::env::current_exe()?;
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let mut needed =
            vec![std::env::current_dir()?, own_program.clone(), stage.path().into(), self.egress.clone()];
        needed.extend(
            given.iter().filter_map(|word| std::path::absolute(word).ok()).filter(|path| path.is_file()),
        );
        needed.extend(std::env::split_paths(&search_path));
        let mounted = self.root.link_to_host(&mounts, &needed)?;

        let mut prefix =
            self.operator.isolation.prefix(&self.root.place_of(Path::new("/")), &mounted, self.name());
        if let Some(socket) = &self.command.socket {
            prefix.extend([own_program.into(), "pod-init".into(), socket.into(), self.egress.clone().into()]);
            let own_ports = self.own_ports(command);
            let forwarded =
                listeners().into_iter().filter(|address| !own_ports.contains(&address.port().into()));
            prefix.extend(forwarded.map(|address| address.to_string().into()));
            prefix.push("--".into());
        }
        Ok(prefix)
    }

    /// The files that every Pod gets. `authority` is the gate's CA.
    fn kubelet_files(&self, authority: Vec<u8>) -> Mounts {
        let account = Path::new(ACCOUNT_FOLDER);
        let hosts = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
        let aliases = items(&self.command.pod["spec"]["hostAliases"]).map(|alias| {
            format!(
                "{} {}\n",
                text(&alias["ip"]),
                Vec::from_iter(items(&alias["hostnames"]).map(text)).join(" ")
            )
        });
        let hosts = format!("{hosts}\n127.0.0.1 {}\n{}", self.name(), String::from_iter(aliases));
        let files = [
            (account.join("token"), File::new(&*self.token)),
            (account.join("ca.crt"), File::new(authority)),
            (account.join("namespace"), File::new(&*self.identity.namespace)),
            ("/etc/hosts".into(), File::new(hosts)),
        ];
        // A CI job in a Pod has a service account of its own there, which the folder hides.
        Mounts { folders: vec![account.into()], files: files.into() }
    }

    /// The ports on which COMMAND will listen, as far as its Pod and its arguments tell.
    fn own_ports(&self, command: &[OsString]) -> BTreeSet<u64> {
        let container = self.lookup().container;
        let declared = self.command.ports().map(|port| &port["containerPort"]);
        let probes = ["livenessProbe", "readinessProbe", "startupProbe"].map(|probe| &container[probe]);
        let probed = probes
            .into_iter()
            .flat_map(|probe| ["httpGet", "tcpSocket", "grpc"].map(|way| &probe[way]["port"]));
        let words =
            Vec::from_iter(command.iter().filter_map(|word| word.to_str()).flat_map(|word| word.split('=')));
        let in_arguments = words.windows(2).filter_map(|pair| {
            let (host, port) = pair[1].rsplit_once(':')?;
            // An address on loopback may also be one that COMMAND calls, so there the flag's name decides.
            let is_bound = ["", "0.0.0.0", "[::]"].contains(&host)
                || ["bind", "listen", "metrics", "probe", "health"].iter().any(|part| pair[0].contains(part))
                    && !host.contains('/');
            port.parse().ok().filter(|_| is_bound)
        });
        let served = self.served.ports.iter().map(|port| u64::from(*port));
        declared.chain(probed).filter_map(Value::as_u64).chain(in_arguments).chain(served).collect()
    }

    fn name(&self) -> &str {
        text(&self.command.pod["metadata"]["name"])
    }

    fn lookup(&self) -> Lookup<'_> {
        let pod = &*self.command.pod;
        Lookup { cluster: &self.cluster, pod, container: &pod["spec"]["containers"][self.operator.container] }
    }
}
