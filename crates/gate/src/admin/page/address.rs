//! What the page shows. It is the part of the URL after `#`, so that a colleague can open any view.

use axum::{
    extract::{FromRequestParts, Query},
    http::request::Parts,
};
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;
use wire::{ClusterName, Status};

use crate::admin::input::bad_request;

#[derive(Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default)]
#[into_params(parameter_in = Query)]
pub(in crate::admin) struct Address {
    /// `find`, `shard` and `after` choose a page of clusters, as in `/v1/clusters`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) find: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) shard: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) after: String,
    /// The cluster to show in place of the overview.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) cluster: String,
    /// The migration of that cluster. Default: its latest.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) id: String,
    /// The list to show in full.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) all: String,
}

impl Address {
    pub(super) fn of_cluster(cluster: &ClusterName) -> Self {
        Self { cluster: cluster.to_string(), ..Self::default() }
    }

    pub(super) fn of_migration(cluster: &ClusterName, id: &str) -> Self {
        Self { id: id.into(), ..Self::of_cluster(cluster) }
    }

    pub(super) fn href(&self) -> String {
        format!("#{}", serde_urlencoded::to_string(self).unwrap_or_default())
    }
}

impl<S: Sync> FromRequestParts<S> for Address {
    type Rejection = Status;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Status> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(address)| address)
            .map_err(|error| bad_request(error.body_text()))
    }
}
