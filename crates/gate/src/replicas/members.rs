//! The stored list of the replicas that may be serving: the GateState `<gate>.members`.
//!
//! Anyone can delete a registration, and a replica that starts or lists again cannot know that one was ever there. This
//! list tells it. A replica adds itself before it serves, and is removed when it leaves or has been waited out.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail, ensure};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::store::Objects;

const FORMAT: u64 = 1;
/// Differs from the label of the gate's other objects, so that lists of the state do not fetch this one.
const LABEL: &str = "shardgate.io/members-of";
/// How many times a change is tried while it conflicts with other replicas' changes.
const MAX_ATTEMPTS: usize = 32;

/// The object's spec. It is a stored format.
#[derive(Serialize, Deserialize)]
struct Stored {
    format: u64,
    members: Members,
}

/// By [`super::roster::Member::id`].
type Members = BTreeMap<String, Entry>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    /// The replica's name, for people who read the object.
    pub(super) replica: String,
    #[serde(with = "wire::duration")]
    pub(super) out_of_touch_timeout: Duration,
}

pub(super) struct MemberList {
    pub(super) states: Objects,
}

impl MemberList {
    pub(super) async fn get(&self) -> anyhow::Result<Members> {
        Ok(self.read().await?.0)
    }

    pub(super) async fn change(&self, edit: impl Fn(&mut Members)) -> anyhow::Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            let (earlier, metadata) = self.read().await?;
            let mut members = earlier.clone();
            edit(&mut members);
            if members == earlier {
                return Ok(());
            }
            match self.states.write(&metadata, Stored { format: FORMAT, members }).await {
                Err(error) if error.is_conflict() => {}
                written => return Ok(written.map(drop)?),
            }
        }
        bail!("other replicas kept changing the list of members")
    }

    async fn read(&self) -> anyhow::Result<(Members, ObjectMeta)> {
        let name = format!("{}.members", self.states.gate);
        let Some(object) = self.states.get(&name).await? else {
            let labels = Some([(LABEL.into(), self.states.gate.clone())].into());
            return Ok((Members::new(), ObjectMeta { labels, ..self.states.fresh(&name) }));
        };
        let unusable = || format!("cannot use the GateState {name}; stop all replicas, and delete it");
        let stored: Stored = serde_json::from_value(object.spec).with_context(unusable)?;
        ensure!(stored.format == FORMAT, "{}: it has format {}", unusable(), stored.format);
        Ok((stored.members, object.metadata))
    }
}
