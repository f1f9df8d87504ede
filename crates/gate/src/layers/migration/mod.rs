//! The migration layer: it answers, holds or forwards each request, as `migration::Admission` decides.
//!
//! `admit` runs admission, and `hold` keeps a request waiting. `pass` forwards a request, with `drain` for a write,
//! `stream` and `carried` for a watch, and `turn` for a paced request. `refusal` holds a request that the shard has refused.

mod admit;
mod carried;
mod drain;
pub mod embed;
mod hold;
#[cfg(test)]
mod model;
mod pass;
mod refusal;
mod stream;
mod turn;

use std::{
    any::Any,
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
pub(crate) use drain::Postponement;
use futures_util::{TryFutureExt, future::BoxFuture};
use hold::HoldQueue;
use http_body::{Frame, SizeHint};
use tokio_util::sync::DropGuard;
use tower::{Layer, Service, ServiceExt};
use transport::http::{Body, BoxError};

use crate::{
    activity::Activity,
    kcp::{DumpBarrier, Follower},
    migration::{Admission, traffic::Ticket},
    respond::{answer, take_ready},
};

/// Wraps services in [`MigrationGate`]. Its clones, and all the services that they wrap, share one set of migrations.
#[derive(Clone)]
pub struct MigrationGateLayer(Arc<LayerState>);

struct LayerState {
    admission: Arc<Admission>,
    dumps: DumpBarrier,
    /// `None` if the layer is embedded.
    activity: Option<Arc<Activity>>,
    hold_queue: HoldQueue,
    /// If the layer is embedded: stops the drain tasks when the layer is dropped, so that they release the state folder.
    _stop_drains: Option<DropGuard>,
}

impl MigrationGateLayer {
    /// The layer of a gate or, without `activity`, of a program that embeds it.
    pub(crate) fn assemble(
        admission: Arc<Admission>,
        follower: Option<Arc<Follower>>,
        activity: Option<Arc<Activity>>,
    ) -> Self {
        Self(Arc::new(LayerState {
            dumps: DumpBarrier::new(admission.coordinator.clone(), follower),
            _stop_drains: activity.is_none().then(|| admission.coordinator.stopped.clone().drop_guard()),
            admission,
            activity,
            hold_queue: HoldQueue::default(),
        }))
    }
}

impl fmt::Debug for MigrationGateLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MigrationGateLayer").finish_non_exhaustive()
    }
}

impl<S> Layer<S> for MigrationGateLayer {
    type Service = MigrationGate<S>;

    fn layer(&self, inner: S) -> MigrationGate<S> {
        MigrationGate { inner, layer: self.clone() }
    }
}

/// Keeps requests from a cluster that is being migrated, and passes all others to the inner service.
///
/// It is ready when the inner service is, and its errors are the inner service's. Its own refusals are responses.
#[derive(Clone, Debug)]
pub struct MigrationGate<S> {
    inner: S,
    layer: MigrationGateLayer,
}

impl<S, B, R> Service<http::Request<B>> for MigrationGate<S>
where
    S: Service<http::Request<B>, Response = http::Response<R>, Error: Send, Future: Send>
        + Clone
        + Send
        + 'static,
    B: http_body::Body + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<ResponseBody>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: http::Request<B>) -> Self::Future {
        let Self { mut inner, layer } = take_ready(self);
        Box::pin(async move {
            // A waiting request gives up what `poll_ready` has reserved. Otherwise held requests could take every
            // permit of a limit beneath this layer, and starve other clusters and the copy that they wait for.
            let mut has_waited = false;
            let give_up_readiness = || (inner, has_waited) = (inner.clone(), true);
            let pass = match layer.0.admit_or_hold(&mut request, &mut None, give_up_readiness).await {
                Ok(pass) => pass,
                Err(refusal) => return Ok(answer(request, refusal.0, refusal.1).map(ResponseBody)),
            };
            if has_waited {
                inner.ready().await?;
            }
            if let Some(limit) = pass.admitted.hold_if_refused {
                let forwarded = Box::pin(refusal::forward_or_hold(&layer.0, inner, request, (pass, limit)));
                return Ok(forwarded.await?.map(ResponseBody));
            }
            let call = move |request| inner.call(request).map_ok(|response| response.map(Body::new));
            Ok(pass::forward(request, pass, call).await?.map(ResponseBody))
        })
    }
}

/// The request's body if its type is axum's `Body`, which can wrap any other body. A body of another type cannot be
/// replaced, because the inner service expects that same type.
fn replaceable_body<B: 'static>(request: &mut http::Request<B>) -> Option<&mut Body> {
    (request.body_mut() as &mut dyn Any).downcast_mut()
}

/// In the extensions of a request that asks for an upgrade, such as an exec or a watch over WebSocket.
///
/// The bytes after a `101` do not pass through the layer, so it cannot end the tunnel. Whoever serves the tunnel takes
/// this guard from the request, and closes the tunnel when [`ended`](Self::ended) completes.
#[derive(Clone)]
pub struct TunnelGuard {
    pub(super) ticket: Arc<Ticket>,
}

impl TunnelGuard {
    /// Completes once the tunnel's cluster has closed or reopened. Await it in one task only, after the upgrade.
    pub async fn ended(self) {
        self.ticket.ending().await;
    }
}

impl fmt::Debug for TunnelGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TunnelGuard").finish_non_exhaustive()
    }
}

/// The body of a response from [`MigrationGate`].
#[derive(Debug, Default)]
pub struct ResponseBody(pub(crate) Body);

impl http_body::Body for ResponseBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.0).poll_frame(cx).map_err(axum::Error::into_inner)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
