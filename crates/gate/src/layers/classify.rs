//! The layer that parses a request's cluster, verb and resource once, for all the layers below it.

use std::{
    convert::Infallible,
    future::{Ready, ready},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::Either;
use http::StatusCode;
use pin_project_lite::pin_project;
use tower::{Layer, Service};
use transport::http::{Body, Request, Response};
use wire::{Address, BadAddress, Classified, headers};

use crate::{
    migration::Coordinator,
    respond::{Answer, Handler, reject},
};

/// Adds [`Classified`] to each request, and to its response for the layers above. A bad path gets 400.
#[derive(Clone)]
pub(crate) struct ClassifyLayer {
    /// Says whether a request without a `/clusters/` prefix is routed by the cluster claim in its token.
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
        match classify(&mut request, self.coordinator.routes_by_token()) {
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
    routes_by_token: bool,
) -> Result<Arc<Classified>, BadAddress> {
    let (address, info) =
        Address::parse(request.method(), request.uri(), request.headers(), routes_by_token)?;
    let classified = Arc::new(Classified { address, info });
    request.extensions_mut().insert(classified.clone());
    Ok(classified)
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
