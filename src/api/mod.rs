//! The gate's admin API as its callers see it: the JSON, and the one client. Fields may be added, and none may change.

mod client;
mod clients;
mod migrations;
mod report;
mod status;

pub(crate) use client::{Advice, AnswerLimits, CallError, Client, EndOptions, Expected, FloorOptions};
pub(crate) use clients::{ClientList, ClientName, ClientSummary};
pub(crate) use migrations::{MigrationList, MigrationStatus, Owner, Phase, StartRequest, UnknownWrites};
pub(crate) use report::{
    AFTERMATH, HistoryItem, HistoryList, MigrationReport, Requests, WatcherReport, listed,
};
pub(crate) use status::{
    EndpointStatus, FollowerStatus, GateStatus, ReplicaList, ReplicaStatus, ShardStatus, StoreStatus,
    TaskStatus,
};
