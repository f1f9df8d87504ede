//! How a request is authenticated, which decides the connections that may carry it to a shard.

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use transport::secret::sha256;
use wire::headers::{self, REMOTE_GROUP};

/// How a request is authenticated. The identity layer leaves this in the request's extensions.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(crate) enum AuthMethod {
    Anonymous,
    /// By the request's own `Authorization` header, which the gate has not checked.
    Token,
    /// By the gate, which has verified the caller and named it in the `X-Remote-*` headers.
    Asserted,
    /// By the credential of the gate's kubeconfig.
    Kubeconfig,
}

impl AuthMethod {
    /// The effective user's groups, if the gate knows them without asking a shard.
    pub(crate) fn known_groups(self, request: &HeaderMap) -> Option<Vec<&[u8]>> {
        match self {
            Self::Anonymous => Some(Vec::new()),
            Self::Asserted if !request.keys().any(headers::is_impersonation) => {
                let groups = request.get_all(REMOTE_GROUP).into_iter().map(HeaderValue::as_bytes);
                Some(groups.chain([b"system:authenticated".as_slice()]).collect())
            }
            _ => None,
        }
    }
}

/// The headers that make up a caller's effective user: its credential, and whom it impersonates.
pub(crate) struct CredentialHeaders(Vec<(HeaderName, HeaderValue)>);

/// A hash of [`CredentialHeaders`], to identify a caller without keeping its credential in memory.
pub(crate) type Fingerprint = [u8; 32];

impl CredentialHeaders {
    /// `request` must have passed the identity layer, which drops the headers that a caller may not set.
    pub(crate) fn of(request: &HeaderMap) -> Self {
        let named =
            request.iter().filter(|(name, _)| headers::is_remote(name) || headers::is_impersonation(name));
        let mut lines: Vec<_> = named.map(|(name, value)| (name.clone(), value.clone())).collect();
        lines.extend(headers::authorization(request).map(|value| (AUTHORIZATION, value)));
        // Go sends headers in random order. The sort is stable, because the order of one header's lines matters.
        lines.sort_by(|(a, _), (b, _)| a.as_str().cmp(b.as_str()));
        Self(lines)
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        let lines =
            self.0.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"]);
        sha256(&lines.collect::<Vec<_>>().concat())
    }

    pub(crate) fn into_headers(self) -> HeaderMap {
        self.0.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint(lines: &[(&'static str, &'static str)]) -> Fingerprint {
        let lines = lines
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
        CredentialHeaders::of(&lines.collect()).fingerprint()
    }

    #[test]
    fn a_fingerprint_follows_the_effective_user_and_nothing_else() {
        let token = ("authorization", "Bearer t");
        let alice = ("impersonate-user", "alice");
        let bob = ("impersonate-user", "bob");
        assert_eq!(fingerprint(&[token, alice]), fingerprint(&[alice, ("accept", "*/*"), token]));
        assert_ne!(fingerprint(&[token]), fingerprint(&[("authorization", "Bearer u")]));
        assert_ne!(fingerprint(&[token]), fingerprint(&[token, alice]));
        assert_ne!(fingerprint(&[token, alice, bob]), fingerprint(&[token, bob, alice]));
    }
}
