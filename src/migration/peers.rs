//! Calls to the other replicas' admin APIs. No prompt answer counts as a negative answer.

use std::{io, sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use futures_util::future::join_all;
use http::{Method, StatusCode, header::AUTHORIZATION};
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{sync::Semaphore, time::timeout};
use tracing::warn;
use utoipa::ToSchema;

use super::store::shared::{Member, Roster};
use crate::{
    config::PeerTrust,
    http::{Body, connect::Connector, read_body, tls},
    kubernetes::WorkspacePath,
    upstream::{ConnectionClass, Pool, SendError},
    util::{secret::Token, sync::Swap, throttle::LogThrottle},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PEERS: usize = 256;
const MAX_CALLS_PER_PEER: usize = 64;
const MAX_ANSWER_BYTES: usize = 64 << 10;
/// The timeout and the size of an answer that is a table for an operator.
const TABLE_LIMITS: (Duration, usize) = (Duration::from_secs(3), 32 << 20);

/// Who answers at an address, and what it has seen that a start should warn of.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Presence {
    pub(crate) instance: String,
    /// Some of the workspace paths that it could not resolve.
    #[schema(value_type = Vec<String>)]
    pub(crate) unknown_paths: Vec<WorkspacePath>,
    /// Whether clients have asked it for resources without naming a cluster.
    pub(crate) saw_unnamed: bool,
}

/// Why a call to a peer got no usable answer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PeerError {
    #[error("{0}")]
    Unreachable(String),
    #[error("another process answers at its address")]
    Replaced,
    /// Something listens, but TLS failed or the response was wrong. It may be the replica, with other credentials.
    #[error("{0}")]
    BadResponse(String),
}

impl From<SendError> for PeerError {
    fn from(error: SendError) -> Self {
        let (SendError::NotSent(cause) | SendError::Unanswered(cause)) = &error;
        let is_tls =
            cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::InvalidData);
        if is_tls { Self::BadResponse(error.to_string()) } else { Self::Unreachable(error.to_string()) }
    }
}

/// Whether a probe's result gives reason to think that the replica runs.
pub(crate) fn shows_life(probe: &Result<Presence, PeerError>) -> bool {
    matches!(probe, Ok(_) | Err(PeerError::BadResponse(_)))
}

struct PeerConnection {
    pool: Arc<Pool>,
    calls: Semaphore,
}

/// The client for the other replicas' admin APIs.
pub(crate) struct Peers {
    roster: Arc<Roster>,
    own_name: String,
    token: Swap<Token>,
    trust: Swap<PeerTrust>,
    /// By address.
    connections: Cache<String, Arc<PeerConnection>>,
    log_throttle: LogThrottle,
}

impl Peers {
    pub(crate) fn new(roster: Arc<Roster>, own_name: String, token: Swap<Token>, trust: PeerTrust) -> Self {
        Self {
            roster,
            own_name,
            token,
            trust: trust.into(),
            connections: Cache::new(MAX_PEERS),
            log_throttle: LogThrottle::default(),
        }
    }

    pub(crate) fn trust(&self, trust: PeerTrust) {
        self.trust.set(trust);
        self.connections.clear();
    }

    /// Probes a replica. Fails unless the process that registered answers, since another may have its address by now.
    pub(crate) async fn presence(&self, member: &Member) -> Result<Presence, PeerError> {
        let address = &member.registration.advertise;
        let presence: Presence = self.call(address, Method::GET, "/v1/peer", Bytes::new()).await?;
        (presence.instance == member.registration.instance).then_some(presence).ok_or(PeerError::Replaced)
    }

    pub(crate) fn others(&self) -> Vec<Member> {
        self.roster.seen.borrow().values().filter(|member| member.name != self.own_name).cloned().collect()
    }

    /// One future for each other replica, which posts `body` to it and yields `None` if the call fails.
    pub(crate) fn ask_each<T: DeserializeOwned>(
        &self,
        path: &'static str,
        body: Bytes,
    ) -> impl Iterator<Item = impl Future<Output = Option<T>>> {
        self.others().into_iter().map(move |Member { name, registration, .. }| {
            let body = body.clone();
            async move {
                let answer = self.call(&registration.advertise, Method::POST, path, body).await;
                if let Some(error) = answer.as_ref().err().filter(|_| self.log_throttle.is_due()) {
                    warn!(replica = name, address = registration.advertise, %error, "cannot ask another replica");
                }
                answer.ok()
            }
        })
    }

    /// Posts `body` to every other replica. Returns their tables, and a warning for each replica that gave none.
    pub(crate) async fn collect_tables<T: DeserializeOwned>(
        &self,
        path: &str,
        body: Bytes,
    ) -> (Vec<T>, Vec<String>) {
        let others = self.others();
        let calls = others.iter().map(|member| {
            self.call_within(TABLE_LIMITS, &member.registration.advertise, Method::POST, path, body.clone())
        });
        let (mut tables, mut warnings) = (Vec::new(), Vec::new());
        for (Member { name, .. }, answer) in others.iter().zip(join_all(calls).await) {
            match answer {
                Ok(table) => tables.push(table),
                Err(error) => {
                    warnings.push(format!("what only replica \"{name}\" has seen is missing: {error}"))
                }
            }
        }
        (tables, warnings)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        address: &str,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<T, PeerError> {
        self.call_within((CALL_TIMEOUT, MAX_ANSWER_BYTES), address, method, path, body).await
    }

    async fn call_within<T: DeserializeOwned>(
        &self,
        (limit, max_bytes): (Duration, usize),
        address: &str,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<T, PeerError> {
        let silent = |error: &dyn std::fmt::Display| PeerError::Unreachable(format!("{error:#}"));
        let connection = self
            .connections
            .get_or_insert_with(address, || self.open(address))
            .map_err(|error| silent(&error))?;
        let request = http::Request::builder().method(method).uri(path);
        let request = request.header(AUTHORIZATION, format!("Bearer {}", self.token.peek().expose()));
        let mut request = request.body(Body::from(body)).map_err(|error| silent(&error))?;
        let exchange = async {
            let _call = connection.calls.acquire().await;
            let response = connection.pool.send(&mut request, ConnectionClass::Shared).await?;
            let code = response.status();
            let answer = read_body(response.into_body(), max_bytes).await.map_err(|error| silent(&error))?;
            serde_json::from_slice(&answer).ok().filter(|_| code == StatusCode::OK).ok_or_else(|| {
                PeerError::BadResponse(match code {
                    StatusCode::UNAUTHORIZED => "has another admin token".into(),
                    _ => format!("answers {code}, and not as a replica does"),
                })
            })
        };
        timeout(limit, exchange).await.map_err(|_| silent(&format!("does not answer within {limit:?}")))?
    }

    fn open(&self, address: &str) -> anyhow::Result<Arc<PeerConnection>> {
        let trust = self.trust.get();
        let tls = || tls::client_config(trust.authorities.clone(), None);
        let origin = address.parse().context("has no usable address")?;
        let pool = Arc::new(Pool::new(Connector::new(origin, trust.server_name.as_deref(), tls)?));
        Ok(Arc::new(PeerConnection { pool, calls: Semaphore::new(MAX_CALLS_PER_PEER) }))
    }
}
