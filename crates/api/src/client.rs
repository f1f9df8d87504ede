//! The client of the admin API. The commands, the mover, replicas and the gates of kcp's shards all use it.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    Method, StatusCode,
    header::{AUTHORIZATION, IF_MATCH, IF_NONE_MATCH},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::json;
use transport::{
    http::{Body, connect::Connector, read_body},
    pool::{ConnectionClass, Pool, SendError},
    secret::{Token, authorization},
    sync::Swap,
};
use wire::{ClusterName, Status, WorkspacePath};

use crate::{
    ClientList, ClusterList, ClusterQuery, ConfirmRequest, ConfirmedWatches, FinishRequest, GateStatus,
    HistoryList, MAX_CLUSTERS_IN_PAGE, MigrationList, MigrationReport, MigrationStatus, MoveKind,
    ReplicaList, ReplicaStatus, RewriteRequest, StartRequest, UnknownWrites,
};

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The gate answered with an error `Status`.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// Nothing answered. A retry may succeed if the gate is only restarting.
    #[error("{0}")]
    Unreachable(String),
    /// The client cannot be used as configured: TLS failed, the credential was refused, or the server is no admin API.
    #[error("{0}")]
    Misconfigured(String),
}

/// Hints for error messages, which name the flags or config keys that set up the client.
pub struct Advice {
    /// What to check if the address seems wrong, such as `check --admin`.
    pub address: &'static str,
    /// Follows "does not accept" after a 401, such as `the token in FILE; check --token-file`.
    pub credential: String,
}

/// How long one answer may take, and how large it may be.
#[derive(Clone, Copy)]
pub struct AnswerLimits {
    pub timeout: Duration,
    pub max_bytes: usize,
}

const READ: AnswerLimits = AnswerLimits { timeout: Duration::from_secs(30), max_bytes: 256 << 20 };
/// A call that changes something has no timeout, because giving up would not undo the change.
const CHANGE: AnswerLimits = AnswerLimits { timeout: Duration::MAX, ..READ };

/// Who ends a migration, and on what terms.
#[derive(Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
pub struct EndOptions {
    /// The migration's owner [default: admin]
    #[cfg_attr(feature = "clap", arg(long))]
    pub owner: Option<String>,
    /// End it even if another owner holds it
    #[cfg_attr(feature = "clap", arg(long))]
    pub force: bool,
    /// Only if the migration's revision is this
    #[cfg_attr(feature = "clap", arg(long, value_name = "REVISION"))]
    pub if_match: Option<u64>,
}

impl EndOptions {
    fn query(&self) -> String {
        let owner = utf8_percent_encode(self.owner.as_deref().unwrap_or_default(), NON_ALPHANUMERIC);
        format!("owner={owner}&force={}", self.force)
    }
}

/// The floor of a finish.
#[derive(Default)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
pub struct FloorOptions {
    /// Expire resourceVersions up to this one, for good. It must be at least the origin's last revision, and below every
    /// copied key's [default: use the fence]
    #[cfg_attr(feature = "clap", arg(long, value_name = "REVISION"))]
    pub floor: Option<u64>,
    /// The group of an aggregated API, to which the floor does not apply; may be repeated
    #[cfg_attr(
        feature = "clap",
        arg(long = "exempt-group", value_name = "GROUP", value_delimiter = ',', requires = "floor")
    )]
    pub exempt_groups: Vec<String>,
    /// A resource in an etcd of its own, such as events or events.events.k8s.io, which gets the fence in place of the floor; may be repeated
    #[cfg_attr(
        feature = "clap",
        arg(long = "exempt-resource", value_name = "RESOURCE", value_delimiter = ',', requires = "floor")
    )]
    pub exempt_resources: Vec<String>,
    /// Raise the fence too, because the floor is only an estimate
    #[cfg_attr(feature = "clap", arg(long, requires = "floor"))]
    pub keep_fence: bool,
}

/// What a cluster's latest migration must be for a call to take effect.
#[derive(Clone, Copy)]
pub enum Expected {
    Anything,
    NoMigration,
    Revision(u64),
}

impl From<Option<u64>> for Expected {
    fn from(if_match: Option<u64>) -> Self {
        if_match.map_or(Self::Anything, Self::Revision)
    }
}

/// A connection pool to one gate's admin API, and the token that it sends.
pub struct Client {
    pool: Arc<Pool>,
    class: ConnectionClass,
    /// `None` if the client has only a certificate.
    token: Option<Swap<Token>>,
    advice: Advice,
    read_limits: AnswerLimits,
}

impl Client {
    pub fn new(connector: Connector, token: Option<Swap<Token>>, advice: Advice) -> Self {
        let pool = Arc::new(Pool::new(connector));
        Self { pool, class: ConnectionClass::Exclusive, token, advice, read_limits: READ }
    }

    /// Refuses a read whose answer has more than `max_bytes`.
    pub fn reading_at_most(self, max_bytes: usize) -> Self {
        Self { read_limits: AnswerLimits { max_bytes, ..READ }, ..self }
    }

    /// Lets calls share an HTTP/2 connection, for a caller that makes many at once.
    pub fn multiplexed(self) -> Self {
        Self { class: ConnectionClass::Shared, ..self }
    }

    pub async fn start(
        &self,
        cluster: &WorkspacePath,
        request: &StartRequest,
        expected: Expected,
    ) -> Result<MigrationStatus, CallError> {
        let body = json!(request).to_string().into();
        self.call(Method::PUT, &format!("/v1/migrations/{cluster}"), expected, body, CHANGE).await
    }

    pub async fn finish(
        &self,
        cluster: &WorkspacePath,
        options: &EndOptions,
        FloorOptions { floor, exempt_groups, exempt_resources, keep_fence }: &FloorOptions,
        request: &FinishRequest,
    ) -> Result<MigrationStatus, CallError> {
        let mut target = format!("/v1/migrations/{cluster}/finish?{}", options.query());
        if let Some(floor) = floor {
            target += &format!("&floor={floor}&keepFence={keep_fence}");
            for (name, list) in [("exemptGroups", exempt_groups), ("exemptResources", exempt_resources)] {
                if !list.is_empty() {
                    target += &format!("&{name}={}", utf8_percent_encode(&list.join(","), NON_ALPHANUMERIC));
                }
            }
        }
        self.call(Method::POST, &target, options.if_match.into(), json!(request).to_string().into(), CHANGE)
            .await
    }

    pub async fn report_rewrite(
        &self,
        cluster: &WorkspacePath,
        request: &RewriteRequest,
    ) -> Result<MigrationStatus, CallError> {
        let target = format!("/v1/migrations/{cluster}/rewrite");
        self.call(Method::POST, &target, Expected::Anything, json!(request).to_string().into(), CHANGE).await
    }

    pub async fn confirm_watches(
        &self,
        cluster: &ClusterName,
        revision: u64,
    ) -> Result<ConfirmedWatches, CallError> {
        let target = format!("/v1/clusters/{cluster}/watches/confirm");
        let body = json!(ConfirmRequest { revision }).to_string().into();
        self.call(Method::POST, &target, Expected::Anything, body, READ).await
    }

    pub async fn abort(
        &self,
        cluster: &WorkspacePath,
        options: &EndOptions,
    ) -> Result<MigrationStatus, CallError> {
        let target = format!("/v1/migrations/{cluster}?{}", options.query());
        self.call(Method::DELETE, &target, options.if_match.into(), Bytes::new(), CHANGE).await
    }

    pub async fn migration(&self, cluster: &WorkspacePath) -> Result<MigrationStatus, CallError> {
        self.get(&format!("/v1/migrations/{cluster}")).await
    }

    pub async fn unknown_writes(&self, cluster: &ClusterName) -> Result<UnknownWrites, CallError> {
        self.get(&format!("/v1/clusters/{cluster}/unknown-writes")).await
    }

    pub async fn clients(&self, cluster: &WorkspacePath) -> Result<ClientList, CallError> {
        self.get(&format!("/v1/clusters/{cluster}/clients")).await
    }

    /// The clients, with the warnings for this `kind` of move, if it pauses the cluster for at most `max_pause`.
    pub async fn clients_in_a_move(
        &self,
        cluster: &WorkspacePath,
        kind: MoveKind,
        max_pause: Option<Duration>,
    ) -> Result<ClientList, CallError> {
        let kind = format!("{kind:?}").to_lowercase();
        let pause = max_pause.map(|pause| format!("&maxPause={}ms", pause.as_millis())).unwrap_or_default();
        self.get(&format!("/v1/clusters/{cluster}/clients?move={kind}{pause}")).await
    }

    pub async fn report(
        &self,
        cluster: &WorkspacePath,
        earlier: usize,
    ) -> Result<MigrationReport, CallError> {
        self.get(&format!("/v1/clusters/{cluster}/report?earlier={earlier}")).await
    }

    pub async fn report_by_id(
        &self,
        cluster: &WorkspacePath,
        id: &str,
    ) -> Result<MigrationReport, CallError> {
        self.get(&format!("/v1/clusters/{cluster}/report?id={}", utf8_percent_encode(id, NON_ALPHANUMERIC)))
            .await
    }

    /// All pages of the clusters that match, as one list.
    pub async fn clusters(&self, mut query: ClusterQuery) -> Result<ClusterList, CallError> {
        query.limit = Some(MAX_CLUSTERS_IN_PAGE);
        let mut items = Vec::new();
        loop {
            let target = format!("/v1/clusters?{}", serde_urlencoded::to_string(&query).unwrap_or_default());
            let mut page: ClusterList = self.get(&target).await?;
            items.append(&mut page.items);
            match &page.next {
                Some(next) if next.as_str() > query.after.as_str() => query.after = next.to_string(),
                _ => return Ok(ClusterList { total: items.len(), items, ..page }),
            }
        }
    }

    pub async fn history(&self, cluster: Option<&WorkspacePath>) -> Result<HistoryList, CallError> {
        self.get(&cluster.map_or("/v1/history".into(), |cluster| format!("/v1/clusters/{cluster}/history")))
            .await
    }

    pub async fn migrations(&self) -> Result<MigrationList, CallError> {
        self.get("/v1/migrations").await
    }

    pub async fn status(&self) -> Result<GateStatus, CallError> {
        self.get("/v1/status").await
    }

    pub async fn replicas(&self) -> Result<ReplicaList, CallError> {
        self.get("/v1/replicas").await
    }

    pub async fn remove_replica(&self, name: &str, force: bool) -> Result<ReplicaStatus, CallError> {
        self.delete(&format!("/v1/replicas/{name}?force={force}")).await
    }

    pub async fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T, CallError> {
        self.call(Method::GET, target, Expected::Anything, Bytes::new(), self.read_limits).await
    }

    pub async fn put<T: DeserializeOwned>(&self, target: &str, body: Bytes) -> Result<T, CallError> {
        self.call(Method::PUT, target, Expected::Anything, body, CHANGE).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, target: &str) -> Result<T, CallError> {
        self.call(Method::DELETE, target, Expected::Anything, Bytes::new(), CHANGE).await
    }

    /// Sends one request, and parses the JSON in its answer.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        expected: Expected,
        body: Bytes,
        limits: AnswerLimits,
    ) -> Result<T, CallError> {
        let url = self.pool.origin();
        let mut request = self
            .request(method, target, expected, body)
            .map_err(|cause| CallError::Misconfigured(format!("cannot call {url}: {cause:#}")))?;
        let exchange = async {
            let response =
                self.pool.send(&mut request, self.class).await.map_err(|error| self.explain(error))?;
            let code = response.status();
            let broke_off =
                |error| CallError::Unreachable(format!("the answer from {url} broke off: {error}"));
            Ok((code, read_body(response.into_body(), limits.max_bytes).await.map_err(broke_off)?))
        };
        let silent = |_| CallError::Unreachable(format!("{url} does not answer within {:?}", limits.timeout));
        let (code, answer) = tokio::time::timeout(limits.timeout, exchange).await.map_err(silent)??;
        let Advice { address, credential } = &self.advice;
        let no_admin_api = |_| {
            CallError::Misconfigured(format!(
                "{url} answers {code}, but not as shardgate's admin API does; {address}"
            ))
        };
        if code == StatusCode::OK {
            return serde_json::from_slice(&answer).map_err(no_admin_api);
        }
        let status: Box<Status> = serde_json::from_slice(&answer).map_err(no_admin_api)?;
        Err(match code {
            StatusCode::UNAUTHORIZED => CallError::Misconfigured(format!(
                "{url} answers {code} ({}), and so does not accept {credential}",
                status.message
            )),
            _ => CallError::Refused(status),
        })
    }

    fn request(
        &self,
        method: Method,
        target: &str,
        expected: Expected,
        body: Bytes,
    ) -> anyhow::Result<http::Request<Body>> {
        let mut request = http::Request::builder().method(method).uri(target);
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, authorization("Bearer", token.peek().expose())?);
        }
        request = match expected {
            Expected::Anything => request,
            Expected::NoMigration => request.header(IF_NONE_MATCH, "*"),
            Expected::Revision(revision) => request.header(IF_MATCH, format!("\"{revision}\"")),
        };
        Ok(request.body(body.into())?)
    }

    fn explain(&self, error: SendError) -> CallError {
        let problem = format!("the admin API at {} {error}", self.pool.origin());
        let address = self.advice.address;
        let (SendError::NotSent(cause) | SendError::Unanswered(cause)) = &error;
        // A failed rustls handshake arrives as an `InvalidData` I/O error.
        let is_tls =
            cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::InvalidData);
        match error {
            _ if is_tls => CallError::Misconfigured(format!("{problem}; {address}")),
            SendError::NotSent(_) => {
                CallError::Unreachable(format!("{problem}; is the gate running? If so, {address}"))
            }
            SendError::Unanswered(_) => CallError::Unreachable(format!(
                "{problem}; check the URL's scheme and port. Repeating the call is harmless"
            )),
        }
    }
}
