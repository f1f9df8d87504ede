//! The credential of a kubeconfig, for the gate's own calls, or for `serve --kubeconfig` to lend to its callers.

use std::{
    future::{Ready, ready},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{anyhow, ensure};
use arc_swap::ArcSwap;
use http::{HeaderMap, StatusCode};
use kube::client::{
    AuthError, ConfigExt,
    middleware::{AuthLayer, ExtraHeadersLayer},
};
use tokio::sync::Mutex;
use tower::{ServiceBuilder, ServiceExt};
use tracing::{error, info, warn};

use super::{
    Lane, Pool, SendError,
    provider::{Provider, Reading},
};
use crate::{
    http::{
        BoxError, Request, Response,
        connect::{Connector, Origin},
    },
    kubernetes::headers,
    util::files::Stamp,
};

/// A credential that keeps failing must not run its plugin for every request.
const MIN_RELOAD_INTERVAL: Duration = Duration::from_secs(5);
/// How often a request looks whether the credential's files have changed.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Lent {
    provider: Provider,
    tried: Mutex<Tried>,
    loaded: ArcSwap<Loaded>,
    last_reload: Mutex<Option<Instant>>,
    /// Why the token could not be renewed, and when.
    last_failure: Mutex<Option<(String, Instant)>>,
}

/// The credential's files, as they were when it was last made of them, or could not be.
struct Tried {
    files: Vec<PathBuf>,
    stamp: Stamp,
    compared: Instant,
}

/// A certificate belongs to the connections, so a new credential gets a new pool.
struct Loaded {
    config: kube::Config,
    pool: Arc<Pool>,
    authorization: Option<AuthLayer>,
    impersonation: ExtraHeadersLayer,
}

impl Lent {
    pub(super) async fn new(provider: Provider, reading: Reading) -> anyhow::Result<Self> {
        let files = provider.files(&reading);
        let tried = Mutex::new(Tried { stamp: Stamp::of(&files), files, compared: Instant::now() });
        let loaded = ArcSwap::from_pointee(Loaded::new(provider.config(reading).await?).await?);
        Ok(Self { provider, tried, loaded, last_reload: Mutex::default(), last_failure: Mutex::default() })
    }

    pub(crate) fn context(&self) -> &str {
        self.provider.context()
    }

    pub(crate) fn namespace(&self) -> String {
        self.loaded.load().config.default_namespace.clone()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.loaded.load().pool.origin().clone()
    }

    pub(super) fn open_connections(&self) -> usize {
        self.loaded.load().pool.open_connections()
    }

    pub(crate) async fn send(&self, request: &mut Request, lane: Lane) -> Result<Response, SendError> {
        self.follow_files().await;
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

    async fn follow_files(&self) {
        let Ok(mut tried) = self.tried.try_lock() else { return };
        if tried.compared.elapsed() < LOOK_INTERVAL {
            return;
        }
        tried.compared = Instant::now();
        if Stamp::of(&tried.files) == tried.stamp {
            return;
        }
        let reading = self.provider.read();
        let files =
            reading.as_ref().map_or_else(|_| tried.files.clone(), |reading| self.provider.files(reading));
        let (stamp, part) = (Stamp::of(&files), files.first().map(|file| file.display().to_string()));
        let renewed = async {
            let config = self.provider.config(reading?).await?;
            ensure!(
                config.cluster_url == self.loaded.load().config.cluster_url,
                "another server needs a restart"
            );
            Loaded::new(config).await
        };
        match renewed.await {
            Ok(loaded) => {
                self.loaded.store(Arc::new(loaded));
                info!(part, "reloaded");
            }
            Err(cause) => {
                let problem = format!("{cause:#}");
                error!(part, problem, "cannot reload, so what was read before stays in force");
            }
        }
        (tried.files, tried.stamp) = (files, stamp);
    }

    /// Gets a fresh credential for later requests, as client-go does after a 401.
    async fn reload(&self) {
        let mut last = self.last_reload.lock().await;
        if last.is_some_and(|last| last.elapsed() < MIN_RELOAD_INTERVAL) {
            return;
        }
        *last = Some(Instant::now());
        match Loaded::new(self.loaded.load_full().config.clone()).await {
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
            let pool = Arc::new(Pool::new(Connector::new(origin, config.tls_server_name.as_deref(), tls)?));
            Ok(Self { pool, authorization, impersonation: config.extra_headers_layer()?, config })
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
