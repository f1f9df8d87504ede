//! Where the state is kept: in a `folder` for one process, or on an API server for replicas.

mod folder;

use std::sync::Arc;

pub(crate) use folder::Folder;
use transport::files::NotSynced;
use wire::ClusterName;

use super::{
    Replicas,
    state::{ReachFile, State},
};

pub(crate) enum Store {
    Folder(Arc<Folder>),
    Shared(Arc<dyn Replicas>),
    /// Nothing is stored. Only a program that embeds the migration layer can choose this.
    Memory,
    /// The gate has stopped, and has unlocked its folder.
    Closed,
}

/// A store, and what it held when it was opened.
pub(crate) struct OpenedStore {
    pub(crate) store: Store,
    pub(crate) state: State,
    pub(crate) reach_file: Option<ReachFile>,
}

impl OpenedStore {
    pub(crate) fn folder(folder: Folder) -> anyhow::Result<Self> {
        Ok(Self {
            state: folder.load()?,
            reach_file: folder.load_reach_file()?,
            store: Store::Folder(folder.into()),
        })
    }

    pub(crate) fn memory() -> Self {
        Self { store: Store::Memory, state: State::default(), reach_file: None }
    }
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
        &self,
        before: &State,
        after: &State,
        changed: &[ClusterName],
    ) -> Result<(), SaveError> {
        match self {
            Self::Folder(folder) => {
                let folder = folder.clone();
                let after = after.clone();
                let saved = tokio::task::spawn_blocking(move || folder.save(&after)).await;
                saved.unwrap_or_else(|panic| Err(panic.into())).map_err(|error| {
                    match error.is::<NotSynced>() {
                        true => SaveError::Unconfirmed(error),
                        false => SaveError::Failed(error),
                    }
                })
            }
            Self::Shared(shared) => shared.save(before, after, changed).await,
            Self::Memory => Ok(()),
            Self::Closed => Err(SaveError::Failed(anyhow::anyhow!("the gate has stopped"))),
        }
    }
}
