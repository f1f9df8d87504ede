//! Where the state is kept: in a `folder` for one process, or `shared` by replicas through an API server.

mod folder;
pub(crate) mod shared;

use std::sync::Arc;

pub(crate) use folder::Folder;
use shared::{Shared, SizeBudget};

use super::{
    history::Archive,
    state::{Reach, State},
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
        reach: Reach,
    ) -> Result<(), SaveError> {
        match self {
            Self::Folder(folder) => {
                let (folder, after) = (folder.clone(), after.clone());
                let saved = tokio::task::spawn_blocking(move || {
                    folder.save_reach(reach).and_then(|()| folder.save(&after))
                })
                .await;
                saved.unwrap_or_else(|panic| Err(panic.into())).map_err(SaveError::Failed)
            }
            Self::Shared(shared) => {
                shared.set_reach(&reach);
                shared.save(before, after, changed).await
            }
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

    /// What was saved with the last change.
    pub(crate) fn reach(&self) -> anyhow::Result<Reach> {
        match self {
            Self::Folder(folder) => folder.load_reach(),
            Self::Shared(shared) => shared.reach(),
            Self::Memory | Self::Closed => Ok(Reach::default()),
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
