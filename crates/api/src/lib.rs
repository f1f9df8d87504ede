//! The gate's admin API as its callers see it: the JSON types and the client. Fields may be added, but never changed.

mod client;
mod clients;
mod migrations;
mod report;
mod status;

pub use client::{Advice, AnswerLimits, CallError, Client, EndOptions, Expected, FloorOptions};
pub use clients::{ClientList, ClientName, ClientSummary};
pub use migrations::{MigrationList, MigrationStatus, Owner, Phase, StartRequest, UnknownWrites};
pub use report::{AFTERMATH, HistoryItem, HistoryList, MigrationReport, Requests, WatcherReport, listed};
pub use status::{
    EndpointStatus, FollowerStatus, GateStatus, ReplicaList, ReplicaStatus, RouteProblem, RouteProblemKind,
    ShardStatus, StateObject, StoreStatus, TaskStatus,
};
