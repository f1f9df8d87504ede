//! Holds a request that kcp has refused because it closed the cluster before the gate did.
//!
//! kcp's filter answers before the shard processes a request, so that request can safely be sent again.

use std::{any::Any, mem::take, time::Duration};

use bytes::Bytes;
use futures_util::TryFutureExt;
use http::{StatusCode, header::CONTENT_LENGTH};
use tokio::time::timeout;
use tower::{Service, ServiceExt};
use transport::{
    budget::Budget,
    http::{Body, BoxError, Response, read_body},
    pool::Replay,
};
use wire::Scope;

use super::{
    LayerState,
    pass::{self, Pass},
    replaceable_body,
};
use crate::respond::{Decision, answer};

/// The whole body of kcp's 503.
const REFUSAL: &[u8] = b"logical cluster is being migrated\n";
/// If the gate's state has not changed after this long, kcp is asked again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Forwards an admitted request, and holds it for up to `limit` if kcp refuses it. `inner` is ready.
pub(super) async fn forward_or_hold<S, B, R>(
    layer: &LayerState,
    mut inner: S,
    mut request: http::Request<B>,
    (mut pass, limit): (Pass, Duration),
) -> Result<Response, S::Error>
where
    S: Service<http::Request<B>, Response = http::Response<R>, Error: Send, Future: Send> + Send + 'static,
    B: http_body::Body + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let mut slot = None;
    loop {
        let budget = Budget::of(request.extensions()).clone();
        let replay = replaceable_body(&mut request).map(|body| {
            let replay = Replay::new(take(body), budget);
            *body = replay.rewind().unwrap_or_default();
            replay
        });
        let (head, body) = request.into_parts();
        let cluster = pass.admitted.route.cluster.clone();
        let call = |request| inner.call(request).map_ok(|response| response.map(Body::new));
        let mut response = pass::forward(http::Request::from_parts(head.clone(), body), pass, call).await?;
        if !is_refusal(&mut response).await {
            return Ok(response);
        }
        let body = replay
            .and_then(|replay| (Box::new(replay.rewind()?) as Box<dyn Any + Send>).downcast::<B>().ok());
        let (Some(body), Some(cluster)) = (body, cluster) else { return Ok(response) };
        let Some(held) =
            layer.hold(&mut slot, &Scope::Cluster(cluster.clone().into()), &head.extensions, limit)
        else {
            return Ok(response);
        };
        request = http::Request::from_parts(head, *body);
        if !held.buffer_body(&mut request).await
            || timeout(RETRY_INTERVAL, held.wait(layer.admission.hold_ticket(cluster), &mut request)).await
                == Ok(false)
        {
            layer.count(&held.scope, Decision::Refused);
            return Ok(response);
        }
        pass = match layer.admit_or_hold(&mut request, &mut slot, || ()).await {
            Ok(pass) => pass,
            Err(refusal) => return Ok(answer(request, refusal.0, refusal.1)),
        };
        inner.ready().await?;
    }
}

/// Whether kcp's own filter refused the request. Reads the body and puts it back.
async fn is_refusal(response: &mut Response) -> bool {
    let length = response.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    if response.status() != StatusCode::SERVICE_UNAVAILABLE || length != Some(REFUSAL.len()) {
        return false;
    }
    let body = read_body(take(response.body_mut()), REFUSAL.len()).await.unwrap_or_default();
    *response.body_mut() = body.clone().into();
    body == REFUSAL
}
