//! The credential of a kubeconfig, for the gate's own calls and for the requests that `serve --kubeconfig` forwards.
//!
//! `source` reads the credential, and `plugin` and `oidc` obtain the kinds that expire. kube's own authentication is
//! not used, because it neither caches a plugin's answer as kubectl does, nor saves a rotated refresh token.

mod oidc;
mod plugin;
mod source;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, ensure};
use http::{HeaderMap, HeaderValue, StatusCode, header::AUTHORIZATION};
use jiff::Timestamp;
pub use source::CredentialSource;
use tokio::{sync::Mutex, task::spawn_blocking};
use tracing::{error, info, warn};
use wire::headers;

use crate::{
    files::ContentHash,
    http::{
        Request, Response,
        connect::{Connector, Origin},
        tls::{self, Authorities, KeyPair},
    },
    kubeconfig::{Login, Profile, TlsFiles},
    pool::{ConnectionClass, Pool, SendError},
    sync::Swap,
};

/// Keeps a credential that fails, or is refused, from running its plugin for every request.
const MIN_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// How often, at most, a request checks whether the credential's files have changed.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Sends requests with a kubeconfig's credential, and renews it when it expires, after a 401, or when its files change.
#[derive(Clone)]
pub struct KubeconfigCredential(Arc<Renewer>);

struct Renewer {
    source: CredentialSource,
    session: Swap<Session>,
    /// Locked while the session is being replaced.
    renewals: Mutex<Renewals>,
    requests: AtomicU64,
}

struct Renewals {
    /// The profile as last loaded from disk. The session's profile may have newer OIDC tokens that could not be saved.
    read: Profile,
    /// The hash of the profile's files at the last attempt to load them.
    hash: ContentHash,
    /// Why the last reload failed, and when. It is retried even if no file changes, since the cause may lie elsewhere.
    reload_problem: Option<(String, Instant)>,
    compared: Instant,
    /// When a 401 last caused a renewal.
    refused: Option<Instant>,
    /// Why the last renewal failed, and when.
    failure: Option<(String, Instant)>,
}

/// The result of a login.
#[derive(Default)]
struct Grant {
    authorization: Option<HeaderValue>,
    certificate: Option<KeyPair>,
    expires: Option<Timestamp>,
}

/// One version of the credential, with its pool, because a client certificate is bound to its connections.
struct Session {
    profile: Profile,
    grant: Grant,
    pool: Arc<Pool>,
}

impl KubeconfigCredential {
    async fn new(source: CredentialSource, profile: Profile) -> anyhow::Result<Self> {
        let read = profile.clone();
        let hash = hash_of(&profile.files).await?;
        let compared = Instant::now();
        let renewals = Renewals { read, hash, reload_problem: None, compared, refused: None, failure: None };
        profile.warnings.iter().for_each(|warning| warn!(context = profile.context, "{warning}"));
        let session = Session::open(profile, None).await?.into();
        Ok(Self(Arc::new(Renewer { source, session, renewals: renewals.into(), requests: 0.into() })))
    }

    pub fn context(&self) -> String {
        self.0.session.peek().profile.context.clone()
    }

    pub fn namespace(&self) -> String {
        self.0.session.peek().profile.namespace.clone()
    }

    pub fn origin(&self) -> Origin {
        self.0.session.peek().profile.server.clone()
    }

    pub fn open_connections(&self) -> usize {
        self.0.session.peek().pool.open_connections()
    }

    pub fn requests_sent(&self) -> u64 {
        self.0.requests.load(Relaxed)
    }

    pub async fn send(&self, request: &mut Request, class: ConnectionClass) -> Result<Response, SendError> {
        let is_check_due =
            self.0.renewals.try_lock().is_ok_and(|renewals| renewals.compared.elapsed() >= CHECK_INTERVAL);
        let mut session = self.0.session.get();
        if is_check_due || session.has_expired() {
            // Spawned, so that a cancelled caller does not abort a login that other requests wait for.
            let renewed = tokio::spawn(self.0.clone().bring_up_to_date()).await;
            session = renewed
                .unwrap_or_else(|panic| Err(panic.into()))
                .map_err(|cause| SendError::NotSent(cause.into()))?;
        }
        session.sign(request.headers_mut());
        // An API server shuts an HTTP/2 connection after each anonymous request.
        let is_anonymous = session.grant.authorization.is_none() && session.grant.certificate.is_none();
        self.0.requests.fetch_add(1, Relaxed);
        let response =
            session.pool.send(request, if is_anonymous { ConnectionClass::Exclusive } else { class }).await?;
        if response.status() == StatusCode::UNAUTHORIZED && !matches!(session.profile.login, Login::Fixed(_))
        {
            let _ = tokio::spawn(self.0.clone().renew_refused(session)).await;
        }
        Ok(response)
    }
}

impl Renewer {
    async fn bring_up_to_date(self: Arc<Self>) -> anyhow::Result<Arc<Session>> {
        let seen = self.session.get();
        let renewals = &mut *self.renewals.lock().await;
        if renewals.compared.elapsed() >= CHECK_INTERVAL {
            self.reload_if_changed(renewals).await?;
        }
        // Use a session that was renewed during this wait even if it has expired, or every waiter would log in again.
        if seen.has_expired() && Arc::ptr_eq(&seen, &self.session.peek()) {
            self.renew(renewals).await?;
        }
        Ok(self.session.get())
    }

    /// Gets a fresh credential for later requests, as client-go does after a 401.
    async fn renew_refused(self: Arc<Self>, refused: Arc<Session>) {
        let renewals = &mut *self.renewals.lock().await;
        if Arc::ptr_eq(&refused, &self.session.peek())
            && renewals.refused.is_none_or(|at| at.elapsed() >= MIN_RETRY_INTERVAL)
        {
            let _ = self.renew(renewals).await;
            renewals.refused = Some(Instant::now());
        }
    }

    async fn renew(&self, renewals: &mut Renewals) -> anyhow::Result<()> {
        renewals.failure.take_if(|(_, at)| at.elapsed() >= MIN_RETRY_INTERVAL);
        if renewals.failure.is_none() {
            let earlier = self.session.get();
            match Session::open(earlier.profile.clone(), Some(&earlier)).await {
                Ok(session) => self.session.set(session),
                Err(cause) => {
                    let error = format!("{cause:#}");
                    warn!(error, "cannot renew the kubeconfig's credential");
                    renewals.failure = Some((error, Instant::now()));
                }
            }
        }
        renewals.failure.as_ref().map_or(Ok(()), |(cause, _)| Err(anyhow!("{cause}")))
    }

    async fn reload_if_changed(&self, renewals: &mut Renewals) -> anyhow::Result<()> {
        let hash = hash_of(&renewals.read.files).await?;
        renewals.compared = Instant::now();
        let is_retry_due =
            renewals.reload_problem.as_ref().is_some_and(|(_, at)| at.elapsed() >= MIN_RETRY_INTERVAL);
        if std::mem::replace(&mut renewals.hash, hash) == hash && !is_retry_due {
            return Ok(());
        }
        let earlier = self.session.get();
        let part = renewals.read.files.first().map(|file| file.display().to_string());
        let reloaded = async {
            let profile = self.source.read().await?;
            ensure!(profile.server == earlier.profile.server, "another server needs a restart");
            // Neither a change to another context, nor the gate's own saving of tokens, is a reason to log in again.
            if profile != renewals.read && profile != earlier.profile {
                self.session.set(Session::open(profile.clone(), Some(&earlier)).await?);
                renewals.failure = None;
            }
            renewals.read = profile;
            Ok(())
        };
        let problem = reloaded.await.err().map(|cause| format!("{cause:#}"));
        match &problem {
            None => info!(part, "reloaded"),
            Some(problem) if renewals.reload_problem.as_ref().is_some_and(|(known, _)| known == problem) => {}
            Some(problem) => error!(part, problem, "cannot reload, so what was read before stays in force"),
        }
        renewals.reload_problem = problem.map(|problem| (problem, Instant::now()));
        Ok(())
    }
}

async fn hash_of(files: &[PathBuf]) -> anyhow::Result<ContentHash> {
    let files = files.to_vec();
    Ok(spawn_blocking(move || ContentHash::of(&files)).await?)
}

impl Session {
    /// Logs in. Reuses the pool of `earlier` if the TLS settings, the proxy and the client certificate are unchanged.
    async fn open(mut profile: Profile, earlier: Option<&Self>) -> anyhow::Result<Self> {
        let given = profile
            .tls
            .identity
            .as_ref()
            .map(|(certificate, key)| KeyPair::from_pem(certificate, key, "client-key"));
        let given = given.transpose()?;
        let mut grant = match &mut profile.login {
            Login::Fixed(authorization) => Grant { authorization: authorization.clone(), ..Grant::default() },
            Login::Plugin(plugin) => plugin::run(plugin).await?,
            Login::Oidc(settings) => oidc::id_token(settings, &profile.issuer_proxy).await?,
        };
        grant.certificate = grant.certificate.or(given);
        let connects_alike = |earlier: &&Self| {
            (&earlier.profile.tls, &earlier.profile.proxy, &earlier.grant.certificate)
                == (&profile.tls, &profile.proxy, &grant.certificate)
        };
        let pool = match earlier.filter(connects_alike) {
            Some(earlier) => earlier.pool.clone(),
            None => {
                let tls = || client_config(&profile.tls, grant.certificate.clone());
                let connector =
                    Connector::new(profile.server.clone(), profile.tls.server_name.as_deref(), tls)?;
                Pool::new(connector.through(&profile.proxy, tls)?).into()
            }
        };
        Ok(Self { profile, grant, pool })
    }

    fn has_expired(&self) -> bool {
        self.grant.expires.is_some_and(|at| at < Timestamp::now())
    }

    fn sign(&self, request: &mut HeaderMap) {
        // As with `kubectl --as`, the caller's impersonation replaces the kubeconfig's.
        if !request.keys().any(headers::is_impersonation) {
            request.extend(self.profile.impersonation.clone());
        }
        request.extend(self.grant.authorization.clone().map(|value| (AUTHORIZATION, value)));
    }
}

fn client_config(files: &TlsFiles, pair: Option<KeyPair>) -> anyhow::Result<rustls::ClientConfig> {
    if files.is_insecure {
        return tls::insecure_client_config(pair);
    }
    let trusted = files
        .authorities
        .as_deref()
        .map(Authorities::from_pem)
        .transpose()
        .context("certificate-authority")?;
    tls::client_config(trusted, pair)
}
