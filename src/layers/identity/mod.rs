//! The layer that learns who is calling, and makes the request say no more than that.
//!
//! The gate ends TLS, so the shard cannot see a client's certificate. A verified one goes on as
//! `X-Remote-*` headers. Tokens are the shard's to judge, and go on as they came.

mod certificate;

use std::{
    future::{Ready, ready},
    sync::Arc,
};

use certificate::{Standing, Verdict};
use futures_util::future::Either;
use http::{HeaderMap, StatusCode};

use crate::{
    config::Authentication,
    http::{Answer, Request, handler, reject},
    kubernetes::headers::{self, REMOTE_USER},
    server::Peer,
    upstream::Caller,
    util::{secret::Token, sync::Swap},
};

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
