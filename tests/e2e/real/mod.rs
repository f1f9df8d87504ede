//! Tests against real etcd, kube-apiserver and kubectl, under RBAC. Plain `cargo test` leaves them out.

mod bypass;
mod classifier;
mod embed;
mod endpoints;
mod faults;
mod fence;
mod field;
mod floor;
mod follower;
mod gate;
mod identity;
mod kubeconfig;
mod mover;
mod moves;
mod proxy;
mod reopening;
mod replicas;
mod requests;
mod tenants;
mod test_command;
