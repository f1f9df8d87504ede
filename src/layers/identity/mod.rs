//! The layer that learns who is calling, and makes the request say no more than that.
//!
//! The gate ends TLS, so the shard cannot see a client's certificate. A verified one goes on as
//! `X-Remote-*` headers. Tokens are the shard's to judge, and go on as they came.

mod certificate;

use std::{
    future::{Ready, ready},
    sync::Arc,
};

pub(crate) use certificate::{FrontProxy, Trust};
use certificate::{Standing, Verdict};
use futures_util::future::Either;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header::AUTHORIZATION};

use crate::{
    http::{Answer, Request, handler, reject},
    kubernetes::headers::{self, REMOTE_GROUP, REMOTE_USER},
    server::Peer,
    util::{
        secret::{Token, sha256},
        sync::Swap,
    },
};

/// What vouches for a request. Left in its extensions, and decides which connections may carry it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Caller {
    Anonymous,
    /// Its own `Authorization`, which the gate has not checked.
    Token,
    /// The gate, through the `X-Remote-*` headers that the request now has.
    Asserted,
    /// The credential of the gate's kubeconfig.
    Borrower,
}

/// How callers prove themselves to the gate.
pub(crate) enum Authentication {
    /// As to an API server.
    Relay(Trust),
    /// By this token alone, which buys the use of the gate's own credential.
    Lend(Token),
}

#[derive(Clone)]
pub(crate) struct Identity<S> {
    pub(crate) inner: S,
    pub(crate) authentication: Swap<Authentication>,
}

handler! {
    Identity<S>, Either<Ready<Answer>, S::Future>,

    fn call(&mut self, mut request: Request) -> Self::Future {
        let caller = match &**self.authentication.peek() {
            Authentication::Lend(token) => admit_borrower(token, request.headers_mut()),
            Authentication::Relay(trust) => {
                let peer = request.extensions().get::<Arc<Peer>>().cloned();
                let verdict = peer.as_deref().and_then(|peer| trust.judge_once(peer));
                relay(verdict, request.headers_mut())
            }
        };
        match caller {
            Ok(caller) => {
                request.extensions_mut().insert(caller);
                Either::Right(self.inner.call(request))
            }
            Err(cause) => Either::Left(ready(Ok(reject(request, StatusCode::UNAUTHORIZED, cause)))),
        }
    }
}

fn admit_borrower(token: &Token, request: &mut HeaderMap) -> Result<Caller, String> {
    if !headers::authorization(request).is_some_and(|offered| token.is_in(&offered)) {
        return Err(
            "this gate accepts only the token in the kubeconfig that it wrote; use that kubeconfig".into()
        );
    }
    headers::remove_authorization(request);
    headers::remove_where(request, headers::is_remote);
    Ok(Caller::Borrower)
}

/// Tries what the API server tries, in its order: front proxy, certificate, token.
fn relay(verdict: Option<&Verdict>, request: &mut HeaderMap) -> Result<Caller, String> {
    let standing = verdict.map(Verdict::now);
    let is_front_proxy = matches!(standing, Some(Ok(Standing { is_front_proxy: true, .. })));
    if is_front_proxy && request.get(REMOTE_USER).is_some_and(|user| !user.is_empty()) {
        return Ok(Caller::Asserted);
    }
    headers::remove_where(request, headers::is_remote);
    if let Some(Ok(Standing { user: Some(user), .. })) = standing {
        request.extend(user.clone());
        return Ok(Caller::Asserted);
    }
    match (headers::authorization(request), standing) {
        (Some(_), _) => Ok(Caller::Token),
        (None, Some(Err(cause))) => Err(format!("the client certificate is not accepted: {cause}")),
        (None, _) => Ok(Caller::Anonymous),
    }
}

impl Caller {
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
pub(crate) struct Credential(Vec<(HeaderName, HeaderValue)>);

/// Stands for a [`Credential`] in memory, without being one.
pub(crate) type Fingerprint = [u8; 32];

impl Credential {
    /// `request` has passed this layer.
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
        Credential::of(&lines.collect()).fingerprint()
    }

    #[test]
    fn a_fingerprint_follows_the_effective_user_and_nothing_else() {
        let (token, alice, bob) =
            (("authorization", "Bearer t"), ("impersonate-user", "alice"), ("impersonate-user", "bob"));
        assert_eq!(fingerprint(&[token, alice]), fingerprint(&[alice, ("accept", "*/*"), token]));
        assert_ne!(fingerprint(&[token]), fingerprint(&[("authorization", "Bearer u")]));
        assert_ne!(fingerprint(&[token]), fingerprint(&[token, alice]));
        assert_ne!(fingerprint(&[token, alice, bob]), fingerprint(&[token, bob, alice]));
    }
}
