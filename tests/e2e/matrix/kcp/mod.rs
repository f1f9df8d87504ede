//! Real kcp: two shards, each behind a gate, and kcp's front-proxy before them. `scripts/matrix go` runs these tests if
//! `KCP_BIN_DIR` holds `kcp`, `kcp-front-proxy` and `cache-server`.

mod installation;
mod manual;
mod moves;

use std::collections::BTreeSet;

use super::client::{Library, Running};
use crate::support::{http::Client, kube::names};

/// A client-go informer of the ConfigMaps under `path`, which may end in `/clusters/*`.
fn informer(library: &str, caller: &Client, path: &str) -> Running {
    let namespace = if path.ends_with('*') { "*" } else { "default" };
    Running::start(Library::named(library), &caller.at(&format!("{}{path}", caller.url)), namespace.into())
}

/// Every workspace has this ConfigMap, and the informer's cache does not tell workspaces apart.
const IN_EVERY_WORKSPACE: &str = "kube-root-ca.crt";

fn cached(informer: &Running) -> BTreeSet<String> {
    let cache = informer.cache();
    cache
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, _)| name.clone())
        .filter(|name| name != IN_EVERY_WORKSPACE)
        .collect()
}

async fn stored(caller: &Client, path: &str) -> BTreeSet<String> {
    let list = caller.get(&format!("{path}/api/v1/configmaps")).await.ok();
    names(&list).into_iter().filter(|name| *name != IN_EVERY_WORKSPACE).map(String::from).collect()
}
