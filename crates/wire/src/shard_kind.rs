//! The two kinds of server that the gate forwards to.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// How a shard is told which cluster a request is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ShardKind {
    /// By the `/clusters/<x>` prefix.
    #[default]
    Kcp,
    /// Not at all: a plain API server is one cluster.
    Kubernetes,
}

impl fmt::Display for ShardKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kcp => "kcp",
            Self::Kubernetes => "kubernetes",
        })
    }
}
