//! The layers that a rehearsal adds to its gates, from the top of the stack down: `record`, `intercept` and `kcp_urls`.

pub(crate) mod intercept;
mod kcp_urls;
pub mod record;

use std::sync::Arc;

use gate::layers::extra::{ExtraLayer, ExtraLayers};
use intercept::{InterceptLayer, Interceptor};
use kcp_urls::KcpUrlsLayer;
use record::{Log, RecordLayer};

use crate::Cluster;

/// The extra layers for the gate at `gate_url`, in front of `cluster`. Only `explore` passes an `interceptor`.
pub(super) fn for_gate(
    gate_url: &str,
    cluster: &Cluster,
    log: &Arc<Log>,
    interceptor: Option<&Arc<Interceptor>>,
) -> ExtraLayers {
    let record = RecordLayer {
        log: log.clone(),
        cluster: cluster.name.as_str().into(),
        workspace: cluster.workspace.clone(),
    };
    let intercept =
        interceptor.map(|interceptor| InterceptLayer { interceptor: interceptor.clone(), log: log.clone() });
    let kcp_urls = cluster
        .workspace
        .as_ref()
        .map(|_| KcpUrlsLayer { server: cluster.credential.origin().to_string(), gate: gate_url.into() });
    ExtraLayers {
        above_migration: Some(ExtraLayer::new(record, RecordLayer::handle)),
        above_faults: intercept.map(|layer| ExtraLayer::new(layer, InterceptLayer::handle)),
        above_forward: kcp_urls.map(|layer| ExtraLayer::new(layer, KcpUrlsLayer::handle)),
    }
}
