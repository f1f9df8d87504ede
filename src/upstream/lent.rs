//! The credential of a kubeconfig, which `serve --kubeconfig` lends to its callers.

use std::{
    future::{Ready, ready},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use arc_swap::ArcSwap;
use http::{HeaderMap, StatusCode};
use kube::client::{
    AuthError, ConfigExt,
    middleware::{AuthLayer, ExtraHeadersLayer},
};
use tokio::sync::Mutex;
use tower::{ServiceBuilder, ServiceExt};
use tracing::warn;

use super::{Connector, Lane, Origin, Pool, SendError};
use crate::{
    api::headers,
    message::{BoxError, Request, Response},
};

/// A credential that keeps failing must not run its plugin for every request.
const MIN_RELOAD_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Lent {
    config: kube::Config,
    loaded: ArcSwap<Loaded>,
    last_reload: Mutex<Option<Instant>>,
    /// Why the token could not be renewed, and when.
    last_failure: Mutex<Option<(String, Instant)>>,
}

/// A certificate belongs to the connections, so a new credential gets a new pool.
struct Loaded {
    pool: Pool,
    authorization: Option<AuthLayer>,
    impersonation: ExtraHeadersLayer,
}

impl Lent {
    pub(crate) async fn new(config: kube::Config) -> anyhow::Result<Self> {
        let loaded = ArcSwap::from_pointee(Loaded::new(config.clone()).await?);
        Ok(Self { config, loaded, last_reload: Mutex::default(), last_failure: Mutex::default() })
    }

    pub(crate) fn origin(&self) -> Origin {
        self.loaded.load().pool.origin().clone()
    }

    pub(super) fn open_connections(&self) -> usize {
        self.loaded.load().pool.open_connections()
    }

    pub(super) async fn send(&self, mut request: Request, lane: Lane) -> Result<Response, SendError> {
        let loaded = self.loaded.load_full();
        let mut lent = self.headers(&loaded).await.map_err(|cause| SendError::NotSent(cause.into()))?;
        // As with `kubectl --as`, the caller's impersonation replaces the kubeconfig's.
        if request.headers().keys().any(headers::is_impersonation) {
            headers::remove_where(&mut lent, headers::is_impersonation);
        }
        request.headers_mut().extend(lent);
        let response = loaded.pool.send(request, lane).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.reload().await;
        }
        Ok(response)
    }

    async fn headers(&self, loaded: &Loaded) -> Result<HeaderMap, String> {
        let mut failure = self.last_failure.lock().await;
        if let Some((cause, _)) = failure.as_ref().filter(|(_, when)| when.elapsed() < MIN_RELOAD_INTERVAL) {
            return Err(cause.clone());
        }
        loaded
            .headers()
            .await
            .map_err(|error| failure.insert((describe(error).to_string(), Instant::now())).0.clone())
    }

    /// Gets a fresh credential for later requests, as client-go does after a 401.
    async fn reload(&self) {
        let mut last = self.last_reload.lock().await;
        if last.is_some_and(|last| last.elapsed() < MIN_RELOAD_INTERVAL) {
            return;
        }
        *last = Some(Instant::now());
        match Loaded::new(self.config.clone()).await {
            Ok(loaded) => self.loaded.store(Arc::new(loaded)),
            Err(error) => warn!(error = format!("{error:#}"), "cannot renew the kubeconfig's credential"),
        }
    }
}

impl Loaded {
    async fn new(config: kube::Config) -> anyhow::Result<Self> {
        // A credential plugin is a child process that may take its time.
        tokio::task::spawn_blocking(move || {
            let origin = config.cluster_url.to_string().parse()?;
            let authorization = config.auth_layer().map_err(|error| describe(error.into()))?;
            let tls = || config.rustls_client_config().map_err(|error| describe(error.into()));
            let pool = Pool::new(Connector::new(origin, config.tls_server_name.as_deref(), tls)?);
            Ok(Self { pool, authorization, impersonation: config.extra_headers_layer()? })
        })
        .await?
    }

    /// The headers that kube's own client would add now. It renews a token that is about to expire.
    async fn headers(&self) -> Result<HeaderMap, BoxError> {
        fn echo(request: Request) -> Ready<Result<http::Response<Request>, BoxError>> {
            ready(Ok(http::Response::new(request)))
        }
        let service = ServiceBuilder::new()
            .option_layer(self.authorization.as_ref())
            .layer(&self.impersonation)
            .service_fn(echo);
        Ok(service.oneshot(Request::default()).await?.into_body().into_parts().0.headers)
    }
}

/// kube's messages quote a plugin's output, which may hold the credential.
fn describe(error: BoxError) -> anyhow::Error {
    let auth = match error.downcast_ref::<kube::Error>() {
        Some(kube::Error::Auth(auth)) => Some(auth),
        _ => error.downcast_ref::<AuthError>(),
    };
    match auth {
        Some(AuthError::AuthExecRun { cmd, out }) => {
            anyhow!("the credential plugin {cmd:?} failed ({}); run it by hand to see why", out.status)
        }
        Some(AuthError::AuthExecParse(_)) => anyhow!("the credential plugin printed no ExecCredential"),
        _ => anyhow!("cannot use the kubeconfig's credential: {error}"),
    }
}
