//! What an operator sees of a gate, and who may see or change it.

mod access;
mod clients;
mod clusters;
mod history;
mod page;

use serde_json::{Value, json};

use crate::support::{
    gate::{Gate, config, folder_with},
    mock::Mock,
    pki::USERS,
};

/// Markup, a tab, a terminal's control sequence and a change of direction.
const HOSTILE: &str = "<img/src=x/onerror=alert(1)>\t\u{9b}2J\u{202e}";
const HOSTILE_AS_TEXT: &str = r"<img/src=x/onerror=alert(1)>\t\u{9b}2J\u{202e}";

/// A gate before a mock shard, with the token `read-only`, and the config that `adjust` leaves.
async fn with_read_token(adjust: impl FnOnce(&mut Value)) -> (Mock, Gate) {
    let mock = Mock::start("a").await;
    let mut config = config("kcp", &[&mock.url, &mock.url]);
    config["admin"]["readTokenFile"] = "read.token".into();
    config["faults"] = json!({"enabled": true});
    adjust(&mut config);
    let dir = folder_with(&config);
    std::fs::write(dir.path().join("read.token"), "read-only\n").unwrap();
    (mock, Gate::serve(dir, "--config gate.json".into()).await)
}

/// The same, with `ann` and the group `sre` as operators, and the group `support` as viewers. The folder has `ann.crt`.
async fn with_roles() -> (Mock, Gate) {
    let (mock, gate) = with_read_token(|config| {
        config["admin"] = json!({
            "address": "127.0.0.1:0", "certFile": "server.crt", "keyFile": "server.key", "readTokenFile": "read.token",
            "clientCAFile": "client-ca.crt", "operators": ["ann", "group: sre"], "viewers": ["support"],
        });
    })
    .await;
    USERS.client("ann", &[]).write(gate.dir.path(), "ann");
    (mock, gate)
}
