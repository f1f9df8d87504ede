//! Before refusing a version, a replica asks the others whether they returned it. Otherwise a client whose list and
//! watch land on different replicas would relist for ever.

use compact_str::CompactString;
use futures_util::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Fence, RequestFence, VersionOwner,
    memory::{VersionMemory, VersionSource},
};
use crate::{kubernetes::ResourceVersion, migration::peers::Peers};

/// Whether a version has been handed to a caller since a cluster reopened.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = FenceQuestion)]
pub(crate) struct Question {
    #[schema(value_type = Object)]
    account: VersionOwner,
    #[schema(value_type = String)]
    version: CompactString,
    /// For a watch of one object: its namespace and name.
    #[schema(value_type = Option<Vec<String>>)]
    object: Option<(CompactString, CompactString)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub(crate) enum Handed {
    No,
    /// For the whole resource.
    ForAll,
    ForObject,
}

impl VersionMemory {
    pub(super) fn handed(
        &self,
        account: &VersionOwner,
        version: &str,
        object: Option<(&str, &str)>,
    ) -> Handed {
        if [VersionSource::List, VersionSource::Watch]
            .into_iter()
            .any(|source| self.contains(source, (account, version)))
        {
            return Handed::ForAll;
        }
        match object {
            Some((namespace, name))
                if self.contains(VersionSource::Object, (account, version, namespace, name)) =>
            {
                Handed::ForObject
            }
            _ => Handed::No,
        }
    }
}

impl Fence {
    pub(crate) fn answer(&self, Question { account, version, object }: &Question) -> Handed {
        self.0.handed(account, version, object.as_ref().map(|(namespace, name)| (&**namespace, &**name)))
    }
}

impl RequestFence {
    /// Asks whether another replica has returned the version. If so, this replica remembers it too.
    pub(super) async fn ask_peers(&self, version: &ResourceVersion, peers: &Peers) -> bool {
        let object = self.watched_object().map(|(namespace, name)| (namespace.into(), name.into()));
        let question = Question { account: self.account.clone(), version: version.as_str().into(), object };
        let body = serde_json::to_vec(&question).unwrap_or_default();
        let mut answers = FuturesUnordered::from_iter(peers.ask_each("/v1/peer/handed", body.into()));
        while let Some(answer) = answers.next().await {
            match answer {
                Some(Handed::ForAll) => self.remember(VersionSource::Watch, version),
                Some(Handed::ForObject) => self.remember_object(&self.name, version),
                Some(Handed::No) | None => continue,
            }
            return true;
        }
        false
    }
}
