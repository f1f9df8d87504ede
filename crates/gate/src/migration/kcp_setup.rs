//! This gate's place among kcp's shards, and where the requests of a cluster go once kcp has moved it away.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::Phase;
use config::{GateAdmin, KcpSettings, Limits, ShardId, Wildcards};
use jiff::Timestamp;
use wire::ShardName;

use crate::{
    migration::state::Migration,
    upstream::{Shard, Shards},
};

/// For how long after a move the origin's gate sends requests on. The front-proxy changes its route within seconds. The
/// time is limited, because a follower that is cut off does not learn that the cluster has moved again.
const SEND_ON_FOR: Duration = Duration::from_secs(60);

/// The parts of the config's `kcp` section that a reload replaces.
pub(crate) struct KcpSetup {
    /// kcp's name for this gate's shard.
    pub(crate) shard: ShardName,
    pub(crate) hold: Duration,
    pub(crate) wildcards: Wildcards,
    /// The gates of the other shards, as far as the config lists them.
    pub(crate) gates: Shards,
    pub(crate) shards_without_gate: Vec<ShardName>,
    pub(crate) gate_admins: BTreeMap<ShardName, GateAdmin>,
}

impl KcpSetup {
    pub(crate) fn new(settings: &KcpSettings, limits: Limits) -> Self {
        let gates = settings.gates.iter().map(|gate| Arc::new(Shard::new(gate.clone(), limits))).collect();
        Self {
            shard: settings.shard.clone(),
            hold: settings.hold,
            wildcards: settings.wildcards,
            gates,
            shards_without_gate: settings.shards_without_gate.clone(),
            gate_admins: settings.gate_admins.clone(),
        }
    }

    pub(crate) fn gate_of(&self, shard: &ShardName) -> Option<ShardId> {
        self.gates.iter().position(|gate| gate.name == *shard).map(ShardId)
    }

    /// The hold for a move to `destination`. Zero unless this gate can serve held requests afterwards, or send them on.
    pub(crate) fn hold_for(&self, destination: &ShardName) -> Duration {
        if *destination == self.shard || self.gate_of(destination).is_some() {
            self.hold
        } else {
            Duration::ZERO
        }
    }

    /// The gate to send the cluster's requests on to, if the cluster has just left this shard.
    pub(crate) fn next_gate(&self, record: &Migration, now: Timestamp) -> Option<ShardId> {
        let kcp = record.kcp.as_ref().filter(|kcp| kcp.origin.as_ref() == Some(&self.shard))?;
        // Equal times mean that the follower saw the move only after its end, so the front-proxy has had time to switch.
        let ended =
            record.ended_at.filter(|at| record.phase == Phase::Completed && *at != record.started_at)?;
        self.gate_of(kcp.destination.as_ref()?)
            .filter(|_| ended.checked_add(SEND_ON_FOR).is_ok_and(|end| now < end))
    }
}
