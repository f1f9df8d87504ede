//! Finds the programs of a sandbox, and builds their command lines.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use tokio::process::Command;

use crate::process::locate;

const HOW_TO_GET: &str = "Get them with `export KUBEBUILDER_ASSETS=$(setup-envtest use -p path)`, or with \
    `conda install -c conda-forge kubernetes-server etcd`, which brings kube-controller-manager too";
/// The oldest minor version of Kubernetes 1 that has server-side apply turned on.
const OLDEST_MINOR: u32 = 18;
/// Until this minor version, the programs also listen on a fixed port without TLS unless they are told not to.
const LAST_MINOR_WITH_INSECURE_PORT: u32 = 21;
/// The controllers that would undo or race the stand-in for nodes and storage.
const REPLACED_CONTROLLERS: [&str; 3] =
    ["nodelifecycle", "persistentvolume-binder", "persistentvolume-expander"];

/// The programs that every sandbox runs.
pub struct Programs {
    etcd: PathBuf,
    api_server: Program,
    controller_manager: Option<Program>,
    /// The controllers from `--without`.
    without: Vec<String>,
}

struct Program {
    path: PathBuf,
    minor: u32,
}

impl Programs {
    /// Looks in `KUBEBUILDER_ASSETS`, and then on `PATH`.
    pub async fn find(without: Vec<String>) -> anyhow::Result<Self> {
        let required = |name| {
            locate(name).with_context(|| {
                format!(
                    "a sandbox needs etcd and kube-apiserver 1.{OLDEST_MINOR} or later, and {name} is neither in \
                     KUBEBUILDER_ASSETS nor on PATH. {HOW_TO_GET}"
                )
            })
        };
        let api_server = required("kube-apiserver")?;
        let etcd = required("etcd")?;
        let controller_manager = match locate("kube-controller-manager") {
            Some(path) => Some(Program::at(path).await?),
            None => None,
        };
        Ok(Self { etcd, api_server: Program::at(api_server).await?, controller_manager, without })
    }

    /// Such as `Kubernetes 1.34, with kube-controller-manager`.
    pub fn describe(&self) -> String {
        let controllers = match self.controller_manager {
            Some(_) => "with kube-controller-manager",
            None => {
                "without kube-controller-manager, which was not found, so nothing collects garbage or makes Pods"
            }
        };
        format!("Kubernetes 1.{}, {controllers}", self.api_server.minor)
    }

    /// The API server's minor version.
    pub(crate) fn minor(&self) -> u32 {
        self.api_server.minor
    }

    pub(crate) fn aggregates_roles(&self) -> bool {
        self.runs(&["clusterrole-aggregation", "clusterrole-aggregation-controller"])
    }

    pub(crate) fn makes_endpoints(&self) -> bool {
        self.runs(&["endpoint", "endpoints-controller", "endpointslice", "endpointslice-controller"])
    }

    pub(super) fn collects_garbage(&self) -> bool {
        self.runs(&["garbagecollector", "garbage-collector-controller"])
    }

    /// Whether a controller runs. `names` holds its old and its new name.
    fn runs(&self, names: &[&str]) -> bool {
        self.controller_manager.is_some() && !self.without.iter().any(|name| names.contains(&name.as_str()))
    }

    pub(super) fn etcd(&self, dir: &Path, port: u16) -> Vec<OsString> {
        let flags = format!(
            "--listen-client-urls=http://127.0.0.1:{port} --advertise-client-urls=http://127.0.0.1:{port} \
             --listen-peer-urls=http://127.0.0.1:0 --heartbeat-interval=10 --election-timeout=100"
        );
        command_line(&self.etcd, &flags, dir, &[("data-dir", "etcd")])
    }

    pub(super) fn api_server(&self, dir: &Path, port: u16, etcd_port: u16) -> Vec<OsString> {
        // Pods need no service account here, and a PVC gets no finalizer that no controller would remove.
        let protects_claims = self.runs(&["pvc-protection", "persistentvolumeclaim-protection-controller"]);
        let protection = if protects_claims { "" } else { ",StorageObjectInUseProtection" };
        let insecure = self.api_server.unless_removed("--insecure-port=0");
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:{etcd_port} --secure-port={port} --bind-address=127.0.0.1 {insecure} \
             --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16 \
             --authorization-mode=RBAC --allow-privileged=true --service-account-issuer=https://kubernetes.default.svc \
             --kubelet-preferred-address-types=InternalIP --requestheader-allowed-names=front-proxy-client \
             --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group \
             --requestheader-extra-headers-prefix=X-Remote-Extra- \
             --disable-admission-plugins=ServiceAccount,TaintNodesByCondition{protection}"
        );
        let files = [
            ("tls-cert-file", "server.crt"),
            ("tls-private-key-file", "server.key"),
            ("client-ca-file", "ca.crt"),
            ("token-auth-file", "tokens.csv"),
            ("egress-selector-config-file", "egress.json"),
            ("requestheader-client-ca-file", "front-proxy-ca.crt"),
            ("proxy-client-cert-file", "front-proxy-client.crt"),
            ("proxy-client-key-file", "front-proxy-client.key"),
            ("service-account-key-file", "service-accounts.crt"),
            ("service-account-signing-key-file", "service-accounts.key"),
        ];
        command_line(&self.api_server.path, &flags, dir, &files)
    }

    pub(super) fn controller_manager(&self, dir: &Path) -> Option<Vec<OsString>> {
        let program = self.controller_manager.as_ref()?;
        let left_out = REPLACED_CONTROLLERS.into_iter().chain(self.without.iter().map(String::as_str));
        let left_out: String = left_out.map(|name| format!(",-{name}")).collect();
        let flags = format!(
            "--controllers=*{left_out} --leader-elect=false --secure-port=0 {} --kube-api-qps=500 --kube-api-burst=500",
            program.unless_removed("--port=0")
        );
        let files = [
            ("kubeconfig", super::OWN_KUBECONFIG),
            ("root-ca-file", "ca.crt"),
            ("service-account-private-key-file", "service-accounts.key"),
            ("flex-volume-plugin-dir", "volume-plugins"),
        ];
        Some(command_line(&program.path, &flags, dir, &files))
    }
}

impl Program {
    async fn at(path: PathBuf) -> anyhow::Result<Self> {
        let asked = Command::new(&path).arg("--version").kill_on_drop(true).output().await;
        let printed = asked.with_context(|| format!("cannot run {}", path.display()))?.stdout;
        let minor = minor_version(&String::from_utf8_lossy(&printed));
        let minor =
            minor.with_context(|| format!("{} --version names no version. {HOW_TO_GET}", path.display()))?;
        ensure!(
            minor >= OLDEST_MINOR,
            "{} is of Kubernetes 1.{minor}, and a sandbox needs programs of 1.{OLDEST_MINOR} or later. {HOW_TO_GET}",
            path.display()
        );
        Ok(Self { path, minor })
    }

    fn unless_removed(&self, insecure_port_flag: &'static str) -> &'static str {
        if self.minor <= LAST_MINOR_WITH_INSECURE_PORT { insecure_port_flag } else { "" }
    }
}

/// Parses a string such as `Kubernetes v1.34.3`.
fn minor_version(printed: &str) -> Option<u32> {
    printed.split_once("v1.")?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// `files` pairs a flag with a file in `dir`. They are kept apart from `flags`, because `dir` may contain spaces.
fn command_line(program: &Path, flags: &str, dir: &Path, files: &[(&str, &str)]) -> Vec<OsString> {
    let files = files.iter().flat_map(|(flag, name)| [format!("--{flag}").into(), dir.join(name).into()]);
    [program.into()].into_iter().chain(flags.split_whitespace().map(Into::into)).chain(files).collect()
}
