//! The gate's admin API as its callers see it: the JSON types and the client. Fields may be added, but never changed.

mod client;
mod clients;
mod clusters;
mod health;
mod migrations;
mod report;
mod status;
mod watches;

pub use client::{Advice, AnswerLimits, CallError, Client, EndOptions, Expected, FloorOptions};
pub use clients::{ClientList, ClientName, ClientSummary, DEFAULT_MAX_PAUSE, MoveKind};
pub use clusters::{ClusterList, ClusterQuery, ClusterState, ClusterSummary, MAX_CLUSTERS_IN_PAGE};
pub use health::Problem;
pub use migrations::{MigrationList, MigrationStatus, Owner, Phase, StartRequest, UnknownWrites};
pub use report::{AFTERMATH, HistoryItem, HistoryList, MigrationReport, Requests, WatcherReport, listed};
pub use status::{
    EndpointStatus, FollowerStatus, GateStatus, ReplicaList, ReplicaStatus, RouteProblem, RouteProblemKind,
    ShardStatus, StateObject, StoreStatus, TaskStatus,
};
pub use watches::{ConfirmRequest, ConfirmedWatches, FinishRequest, Handover, RewriteRequest, RewriteState};
