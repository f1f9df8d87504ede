//! The layer that parses a request's cluster, verb and resource once, for all the layers below it.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use config::Topology;
use futures_util::future::Either;
use http::StatusCode;
use pin_project_lite::pin_project;
use tower::{Layer, Service};
use transport::http::{Body, Request, Response};
use wire::{Address, BadAddress, Classified, ClusterName, Scope, headers, host};

use crate::{
    migration::Coordinator,
    respond::{Answer, Handler, reject},
    server::ClientConnection,
};

/// Adds [`Classified`] to each request, and to its response for the layers above. A bad path gets 400.
#[derive(Clone)]
pub(crate) struct ClassifyLayer {
    /// Says how a request without a `/clusters/` prefix is routed.
    pub(crate) coordinator: Arc<Coordinator>,
}

impl<S> Layer<S> for ClassifyLayer {
    type Service = Classify<S>;

    fn layer(&self, inner: S) -> Classify<S> {
        Classify { inner, coordinator: self.coordinator.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct Classify<S> {
    inner: S,
    coordinator: Arc<Coordinator>,
}

impl<S: Handler<Body = Body>> Service<Request> for Classify<S> {
    type Response = Response;
    type Error = Infallible;
    type Future = Either<Ready<Answer>, ClassifyFuture<S::Future>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        // Do this first, so that `Connection` cannot later strip a header on which a decision was based.
        headers::remove_hop_by_hop(request.headers_mut());
        match classify(&mut request, &self.coordinator) {
            Ok(classified) => Either::Right(ClassifyFuture {
                inner: self.inner.call(request),
                classified: Some(classified),
            }),
            Err(error) => Either::Left(ready(Ok(reject(request, StatusCode::BAD_REQUEST, error)))),
        }
    }
}

/// Parses the request, and also puts the result in the request's extensions.
pub(super) fn classify<B>(
    request: &mut http::Request<B>,
    coordinator: &Coordinator,
) -> Result<Arc<Classified>, BadAddress> {
    let (tenant, routes_by_token) =
        coordinator.peek(|active| (tenant_of(request, &active.topology), active.topology.routes_by_token()));
    let (mut address, info) = Address::parse(
        request.method(),
        request.uri(),
        request.headers(),
        routes_by_token && tenant.is_none(),
    )?;
    if let Some(tenant) = tenant.filter(|_| address.scope == Scope::Unnamed) {
        address.scope = Scope::Cluster(tenant.into());
    }
    let classified = Arc::new(Classified { address, info });
    request.extensions_mut().insert(classified.clone());
    Ok(classified)
}

/// The cluster whose own address the client has connected to. Or else the one whose host is in the request, or in the
/// handshake, as with a kubeconfig that has an IP address and `tls-server-name`.
fn tenant_of<B>(request: &http::Request<B>, topology: &Topology) -> Option<ClusterName> {
    let client = request.extensions().get::<Arc<ClientConnection>>()?;
    if client.cluster.is_some() || topology.hosts.is_empty() {
        return client.cluster.as_deref().cloned();
    }
    let hosts = [
        host::of_request(request.uri(), request.headers()),
        client.server_name.as_deref().map(host::normalized),
    ];
    hosts.into_iter().flatten().find_map(|host| topology.hosts.get(&*host)).cloned()
}

pin_project! {
    pub(crate) struct ClassifyFuture<F> {
        #[pin]
        inner: F,
        classified: Option<Arc<Classified>>,
    }
}

impl<F: Future<Output = Answer>> Future for ClassifyFuture<F> {
    type Output = Answer;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        let this = self.project();
        this.inner.poll(cx).map_ok(|mut response| {
            if let Some(classified) = this.classified.take() {
                response.extensions_mut().insert(classified);
            }
            response
        })
    }
}
