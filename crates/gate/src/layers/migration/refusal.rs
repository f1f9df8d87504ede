//! Holds a request that the shard has refused because of a move: kcp has closed the cluster before the gate did, or an
//! aborted move's seal is still there.
//!
//! Both refuse before the shard has changed anything, so that request can safely be sent again.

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
const KCP_REFUSAL: &[u8] = b"logical cluster is being migrated\n";
/// A seal's 500 is shorter than this.
const MAX_SEAL_REFUSAL_BYTES: usize = 2048;
/// If the gate's state has not changed, the shard is asked again after a pause that doubles up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Forwards an admitted request, and holds it for up to `limit` if the shard refuses it. `inner` is ready.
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
    let mut pause = FIRST_PAUSE;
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
            || timeout(pause, held.wait(layer.admission.hold_ticket(cluster), &mut request)).await
                == Ok(false)
        {
            layer.count(&held.scope, Decision::Refused);
            return Ok(response);
        }
        pause = LONGEST_PAUSE.min(2 * pause);
        pass = match layer.admit_or_hold(&mut request, &mut slot, || ()).await {
            Ok(pass) => pass,
            Err(refusal) => return Ok(answer(request, refusal.0, refusal.1)),
        };
        inner.ready().await?;
    }
}

/// Whether kcp's own filter or a seal refused the request. Reads the body and puts it back.
async fn is_refusal(response: &mut Response) -> bool {
    let length = response.headers().get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    let is_it: fn(&[u8]) -> bool = match (response.status(), length) {
        (StatusCode::SERVICE_UNAVAILABLE, Some(length)) if length == KCP_REFUSAL.len() => {
            |body| body == KCP_REFUSAL
        }
        (StatusCode::INTERNAL_SERVER_ERROR, Some(..=MAX_SEAL_REFUSAL_BYTES)) => wire::seal::is_refusal,
        _ => return false,
    };
    let body = read_body(take(response.body_mut()), MAX_SEAL_REFUSAL_BYTES).await.unwrap_or_default();
    *response.body_mut() = body.clone().into();
    is_it(&body)
}
