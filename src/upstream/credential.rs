//! The credential of a kubeconfig, for the gate's own calls and for the requests that `serve --kubeconfig` forwards.

use std::{
    future::{Ready, ready},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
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
    ConnectionClass, EndpointReport, Pool, SendError,
    provider::{CredentialSource, KubeconfigContent},
};
use crate::{
    http::{
        BoxError, Request, Response,
        connect::{Connector, Origin},
    },
    kubernetes::headers,
    util::files::ContentHash,
};

/// A credential that keeps failing must not run its plugin for every request.
const MIN_RELOAD_INTERVAL: Duration = Duration::from_secs(5);
/// How often, at most, a request checks whether the credential's files have changed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Sends requests with a kubeconfig's credential, and reloads the credential after a 401 or when its files change.
pub(crate) struct KubeconfigCredential {
    provider: CredentialSource,
    tried: Mutex<CredentialFiles>,
    loaded: ArcSwap<LoadedCredential>,
    last_reload: Mutex<Option<Instant>>,
    /// Why the token could not be renewed, and when.
    last_failure: Mutex<Option<(String, Instant)>>,
    requests: AtomicU64,
}

/// The credential's files and their hash at the last attempt to load them, whether or not it succeeded.
struct CredentialFiles {
    files: Vec<PathBuf>,
    hash: ContentHash,
    compared: Instant,
}

/// One version of the credential. It has its own pool, because a client certificate is tied to its connections.
struct LoadedCredential {
    config: kube::Config,
    pool: Arc<Pool>,
    authorization: Option<AuthLayer>,
    impersonation: ExtraHeadersLayer,
}

impl KubeconfigCredential {
    pub(super) async fn new(provider: CredentialSource, content: KubeconfigContent) -> anyhow::Result<Self> {
        let files = provider.files(&content);
        let tried =
            Mutex::new(CredentialFiles { hash: ContentHash::of(&files), files, compared: Instant::now() });
        let loaded = ArcSwap::from_pointee(LoadedCredential::new(provider.config(content).await?).await?);
        Ok(Self {
            provider,
            tried,
            loaded,
            last_reload: Mutex::default(),
            last_failure: Mutex::default(),
            requests: 0.into(),
        })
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

    pub(super) fn report(&self, problem: Option<String>) -> EndpointReport {
        EndpointReport {
            url: self.origin().to_string(),
            address: None,
            is_healthy: problem.is_none(),
            problem,
            connections: self.loaded.load().pool.open_connections(),
            requests: self.requests.load(Relaxed),
        }
    }

    pub(crate) async fn send(
        &self,
        request: &mut Request,
        class: ConnectionClass,
    ) -> Result<Response, SendError> {
        self.reload_if_files_changed().await;
        let loaded = self.loaded.load_full();
        let mut credential = self.headers(&loaded).await.map_err(|cause| SendError::NotSent(cause.into()))?;
        // As with `kubectl --as`, the caller's impersonation replaces the kubeconfig's.
        if request.headers().keys().any(headers::is_impersonation) {
            headers::remove_where(&mut credential, headers::is_impersonation);
        }
        request.headers_mut().extend(credential);
        self.requests.fetch_add(1, Relaxed);
        let response = loaded.pool.send(request, class).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            self.reload().await;
        }
        Ok(response)
    }

    async fn headers(&self, loaded: &LoadedCredential) -> Result<HeaderMap, String> {
        let mut failure = self.last_failure.lock().await;
        if let Some((cause, _)) = failure.as_ref().filter(|(_, when)| when.elapsed() < MIN_RELOAD_INTERVAL) {
            return Err(cause.clone());
        }
        loaded
            .headers()
            .await
            .map_err(|error| failure.insert((describe(error).to_string(), Instant::now())).0.clone())
    }

    /// Reloads the credential if its files have changed.
    async fn reload_if_files_changed(&self) {
        let Ok(mut tried) = self.tried.try_lock() else { return };
        if tried.compared.elapsed() < CHECK_INTERVAL {
            return;
        }
        tried.compared = Instant::now();
        if ContentHash::of(&tried.files) == tried.hash {
            return;
        }
        let content = self.provider.read();
        let files =
            content.as_ref().map_or_else(|_| tried.files.clone(), |content| self.provider.files(content));
        let (hash, part) = (ContentHash::of(&files), files.first().map(|file| file.display().to_string()));
        let renewed = async {
            let config = self.provider.config(content?).await?;
            ensure!(
                config.cluster_url == self.loaded.load().config.cluster_url,
                "another server needs a restart"
            );
            LoadedCredential::new(config).await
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
        (tried.files, tried.hash) = (files, hash);
    }

    /// Gets a fresh credential for later requests, as client-go does after a 401.
    async fn reload(&self) {
        let mut last = self.last_reload.lock().await;
        if last.is_some_and(|last| last.elapsed() < MIN_RELOAD_INTERVAL) {
            return;
        }
        *last = Some(Instant::now());
        match LoadedCredential::new(self.loaded.load_full().config.clone()).await {
            Ok(loaded) => self.loaded.store(Arc::new(loaded)),
            Err(error) => warn!(error = format!("{error:#}"), "cannot renew the kubeconfig's credential"),
        }
    }
}

impl LoadedCredential {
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

    /// The headers that kube's own client would add now. kube renews a token that is about to expire.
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

/// Rewords kube's errors, because they quote a plugin's output, which may hold the credential.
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
