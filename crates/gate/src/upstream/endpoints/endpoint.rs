//! One API server of a shard, with its connections and its health.

use std::{
    fmt,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use config::ServerConfig;
use http::{StatusCode, Uri};
use tracing::warn;
use transport::{
    http::{Request, connect::Origin},
    pool::{ConnectionClass, Pool},
};
use wire::ShardName;

use super::{
    super::{
        AuthMethod,
        probe::{self, Asker, Problem},
    },
    lent::LentToken,
};

/// The weight of an endpoint that takes its full share of the requests.
pub(super) const FULL_WEIGHT: u8 = 10;

/// One URL of a shard, or one address of a URL whose name has several.
pub(crate) struct Endpoint {
    /// `None` if the URL has a single address.
    pub(super) address: Option<SocketAddr>,
    /// Presents no certificate.
    plain: Arc<Pool>,
    /// Presents `proxyClient`, which makes the shard trust the `X-Remote-*` headers.
    asserting: Option<Arc<Pool>>,
    /// 0 while the endpoint is unhealthy. Each good probe adds one, up to `FULL_WEIGHT`.
    pub(super) weight: AtomicU8,
    pub(super) has_passed_a_probe: AtomicBool,
    /// Whether the last probe with a client's token failed. Probes without one cannot take that back.
    is_unready_for_token: AtomicBool,
    pub(super) requests: AtomicU64,
}

impl Endpoint {
    pub(super) fn new(server: &ServerConfig, address: Option<SocketAddr>, ping_interval: Duration) -> Self {
        let pool = |connector| Arc::new(Pool::new(connector).pinging_every(ping_interval));
        Self {
            address,
            plain: pool(server.plain.at(address)),
            asserting: server.asserting.as_ref().map(|connector| pool(connector.at(address))),
            weight: FULL_WEIGHT.into(),
            has_passed_a_probe: false.into(),
            is_unready_for_token: false.into(),
            requests: 0.into(),
        }
    }

    pub(super) fn origin(&self) -> &Origin {
        self.plain.origin()
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.weight.load(Relaxed) > 0
    }

    pub(super) fn set_unhealthy(&self, shard: &ShardName, problem: &dyn fmt::Display) {
        if self.weight.swap(0, Relaxed) > 0 {
            warn!(%shard, endpoint = %self, %problem, "an API server is unhealthy");
        }
    }

    /// The connection pool that may carry a request with this kind of authentication.
    pub(super) fn pool_for(&self, auth: AuthMethod) -> Option<&Arc<Pool>> {
        match auth {
            AuthMethod::Anonymous | AuthMethod::Token => Some(&self.plain),
            AuthMethod::Asserted => self.asserting.as_ref(),
            AuthMethod::Kubeconfig => None,
        }
    }

    pub(super) fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.asserting.iter().chain([&self.plain])
    }

    pub(super) fn renew(&self, fresh: &ServerConfig, is_new_identity: bool) {
        self.plain.renew(fresh.plain.at(self.address), false);
        if let Some((pool, connector)) = self.asserting.as_ref().zip(fresh.asserting.as_ref()) {
            pool.renew(connector.at(self.address), is_new_identity);
        }
    }

    /// Requests `/version`, which needs no etcd, so that a server whose `/readyz` hangs can still show that it is alive.
    pub(super) async fn ask_for_version(&self) {
        let mut request = Request::default();
        *request.uri_mut() = Uri::from_static("/version");
        let _ = self.plain.send(&mut request, ConnectionClass::Exclusive).await;
    }

    /// Asks `/readyz` anonymously and, if that is refused, as the gate's own user or with a `lent` token. A server that
    /// refuses them all is taken to be as ready as it last said that it was.
    pub(super) async fn probe(&self, limit: Duration, lent: &LentToken) -> Result<(), Problem> {
        let own = [Asker::by(AuthMethod::Anonymous), Asker::own_user()];
        for asker in own.into_iter().chain(std::iter::once_with(|| lent.borrow()).flatten()) {
            let Some(pool) = self.pool_for(asker.auth) else { continue };
            let send = async |mut request| pool.send(&mut request, ConnectionClass::Exclusive).await;
            match probe::ask(&asker, send, limit).await {
                Ok(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                    self.has_passed_a_probe.store(true, Relaxed)
                }
                outcome => {
                    self.is_unready_for_token
                        .store(asker.auth == AuthMethod::Token && outcome.is_err(), Relaxed);
                    outcome?;
                    self.has_passed_a_probe.store(true, Relaxed);
                    return Ok(());
                }
            }
        }
        if self.is_unready_for_token.load(Relaxed) { Err(Problem::WasUnready) } else { Ok(()) }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{} at {}", self.origin(), address.ip()),
            None => self.origin().fmt(f),
        }
    }
}
