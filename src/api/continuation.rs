//! The continue token of a paged list, which holds the resourceVersion of the first page.

use base64::Engine;
use compact_str::ToCompactString;
use serde::Deserialize;

use super::{ResourceVersion, token::BASE64_URL};

/// Where a later page is read from.
#[derive(Debug, PartialEq)]
pub(crate) enum Continuation {
    /// Now: a server offers this after a token has expired.
    Latest,
    At(ResourceVersion),
}

impl Continuation {
    /// `None` if it is not the API server's kind of token.
    pub(crate) fn decode(token: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Token {
            rv: i64,
        }
        match serde_json::from_slice::<Token>(&BASE64_URL.decode(token).ok()?).ok()?.rv {
            -1 => Some(Self::Latest),
            version => ResourceVersion::specific(&version.to_compact_string()).map(Self::At),
        }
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
