//! Parses a LogicalClusterMigration leniently: the API is alpha, and one odd object must not block the others.

use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use wire::ClusterName;

use crate::migration::state::{KcpProgress, Observed};

/// The resource to list and watch. Across workspaces, a shard serves a bound API only with its identity hash.
pub(super) fn resource(identity_hash: Option<&str>) -> ApiResource {
    let kind = GroupVersionKind::gvk("migration.kcp.io", "v1alpha1", "LogicalClusterMigration");
    let identity = identity_hash.map(|hash| format!(":{hash}")).unwrap_or_default();
    ApiResource::from_gvk_with_plural(&kind, &format!("logicalclustermigrations{identity}"))
}

/// The likely reason why `server` answers the list with 404. kcp's own answer names no cause.
pub(super) fn why_not_found(server: &str, has_identity_hash: bool) -> &'static str {
    match (
        server.contains("/services/cache/"),
        server.trim_end_matches('/').ends_with("/clusters/*"),
        has_identity_hash,
    ) {
        (true, ..) => "kcp.kubeconfig's server is not a cache server that knows LogicalClusterMigrations",
        (false, _, true) => {
            "kcp.identityHash must be status.identityHash of root's APIExport migration.kcp.io, and that API must be bound"
        }
        (false, true, false) => {
            "a shard's /clusters/* needs kcp.identityHash, the status.identityHash of root's APIExport migration.kcp.io"
        }
        (false, false, false) => {
            "the API migration.kcp.io is not bound in the workspace that kcp.kubeconfig names"
        }
    }
}

/// The original object's UID, since a copy in kcp's cache gets a new UID whenever the cache is filled again.
pub(super) fn uid(object: &DynamicObject) -> Option<String> {
    let original =
        object.metadata.annotations.as_ref().and_then(|all| all.get("cache.kcp.io/original-resource-UID"));
    original.or(object.metadata.uid.as_ref()).cloned()
}

/// `None` if the object names no cluster that can move.
pub(super) fn read(object: &DynamicObject) -> Option<(ClusterName, Observed)> {
    let spec = &object.data["spec"];
    let status = &object.data["status"];
    let cluster: ClusterName = spec["logicalCluster"].as_str()?.parse().ok()?;
    let conditions = || status["conditions"].as_array().into_iter().flatten();
    let ended =
        conditions().filter_map(|c| c["lastTransitionTime"].as_str()?.parse::<Timestamp>().ok()).max();
    let progress = match status["phase"].as_str().unwrap_or_default() {
        "" => KcpProgress::Pending,
        "Failed" if conditions().any(|c| c["type"] == "Aborted" && c["status"] == "True") => {
            KcpProgress::Aborted(ended)
        }
        "Cancelled" => KcpProgress::Aborted(ended),
        "Failed" => KcpProgress::Failed,
        "Completed" => KcpProgress::Completed(ended),
        _ => KcpProgress::UnderWay,
    };
    let observed = Observed {
        uid: uid(object)?,
        name: object.metadata.name.clone().unwrap_or_default(),
        progress,
        origin: status["originShard"].as_str().and_then(|name| name.parse().ok()),
        destination: spec["destinationShard"].as_str().and_then(|name| name.parse().ok()),
    };
    (!cluster.is_shard_local()).then_some((cluster, observed))
}
