//! The rehearsal's own calls to the test cluster, which bypass the gate.

mod object_name;
mod resources;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use http::{Method, header::CONTENT_TYPE};
pub use object_name::ObjectName;
pub(super) use resources::{Resource, escaped};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use transport::{
    credential::{CredentialSource, KubeconfigCredential},
    files,
    kube_client::{self, ApiClient, ApiError, Remote},
    kubeconfig::KubeconfigSource,
    sync::Swap,
};
use wire::WorkspacePath;

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
pub(super) const JSON: &str = "application/json";
pub(super) const MERGE_PATCH: &str = "application/merge-patch+json";

/// A cluster that a rehearsal runs against, with the credential from its kubeconfig.
pub struct Cluster {
    /// The name from `--cluster`. Empty for the first cluster.
    pub(crate) name: String,
    pub context: String,
    pub(super) source: KubeconfigSource,
    /// Calls the server's root: `api` adds the path of `workspace`.
    pub(super) credential: KubeconfigCredential,
    /// The kcp workspace at the end of the kubeconfig's server URL, if there is one.
    pub(super) workspace: Option<WorkspacePath>,
    pub(super) namespace: String,
    api: ApiClient,
    /// The result of the last `discover`.
    resources: Swap<Vec<Arc<Resource>>>,
}

impl Cluster {
    /// Loads the kubeconfig. Without `file`, kubectl's rules apply: the files in `KUBECONFIG` that exist, or else
    /// `~/.kube/config`.
    pub async fn find(file: Option<PathBuf>, context: Option<String>) -> anyhow::Result<Self> {
        let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
        let candidates: Vec<_> = match (file, listed) {
            (Some(file), _) => vec![file],
            (None, Some(list)) => {
                std::env::split_paths(&list).filter(|file| !file.as_os_str().is_empty()).collect()
            }
            (None, None) => vec![std::env::home_dir().unwrap_or_default().join(".kube/config")],
        };
        let files: Vec<_> = candidates
            .iter()
            .filter(|file| file.exists())
            .map(std::path::absolute)
            .collect::<Result<_, _>>()?;
        ensure!(
            !files.is_empty(),
            "there is no kubeconfig at {candidates:?}; name one with --kubeconfig or KUBECONFIG"
        );
        let source = KubeconfigSource { files, context, reads_environment: true };
        let (credential, workspace) =
            CredentialSource::new(Some(source.clone())).load_apart_from_workspace().await?;
        let remote = Remote::loaded(credential.clone(), prefix_of(workspace.as_ref()));
        Ok(Self {
            name: String::new(),
            context: credential.context(),
            source,
            workspace,
            namespace: credential.namespace(),
            api: ApiClient::new(kube_client::client(remote), "the cluster", CALL_TIMEOUT),
            credential,
            resources: Vec::new().into(),
        })
    }

    pub fn named(self, name: String) -> Self {
        Self { name, ..self }
    }

    pub fn server(&self) -> String {
        format!("{}{}", self.credential.origin(), prefix_of(self.workspace.as_ref()))
    }

    /// kube's client, for watching.
    pub(super) fn client(&self) -> kube::Client {
        self.api.kube.clone()
    }

    pub(super) async fn is_ready(&self) -> bool {
        self.api.send(http::Request::get("/readyz"), Vec::new()).await.is_ok()
    }

    /// Checks that the cluster answers, and accepts the credential.
    pub async fn check(&self) -> anyhow::Result<()> {
        self.get::<Value>("/api").await.map(drop).context("the cluster cannot be used")
    }

    /// A `KUBECONFIG` value that reaches the cluster without the gate. A chosen context goes in an extra file at the
    /// front, because the first file sets the current context.
    pub(super) fn direct_kubeconfig(&self, dir: &Path) -> anyhow::Result<OsString> {
        let mut files = self.source.files.clone();
        if let Some(context) = &self.source.context {
            let choice = json!({"apiVersion": "v1", "kind": "Config", "current-context": context});
            files.insert(0, dir.join(format!("context-{}", self.name)));
            files::replace(&files[0], choice.to_string().as_bytes())?;
        }
        Ok(std::env::join_paths(files)?)
    }

    /// Merge-patches an object's status. `resource` is `plural.group`, or only the plural for the core group.
    pub(super) async fn set_status(
        &self,
        resource: &str,
        object: &ObjectName,
        status: &Map<String, Value>,
    ) -> anyhow::Result<()> {
        let Some(found) = self.resource(resource).await?.filter(|found| found.has_status) else {
            bail!(
                "it has no {resource}/status; give the plural and group of a resource with a status subresource"
            );
        };
        let path = self.path_of(&found, object.namespace.as_deref(), &object.name) + "/status";
        let before: Value = self.get(&path).await?;
        let patched = self.write(Method::PATCH, &path, MERGE_PATCH, &json!({"status": status})).await;
        let after = patched.map_err(without_object)?;
        ensure!(
            before["status"] != after["status"],
            "the status is as it was, so the client has nothing to notice; give another, with fields of its schema"
        );
        Ok(())
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        Ok(self.api.get(path).await?)
    }

    /// `None` for a 404.
    pub(super) async fn object(&self, path: &str) -> anyhow::Result<Option<Value>> {
        Ok(self.api.find(path).await?)
    }

    pub(super) async fn create(&self, path: &str, object: &Value) -> anyhow::Result<Value> {
        self.write(Method::POST, path, JSON, object).await
    }

    pub(super) async fn merge(&self, path: &str, patch: &Value) -> anyhow::Result<Value> {
        self.write(Method::PATCH, path, MERGE_PATCH, patch).await
    }

    pub(super) async fn delete(&self, path: &str, options: &Value) -> anyhow::Result<Value> {
        self.write(Method::DELETE, path, JSON, options).await
    }

    pub(super) async fn write(
        &self,
        method: Method,
        path: &str,
        media_type: &str,
        body: &Value,
    ) -> anyhow::Result<Value> {
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, media_type);
        Ok(self.api.request(request, body.to_string().into()).await?)
    }

    /// Like `write`, for an object that may be too large to parse cheaply.
    pub(super) async fn send(
        &self,
        method: Method,
        path: &str,
        media_type: &str,
        body: String,
    ) -> anyhow::Result<()> {
        let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, media_type);
        Ok(self.api.send(request, body.into()).await.map(drop)?)
    }
}

/// The path of a kcp workspace on its server. Empty without a workspace.
fn prefix_of(workspace: Option<&WorkspacePath>) -> String {
    workspace.map(|path| format!("/clusters/{path}")).unwrap_or_default()
}

/// Part of the message with which a server rejects a malformed apply. Its status is 500, but a retry would not help.
pub(super) const MALFORMED: &str = "typed patch";

/// Drops the server's message from an API error other than 403 or 404, because it may quote the object that was sent.
pub(super) fn without_object(mut error: anyhow::Error) -> anyhow::Error {
    if let Some(refusal) = error.downcast_mut::<ApiError>()
        && !matches!(refusal.code, None | Some(403 | 404))
    {
        let is_malformed = refusal.cause.as_ref().is_some_and(|cause| cause.contains(MALFORMED));
        refusal.cause =
            is_malformed.then(|| format!("{MALFORMED}: a field is unknown or has the wrong type"));
    }
    error
}
