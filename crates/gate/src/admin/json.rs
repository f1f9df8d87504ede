//! The parts of the admin API that only the gate defines: query parameters, faults, and questions between replicas.

use std::time::Duration;

use api::{MoveKind, Owner};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use wire::ClusterName;

use crate::layers::fault::{FaultState, Spec};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct EndParameters {
    /// The migration's owner. Default: `admin`.
    #[param(value_type = Option<String>)]
    pub(super) owner: Option<Owner>,
    /// `true` ends another owner's migration.
    #[param(value_type = Option<bool>)]
    pub(super) force: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct FinishParameters {
    /// The migration's owner. Default: `admin`.
    #[param(value_type = Option<String>)]
    pub(super) owner: Option<Owner>,
    /// `true` ends another owner's migration.
    #[param(value_type = Option<bool>)]
    pub(super) force: Option<String>,
    /// A number that is at least the origin's last revision, and below every copied key's. Default: use the fence.
    #[param(value_type = Option<u64>)]
    pub(super) floor: Option<String>,
    /// API groups to which the floor does not apply, separated by commas.
    pub(super) exempt_groups: Option<String>,
    /// Resources, as `plural` or `plural.group`, that get the fence in place of the floor, separated by commas.
    pub(super) exempt_resources: Option<String>,
    /// `true` raises the fence beside the floor, for a floor that is only an estimate.
    #[param(value_type = Option<bool>)]
    pub(super) keep_fence: Option<String>,
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ClientParameters {
    /// The kind of move to warn of. Default: `carry` on a plain API server, and `other` on kcp.
    #[serde(rename = "move")]
    #[param(inline)]
    pub(super) kind: Option<MoveKind>,
    /// The longest pause of that move. Default: 5s, or no bound for `other`.
    #[serde(with = "wire::duration::optional")]
    #[param(value_type = Option<String>)]
    pub(super) max_pause: Option<Duration>,
}

/// A fault as it was added, and what it has done.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Fault)]
pub struct FaultStatus {
    /// The action's key in the spec, such as `respond`.
    pub(crate) action: String,
    pub state: FaultState,
    /// Requests, watches or events that matched the fault, and that no older fault took.
    pub matched: u64,
    /// How often the fault has acted.
    pub injected: u64,
    #[schema(value_type = String, format = DateTime)]
    pub(crate) added_at: Timestamp,
    /// Seconds until the fault ends by itself, rounded up.
    pub seconds_left: u64,
    #[serde(flatten)]
    pub spec: Spec,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FaultList {
    pub items: Vec<FaultStatus>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct RemoveParameters {
    /// `true` removes a replica that still answers.
    #[param(value_type = Option<bool>)]
    pub(super) force: Option<String>,
}

/// The cluster that one replica asks another about.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(super) struct ClusterQuestion {
    #[schema(value_type = Option<String>)]
    pub(super) cluster: Option<ClusterName>,
}

impl ClusterQuestion {
    pub(super) fn about(cluster: Option<&ClusterName>) -> bytes::Bytes {
        serde_json::json!(Self { cluster: cluster.cloned() }).to_string().into()
    }
}

/// The cluster whose watches one replica asks another to confirm, and the revision.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(super) struct ConfirmQuestion {
    #[schema(value_type = Option<String>)]
    pub(super) cluster: Option<ClusterName>,
    pub(super) revision: u64,
}

/// Names a LogicalClusterMigration.
#[derive(Default, Deserialize, ToSchema)]
pub(super) struct DumpQuestion {
    pub(super) uid: String,
}
