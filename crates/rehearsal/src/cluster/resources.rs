//! Discovery: the resources that a cluster serves, and the paths of their objects.

use std::{fmt::Display, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroupList, APIResourceList};
use kube::core::ApiResource;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use transport::secret::sha256;

use super::Cluster;

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b':').remove(b'_');

/// One version of a resource.
pub(crate) struct Resource {
    /// Such as `deployments.apps`, or `pods`.
    pub(crate) name: String,
    pub(crate) api: ApiResource,
    pub(crate) is_namespaced: bool,
    /// Whether objects are stored in this version, so that reading it needs no conversion.
    pub(crate) is_stored: bool,
    pub(crate) can_be_watched: bool,
    pub(crate) has_status: bool,
}

impl Cluster {
    /// Lists the served resources: the core group first, and each group's preferred version first. A group whose
    /// discovery fails, such as a broken aggregated API, is left out.
    pub(crate) async fn discover(&self) -> anyhow::Result<Arc<Vec<Arc<Resource>>>> {
        let groups = self.get::<APIGroupList>("/apis").await?.groups;
        let versions = groups.into_iter().flat_map(|mut group| {
            group.versions.sort_by_key(|version| Some(version) != group.preferred_version.as_ref());
            group.versions.into_iter().map(|version| version.group_version)
        });
        let lists = ["v1".to_owned()].into_iter().chain(versions).map(async |version| {
            let list = self.get::<APIResourceList>(&root_of(&version)).await;
            list.map(|list| resources_of(&version, &list)).unwrap_or_default()
        });
        self.resources.set(join_all(lists).await.concat());
        Ok(self.resources.get())
    }

    /// The result of the last `discover`.
    pub(crate) fn discovered(&self) -> Arc<Vec<Arc<Resource>>> {
        self.resources.get()
    }

    /// The resource called `plural.group`, or the first that is called `plural`.
    pub(crate) async fn resource(&self, name: &str) -> anyhow::Result<Option<Arc<Resource>>> {
        self.first(|resource| resource.name == name || resource.api.plural == name).await
    }

    pub(crate) async fn resource_of(
        &self,
        api_version: &str,
        kind: &str,
    ) -> anyhow::Result<Option<Arc<Resource>>> {
        self.first(|resource| resource.api.api_version == api_version && resource.api.kind == kind).await
    }

    async fn first(&self, is_wanted: impl Fn(&Resource) -> bool) -> anyhow::Result<Option<Arc<Resource>>> {
        let find = |all: Arc<Vec<Arc<Resource>>>| all.iter().find(|resource| is_wanted(resource)).cloned();
        match find(self.resources.get()) {
            Some(known) => Ok(Some(known)),
            None => self.discover().await.map(find),
        }
    }

    /// The given namespace, or else the context's. Empty for a cluster-scoped resource.
    pub(crate) fn namespace_of<'a>(&'a self, resource: &Resource, given: Option<&'a str>) -> &'a str {
        if resource.is_namespaced {
            given.filter(|given| !given.is_empty()).unwrap_or(&self.namespace)
        } else {
            ""
        }
    }

    pub(crate) fn collection_of(&self, resource: &Resource, namespace: Option<&str>) -> String {
        let scope = match self.namespace_of(resource, namespace) {
            "" => String::new(),
            namespace => format!("/namespaces/{}", escaped(namespace)),
        };
        format!("{}{scope}/{}", root_of(&resource.api.api_version), resource.api.plural)
    }

    pub(crate) fn path_of(&self, resource: &Resource, namespace: Option<&str>, name: &str) -> String {
        format!("{}/{}", self.collection_of(resource, namespace), escaped(name))
    }
}

/// A name as a segment of a path.
pub(crate) fn escaped(name: &str) -> impl Display {
    utf8_percent_encode(name, ESCAPED_IN_NAMES)
}

/// Discovery names a resource's stored version only by this hash.
fn storage_version_hash(group: &str, version: &str, kind: &str) -> String {
    BASE64_STANDARD.encode(&sha256(format!("{group}/{version}/{kind}").as_bytes())[..8])
}

fn root_of(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

fn resources_of(api_version: &str, list: &APIResourceList) -> Vec<Arc<Resource>> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let served = list.resources.iter().filter(|served| !served.name.contains('/'));
    let resources = served.map(|served| Resource {
        name: format!("{}.{group}", served.name).trim_end_matches('.').into(),
        api: ApiResource {
            group: group.into(),
            version: version.into(),
            api_version: api_version.into(),
            kind: served.kind.clone(),
            plural: served.name.clone(),
        },
        is_namespaced: served.namespaced,
        is_stored: served.storage_version_hash == Some(storage_version_hash(group, version, &served.kind)),
        can_be_watched: served.verbs.iter().any(|verb| verb == "watch"),
        has_status: list.resources.iter().any(|other| other.name == format!("{}/status", served.name)),
    });
    resources.map(Arc::new).collect()
}
