//! The layer that counts, times and logs each request.

mod counters;
mod metrics;

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

pub(crate) use counters::Metrics;
use http::{Method, Uri};
pub(crate) use metrics::{Gauges, ReplicaGauges};
use pin_project_lite::pin_project;
use tower::{Layer, Service};
use tracing::{Instrument, Level, debug, instrument::Instrumented};
use transport::http::Request;
use wire::Classified;

use super::audit_id;
use crate::respond::{Decision, Handler, code_of};

/// Counts and times each request up to its response's headers, and logs it at the debug level in its own span.
#[derive(Clone)]
pub(crate) struct ObserveLayer {
    pub(crate) metrics: Arc<Metrics>,
}

impl<S> Layer<S> for ObserveLayer {
    type Service = Observe<S>;

    fn layer(&self, inner: S) -> Observe<S> {
        Observe { inner, metrics: self.metrics.clone() }
    }
}

#[derive(Clone)]
pub(crate) struct Observe<S> {
    inner: S,
    metrics: Arc<Metrics>,
}

impl<S: Handler> Service<Request> for Observe<S> {
    type Response = S::Response;
    type Error = Infallible;
    type Future = Instrumented<ObserveFuture<S::Future>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let logged = tracing::enabled!(Level::DEBUG).then(|| {
            let audit_id = audit_id::of(&request).into();
            Box::new(Logged { method: request.method().clone(), uri: request.uri().clone(), audit_id })
        });
        let span = audit_id::span(&request);
        let started = Instant::now();
        let inner = span.in_scope(|| self.inner.call(request));
        ObserveFuture { inner, metrics: self.metrics.clone(), logged, started }.instrument(span)
    }
}

/// The request's fields for the log line. They are copied, because the inner service consumes the request.
struct Logged {
    method: Method,
    uri: Uri,
    audit_id: String,
}

pin_project! {
    pub(crate) struct ObserveFuture<F> {
        #[pin]
        inner: F,
        metrics: Arc<Metrics>,
        logged: Option<Box<Logged>>,
        started: Instant,
    }
}

impl<F: Future<Output = Result<http::Response<B>, Infallible>>, B> Future for ObserveFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let Ok(response) = ready!(this.inner.poll(cx));
        let classified = response.extensions().get::<Arc<Classified>>();
        let info = classified.map(|classified| &classified.info);
        let verb = info.map(|info| info.verb).unwrap_or_default();
        let decision = response.extensions().get::<Decision>().copied().unwrap_or_default();
        let code = code_of(&response);
        let latency = this.started.elapsed();
        this.metrics.record(verb, code, decision, latency);
        if let Some(Logged { method, uri, audit_id }) = this.logged.as_deref() {
            // The query is left out, because an exec's query holds the command line.
            debug!(
                %method,
                path = uri.path(),
                cluster = classified.map(|classified| classified.address.scope.as_str()),
                verb = verb.as_str(),
                group = info.map(|info| info.group.as_str()),
                resource = info.map(|info| info.resource.as_str()),
                subresource = info.map(|info| info.subresource.as_str()),
                namespace = info.map(|info| info.namespace.as_str()),
                name = info.map(|info| info.name.as_str()),
                code,
                decision = decision.as_str(),
                ?latency,
                audit_id,
                "request"
            );
        }
        Poll::Ready(Ok(response))
    }
}
