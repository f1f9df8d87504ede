//! Where the state is kept: in a `folder` for one process, or `shared` by replicas through an API server.

mod folder;
pub(crate) mod shared;

use std::sync::Arc;

pub(crate) use folder::Folder;
use shared::{Shared, SizeBudget};

use super::{
    history::Archive,
    state::{ReachFile, State},
};
use crate::kubernetes::ClusterName;

pub(crate) enum Store {
    Folder(Arc<Folder>),
    Shared(Box<Shared>),
    /// Nothing is stored. Only a program that embeds the migration layer can choose this.
    Memory,
    /// The gate has stopped, and has given up its folder.
    Closed,
}

#[derive(Debug)]
pub(crate) enum SaveError {
    /// Another replica changed the state first. Nothing was stored.
    Outdated,
    /// Nothing was stored.
    Failed(anyhow::Error),
    /// The change may or may not have been stored.
    Unconfirmed(anyhow::Error),
}

impl Store {
    /// Stores `after` in place of `before`. The two differ only in the `changed` clusters.
    pub(crate) async fn save(
        &mut self,
        before: &State,
        after: &State,
        changed: &[ClusterName],
    ) -> Result<(), SaveError> {
        match self {
            Self::Folder(folder) => {
                let (folder, after) = (folder.clone(), after.clone());
                let saved = tokio::task::spawn_blocking(move || folder.save(&after)).await;
                saved.unwrap_or_else(|panic| Err(panic.into())).map_err(SaveError::Failed)
            }
            Self::Shared(shared) => shared.save(before, after, changed).await,
            Self::Memory => Ok(()),
            Self::Closed => Err(SaveError::Failed(anyhow::anyhow!("the gate has stopped"))),
        }
    }

    /// Where the history is stored, beside the state.
    pub(crate) fn archive(&self) -> Archive {
        match self {
            Self::Folder(folder) => Archive::File(folder.dir().join("history.json")),
            Self::Shared(shared) => Archive::Shared(shared.objects.clone().into()),
            Self::Memory | Self::Closed => Archive::None,
        }
    }

    pub(crate) fn reach_file(&self) -> anyhow::Result<Option<ReachFile>> {
        match self {
            Self::Folder(folder) => folder.load_reach_file(),
            Self::Shared(shared) => shared.reach_file(),
            Self::Memory | Self::Closed => Ok(None),
        }
    }

    /// The stored state, if another replica has changed it since `known`.
    pub(crate) async fn refresh(&mut self, known: &State) -> anyhow::Result<Option<State>> {
        match self {
            Self::Folder(_) | Self::Memory | Self::Closed => Ok(None),
            Self::Shared(shared) => shared.refresh(known).await,
        }
    }

    /// How much one save may add to `state`. Only a shared store has a limit.
    pub(crate) fn size_budget(&self, state: &State) -> Option<SizeBudget> {
        matches!(self, Self::Shared(_)).then(|| SizeBudget::beside(state))
    }
}
