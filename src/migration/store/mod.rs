//! Where the state is kept: in a `folder` for one process, or `shared` by replicas through an API server.

mod folder;
pub(crate) mod shared;

use std::sync::Arc;

pub(crate) use folder::Folder;
use shared::{Shared, SizeBudget};

use super::state::State;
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
    /// Another replica was first.
    Outdated,
    /// Nothing was stored.
    Failed(anyhow::Error),
    /// It may have been stored.
    Unconfirmed(anyhow::Error),
}

impl Store {
    /// Replaces `before`, from which `after` differs in the `changed` clusters.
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

    /// The state as it is now, if somebody else has changed it since `known`.
    pub(crate) async fn refresh(&mut self, known: &State) -> anyhow::Result<Option<State>> {
        match self {
            Self::Folder(_) | Self::Memory | Self::Closed => Ok(None),
            Self::Shared(shared) => shared.refresh(known).await,
        }
    }

    /// What one save may add to `state`. A folder has no limit.
    pub(crate) fn room(&self, state: &State) -> Option<SizeBudget> {
        matches!(self, Self::Shared(_)).then(|| SizeBudget::beside(state))
    }
}
