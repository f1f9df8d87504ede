//! Assembles the layers that every client's request passes.

use std::sync::Arc;

use config::Authentication;
use http::{
    HeaderName,
    header::{AUTHORIZATION, COOKIE, SEC_WEBSOCKET_PROTOCOL, SET_COOKIE},
};
use tower::ServiceBuilder;
use tower_http::{
    catch_panic::CatchPanicLayer,
    request_id::{PropagateRequestIdLayer, SetRequestIdLayer},
    sensitive_headers::{SetSensitiveRequestHeadersLayer, SetSensitiveResponseHeadersLayer},
};
use transport::{http::Body, sync::Swap};
use wire::headers::AUDIT_ID;

use crate::{
    layers::{
        audit_id::MakeAuditId,
        classify::ClassifyLayer,
        extra::ExtraLayers,
        fault::{Faults, InjectLayer},
        identity::IdentityLayer,
        migration::{MigrationGateLayer, ResponseBody},
        observe::{Metrics, ObserveLayer},
    },
    migration::Coordinator,
    respond::{Handler, panic_response},
};

/// A sensitive header is hidden from `Debug`, and stays out of the HPACK tables that callers share on a connection to a
/// shard. `Audit-ID` is no secret, and is marked only to keep it out of those tables.
const SENSITIVE_IN_REQUESTS: [HeaderName; 3] = [AUTHORIZATION, COOKIE, SEC_WEBSOCKET_PROTOCOL];
const SENSITIVE_IN_RESPONSES: [HeaderName; 2] = [SET_COOKIE, AUDIT_ID];

/// What the layers share with the rest of the gate.
pub(super) struct StackParts {
    pub(super) metrics: Arc<Metrics>,
    pub(super) authentication: Swap<Authentication>,
    pub(super) extra: ExtraLayers,
    pub(super) coordinator: Arc<Coordinator>,
    pub(super) migration: MigrationGateLayer,
    /// `None` unless faults are enabled.
    pub(super) faults: Option<Arc<Faults>>,
}

/// A request meets the layers from top to bottom, and then `forward`.
pub(super) fn stack(parts: StackParts, forward: impl Handler<Body = Body>) -> impl Handler {
    let StackParts { metrics, authentication, extra, coordinator, migration, faults } = parts;
    ServiceBuilder::new()
        .layer(SetRequestIdLayer::new(AUDIT_ID, MakeAuditId))
        .layer(SetSensitiveRequestHeadersLayer::new(SENSITIVE_IN_REQUESTS))
        .layer(SetSensitiveResponseHeadersLayer::new(SENSITIVE_IN_RESPONSES))
        .layer(PropagateRequestIdLayer::new(AUDIT_ID))
        .layer(ObserveLayer { metrics })
        .layer(CatchPanicLayer::custom(panic_response))
        .layer(ClassifyLayer { coordinator: coordinator.clone() })
        .layer(IdentityLayer { authentication, coordinator })
        .option_layer(extra.above_migration)
        .map_response(|response: http::Response<ResponseBody>| response.map(|body| body.0))
        .layer(migration)
        .option_layer(extra.above_faults)
        .option_layer(faults.map(|faults| InjectLayer { faults }))
        .option_layer(extra.above_forward)
        .service(forward)
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Mutex, time::Duration};

    use bytes::Bytes;
    use config::{Limits, ListenerConfig, MigrationSettings};
    use futures_util::{FutureExt, stream};
    use http_body_util::BodyExt;
    use hyper::client::conn::http2::{SendRequest, handshake};
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use tokio::{net::TcpStream, sync::mpsc};
    use tower::{ServiceExt, limit::ConcurrencyLimit, service_fn};
    use transport::http::{Request, Response};
    use wire::{ShardKind, Status};

    use super::*;
    use crate::{
        layers::extra::ExtraLayer,
        migration::{
            Admission, Setup, barrier,
            state::{Action, Command, StartOptions},
            store::OpenedStore,
        },
        server::{ConnectionLimiter, Listener, ListenerKind, Shutdown},
    };

    const PODS: &str = "http://gate/clusters/team/api/v1/pods";

    /// The parts of a stack that has every optional layer.
    fn parts() -> StackParts {
        let setup = Arc::new(Setup::new(MigrationSettings::default(), [].into(), None));
        let topology = crate::migration::state::example_topology(ShardKind::Kcp);
        let coordinator = Coordinator::start(topology, setup, OpenedStore::memory(), None).unwrap();
        let passing = || Some(ExtraLayer::new((), |_, request, next| next.run(request)));
        StackParts {
            metrics: Arc::default(),
            authentication: Authentication::Relay(Default::default()).into(),
            extra: ExtraLayers {
                above_migration: passing(),
                above_faults: passing(),
                above_forward: passing(),
            },
            migration: MigrationGateLayer::assemble(Admission::new(coordinator.clone()).into(), None, None),
            coordinator,
            faults: Some(Faults::new()),
        }
    }

    /// Serves `handler`, and opens one HTTP/2 connection to it.
    async fn connect(handler: impl Handler) -> SendRequest<Body> {
        let listener =
            Listener::bind(ListenerConfig { address: ([127, 0, 0, 1], 0).into(), tls: None }).unwrap();
        let socket = TcpStream::connect(listener.address).await.unwrap();
        listener.spawn(
            handler,
            ConnectionLimiter::new(ListenerKind::Clients, Limits::default(), Arc::default()),
            &Shutdown::default(),
        );
        let (sender, connection) = handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
        tokio::spawn(connection);
        sender
    }

    fn request(method: &str, query: &str) -> Request {
        http::Request::builder().method(method).uri(format!("{PODS}?{query}")).body(Body::empty()).unwrap()
    }

    #[tokio::test]
    async fn a_panic_is_a_500_that_harms_neither_other_streams_nor_a_drain() {
        let (events, receiver) = mpsc::channel::<Bytes>(1);
        let receiver = Arc::new(Mutex::new(Some(receiver)));
        let shard = service_fn(move |request: Request| {
            assert_ne!(request.uri().query(), Some("in-call"));
            let receiver = receiver.clone();
            async move {
                assert_ne!(request.uri().query(), Some("in-future"));
                let mut receiver = receiver.lock().unwrap().take().unwrap();
                let events = stream::poll_fn(move |cx| {
                    receiver.poll_recv(cx).map(|next| next.map(Ok::<_, Infallible>))
                });
                Ok(Response::new(Body::from_stream(events)))
            }
        });
        let parts = parts();
        let coordinator = parts.coordinator.clone();
        let mut client = connect(stack(parts, shard)).await;
        let mut watch = client.send_request(request("GET", "watch=1")).await.unwrap().into_body();

        for (method, query) in
            [("GET", "in-call"), ("GET", "in-future"), ("POST", "in-call"), ("POST", "in-future")]
        {
            let (parts, body) = client.send_request(request(method, query)).await.unwrap().into_parts();
            let status: Status = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
            assert_eq!(
                (parts.status.as_u16(), status.code, status.reason.as_str()),
                (500, 500, "InternalError")
            );
            assert!(parts.headers.contains_key(AUDIT_ID) && !parts.headers.contains_key("retry-after"));
            events.send(query.into()).await.unwrap();
            assert_eq!(watch.frame().await.unwrap().unwrap().into_data().unwrap(), query);
        }

        let counts = coordinator.traffic.live_totals();
        assert_eq!((counts.writes, counts.watches), (0, 1));
        let start = Command::by_admin("team".parse().unwrap(), Action::Start(StartOptions::default()));
        let started = coordinator.execute(start, "a test".into()).await.unwrap();
        barrier::drained(&coordinator, &started, Duration::from_secs(60)).await.unwrap();
    }

    /// `ConcurrencyLimit` panics if it is called without having been polled ready, and that would be a 500.
    #[tokio::test]
    async fn the_server_and_every_layer_wait_until_the_next_is_ready() {
        let shard = service_fn(|_| tokio::task::yield_now().map(|()| Ok(Response::default())));
        let client = connect(ConcurrencyLimit::new(stack(parts(), ConcurrencyLimit::new(shard, 1)), 3)).await;
        let sent = ["GET", "POST"]
            .repeat(10)
            .into_iter()
            .map(|method| client.clone().send_request(request(method, "")));
        let codes = futures_util::future::join_all(sent)
            .await
            .into_iter()
            .map(|answer| answer.unwrap().status().as_u16());
        assert_eq!(Vec::from_iter(codes), [200; 20]);
    }

    #[tokio::test]
    async fn credentials_do_not_show_when_a_request_is_printed() {
        let shard =
            service_fn(async |request: Request| Ok(Response::new(format!("{:?}", request.headers()).into())));
        let mut request = request("GET", "");
        for name in ["authorization", "cookie", "sec-websocket-protocol", "user-agent"] {
            request.headers_mut().insert(name, format!("value of {name}").parse().unwrap());
        }
        let response = stack(parts(), shard).oneshot(request).await.unwrap();
        let printed = transport::http::read_body(Body::new(response.into_body()), 4096).await.unwrap();
        let printed = std::str::from_utf8(&printed).unwrap();
        assert_eq!(
            (printed.matches("value of").count(), printed.contains("value of user-agent")),
            (1, true),
            "{printed}"
        );
    }
}
