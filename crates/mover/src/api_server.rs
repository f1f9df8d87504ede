//! The mover's calls to a shard's API server, made with the shard's `lookupKubeconfig`. They store nothing.

use std::{net::IpAddr, time::Duration};

use config::StorageConfig;
use http::header::{ACCEPT, CONTENT_TYPE};
use kube::{
    Discovery,
    discovery::{ApiResource, verbs},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use transport::{
    kube_client::{self, ApiClient, ApiError, Remote},
    kubeconfig::KubeconfigSource,
};
use wire::ShardName;

use crate::metrics::Metrics;

/// Above the API server's own request timeout of 60 s.
const CALL_TIMEOUT: Duration = Duration::from_secs(70);
/// How many resources are listed at once. A consistent list mostly waits for etcd's next progress notification.
pub(super) const LISTS_AT_ONCE: usize = 16;
/// The size of a page without its objects, and with them.
const PAGE_SIZE: usize = 2000;
const ITEMS_AT_ONCE: usize = 500;
const AS_TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

/// One page of a list, as a table without its objects.
#[derive(Deserialize)]
pub(super) struct Page {
    metadata: kube::core::ListMeta,
    rows: Option<Vec<IgnoredAny>>,
}

impl Page {
    pub(super) fn revision(&self) -> Option<i64> {
        self.metadata.resource_version.as_ref()?.parse().ok()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.as_ref().is_none_or(Vec::is_empty)
    }
}

#[derive(Clone)]
pub(super) struct ApiServer {
    pub(super) shard: ShardName,
    pub(super) kubeconfig: KubeconfigSource,
    client: ApiClient,
}

impl ApiServer {
    pub(super) fn open(config: &StorageConfig, shard: &ShardName) -> anyhow::Result<Self> {
        Ok(Self::new(config.kubeconfig(shard)?.with_environment(), shard))
    }

    pub(super) fn new(kubeconfig: KubeconfigSource, shard: &ShardName) -> Self {
        let kube = kube_client::client(Remote::new(Some(kubeconfig.clone())));
        let client = ApiClient { kube, name: format!("shard \"{shard}\""), timeout: CALL_TIMEOUT, advice };
        Self { shard: shard.clone(), kubeconfig, client }
    }

    /// A client with the same credential, for another URL, and perhaps for one address of its host.
    pub(super) fn at(&self, url: &str, address: Option<IpAddr>) -> Self {
        let kube = kube_client::client(Remote::new(Some(self.kubeconfig.clone())).at(url, address));
        Self { client: ApiClient { kube, ..self.client.clone() }, ..self.clone() }
    }

    pub(super) async fn get(&self, path: &str) -> Result<Value, ApiError> {
        self.client.get(path).await
    }

    /// `None` for a 404.
    pub(super) async fn find(&self, path: &str) -> Result<Option<Value>, ApiError> {
        self.client.find(path).await
    }

    /// Asks about the caller itself, as every user may. `path` is that of a kind of self-review.
    pub(super) async fn review(&self, path: &str, spec: Value) -> Result<Value, ApiError> {
        let request = http::Request::post(path).header(CONTENT_TYPE, "application/json");
        self.client.request(request, serde_json::json!({"spec": spec}).to_string().into()).await
    }

    pub(super) async fn metrics(&self) -> Result<Metrics, ApiError> {
        Ok(Metrics::new(&self.client.send(http::Request::get("/metrics"), Vec::new()).await?))
    }

    pub(super) async fn ready(&self) -> Result<(), ApiError> {
        self.client.send(http::Request::get("/readyz"), Vec::new()).await.map(drop)
    }

    /// Sends a request through admission, and returns the refusal if there is one. A GET of a Service's proxy is the one
    /// such request that needs only the verb `get`. No Service has this `name`, so an admitted request ends in 404.
    pub(super) async fn probe_admission(&self, name: &str) -> Result<Option<ApiError>, ApiError> {
        match self
            .client
            .send(
                http::Request::get(format!("/api/v1/namespaces/default/services/{name}/proxy/")),
                Vec::new(),
            )
            .await
        {
            Err(error) if error.code.is_none() => Err(error),
            answer => Ok(answer.err().filter(|error| !error.is_not_found())),
        }
    }

    /// Calls `visit` with each object of a list, a page at a time, until it returns false.
    pub(super) async fn each_item(
        &self,
        list: &str,
        mut visit: impl FnMut(&Value) -> bool,
    ) -> Result<(), ApiError> {
        let mut token = String::new();
        loop {
            let encoded = utf8_percent_encode(&token, NON_ALPHANUMERIC);
            let page = self.get(&format!("{list}?limit={ITEMS_AT_ONCE}&continue={encoded}")).await?;
            let wants_more = page["items"].as_array().into_iter().flatten().all(&mut visit);
            match page["metadata"]["continue"].as_str() {
                Some(next) if wants_more && !next.is_empty() && next != token => token = next.into(),
                _ => return Ok(()),
            }
        }
    }

    /// The API groups of aggregated API servers, whose objects are not in this shard's etcd.
    pub(super) async fn aggregated_groups(&self) -> Result<Vec<String>, ApiError> {
        let list = self.find("/apis/apiregistration.k8s.io/v1/apiservices").await?.unwrap_or_default();
        let specs = list["items"].as_array().into_iter().flatten().map(|item| &item["spec"]);
        let groups =
            specs.filter(|spec| spec["service"].is_object()).filter_map(|spec| spec["group"].as_str());
        Ok(Vec::from_iter(groups.map(String::from).collect::<std::collections::BTreeSet<_>>()))
    }

    /// Every resource that the server stores in etcd, each in one version.
    pub(super) async fn stored_resources(&self) -> Result<Vec<ApiResource>, ApiError> {
        let aggregated = self.aggregated_groups().await?;
        let discovery = Discovery::new(self.client.kube.clone())
            .exclude(&Vec::from_iter(aggregated.iter().map(|g| &**g)));
        let discovery = self.client.call("discovery", discovery.run()).await?;
        let resources = discovery.groups().flat_map(|group| group.resources_by_stability());
        // A resource that can be listed and not watched, such as componentstatuses, is computed for each request.
        let stored = resources
            .filter(|(_, can)| [verbs::LIST, verbs::WATCH].iter().all(|verb| can.supports_operation(verb)));
        Ok(stored.map(|(resource, _)| resource).collect())
    }

    /// A consistent list of at most one object.
    pub(super) async fn peek(&self, resource: &ApiResource) -> Result<Page, ApiError> {
        self.page(resource, 1, "").await
    }

    /// Lists all objects of a resource, which makes the server decrypt and decode each.
    pub(super) async fn list_all(&self, resource: &ApiResource) -> Result<(), ApiError> {
        let mut token = String::new();
        loop {
            match self.page(resource, PAGE_SIZE, &token).await?.metadata.continue_ {
                Some(next) if !next.is_empty() && next != token => token = next,
                _ => return Ok(()),
            }
        }
    }

    /// Reads one object, which makes the server decrypt and decode it. `name` is `namespace/name` if it has both.
    pub(super) async fn read(&self, resource: &ApiResource, name: &str) -> Result<(), ApiError> {
        let (scope, name) = match name.split_once('/') {
            Some((namespace, name)) => (format!("namespaces/{namespace}/"), name),
            None => (String::new(), name),
        };
        let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
        let path = format!(
            "{}/{scope}{}/{name}?includeObject=None",
            root_of(&resource.api_version),
            resource.plural
        );
        self.client.send(http::Request::get(path).header(ACCEPT, AS_TABLE), Vec::new()).await.map(drop)
    }

    async fn page(&self, resource: &ApiResource, limit: usize, token: &str) -> Result<Page, ApiError> {
        let token = utf8_percent_encode(token, NON_ALPHANUMERIC);
        let path = format!(
            "{}/{}?includeObject=None&limit={limit}&continue={token}",
            root_of(&resource.api_version),
            resource.plural
        );
        let request = http::Request::get(path).header(ACCEPT, AS_TABLE);
        self.client.request(request, Vec::new()).await
    }
}

/// The path of a group version, such as `/api/v1` or `/apis/apps/v1`.
pub(super) fn root_of(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

fn advice(code: Option<u16>) -> &'static str {
    match code {
        Some(401 | 403) => {
            "; its lookupKubeconfig needs a user who may get and list everything, by the origin's RBAC too"
        }
        None => "; check that it runs, and its lookupKubeconfig",
        Some(_) => "",
    }
}

/// A resource as kubectl spells it: `pods`, `deployments.apps`.
pub(super) fn name_of(resource: &ApiResource) -> String {
    format!("{}.{}", resource.plural, resource.group).trim_end_matches('.').into()
}
