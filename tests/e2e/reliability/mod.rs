//! What `docs/reference/reliability.md` promises. The tests that need a real server are in `real::field`.

mod buffers;
mod crashes;
mod endpoints;
mod field;
mod files;
mod floods;
mod host;
mod limits;
mod reload;
mod rotation;
mod shards;
mod short_reads;
mod shutdown;
mod soak;
mod targets;

use serde_json::Value;

use crate::support::{
    gate::{Gate, config},
    http::Client,
    mock::Mock,
};

const PODS: &str = "/clusters/team/api/v1/pods";
const WATCH: &str = "/clusters/team/api/v1/pods?watch=1";

/// A gate before one mock shard, with one more section in its config, and a caller with a token.
async fn gate_with(key: &str, section: Value) -> (Mock, Gate, Client) {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url]);
    config[key] = section;
    let gate = Gate::start(&config).await;
    let client = gate.client.token("opaque");
    (mock, gate, client)
}
