//! A type for each kind of name, so that they cannot be mixed up. Each is validated once, when it is parsed.

use std::{borrow::Borrow, fmt, str::FromStr};

use aws_lc_rs::digest;
use compact_str::{CompactString, format_compact};
use serde::{Deserialize, Serialize};

/// Bounds what a caller can make the gate keep for each open stream.
const MAX_PATH_BYTES: usize = 1024;

#[derive(Debug, thiserror::Error)]
#[error("{given:?} is not a valid {what}: {rule}")]
pub struct InvalidName {
    given: String,
    what: &'static str,
    rule: &'static str,
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $rule:literal, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(CompactString);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = InvalidName;

            fn from_str(text: &str) -> Result<Self, InvalidName> {
                if $is_valid(text) {
                    return Ok(Self(text.into()));
                }
                Err(InvalidName { given: text.chars().take(100).collect(), what: $what, rule: $rule })
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(text: String) -> Result<Self, InvalidName> {
                text.parse()
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(
    /// The canonical name of a logical cluster, such as `2xj8f9k3`.
    ClusterName,
    "cluster name",
    "use up to 63 lower-case letters, digits and inner hyphens; a spelling with colons is a workspace path",
    is_cluster_name
);

name!(
    /// Any spelling of a cluster: its name, or segments joined by colons, such as `root:org:team`.
    WorkspacePath,
    "cluster name or workspace path",
    "use segments of up to 63 lower-case letters, digits and inner hyphens, joined by colons",
    is_workspace_path
);

name!(
    /// The name that the config gives a shard.
    ShardName,
    "shard name",
    "use up to 63 letters, digits, dots, hyphens and underscores",
    is_plain_name
);

name!(
    /// The name under which a fault is added.
    FaultName,
    "fault name",
    "use up to 63 letters, digits, dots, hyphens and underscores",
    is_plain_name
);

pub fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

fn is_workspace_path(text: &str) -> bool {
    text.len() <= MAX_PATH_BYTES && text.split(':').all(is_dns_label)
}

/// kcp's shard-local `system:…` clusters are names despite their colons.
fn is_cluster_name(text: &str) -> bool {
    is_dns_label(text) || (text.starts_with("system:") && is_workspace_path(text))
}

fn is_plain_name(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b))
}

impl ClusterName {
    /// The cluster that exists when a config for plain API servers declares none.
    pub const DEFAULT: Self = Self(CompactString::const_new("default"));

    pub fn is_shard_local(&self) -> bool {
        self.0.contains(':')
    }
}

impl From<ClusterName> for WorkspacePath {
    fn from(name: ClusterName) -> Self {
        Self(name.0)
    }
}

impl WorkspacePath {
    /// The cluster's name, if this spelling already is one.
    pub fn as_name(&self) -> Option<ClusterName> {
        (!self.0.contains(':') || self.0.starts_with("system:")).then(|| ClusterName(self.0.clone()))
    }

    /// Replaces a leading `user:<name>` by that user's home cluster, whose name kcp derives from a hash.
    pub fn with_home_resolved(&self) -> Self {
        let Some(rest) = self.0.strip_prefix("user:") else { return self.clone() };
        let (user, below) = rest.split_at(rest.find(':').unwrap_or(rest.len()));
        Self(format_compact!("{}{below}", home_cluster(user)))
    }
}

/// Base 36 of the first eight bytes of SHA-224, with one `0` for each leading zero byte.
fn home_cluster(user: &str) -> String {
    let hash = digest::digest(&digest::SHA224, user.as_bytes());
    let head = &hash.as_ref()[..8];
    let mut number = head.iter().fold(0u64, |number, &byte| number << 8 | u64::from(byte));
    let mut digits = Vec::new();
    while number > 0 {
        digits.extend(char::from_digit((number % 36) as u32, 36));
        number /= 36;
    }
    digits.extend(head.iter().take_while(|&&byte| byte == 0).map(|_| '0'));
    digits.iter().rev().collect()
}

/// A resourceVersion that names one point in one shard's history: neither empty nor `0`.
///
/// Versions are opaque, and those of two shards cannot be compared, so the type is not `Ord`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ResourceVersion(CompactString);

impl ResourceVersion {
    /// `None` for `""` and `"0"`, which any shard can serve.
    pub fn specific(text: &str) -> Option<Self> {
        (!text.is_empty() && text != "0").then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The version as a number, comparable only with versions of the same shard and resource.
    pub fn number(&self) -> Option<u64> {
        self.0.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_paths_follow_kcps_grammar() {
        let long = "a".repeat(64);
        for (text, is_path, is_name) in [
            ("root", true, true),
            ("2xj8f9k3", true, true),
            ("a-b", true, true),
            (&long[1..], true, true),
            ("system:admin", true, true),
            ("root:org:team", true, false),
            (&long, false, false),
            ("", false, false),
            ("*", false, false),
            ("Root", false, false),
            ("-a", false, false),
            ("a-", false, false),
            ("a.b", false, false),
            ("root:", false, false),
            ("a::b", false, false),
            ("a/b", false, false),
        ] {
            let path = text.parse::<WorkspacePath>();
            assert_eq!(path.is_ok(), is_path, "{text:?}");
            assert_eq!(text.parse::<ClusterName>().is_ok(), is_name, "{text:?}");
            assert_eq!(path.ok().and_then(|path| path.as_name()).is_some(), is_name, "{text:?}");
        }
    }

    #[test]
    fn home_paths_resolve_to_the_names_that_kcp_derives() {
        for (path, resolved) in [
            ("user:alice", "v1u4alow0iv9"),
            ("user:alice:ws", "v1u4alow0iv9:ws"),
            ("user:user172", "0f9mt7goyif7"), // its hash starts with a zero byte
            ("user", "user"),
            ("root:user:alice", "root:user:alice"),
        ] {
            assert_eq!(path.parse::<WorkspacePath>().unwrap().with_home_resolved().as_str(), resolved);
        }
    }
}
