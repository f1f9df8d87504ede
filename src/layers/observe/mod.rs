//! The layer that gives each request an `Audit-ID`, counts it, times it and logs it.

mod metrics;
mod tally;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use http::{HeaderValue, Method, Uri};
pub(crate) use metrics::{FollowerGauges, Gauges, ReplicaGauges};
use pin_project_lite::pin_project;
pub(crate) use tally::Metrics;
use tracing::{Level, debug};

use super::classify::{Classify, Labelled};
use crate::{
    http::{Answer, Decision, Request, code_of, handler},
    kubernetes::headers::AUDIT_ID,
};

#[derive(Clone)]
pub(crate) struct Observe<S> {
    pub(crate) inner: Classify<S>,
    pub(crate) metrics: Arc<Metrics>,
}

handler! {
    Observe<S>, Observed<S::Future>,

    fn call(&mut self, mut request: Request) -> Self::Future {
        // The shard adopts it, so one ID joins the gate's log to the shard's audit log.
        let audit_id = unindexed(request.headers_mut().entry(AUDIT_ID).or_insert_with(new_audit_id)).clone();
        let logged = tracing::enabled!(Level::DEBUG).then(|| Box::new((request.method().clone(), request.uri().clone())));
        let started = Instant::now();
        Observed { inner: self.inner.call(request), metrics: self.metrics.clone(), audit_id, logged, started }
    }
}

/// Keeps a value that never comes again out of HPACK's table, where it would push out those that do.
fn unindexed(value: &mut HeaderValue) -> &HeaderValue {
    value.set_sensitive(true);
    value
}

fn new_audit_id() -> HeaderValue {
    let id = uuid::Builder::from_random_bytes(fastrand::u128(..).to_be_bytes()).into_uuid();
    HeaderValue::from_str(id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()))
        .expect("a UUID is ASCII")
}

pin_project! {
    pub(crate) struct Observed<F> {
        #[pin]
        inner: Labelled<F>,
        metrics: Arc<Metrics>,
        audit_id: HeaderValue,
        logged: Option<Box<(Method, Uri)>>,
        started: Instant,
    }
}

impl<F: Future<Output = Answer>> Future for Observed<F> {
    type Output = Answer;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Answer> {
        let mut this = self.project();
        let Ok(mut response) = ready!(this.inner.as_mut().poll(cx));
        let classified = &this.inner.classified;
        let info = classified.as_ref().map(|classified| &classified.info);
        let verb = info.map(|info| info.verb).unwrap_or_default();
        let decision = response.extensions().get::<Decision>().copied().unwrap_or_default();
        let (code, latency) = (code_of(&response), this.started.elapsed());
        this.metrics.record(verb, code, decision, latency);
        if let Some((method, uri)) = this.logged.as_deref() {
            // Not the query: an exec's holds the command line.
            debug!(
                %method,
                path = uri.path(),
                cluster = classified.as_ref().map(|classified| classified.address.scope.as_str()),
                verb = verb.as_str(),
                group = info.map(|info| info.group.as_str()),
                resource = info.map(|info| info.resource.as_str()),
                subresource = info.map(|info| info.subresource.as_str()),
                namespace = info.map(|info| info.namespace.as_str()),
                name = info.map(|info| info.name.as_str()),
                code,
                decision = decision.as_str(),
                ?latency,
                audit_id = this.audit_id.to_str().unwrap_or_default(),
                "request"
            );
        }
        unindexed(response.headers_mut().entry(AUDIT_ID).or_insert_with(|| this.audit_id.clone()));
        Poll::Ready(Ok(response))
    }
}
