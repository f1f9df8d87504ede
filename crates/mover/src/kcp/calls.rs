//! The mover's calls to kcp.

use std::time::Duration;

use anyhow::{Context, bail};
use http::header::CONTENT_TYPE;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};
use transport::{
    kube_client::{self, ApiClient, Remote},
    kubeconfig::KubeconfigSource,
};
use wire::{ClusterName, ShardName, WorkspacePath};

use crate::metrics::Metrics;

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const MIGRATIONS: &str = "apis/migration.kcp.io/v1alpha1/logicalclustermigrations";
const LOGICAL_CLUSTERS: &str = "apis/core.kcp.io/v1alpha1/logicalclusters";

/// A LogicalClusterMigration.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct KcpMigration {
    pub(super) metadata: ObjectMeta,
    pub(super) spec: KcpMigrationSpec,
    pub(super) status: KcpMigrationStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct KcpMigrationSpec {
    pub(super) logical_cluster: String,
    pub(super) destination_shard: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct KcpMigrationStatus {
    pub(super) phase: String,
    pub(super) origin_shard: String,
    pub(super) entries_copied: u64,
    pub(super) conditions: Vec<Value>,
}

impl KcpMigration {
    pub(super) fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// Whether it has ended with the cluster on its origin.
    pub(super) fn has_failed(&self) -> bool {
        matches!(self.status.phase.as_str(), "Failed" | "Cancelled")
    }
}

#[derive(Deserialize)]
struct List<T> {
    items: Vec<T>,
}

pub(super) struct Kcp {
    kubeconfig: KubeconfigSource,
    client: ApiClient,
    /// The workspace that holds the LogicalClusterMigrations: the kubeconfig's, or `root`.
    pub(super) home: WorkspacePath,
}

fn connect(remote: Remote) -> ApiClient {
    ApiClient::new(kube_client::client(remote), "kcp", CALL_TIMEOUT)
}

impl Kcp {
    pub(super) fn open(kubeconfig: &KubeconfigSource) -> anyhow::Result<Self> {
        let server = kubeconfig.server()?;
        let home = server.split_once("/clusters/").map_or("root", |(_, path)| path.trim_end_matches('/'));
        let home = home
            .parse()
            .context("the kubeconfig's server must be kcp's front-proxy, or one workspace there")?;
        let client = connect(Remote::new(Some(kubeconfig.clone())).without_cluster_prefix());
        Ok(Self { kubeconfig: kubeconfig.clone(), client, home })
    }

    /// A client with the same credential, for a shard's own URL.
    pub(super) fn at(&self, url: &str) -> Self {
        let client = connect(Remote::new(Some(self.kubeconfig.clone())).at(url, None));
        Self { kubeconfig: self.kubeconfig.clone(), client, home: self.home.clone() }
    }

    /// Resolves a workspace to its cluster by asking its parent, which works even while the workspace is closed.
    pub(super) async fn cluster_of(&self, workspace: &WorkspacePath) -> anyhow::Result<ClusterName> {
        let workspace = workspace.with_home_resolved();
        let Some((parent, name)) =
            workspace.as_str().rsplit_once(':').filter(|_| workspace.as_name().is_none())
        else {
            return Ok(workspace.as_str().parse()?);
        };
        let missing = || format!("kcp has no workspace \"{workspace}\" that this user may read");
        let object: Option<Value> = self
            .client
            .find(&format!("/clusters/{parent}/apis/tenancy.kcp.io/v1alpha1/workspaces/{name}"))
            .await
            .with_context(missing)?;
        let object = object.with_context(missing)?;
        let cluster = object["spec"]["cluster"].as_str();
        Ok(cluster
            .with_context(|| {
                format!("workspace \"{workspace}\" has no cluster; it is a mount, or not scheduled yet")
            })?
            .parse()?)
    }

    /// The shard in the LogicalCluster's `core.kcp.io/shard` annotation, which kcp updates shortly after a move.
    pub(super) async fn shard_of(&self, cluster: &ClusterName) -> anyhow::Result<String> {
        let missing = || format!("kcp has no cluster \"{cluster}\" that this user may read");
        let object: Option<Value> = self
            .client
            .find(&format!("/clusters/{cluster}/{LOGICAL_CLUSTERS}/cluster"))
            .await
            .with_context(missing)?;
        let object = object.with_context(missing)?;
        let shard = object["metadata"]["annotations"]["core.kcp.io/shard"].as_str();
        Ok(shard
            .with_context(|| {
                format!("cluster \"{cluster}\" does not say which shard it is on; try again shortly")
            })?
            .into())
    }

    /// The revision of the shard that serves `cluster`, which may be `*`.
    pub(super) async fn revision(&self, cluster: &(impl std::fmt::Display + ?Sized)) -> anyhow::Result<i64> {
        let list: Option<Value> =
            self.client.find(&format!("/clusters/{cluster}/{LOGICAL_CLUSTERS}?limit=1")).await?;
        list.and_then(|list| list["metadata"]["resourceVersion"].as_str()?.parse().ok())
            .context("kcp gave no resourceVersion")
    }

    pub(super) async fn shards(&self) -> anyhow::Result<Vec<Value>> {
        let list: Option<List<Value>> =
            self.client.find("/clusters/root/apis/core.kcp.io/v1alpha1/shards").await?;
        Ok(list.context("the kubeconfig's server has no shards; it must be kcp's front-proxy")?.items)
    }

    pub(super) async fn ready(&self) -> anyhow::Result<()> {
        Ok(self.client.send(http::Request::get("/readyz"), Vec::new()).await.map(drop)?)
    }

    pub(super) async fn metrics(&self) -> anyhow::Result<Metrics> {
        Ok(Metrics::new(&self.client.send(http::Request::get("/metrics"), Vec::new()).await?))
    }

    /// The cluster's migrations in the home workspace, oldest first.
    pub(super) async fn migrations_of(&self, cluster: &ClusterName) -> anyhow::Result<Vec<KcpMigration>> {
        let list: Option<List<KcpMigration>> =
            self.client.find(&format!("/clusters/{}/{MIGRATIONS}", self.home)).await?;
        let mut items = list.with_context(|| self.unbound())?.items;
        items.retain(|migration| migration.spec.logical_cluster == cluster.as_str());
        items.sort_by_key(|migration| migration.metadata.creation_timestamp.clone());
        Ok(items)
    }

    pub(super) async fn migration(&self, name: &str) -> anyhow::Result<Option<KcpMigration>> {
        Ok(self.client.find(&format!("/clusters/{}/{MIGRATIONS}/{name}", self.home)).await?)
    }

    pub(super) async fn create_migration(
        &self,
        cluster: &ClusterName,
        destination: &ShardName,
    ) -> anyhow::Result<KcpMigration> {
        let object = json!({
            "apiVersion": "migration.kcp.io/v1alpha1",
            "kind": "LogicalClusterMigration",
            "metadata": {"generateName": format!("move-{cluster}-")},
            "spec": {"logicalCluster": cluster, "destinationShard": destination},
        });
        let request = http::Request::post(format!("/clusters/{}/{MIGRATIONS}", self.home))
            .header(CONTENT_TYPE, "application/json");
        match self.client.request(request, object.to_string().into()).await {
            Err(error) if error.is_not_found() => bail!(self.unbound()),
            created => Ok(created?),
        }
    }

    fn unbound(&self) -> String {
        format!(
            "the API migration.kcp.io is not bound in workspace \"{}\"; run the shards with \
             --feature-gates=LogicalClusterMigration=true, and create an APIBinding there to root's APIExport migration.kcp.io",
            self.home
        )
    }
}
