//! One shard, and the rule for which of its connections may carry whose request.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use http::{StatusCode, Uri};
use tokio::time::sleep;
use tracing::warn;

use super::{AuthMethod, ConnectionClass, KubeconfigCredential, Pool, SendError, pool::CountGuard};
use crate::{
    config::{Limits, ShardConfig, ShardKind},
    http::{Body, MAX_BODY_BYTES, Request, Response, connect::Origin, discard, read_body},
    kubernetes::{ShardName, headers},
    util::throttle::LogThrottle,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// An API server that the gate forwards to, with its connection pools.
pub(crate) struct Shard {
    pub(crate) name: ShardName,
    pub(crate) kind: ShardKind,
    pub(crate) origin: Origin,
    access: Access,
    limits: Limits,
    /// The number of requests that the shard has not begun to answer.
    pending: Arc<AtomicUsize>,
    log_throttle: LogThrottle,
}

#[derive(Debug, thiserror::Error)]
#[error("limits.answerTimeout of {} has passed", crate::util::duration::format(*.0))]
pub(crate) struct AnswerTimeout(Duration);

/// How requests authenticate to a shard.
enum Access {
    /// With each caller's own token or identity.
    Relay {
        /// Presents no certificate.
        plain: Arc<Pool>,
        /// Presents `proxyClient`, which makes the shard believe `X-Remote-*`.
        asserting: Option<Arc<Pool>>,
    },
    /// With the credential of a kubeconfig.
    Kubeconfig(Box<KubeconfigCredential>),
}

impl Shard {
    pub(crate) fn new(config: ShardConfig, limits: Limits) -> Self {
        let ShardConfig { name, kind, plain, asserting } = config;
        let pool = |connector| Arc::new(Pool::new(connector).pinging_every(limits.ping_interval));
        let origin = plain.origin.clone();
        let access = Access::Relay { plain: pool(plain), asserting: asserting.map(pool) };
        Self {
            name,
            kind,
            origin,
            access,
            limits,
            pending: Arc::default(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// The cluster of a kubeconfig, as the plain API server `default`.
    pub(crate) fn with_credential(credential: KubeconfigCredential) -> Self {
        Self {
            name: "default".parse().expect("it is a valid name"),
            kind: ShardKind::Kubernetes,
            origin: credential.origin(),
            access: Access::Kubeconfig(credential.into()),
            limits: Limits::default(),
            pending: Arc::default(),
            log_throttle: LogThrottle::default(),
        }
    }

    /// Uses the certificates of `fresh` for new connections. If `proxyClient` has changed, connections that present the
    /// old certificate take no further request, because the shard refuses them once that certificate has expired.
    pub(crate) fn renew(&self, fresh: ShardConfig, is_new_identity: bool) {
        if let Access::Relay { plain, asserting } = &self.access {
            plain.renew(fresh.plain, false);
            asserting.iter().zip(fresh.asserting).for_each(|(pool, new)| pool.renew(new, is_new_identity));
        }
    }

    /// Forwards a client's request within `limits.pendingPerShard` and `limits.answerTimeout`, which bound what a hung
    /// shard can tie up. `skips_answer_timeout` exempts the request from the timeout.
    pub(crate) async fn relay(
        &self,
        request: &mut Request,
        auth: AuthMethod,
        class: ConnectionClass,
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
            answered = self.forward(request, auth, class) => answered,
            () = sleep(answer_timeout), if !skips_answer_timeout => Err(SendError::Unanswered(AnswerTimeout(answer_timeout).into())),
        })
    }

    /// Sends a request of the gate's own, without the limits of `relay`.
    pub(crate) async fn send(&self, mut request: Request, auth: AuthMethod) -> Result<Response, SendError> {
        self.log_failure(self.forward(&mut request, auth, ConnectionClass::Shared).await)
    }

    /// Logs a failure, throttled, and returns `result` unchanged.
    fn log_failure(&self, result: Result<Response, SendError>) -> Result<Response, SendError> {
        if let Some(error) = result.as_ref().err().filter(|_| self.log_throttle.is_due()) {
            warn!(shard = %self.name, %error, "requests to a shard fail");
        }
        result
    }

    async fn forward(
        &self,
        request: &mut Request,
        auth: AuthMethod,
        class: ConnectionClass,
    ) -> Result<Response, SendError> {
        // An API server shuts an HTTP/2 connection after each anonymous request, whoever else is using it.
        let is_exclusive = auth == AuthMethod::Anonymous || headers::is_upgrade(request.headers());
        let class = if is_exclusive { ConnectionClass::Exclusive } else { class };
        match (&self.access, auth) {
            (Access::Relay { plain, .. }, AuthMethod::Anonymous | AuthMethod::Token) => {
                plain.send(request, class).await
            }
            (Access::Relay { asserting: Some(pool), .. }, AuthMethod::Asserted) => {
                pool.send(request, class).await
            }
            (Access::Kubeconfig(credential), AuthMethod::Kubeconfig) => {
                Box::pin(credential.send(request, class)).await
            }
            _ => Err(SendError::NotSent("the gate has no way to pass on this kind of credential".into())),
        }
    }

    pub(crate) fn open_connections(&self) -> usize {
        match &self.access {
            Access::Relay { plain, asserting } => {
                asserting.iter().chain([plain]).map(|p| p.open_connections()).sum()
            }
            Access::Kubeconfig(credential) => credential.open_connections(),
        }
    }

    /// The resourceVersion that a plain API server has reached, if it lets an anonymous caller list namespaces.
    pub(crate) async fn counter(&self) -> Option<u64> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static("/api/v1/namespaces?limit=1");
        let ask = async {
            let response = self.send(request, AuthMethod::Anonymous).await.ok()?;
            let list = read_body(response.into_body(), MAX_BODY_BYTES).await.ok()?;
            let list: serde_json::Value = serde_json::from_slice(&list).ok()?;
            list["metadata"]["resourceVersion"].as_str()?.parse().ok()
        };
        tokio::time::timeout(PROBE_TIMEOUT, ask).await.ok()?
    }

    /// Asks the shard's `/readyz`. The error says what is wrong.
    pub(crate) async fn probe(&self) -> Result<(), String> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static("/readyz");
        let auth = if matches!(self.access, Access::Kubeconfig(_)) {
            AuthMethod::Kubeconfig
        } else {
            AuthMethod::Anonymous
        };
        match tokio::time::timeout(PROBE_TIMEOUT, self.send(request, auth)).await {
            Ok(Ok(response)) => match response.status() {
                StatusCode::UNAUTHORIZED if auth == AuthMethod::Kubeconfig => {
                    Err("refuses the kubeconfig's credential".into())
                }
                // A shard that refuses anonymous probes is at least up.
                code if !code.is_server_error() => Ok(()),
                code => Err(format!("answers /readyz with {code}")),
            },
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err(format!("does not answer within {PROBE_TIMEOUT:?}")),
        }
    }
}
