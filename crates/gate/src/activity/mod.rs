//! Information for operators, on which no decision depends: who uses each cluster (`clients`), and what each migration
//! did to those clients (`history`).

pub(crate) mod clients;
pub(crate) mod history;

use std::sync::Arc;

use clients::Clients;
use history::History;
use wire::Scope;

use crate::{
    migration::{Coordinator, state::Location},
    respond::Decision,
};

/// The table of clients and the history of one process. An embedded layer has neither, because it has no admin API.
pub(crate) struct Activity {
    pub(crate) coordinator: Arc<Coordinator>,
    pub(crate) clients: Clients,
    pub(crate) history: Arc<History>,
}

impl Activity {
    /// Counts a request that was held, refused or expired, in the history of its cluster's migration.
    pub(crate) fn count(&self, scope: &Scope, decision: Decision) {
        if let Ok(Location { migration: Some(record), .. }) = self.coordinator.snapshot().locate(scope) {
            self.history.count(record, decision);
        }
    }
}
