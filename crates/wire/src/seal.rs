//! The seal: a webhook configuration that makes an API server refuse writes, and says where its cluster has gone.
//!
//! The mover puts it into the shard's etcd, and gates read it through the API.

use jiff::Timestamp;
use memchr::memmem;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ClusterName, ShardName};

/// The name of the ValidatingWebhookConfiguration, and of the ClusterRole and binding that let anyone read it.
pub const NAME: &str = "shardgate-seal";
/// Reads the seal from an API server's cache, which works without etcd too.
pub const TARGET: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/shardgate-seal?resourceVersion=0";
/// The annotation that holds a [`Seal`] as JSON.
pub const ANNOTATION: &str = "shardgate.io/seal";
/// The webhook's name, which the API server quotes when it refuses a write.
pub const WEBHOOK: &str = "cluster-has-moved.shardgate.io";

/// What a seal says. Its JSON is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Seal {
    /// 1.
    pub version: u32,
    pub state: SealState,
    #[schema(value_type = String)]
    pub cluster: ClusterName,
    /// The UID of the cluster's namespace `kube-system`.
    pub cluster_uid: String,
    /// The shard that the cluster went to.
    #[schema(value_type = String)]
    pub destination: ShardName,
    /// When the cluster left.
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
    /// The cluster's floor on the destination.
    pub floor: i64,
    /// The API groups to which that floor does not apply.
    pub exempt_groups: Vec<String>,
    /// The resources to which it does not apply either, which stayed behind.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exempt_resources: Vec<String>,
    /// The destination got every change up to this revision of the sealed shard.
    pub copied_revision: i64,
    /// The destination's revision when it had got the last of those changes.
    pub destination_revision: i64,
    /// How fast the cluster's revision rose during the move.
    pub revisions_per_second: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum SealState {
    /// A move has not finished yet. The seal is on an etcd lease.
    Temporary,
    /// The shard holds the cluster as it was when it left.
    Moved,
    /// A move back has begun to overwrite that copy.
    Incomplete,
    /// The copy has been deleted.
    Retired,
}

impl Seal {
    pub const VERSION: u32 = 1;

    /// The seal in a ValidatingWebhookConfiguration's JSON. `None` if the object has no such annotation.
    pub fn read(object: &[u8]) -> Result<Option<Self>, String> {
        let object: serde_json::Value = serde_json::from_slice(object).unwrap_or_default();
        let Some(text) = object["metadata"]["annotations"][ANNOTATION].as_str() else { return Ok(None) };
        let seal = serde_json::from_str::<Self>(text).ok().filter(|seal| seal.version == Self::VERSION);
        seal.map(Some).ok_or_else(|| format!("has a {NAME} that is damaged, or from a later release"))
    }

    pub fn is_permanent(&self) -> bool {
        self.state != SealState::Temporary
    }

    /// A destination below this revision lacks a part of the copy, as after a restore.
    pub fn least_whole_revision(&self) -> i64 {
        self.floor.max(self.destination_revision)
    }

    /// What to do about a gate that routes `cluster` to `shard`, which has this seal.
    pub fn mend(&self, cluster: &ClusterName, shard: &ShardName) -> String {
        let Self { destination, floor, .. } = self;
        let groups =
            self.exempt_groups.iter().map(|group| format!(" --exempt-group {}", group.escape_debug()));
        let resources =
            self.exempt_resources.iter().map(|name| format!(" --exempt-resource {}", name.escape_debug()));
        let exempt = String::from_iter(groups.chain(resources));
        format!(
            "If the gate has lost its state, run `shardgate migration start {cluster} --destination {destination}` and \
             `shardgate migration finish {cluster} --floor {floor}{exempt}`. If shard \"{destination}\" is lost, see `shardgate unseal {shard}`"
        )
    }
}

/// Continues a sentence about the shard.
impl std::fmt::Display for Seal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { cluster, destination, since, .. } = self;
        let verb = if self.is_permanent() { "moved" } else { "began to move" };
        write!(
            f,
            "is sealed, because cluster \"{cluster}\" {verb} to shard \"{destination}\" at {since:.0}"
        )?;
        f.write_str(match self.state {
            SealState::Temporary | SealState::Moved => "",
            SealState::Incomplete => ", and its copy is incomplete",
            SealState::Retired => ", and its copy is deleted",
        })
    }
}

/// Whether a 500's body, in any encoding, says that the seal refused the request. Such a write has had no effect.
pub fn is_refusal(body: &[u8]) -> bool {
    memmem::find(body, WEBHOOK.as_bytes()).is_some()
}
