//! One shard, and the rule for which of its connections may carry whose request.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use config::{Limits, ShardConfig};
use http::{StatusCode, Uri};
use tokio::time::sleep;
use tracing::warn;
use transport::{
    credential::KubeconfigCredential,
    http::{Request, Response, connect::Origin, discard},
    kube_client::Remote,
    pool::{ConnectionClass, CountGuard, SendError},
    throttle::LogThrottle,
};
use wire::{ShardKind, ShardName, headers};

use super::{
    AuthMethod, Delivery, EndpointReport, Load,
    endpoints::Endpoints,
    probe::{self, Asker, Problem},
    revision::RevisionSample,
    seal::SealLookout,
    tokens::TokenHistory,
};

pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// The API servers over one etcd that the gate forwards to.
pub(crate) struct Shard {
    pub(crate) name: ShardName,
    pub(crate) kind: ShardKind,
    /// One for each URL, and at least one. All have the same base path.
    pub(crate) origins: Vec<Origin>,
    access: Access,
    /// A plain API server's `lookupKubeconfig`.
    kubeconfig: Option<Remote>,
    pub(super) seal: SealLookout,
    pub(super) sample: RevisionSample,
    limits: Limits,
    /// The number of requests that the shard has not begun to answer.
    pending: Arc<AtomicUsize>,
    log_throttle: LogThrottle,
}

#[derive(Debug, thiserror::Error)]
#[error("limits.answerTimeout of {} has passed", wire::duration::format(*.0))]
pub(crate) struct AnswerTimeout(Duration);

/// How requests authenticate to a shard.
enum Access {
    /// With each caller's own token or identity.
    Relay(Arc<Endpoints>, Box<TokenHistory>),
    /// With the credential of a kubeconfig.
    Kubeconfig(Box<KubeconfigCredential>),
}

impl Shard {
    pub(crate) fn new(config: ShardConfig, limits: Limits) -> Self {
        Self {
            name: config.name.clone(),
            kind: config.kind,
            origins: config.origins(),
            kubeconfig: config.kubeconfig.clone().map(|source| Remote::new(Some(source))),
            access: Access::Relay(Endpoints::start(config, limits.ping_interval), TokenHistory::new().into()),
            limits,
            seal: SealLookout::default(),
            sample: RevisionSample::default(),
            pending: Arc::default(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// The cluster of a kubeconfig, as the plain API server `default`.
    #[cfg_attr(not(feature = "kubeconfig"), expect(dead_code))]
    pub(crate) fn with_credential(credential: KubeconfigCredential) -> Self {
        Self {
            name: "default".parse().expect("it is a valid name"),
            kind: ShardKind::Kubernetes,
            origins: vec![credential.origin()],
            access: Access::Kubeconfig(credential.into()),
            kubeconfig: None,
            limits: Limits::default(),
            seal: SealLookout::default(),
            sample: RevisionSample::default(),
            pending: Arc::default(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Whether both shards use the same etcd, as far as the config shows: they have an API server in common.
    pub(crate) fn has_data_of(&self, other: &Self) -> bool {
        self.kind == other.kind && self.origins.iter().any(|origin| other.origins.contains(origin))
    }

    /// Uses the certificates of `fresh` for new connections. If `proxyClient` has changed, connections that present the
    /// old certificate take no further request, because the shard refuses them once that certificate has expired.
    pub(crate) fn renew(&self, fresh: ShardConfig, is_new_identity: bool) {
        if let Access::Relay(endpoints, _) = &self.access {
            endpoints.renew(fresh.servers, is_new_identity);
        }
    }

    /// Forwards a client's request within `limits.pendingPerShard` and `limits.answerTimeout`, which bound what a hung
    /// shard can tie up. `skips_answer_timeout` exempts the request from the timeout.
    pub(crate) async fn relay(
        &self,
        request: &mut Request,
        how: Delivery,
        skips_answer_timeout: bool,
    ) -> Result<Response, SendError> {
        let Limits { pending_per_shard: most, answer_timeout, .. } = self.limits;
        let Some(_pending) = CountGuard::below(&self.pending, most.get() as usize) else {
            discard(std::mem::take(request.body_mut()));
            let cause = format!("it has yet to answer {most} requests, which is limits.pendingPerShard");
            return self.log_failure(Err(SendError::NotSent(cause.into())));
        };
        self.log_failure(tokio::select! {
            biased;
            answered = self.forward(request, how) => answered,
            () = sleep(answer_timeout), if !skips_answer_timeout => Err(SendError::Unanswered(AnswerTimeout(answer_timeout).into())),
        })
    }

    /// Sends one of the gate's own requests, without the limits of `relay`.
    pub(crate) async fn send(&self, mut request: Request, auth: AuthMethod) -> Result<Response, SendError> {
        let how = Delivery { auth, class: ConnectionClass::Shared, load: Load::Short, is_repeatable: true };
        self.log_failure(self.forward(&mut request, how).await)
    }

    fn log_failure(&self, result: Result<Response, SendError>) -> Result<Response, SendError> {
        if let Some(error) = result.as_ref().err().filter(|_| self.log_throttle.is_due()) {
            warn!(shard = %self.name, %error, "requests to a shard fail");
        }
        result
    }

    async fn forward(&self, request: &mut Request, mut how: Delivery) -> Result<Response, SendError> {
        // An API server closes an HTTP/2 connection after each anonymous request, even if others are using it.
        if how.auth == AuthMethod::Anonymous || headers::is_upgrade(request.headers()) {
            how.class = ConnectionClass::Exclusive;
        }
        match (&self.access, how.auth) {
            (Access::Relay(endpoints, tokens), auth) => {
                let tokens = Some(tokens).filter(|_| auth == AuthMethod::Token);
                how.class = tokens.map_or(how.class, |tokens| tokens.class_for(request.headers(), how.class));
                let response = endpoints.send(request, how).await?;
                tokens.inspect(|tokens| tokens.note(request.headers(), response.status()));
                Ok(response)
            }
            (Access::Kubeconfig(credential), AuthMethod::Kubeconfig) => {
                Box::pin(credential.send(request, how.class)).await
            }
            (Access::Kubeconfig(_), _) => Err(SendError::no_way_to_authenticate()),
        }
    }

    pub(crate) fn has_several_endpoints(&self) -> bool {
        matches!(&self.access, Access::Relay(endpoints, _) if endpoints.count() > 1)
    }

    /// Each endpoint's last known state, without probing. The server of a kubeconfig counts as healthy.
    pub(crate) fn endpoints(&self) -> Vec<EndpointReport> {
        match &self.access {
            Access::Relay(endpoints, _) => endpoints.reports(),
            Access::Kubeconfig(credential) => vec![report_of(credential, None)],
        }
    }

    /// The credentials that the gate has without a client, in the order in which to try them.
    pub(super) fn own_askers(&self) -> Vec<Asker> {
        match &self.access {
            Access::Relay(endpoints, _) => {
                let own = endpoints.has_proxy_client().then(Asker::own_user);
                own.into_iter().chain([Asker::by(AuthMethod::Anonymous)]).collect()
            }
            Access::Kubeconfig(_) => vec![Asker::by(AuthMethod::Kubeconfig)],
        }
    }

    /// A GET with the `lookupKubeconfig`. `None` if that fails, as it does if the file is not on this host.
    pub(super) async fn ask_with_kubeconfig(&self, target: Uri) -> Option<Response> {
        let request = Asker::by(AuthMethod::Kubeconfig).get(target);
        tokio::time::timeout(PROBE_TIMEOUT, self.kubeconfig.as_ref()?.send(request)).await.ok()?.ok()
    }

    /// The gate at `origin`, as a shard that is trusted like this one, and gets this one's `proxyClient`.
    pub(crate) fn other_gate(&self, name: ShardName, origin: &Origin) -> anyhow::Result<Self> {
        let Access::Relay(endpoints, _) = &self.access else { anyhow::bail!("this gate has no shards") };
        let servers = vec![endpoints.settings_for(origin)?];
        Ok(Self::new(ShardConfig { name, kind: ShardKind::Kcp, servers, kubeconfig: None }, self.limits))
    }

    /// Succeeds if any endpoint passes a probe of `/readyz`.
    pub(crate) async fn probe(&self) -> Result<(), String> {
        let outcome = match &self.access {
            Access::Relay(endpoints, _) => endpoints.probe_any(PROBE_TIMEOUT).await,
            Access::Kubeconfig(_) => {
                match probe::ask(
                    &Asker::by(AuthMethod::Kubeconfig),
                    |request| self.send(request, AuthMethod::Kubeconfig),
                    PROBE_TIMEOUT,
                )
                .await
                {
                    Ok(StatusCode::UNAUTHORIZED) => Err(Problem::Refused),
                    outcome => outcome.map(drop),
                }
            }
        };
        outcome.map_err(|problem| problem.to_string())
    }

    /// Asks `/readyz` of every endpoint.
    pub(crate) async fn probe_each(&self) -> Vec<EndpointReport> {
        match &self.access {
            Access::Relay(endpoints, _) => endpoints.probe_each(PROBE_TIMEOUT).await,
            Access::Kubeconfig(credential) => vec![report_of(credential, self.probe().await.err())],
        }
    }
}

fn report_of(credential: &KubeconfigCredential, problem: Option<String>) -> EndpointReport {
    EndpointReport {
        url: credential.origin().to_string(),
        address: None,
        is_healthy: problem.is_none(),
        problem,
        connections: credential.open_connections(),
        requests: credential.requests_sent(),
    }
}
