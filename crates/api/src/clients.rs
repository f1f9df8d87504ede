//! The JSON of a cluster's clients. A client's name contains no credential, and survives the renewal of a token.

use std::{collections::BTreeSet, fmt, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::ClusterName;

const MAX_PROGRAM: usize = 70;
/// The default of `shardgate move --max-pause`.
pub const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(5);

/// A caller and its program. All strings are printable. Also part of the history's stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClientName {
    /// Null unless a certificate, a front proxy or a service account's token names the user.
    pub user: Option<String>,
    /// A keyed hash of the credential, which is the same on every replica and after a JSON Web Token's renewal.
    pub credential: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub impersonates: Option<String>,
    /// Empty if the client sends none.
    pub user_agent: String,
}

impl ClientName {
    /// The user, or else the credential's hash, and whom it impersonates.
    pub fn caller(&self) -> String {
        let caller = self.user.clone().unwrap_or_else(|| format!("token {}", self.credential));
        self.impersonates.iter().fold(caller, |caller, other| format!("{caller} as {other}"))
    }

    /// The User-Agent up to its first space, such as `kubectl/v1.34.3`.
    pub fn product(&self) -> &str {
        self.user_agent.split(' ').next().unwrap_or_default()
    }

    /// The User-Agent, shortened for a table. A client-go User-Agent loses its platform and commit.
    pub fn program(&self) -> String {
        match self.user_agent.split_once(") kubernetes/") {
            _ if self.user_agent.is_empty() => "no User-Agent".into(),
            None => self.user_agent.chars().take(MAX_PROGRAM).collect(),
            Some((_, commit_and_part)) => {
                let part = commit_and_part
                    .split_once('/')
                    .map(|(_, part)| part)
                    .filter(|part| Some(*part) != self.user.as_deref());
                Vec::from_iter([self.product()].into_iter().chain(part)).join(" ")
            }
        }
    }

    pub fn text_bytes(&self) -> usize {
        let optional = [&self.user, &self.impersonates].into_iter().flatten();
        optional.chain([&self.credential, &self.user_agent]).map(String::len).sum()
    }
}

impl fmt::Display for ClientName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.caller(), self.program())
    }
}

/// The kind of move of which a list of clients warns.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum MoveKind {
    /// `shardgate move` between plain API servers, which carries watches
    Carry,
    /// `shardgate move --relist`
    Relist,
    /// A migration by hand or by kcp, which may have a long pause and no floor
    Other,
}

/// A client of a cluster, over all replicas.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClientSummary {
    #[serde(flatten)]
    pub name: ClientName,
    /// Some of the client's addresses: the first of `X-Forwarded-For`, or else the connection's.
    #[schema(value_type = Vec<String>)]
    pub addresses: Vec<IpAddr>,
    /// When a shard last answered the client.
    #[schema(value_type = String, format = DateTime)]
    pub last_seen: Timestamp,
    pub open_watches: usize,
    /// Successful writes since the gate first saw the client.
    pub writes: u64,
    /// The Leases that the client has renewed in the last minute, as `namespace/name`.
    pub leases: Vec<String>,
    /// What a move will or may do to the client.
    pub warnings: Vec<String>,
}

/// The clients that have used a cluster in the last hour, or are watching it.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClientList {
    #[schema(value_type = String)]
    pub cluster: ClusterName,
    pub items: Vec<ClientSummary>,
    /// Every Lease that was renewed through the gate in the last minute, as `namespace/name`.
    pub leases: BTreeSet<String>,
    /// The hosts by which clients whose tokens are bound to a Pod have called the gate.
    pub pod_hosts: BTreeSet<String>,
    /// Why the list may be incomplete.
    pub warnings: Vec<String>,
}
