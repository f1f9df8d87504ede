//! The listeners of the clusters that have an address of their own. A reload opens and closes them.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use config::ListenerConfig;
use transport::sync::{Swap, lock};
use wire::ClusterName;

use crate::{
    respond::Handler,
    server::{ConnectionLimiter, Listener, Shutdown},
};

/// The addresses of a config, each with its cluster, and with a bound port unless the gate already listens there.
pub(crate) struct Bound(Vec<(SocketAddr, ClusterName, Option<Listener>)>);

impl Bound {
    pub(super) fn new(
        wanted: &BTreeMap<ClusterName, SocketAddr>,
        is_open: impl Fn(&SocketAddr) -> bool,
    ) -> anyhow::Result<Self> {
        let bind = |(cluster, &address): (&ClusterName, &SocketAddr)| {
            let listener = (!is_open(&address))
                .then(|| Listener::bind(ListenerConfig { address, tls: None }))
                .transpose();
            Ok((
                address,
                cluster.clone(),
                listener.with_context(|| format!("the `listen` of cluster \"{cluster}\""))?,
            ))
        };
        wanted.iter().map(bind).collect::<anyhow::Result<_>>().map(Self)
    }
}

struct OpenListener {
    cluster: Swap<ClusterName>,
    shutdown: Shutdown,
}

type Start = Box<dyn Fn(Listener, Swap<ClusterName>) -> Shutdown + Send>;

pub(crate) struct ClusterListeners {
    start: Mutex<Start>,
    open: Mutex<HashMap<SocketAddr, OpenListener>>,
}

impl ClusterListeners {
    /// The listeners share the certificates, workers, limits and shutdown of `main`.
    pub(super) fn beside(
        main: &Listener,
        handler: impl Handler,
        limiter: Arc<ConnectionLimiter>,
        shutdown: Shutdown,
    ) -> Self {
        let tls = main.tls.clone();
        let workers = main.workers.clone();
        let start = move |mut listener: Listener, cluster| {
            listener.tls = tls.clone();
            listener.cluster = Some(cluster);
            let own = shutdown.child();
            listener.on(workers.clone()).spawn(handler.clone(), limiter.clone(), &own);
            own
        };
        Self { start: Mutex::new(Box::new(start)), open: Mutex::default() }
    }

    pub(super) fn bind(&self, wanted: &BTreeMap<ClusterName, SocketAddr>) -> anyhow::Result<Bound> {
        let open = lock(&self.open);
        Bound::new(wanted, |address| open.contains_key(address))
    }

    /// Listens at just these addresses. The connections at any other finish their open requests.
    pub(super) fn serve(&self, Bound(wanted): Bound) {
        let mut open = lock(&self.open);
        let mut earlier = std::mem::take(&mut *open);
        for (address, cluster, listener) in wanted {
            if let Some(kept) = earlier.remove(&address) {
                kept.cluster.set(cluster);
                open.insert(address, kept);
            } else if let Some(listener) = listener {
                let cluster = Swap::from(cluster);
                let shutdown = lock(&self.start)(listener, cluster.clone());
                open.insert(address, OpenListener { cluster, shutdown });
            }
        }
        earlier.values().for_each(|closed| closed.shutdown.requested.cancel());
    }
}
