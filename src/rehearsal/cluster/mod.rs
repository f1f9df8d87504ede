//! The rehearsal's own calls to the test cluster, which bypass the gate.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use http::{Method, StatusCode, header::CONTENT_TYPE};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::scenario::StatusChange;
use crate::{
    config::KubeconfigSource,
    http::{Body, MAX_BODY_BYTES, read_body},
    kubernetes::{event::Failure, watch::Encoding},
    layers::record::printable,
    upstream::{AuthMethod, CredentialSource, KubeconfigCredential, Shard},
    util::files,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// The cluster that a rehearsal runs against, with the credential from its kubeconfig.
pub(crate) struct Cluster {
    pub(crate) context: String,
    pub(super) source: KubeconfigSource,
    pub(super) credential: KubeconfigCredential,
    namespace: String,
    shard: Shard,
}

impl Cluster {
    /// Loads the kubeconfig. Without `file`, kubectl's rules apply: the files in `KUBECONFIG` that exist, or else
    /// `~/.kube/config`.
    pub(crate) async fn find(file: Option<PathBuf>, context: Option<String>) -> anyhow::Result<Self> {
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
        let credential = CredentialSource::new(Some(source.clone())).load().await?;
        let (context, namespace) = (credential.context(), credential.namespace());
        Ok(Self { context, source, namespace, shard: Shard::with_credential(credential.clone()), credential })
    }

    pub(crate) fn server(&self) -> String {
        self.shard.origins[0].to_string()
    }

    /// Checks that the cluster answers, and accepts the credential.
    pub(crate) async fn check(&self) -> anyhow::Result<()> {
        self.get::<Value>("/api").await.map(drop).context("the cluster cannot be used")
    }

    /// A `KUBECONFIG` value that reaches the cluster without the gate. A chosen context goes in an extra file at the
    /// front, because the first file sets the current context.
    pub(super) fn direct_kubeconfig(&self, dir: &Path) -> anyhow::Result<OsString> {
        let mut files = self.source.files.clone();
        if let Some(context) = &self.source.context {
            let choice = json!({"apiVersion": "v1", "kind": "Config", "current-context": context});
            files.insert(0, dir.join("context"));
            files::replace(&files[0], choice.to_string().as_bytes())?;
        }
        Ok(std::env::join_paths(files)?)
    }

    /// Merge-patches an object's status. `resource` is `plural.group`, or only the plural for the core group.
    pub(super) async fn set_status(&self, resource: &str, change: &StatusChange) -> anyhow::Result<()> {
        let (plural, root) = match resource.split_once('.') {
            None => (resource, "/api/v1".into()),
            Some((plural, group)) => {
                let preferred = self.get::<APIGroup>(&format!("/apis/{group}")).await?.preferred_version;
                (plural, format!("/apis/{}", preferred.unwrap_or_default().group_version))
            }
        };
        let served = self.get::<APIResourceList>(&root).await?.resources;
        let Some(status) = served.iter().find(|served| served.name == format!("{plural}/status")) else {
            bail!(
                "{root} has no {plural}/status; give the plural and group of a resource with a status subresource"
            );
        };
        let namespace = change.object.namespace.as_ref().unwrap_or(&self.namespace);
        let scope = if status.namespaced { format!("/namespaces/{namespace}") } else { String::new() };
        let path = format!("{root}{scope}/{plural}/{}/status", change.object.name);
        let before: Value = self.get(&path).await?;
        let after: Value =
            self.call(Method::PATCH, &path, json!({"status": change.status}).to_string().into()).await?;
        ensure!(
            before["status"] != after["status"],
            "the status is as it was, so the client has nothing to notice; give another, with fields of its schema"
        );
        Ok(())
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.call(Method::GET, path, Body::empty()).await
    }

    /// Sends one request and parses its JSON response. Errors never quote an object, so a 422's message is left out.
    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str, body: Body) -> anyhow::Result<T> {
        let media_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request =
            http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, media_type).body(body)?;
        let exchange = async {
            let response = self
                .shard
                .send(request, AuthMethod::Kubeconfig)
                .await
                .map_err(|error| anyhow!("it {error}"))?;
            let code = response.status();
            anyhow::Ok((
                code,
                read_body(response.into_body(), MAX_BODY_BYTES).await.map_err(|error| anyhow!(error))?,
            ))
        };
        let silent = |_| anyhow!("it did not answer within {CALL_TIMEOUT:?}");
        let (code, body) = tokio::time::timeout(CALL_TIMEOUT, exchange).await.map_err(silent)??;
        if code != StatusCode::OK {
            let failure =
                Failure::read(Encoding::Json, &body).filter(|_| code != StatusCode::UNPROCESSABLE_ENTITY);
            let cause =
                failure.map(|failure| format!(": {}", printable(&failure.message))).unwrap_or_default();
            bail!("it answered {path} with {code}{cause}");
        }
        serde_json::from_slice(&body)
            .map_err(|_| anyhow!("its answer to {path} is not a Kubernetes API server's"))
    }
}
