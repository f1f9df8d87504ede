//! The continue token of a paged list, which holds the resourceVersion of the first page.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use compact_str::ToCompactString;
use serde::{Deserialize, Serialize};

use crate::{ResourceVersion, members::Members, token::BASE64_URL};

/// Where a later page is read from.
#[derive(Debug, PartialEq)]
pub enum Continuation {
    /// The latest state (`rv: -1`). A server offers such a token after the original has expired.
    Latest,
    /// The state at the first page's version.
    At(ResourceVersion),
}

impl Continuation {
    /// `None` if the token is not in the API server's format.
    pub fn decode(token: &str) -> Option<Self> {
        let json = String::from_utf8(BASE64_URL.decode(token).ok()?).ok()?;
        // Go matches keys case-insensitively. Refuse two `rv` keys, since the shard might read the other one.
        let mut versions =
            Members::of(&json)?.0.into_iter().filter(|(key, _)| key.eq_ignore_ascii_case(b"rv"));
        let (Some((_, version)), None) = (versions.next(), versions.next()) else { return None };
        match version.get().parse::<i64>().ok()? {
            -1 => Some(Self::Latest),
            version => ResourceVersion::specific(&version.to_compact_string()).map(Self::At),
        }
    }

    /// Rewrites a continue token to keep its position in the list, but to read the latest state.
    pub(super) fn at_latest(token: &str) -> Option<String> {
        #[derive(Deserialize, Serialize)]
        struct Token {
            v: String,
            rv: i64,
            start: String,
        }
        let token: Token = serde_json::from_slice(&BASE64_URL.decode(token).ok()?).ok()?;
        let latest = Token { rv: -1, start: token.start.trim_start_matches('/').into(), ..token };
        Some(BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(&latest).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_judged_by_the_version_inside() {
        for (json, expected) in [
            (
                r#"{"v":"meta.k8s.io/v1","rv":42,"start":"a\u0000"}"#,
                ResourceVersion::specific("42").map(Continuation::At),
            ),
            (r#"{"v":"meta.k8s.io/v1","rv":-1,"start":"a"}"#, Some(Continuation::Latest)),
            (r#"{"rv":-1,"rv":42}"#, None),
            (r#"{"rv":0}"#, None),
            (r#"{"rv":"42"}"#, None),
            ("{}", None),
        ] {
            assert_eq!(
                Continuation::decode(BASE64_URL.encode(json).trim_end_matches('=')),
                expected,
                "{json}"
            );
        }
        assert_eq!(Continuation::decode("not base64!"), None);
    }
}
