//! The layer that reads what a request is, once, for all the layers below it.

use std::{
    future::{Ready, ready},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::Either;
use http::StatusCode;
use pin_project_lite::pin_project;

use crate::{
    http::{Answer, Request, handler, reject},
    kubernetes::{Address, Classified, headers},
    migration::Coordinator,
};

#[derive(Clone)]
pub(crate) struct Classify<S> {
    pub(crate) inner: S,
    /// Knows whether a token's claim can name the cluster.
    pub(crate) coordinator: Arc<Coordinator>,
}

handler! {
    Classify<S>, Labelled<S::Future>,

    fn call(&mut self, mut request: Request) -> Self::Future {
        // First, so that `Connection` cannot later strip a header on which a decision was based.
        headers::remove_hop_by_hop(request.headers_mut());
        match Address::parse(request.method(), request.uri(), request.headers(), self.coordinator.routes_by_token()) {
            Ok((address, info)) => {
                let classified = Arc::new(Classified { address, info });
                request.extensions_mut().insert(classified.clone());
                Labelled { inner: Either::Right(self.inner.call(request)), classified: Some(classified) }
            }
            Err(error) => {
                let refusal = reject(request, StatusCode::BAD_REQUEST, error);
                Labelled { inner: Either::Left(ready(Ok(refusal))), classified: None }
            }
        }
    }
}

pin_project! {
    /// Shows the classification to the layer above.
    pub(crate) struct Labelled<F> {
        #[pin]
        inner: Either<Ready<Answer>, F>,
        pub(crate) classified: Option<Arc<Classified>>,
    }
}

impl<F: Future<Output = Answer>> Future for Labelled<F> {
    type Output = Answer;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        self.project().inner.poll(cx)
    }
}
