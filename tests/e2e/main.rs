//! End-to-end tests of the `shardgate` binary. One test binary, because linking is slow.
//!
//! Modules under `real` need kube-apiserver, etcd and kubectl, and run under `scripts/test`. The others
//! use a mock shard for what a real server cannot do on demand.

mod admin;
mod architecture;
mod carry;
mod cli;
mod config;
mod controllers;
mod drain;
mod draining;
mod embed;
mod faults;
mod fence;
mod forwarding;
mod hold;
mod library;
mod lookup;
mod matrix;
mod operating;
mod pacing;
mod real;
mod reliability;
mod routing;
mod scenarios;
mod state;
mod streams;
mod support;
