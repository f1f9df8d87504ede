//! The bottom of the stack: sends a request to the shard that was chosen for it, and relays the answer.

pub(super) mod prefix;
mod tunnel;

use std::{
    convert::Infallible,
    mem::take,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tower::Service;
use transport::{
    http::{Request, Response},
    pool::{ConnectionClass, SendError},
};
pub use tunnel::Filters;
use wire::{Classified, Scope, ShardKind, Status, Verb, headers, status_response};

use super::migration::TunnelGuard;
use crate::{
    migration::Route,
    respond::{Answer, Decision, reject, reject_skipped_layer},
    server::ClientConnection,
    upstream::{AnswerTimeout, AuthMethod, Delivery, Load, Shard},
};

/// Sends each request to the shard of its [`Route`].
#[derive(Clone)]
pub(crate) struct Forward;

impl Service<Request> for Forward {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Answer>;

    /// Always ready, because the limits are per shard, and only the request says which shard it needs.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        Box::pin(async move { Ok(forward(&mut request).await) })
    }
}

/// Takes the request by reference, as the callees do, so that no future reserves space for a copy.
async fn forward(request: &mut Request) -> Response {
    let extensions = request.extensions_mut();
    let (Some(route), Some(auth), Some(classified)) = (
        extensions.remove::<Route>(),
        extensions.remove::<AuthMethod>(),
        extensions.remove::<Arc<Classified>>(),
    ) else {
        return reject_skipped_layer(take(request));
    };
    let shard = &route.shards[route.shard.0];
    let original = request.uri().path_and_query().cloned();
    let prefix_len = classified.address.prefix_len;
    let original = original.as_ref().map_or("", |target| target.as_str());
    let implied = route.cluster.as_ref().filter(|_| classified.address.scope == Scope::Unnamed);
    let target = match (&route.sent_on_from, &route.cluster) {
        (Some(from), Some(cluster)) => {
            if let Ok(from) = from.as_str().parse() {
                request.headers_mut().append(headers::SENT_ON_FROM, from);
            }
            prefix::by_name(original, prefix_len, cluster)
        }
        _ => prefix::adapt(original, prefix_len, shard.kind, implied),
    };
    if let Some(target) = target {
        match target.parse() {
            Ok(uri) => *request.uri_mut() = uri,
            Err(error) => {
                return reject(
                    take(request),
                    StatusCode::BAD_REQUEST,
                    format!("bad request target: {error}"),
                );
            }
        }
    }
    if let Some(ip) = request.extensions().get::<Arc<ClientConnection>>().map(|client| client.ip.clone()) {
        add_forwarded_for(request.headers_mut(), ip);
    }
    let tunnel = request.extensions_mut().remove::<TunnelGuard>().map(|guard| {
        (
            hyper::upgrade::on(&mut *request),
            request.extensions_mut().remove().unwrap_or_default(),
            guard.ticket,
        )
    });
    let verb = classified.info.verb;
    // A GET that opens a tunnel, or that is proxied to a Pod, may have side effects.
    let is_repeatable = !route.skips_answer_timeout && (tunnel.is_none() || verb == Verb::Watch);
    let is_of_object = !classified.info.name.is_empty() && classified.info.subresource.is_empty();
    let how = Delivery {
        auth,
        class: match verb {
            Verb::List => ConnectionClass::Lists,
            Verb::Get if is_repeatable && is_of_object && request.method() == Method::GET => {
                ConnectionClass::ShortRead
            }
            _ => ConnectionClass::Shared,
        },
        load: match verb {
            Verb::Watch => Load::Watch,
            _ if verb == Verb::List || tunnel.is_some() => Load::Heavy,
            _ => Load::Short,
        },
        is_repeatable,
    };
    let mut response = match shard.relay(request, how, route.skips_answer_timeout).await {
        Ok(response) => response,
        Err(error) => return failure(shard, &error),
    };
    match (response.status(), tunnel) {
        (StatusCode::SWITCHING_PROTOCOLS, Some((client_side, filters, ticket))) => {
            tokio::spawn(tunnel::run(client_side, hyper::upgrade::on(&mut response), filters, ticket));
        }
        (StatusCode::SWITCHING_PROTOCOLS, None) => {
            return failure(shard, &SendError::Unanswered("it switched protocols unasked".into()));
        }
        _ => headers::remove_hop_by_hop(response.headers_mut()),
    }
    if shard.kind == ShardKind::Kubernetes && prefix_len > 0 && response.status().is_redirection() {
        prefix::restore_in_redirect(
            response.headers_mut(),
            &original[..prefix_len],
            &shard.origins[0].base_path,
        );
    }
    // Reset the HTTP version, because the client's connection may use a different one from the shard's.
    *response.version_mut() = http::Version::default();
    response
}

/// Appends the client's address to `X-Forwarded-For`, for the shard's audit log. Earlier values are merged into one
/// header, because the shard reads only the first.
pub(super) fn add_forwarded_for(request: &mut HeaderMap, ip: HeaderValue) {
    let earlier: String =
        headers::items(request, &headers::FORWARDED_FOR).flat_map(|hop| [hop, ", "]).collect();
    if earlier.is_empty() {
        request.insert(headers::FORWARDED_FOR, ip);
    } else if let Ok(chain) = HeaderValue::try_from([earlier.as_bytes(), ip.as_bytes()].concat()) {
        request.insert(headers::FORWARDED_FOR, chain);
    }
}

/// The response when a shard fails. It has no `Retry-After`, because client-go would repeat a write that may have
/// happened.
fn failure(shard: &Shard, error: &SendError) -> Response {
    let code = match error {
        SendError::NotSent(_) => StatusCode::SERVICE_UNAVAILABLE,
        SendError::Unanswered(cause) if cause.is::<AnswerTimeout>() => StatusCode::GATEWAY_TIMEOUT,
        SendError::Unanswered(_) => StatusCode::BAD_GATEWAY,
    };
    Decision::Failed.mark(status_response(&Status::new(code, format!("shard \"{}\" {error}", shard.name))))
}
