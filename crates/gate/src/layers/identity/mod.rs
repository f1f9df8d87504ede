//! The layer that identifies the caller, and removes the identity headers that the caller may not set.
//!
//! The gate terminates TLS, so the shard cannot see a client's certificate. A verified certificate is forwarded as
//! `X-Remote-*` headers. Tokens are forwarded unchanged, for the shard to verify. A cluster with CAs of its own accepts no
//! others, so a certificate is verified for the cluster that each request reaches.

mod certificate;

use std::{
    convert::Infallible,
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
};

pub(super) use certificate::CertificateExpiry;
pub(crate) use certificate::verified_user;
use certificate::{CertificateIdentity, CheckedCertificate};
use config::{Authentication, ClientTrust, Trust};
use futures_util::future::Either;
use http::{HeaderMap, StatusCode};
use tower::{Layer, Service};
use transport::{
    http::{Body, Request, Response},
    secret::Token,
    sync::Swap,
};
use wire::{
    Address, Classified, Scope, Verb,
    headers::{self, REMOTE_USER},
};

use crate::{
    migration::Coordinator,
    respond::{Answer, Handler, reject},
    server::ClientConnection,
    upstream::AuthMethod,
};

/// Adds an [`AuthMethod`] to each request. A bad certificate or token gets 401.
#[derive(Clone)]
pub(crate) struct IdentityLayer {
    pub(crate) authentication: Swap<Authentication>,
    pub(crate) coordinator: Arc<Coordinator>,
}

impl<S> Layer<S> for IdentityLayer {
    type Service = Identity<S>;

    fn layer(&self, inner: S) -> Identity<S> {
        Identity { inner, layer: self.clone().into() }
    }
}

#[derive(Clone)]
pub(crate) struct Identity<S> {
    inner: S,
    layer: Arc<IdentityLayer>,
}

impl<S: Handler<Body = Body>> Service<Request> for Identity<S> {
    type Response = Response;
    type Error = Infallible;
    type Future = Either<Ready<Answer>, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let auth = match &**self.layer.authentication.peek() {
            Authentication::GateToken(token) => check_gate_token(token, request.headers_mut()),
            Authentication::Relay(trust) => self.layer.identify(trust, &mut request),
        };
        match auth {
            Ok(auth) => {
                request.extensions_mut().insert(auth);
                Either::Right(self.inner.call(request))
            }
            Err(cause) => Either::Left(ready(Ok(reject(request, StatusCode::UNAUTHORIZED, cause)))),
        }
    }
}

impl IdentityLayer {
    fn identify(&self, trust: &Trust, request: &mut Request) -> Result<AuthMethod, String> {
        let client = request
            .extensions()
            .get::<Arc<ClientConnection>>()
            .filter(|client| !client.certificates.is_empty());
        let Some(client) = client.cloned() else { return relay(None, request.headers_mut()) };
        let checked =
            certificate::verify_once(self.tenant_trust(trust, request).unwrap_or(&trust.others), &client);
        let checked = checked.as_deref();
        let is_watch = request
            .extensions()
            .get::<Arc<Classified>>()
            .is_some_and(|classified| classified.info.verb == Verb::Watch);
        if let Some(expiry) = checked.filter(|_| is_watch).and_then(CheckedCertificate::expiry) {
            request.extensions_mut().insert(expiry);
        }
        relay(checked, request.headers_mut())
    }

    /// The CAs of the request's cluster, if that has its own. The request then keeps that cluster, even if its workspace
    /// path or the default cluster is given to another while the request is held.
    fn tenant_trust<'a>(&self, trust: &'a Trust, request: &mut Request) -> Option<&'a Arc<ClientTrust>> {
        if trust.by_cluster.is_empty() {
            return None;
        }
        let classified = request.extensions_mut().get_mut::<Arc<Classified>>()?;
        let cluster = self.coordinator.peek(|active| active.cluster_of(&classified.address.scope))?;
        let own = trust.by_cluster.get(&cluster)?;
        if classified.address.scope.as_str() != cluster.as_str() {
            let address = Address { scope: Scope::Cluster(cluster.into()), ..classified.address };
            *classified = Arc::new(Classified { address, info: classified.info.clone() });
        }
        Some(own)
    }
}

fn check_gate_token(token: &Token, request: &mut HeaderMap) -> Result<AuthMethod, String> {
    if !headers::authorization(request).is_some_and(|offered| token.is_in(&offered)) {
        return Err(
            "this gate accepts only the token in the kubeconfig that it wrote; use that kubeconfig".into()
        );
    }
    headers::remove_authorization(request);
    headers::remove_where(request, headers::is_remote);
    Ok(AuthMethod::Kubeconfig)
}

/// Tries the same methods as the API server, in the same order: front proxy, client certificate, token.
fn relay(checked: Option<&CheckedCertificate>, request: &mut HeaderMap) -> Result<AuthMethod, String> {
    let identity = checked.map(CheckedCertificate::now);
    let is_front_proxy = matches!(identity, Some(Ok(CertificateIdentity { is_front_proxy: true, .. })));
    if is_front_proxy && request.get(REMOTE_USER).is_some_and(|user| !user.is_empty()) {
        return Ok(AuthMethod::Asserted);
    }
    headers::remove_where(request, headers::is_remote);
    if let Some(Ok(CertificateIdentity { user: Some(user), .. })) = identity {
        request.extend(user.clone());
        return Ok(AuthMethod::Asserted);
    }
    match (headers::authorization(request), identity) {
        (Some(_), _) => Ok(AuthMethod::Token),
        (None, Some(Err(cause))) => Err(format!("the client certificate is not accepted: {cause}")),
        (None, _) => Ok(AuthMethod::Anonymous),
    }
}
