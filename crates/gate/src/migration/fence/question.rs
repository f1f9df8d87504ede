//! Before refusing a version, a replica asks the others whether they returned it. Otherwise a client whose list and
//! watch land on different replicas would relist for ever.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::ResourceVersion;

use super::{
    Fence, RequestFence, VersionOwner,
    memory::{VersionMemory, VersionSource},
};
use crate::migration::Replicas;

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
    pub(super) async fn ask_replicas(&self, version: &ResourceVersion, replicas: &dyn Replicas) -> bool {
        let object = self.watched_object().map(|(namespace, name)| (namespace.into(), name.into()));
        let question = Question { account: self.account.clone(), version: version.as_str().into(), object };
        match replicas.ask_about_version(question).await {
            Handed::ForAll => self.remember(VersionSource::Watch, version),
            Handed::ForObject => self.remember_object(&self.name, version),
            Handed::No => return false,
        }
        true
    }
}
