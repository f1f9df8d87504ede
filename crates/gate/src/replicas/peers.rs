//! Calls to the other replicas' admin APIs. Every call has a short timeout, so that a dead replica delays little.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use api::{Advice, AnswerLimits, CallError, Client, Expected};
use bytes::Bytes;
use config::PeerTrust;
use futures_util::future::join_all;
use http::Method;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{sync::Semaphore, time::timeout};
use tracing::warn;
use transport::{
    http::{connect::Connector, tls},
    secret::Token,
    sync::Swap,
    throttle::LogThrottle,
};
use utoipa::ToSchema;

use super::roster::{Member, Roster};
use crate::migration::SeenGaps;

const MAX_PEERS: usize = 256;
const MAX_CALLS_PER_PEER: usize = 64;
/// Limits for a small call, which a client's request may be waiting for.
const QUESTION: AnswerLimits = AnswerLimits { timeout: Duration::from_secs(1), max_bytes: 64 << 10 };
/// Limits for fetching a replica's clients or history for an operator.
const TABLE: AnswerLimits = AnswerLimits { timeout: Duration::from_secs(3), max_bytes: 32 << 20 };
/// Limits for a call that has a replica ask its shards.
const WORK: AnswerLimits = AnswerLimits { timeout: Duration::from_secs(12), ..QUESTION };

/// Who answers at an address, and what it has seen that a start should warn of.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Presence {
    pub(crate) instance: String,
    /// A replica of an earlier release, as in a rolling upgrade, does not say.
    #[serde(default, rename = "activeFaults")]
    pub(crate) active_faults: usize,
    #[serde(flatten)]
    pub(crate) gaps: SeenGaps,
}

/// Whether a probe suggests that the replica is running. A refused token or a TLS failure counts as a sign of life.
pub(crate) fn shows_life(probe: &Result<Presence, CallError>) -> bool {
    !matches!(probe, Err(CallError::Unreachable(_)))
}

struct PeerConnection {
    client: Client,
    calls: Semaphore,
}

pub(crate) struct Peers {
    roster: Arc<Roster>,
    own_name: String,
    token: Swap<Token>,
    trust: Swap<PeerTrust>,
    /// Keyed by the replica's advertised URL.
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
    pub(crate) async fn presence(&self, member: &Member) -> Result<Presence, CallError> {
        let address = &member.registration.advertise;
        let presence: Presence = self.call(address, Method::GET, "/v1/peer", Bytes::new(), QUESTION).await?;
        let replaced = || CallError::Unreachable("another process answers at its address".into());
        (presence.instance == member.registration.instance).then_some(presence).ok_or_else(replaced)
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
                let answer = self.call(&registration.advertise, Method::POST, path, body, QUESTION).await;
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
        let calls = others
            .iter()
            .map(|member| self.call(&member.registration.advertise, Method::POST, path, body.clone(), TABLE));
        let mut tables = Vec::new();
        let mut warnings = Vec::new();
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

    /// Posts `body` to every other replica, and returns the answers that come within the limits of `WORK`.
    pub(crate) async fn have_each_work<T: DeserializeOwned>(&self, path: &str, body: Bytes) -> Vec<T> {
        let others = self.others();
        let calls = others
            .iter()
            .map(|member| self.call(&member.registration.advertise, Method::POST, path, body.clone(), WORK));
        join_all(calls).await.into_iter().flatten().collect()
    }

    async fn call<T: DeserializeOwned>(
        &self,
        address: &str,
        method: Method,
        path: &str,
        body: Bytes,
        limits: AnswerLimits,
    ) -> Result<T, CallError> {
        let connection = self.connections.get_or_insert_with(address, || self.open(address));
        let connection = connection.map_err(|error| CallError::Unreachable(format!("{error:#}")))?;
        let call = async {
            let _permit = connection.calls.acquire().await;
            connection.client.call(method, path, Expected::Anything, body, limits).await
        };
        // The wait for a permit counts towards the timeout too.
        let silent =
            |_| CallError::Unreachable(format!("{address} does not answer within {:?}", limits.timeout));
        timeout(limits.timeout, call).await.map_err(silent)?
    }

    fn open(&self, address: &str) -> anyhow::Result<Arc<PeerConnection>> {
        let trust = self.trust.get();
        let tls = || tls::client_config(trust.authorities.clone(), None);
        let origin = address.parse().context("has no usable address")?;
        let connector = Connector::new(origin, trust.server_name.as_deref(), tls)?;
        let advice = Advice {
            address: "check `advertise` and `peerCAFile` under state.kubernetes",
            credential: "this replica's admin token; give all replicas the same one".into(),
        };
        let client = Client::new(connector, Some(self.token.clone()), advice).multiplexed();
        Ok(Arc::new(PeerConnection { client, calls: Semaphore::new(MAX_CALLS_PER_PEER) }))
    }
}
