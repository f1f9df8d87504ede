//! A client of the admin API, for the commands, the mover and the demo.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use http::{
    Method, StatusCode,
    header::{AUTHORIZATION, IF_MATCH, IF_NONE_MATCH},
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

use crate::{
    admin::report::{HistoryList, MigrationReport},
    admin::wire::{
        ClientList, Fault, FaultList, GateStatus, Migration, MigrationList, ReplicaList, ReplicaStatus,
        StartRequest,
    },
    config::AdminAccess,
    http::{
        Body,
        connect::Connector,
        read_body,
        tls::{self, Authorities, KeyPair},
    },
    kubernetes::{ClusterName, FaultName, Status, WorkspacePath},
    layers::fault::Spec,
    migration::UnknownWrites,
    upstream::{ConnectionClass, Pool, SendError},
    util::secret::Token,
};

const MAX_ANSWER_BYTES: usize = 256 << 20;
/// The timeout of a GET. Requests that change something have none, because giving up would not undo the change.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Why a call to the admin API failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    /// The gate answered with an error `Status`.
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    /// The gate did not answer. A retry may succeed if the gate is only restarting.
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

/// Who ends a migration, and on what terms.
#[derive(Default, clap::Args)]
pub(crate) struct EndOptions {
    /// The migration's owner [default: admin]
    #[arg(long)]
    pub(crate) owner: Option<String>,
    /// End it even if another owner holds it
    #[arg(long)]
    pub(crate) force: bool,
    /// Only if the migration's revision is this
    #[arg(long, value_name = "REVISION")]
    pub(crate) if_match: Option<u64>,
}

impl EndOptions {
    fn query(&self) -> String {
        let owner = utf8_percent_encode(self.owner.as_deref().unwrap_or_default(), NON_ALPHANUMERIC);
        format!("owner={owner}&force={}", self.force)
    }
}

/// The floor of a finish.
#[derive(Default, clap::Args)]
pub(crate) struct FloorOptions {
    /// Expire resourceVersions up to this one, for good. It must be at least the origin's last revision, and below every
    /// copied key's [default: use the fence]
    #[arg(long, value_name = "REVISION")]
    pub(crate) floor: Option<u64>,
    /// The group of an aggregated API, to which the floor does not apply; may be repeated
    #[arg(long = "exempt-group", value_name = "GROUP", value_delimiter = ',', requires = "floor")]
    pub(crate) exempt_groups: Vec<String>,
}

/// What a cluster's latest migration must be for a call to take effect.
#[derive(Clone, Copy)]
pub(crate) enum Expected {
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
pub(crate) struct Client {
    pool: Arc<Pool>,
    /// With its file. `None` if the client has only a certificate.
    token: Option<(Token, PathBuf)>,
}

impl Client {
    pub(crate) fn new(
        AdminAccess { url, token_file, certificate, client_pair }: AdminAccess,
    ) -> anyhow::Result<Self> {
        let origin = url.parse().context("bad admin URL")?;
        ensure!(
            client_pair.is_none() || url.starts_with("https://"),
            "a client certificate needs https, but the admin API is {url}; check --admin"
        );
        let pair = client_pair
            .map(|(cert_file, key_file)| KeyPair::read(tls::read_certificates(&cert_file)?, &key_file))
            .transpose()?;
        let tls =
            || tls::client_config(certificate.as_deref().map(Authorities::read).transpose()?, pair.clone());
        let token =
            token_file.map(|file| anyhow::Ok((Token::read(&file)?, file))).transpose().map_err(|cause| {
                anyhow!(
                    "{cause:#}; name the gate's admin token with --token-file, or its config with --config"
                )
            })?;
        Ok(Self { pool: Arc::new(Pool::new(Connector::new(origin, None, tls)?)), token })
    }

    pub(crate) async fn start(
        &self,
        cluster: &WorkspacePath,
        request: &StartRequest,
        expected: Expected,
    ) -> Result<Migration, CallError> {
        let body = serde_json::to_vec(request).map_err(anyhow::Error::from)?;
        self.call(Method::PUT, &format!("/v1/migrations/{cluster}"), expected, body).await
    }

    pub(crate) async fn finish(
        &self,
        cluster: &WorkspacePath,
        options: &EndOptions,
        FloorOptions { floor, exempt_groups }: &FloorOptions,
    ) -> Result<Migration, CallError> {
        let mut target = format!("/v1/migrations/{cluster}/finish?{}", options.query());
        if let Some(floor) = floor {
            let groups = exempt_groups.join(",");
            target +=
                &format!("&floor={floor}&exemptGroups={}", utf8_percent_encode(&groups, NON_ALPHANUMERIC));
        }
        self.call(Method::POST, &target, options.if_match.into(), Vec::new()).await
    }

    pub(crate) async fn abort(
        &self,
        cluster: &WorkspacePath,
        options: &EndOptions,
    ) -> Result<Migration, CallError> {
        let target = format!("/v1/migrations/{cluster}?{}", options.query());
        self.call(Method::DELETE, &target, options.if_match.into(), Vec::new()).await
    }

    pub(crate) async fn migration(&self, cluster: &WorkspacePath) -> Result<Migration, CallError> {
        self.get(&format!("/v1/migrations/{cluster}")).await
    }

    pub(crate) async fn unknown_writes(&self, cluster: &ClusterName) -> Result<UnknownWrites, CallError> {
        self.get(&format!("/v1/clusters/{cluster}/unknown-writes")).await
    }

    pub(crate) async fn clients(&self, cluster: &WorkspacePath) -> Result<ClientList, CallError> {
        self.get(&format!("/v1/clusters/{cluster}/clients")).await
    }

    pub(crate) async fn report(
        &self,
        cluster: &WorkspacePath,
        earlier: usize,
    ) -> Result<MigrationReport, CallError> {
        self.get(&format!("/v1/clusters/{cluster}/report?earlier={earlier}")).await
    }

    pub(crate) async fn history(&self, cluster: Option<&WorkspacePath>) -> Result<HistoryList, CallError> {
        self.get(&cluster.map_or("/v1/history".into(), |cluster| format!("/v1/clusters/{cluster}/history")))
            .await
    }

    pub(crate) async fn migrations(&self) -> Result<MigrationList, CallError> {
        self.get("/v1/migrations").await
    }

    pub(crate) async fn status(&self) -> Result<GateStatus, CallError> {
        self.get("/v1/status").await
    }

    pub(crate) async fn replicas(&self) -> Result<ReplicaList, CallError> {
        self.get("/v1/replicas").await
    }

    pub(crate) async fn remove_replica(&self, name: &str, force: bool) -> Result<ReplicaStatus, CallError> {
        self.call(
            Method::DELETE,
            &format!("/v1/replicas/{name}?force={force}"),
            Expected::Anything,
            Vec::new(),
        )
        .await
    }

    pub(crate) async fn add_fault(&self, name: &FaultName, spec: &Spec) -> Result<Fault, CallError> {
        let body = serde_json::to_vec(spec).map_err(anyhow::Error::from)?;
        self.call(Method::PUT, &format!("/v1/faults/{name}"), Expected::Anything, body).await
    }

    pub(crate) async fn faults(&self) -> Result<FaultList, CallError> {
        self.get("/v1/faults").await
    }

    pub(crate) async fn remove_fault(&self, name: &FaultName) -> Result<Fault, CallError> {
        self.call(Method::DELETE, &format!("/v1/faults/{name}"), Expected::Anything, Vec::new()).await
    }

    pub(crate) async fn clear_faults(&self) -> Result<FaultList, CallError> {
        self.call(Method::DELETE, "/v1/faults", Expected::Anything, Vec::new()).await
    }

    async fn get<T: DeserializeOwned>(&self, target: &str) -> Result<T, CallError> {
        let silent = |_| {
            CallError::Unreachable(format!("{} did not answer within {READ_TIMEOUT:?}", self.pool.origin()))
        };
        tokio::time::timeout(READ_TIMEOUT, self.call(Method::GET, target, Expected::Anything, Vec::new()))
            .await
            .map_err(silent)?
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        target: &str,
        expected: Expected,
        body: Vec<u8>,
    ) -> Result<T, CallError> {
        let url = self.pool.origin();
        let mut request = http::Request::builder().method(method).uri(target);
        if let Some((token, _)) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {}", token.expose()));
        }
        request = match expected {
            Expected::Anything => request,
            Expected::NoMigration => request.header(IF_NONE_MATCH, "*"),
            Expected::Revision(revision) => request.header(IF_MATCH, format!("\"{revision}\"")),
        };
        let mut request = request.body(Body::from(body)).map_err(anyhow::Error::from)?;
        let response = self.pool.send(&mut request, ConnectionClass::Exclusive).await.map_err(|error| {
            let fix = match error {
                SendError::NotSent(_) => {
                    "is the gate running? Name its admin API with --admin (and --ca-file), or --config"
                }
                SendError::Unanswered(_) => {
                    "check the URL's scheme and port; repeating the command is harmless"
                }
            };
            CallError::Unreachable(format!("the admin API at {url} {error}; {fix}"))
        })?;
        let code = response.status();
        let body = read_body(response.into_body(), MAX_ANSWER_BYTES).await;
        let body = body
            .map_err(|error| CallError::Unreachable(format!("the answer from {url} broke off: {error}")))?;
        let not_admin_api =
            |_| anyhow!("{url} answered {code}, but not as shardgate's admin API does; check --admin");
        match (code, &self.token) {
            (StatusCode::OK, _) => Ok(serde_json::from_slice(&body).map_err(not_admin_api)?),
            (StatusCode::UNAUTHORIZED, Some((_, file))) => {
                let file = file.display();
                Err(anyhow!("{url} does not accept the token in {file}; check --admin and --token-file")
                    .into())
            }
            (StatusCode::UNAUTHORIZED, None) => {
                let status: Status = serde_json::from_slice(&body).map_err(not_admin_api)?;
                Err(anyhow!(
                    "{url} answers: {}; check --cert-file against the gate's admin.clientCAFile",
                    status.message
                )
                .into())
            }
            _ => Err(CallError::Refused(serde_json::from_slice(&body).map_err(not_admin_api)?)),
        }
    }
}
