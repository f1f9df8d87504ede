//! Replicas, with a real API server as their store. The shards are mocks where a test must hold a write or
//! serve thousands of clusters; `matrix::replicas` has real ones.

mod barrier;
mod chart;
mod deadline;
mod fence;
mod follower;
mod formats;
mod history;
mod membership;
mod out_of_touch;
mod page;
mod rolling;
mod store;

use serde_json::{Value, json};

use crate::support::{fleet::Fleet, gate::config, mock::Mock};

/// Replicas in front of the mock shards `a` and `b`, with this `migration` section.
async fn fleet(migration: Value) -> (Fleet<'static>, [Mock; 2]) {
    let mocks = [Mock::start("a").await, Mock::start("b").await];
    let mut config = config("kcp", &[&mocks[0].url, &mocks[1].url]);
    config["migration"] = migration;
    (Fleet::new(config).await, mocks)
}

/// For tests that wait for a barrier to give up. Calls that must succeed go through `patiently`.
fn impatient() -> Value {
    json!({"drainTimeout": "1s"})
}
