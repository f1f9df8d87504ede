//! A shard that does what a test tells it to.
//!
//! It echoes each request as JSON. A request with the header `Manual`, or under `/manual`, is handed to the test instead.
//! It answers a read of a LogicalCluster, and an impersonator's identity review, as kcp would, and has no seal.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rustls::server::WebPkiClientVerifier;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};
use tokio_rustls::TlsAcceptor;

use super::{
    gate::{Gate, config},
    http::{Client, Stream},
    pki::{PROXIES, SERVERS, provider},
    soon,
};

pub(crate) struct Mock {
    pub(crate) url: String,
    shared: Arc<Shared>,
    calls: tokio::sync::Mutex<mpsc::Receiver<Call>>,
}

struct Shared {
    name: &'static str,
    echoed: Mutex<Vec<Value>>,
    calls: mpsc::Sender<Call>,
    /// Cluster names by workspace path.
    workspaces: Mutex<HashMap<String, String>>,
    lookups: Mutex<Vec<String>>,
}

/// A request that waits for the test to answer it.
pub(crate) struct Call {
    pub(crate) request: Request<Incoming>,
    pub(crate) reply: oneshot::Sender<Response<Body>>,
}

/// The shard's end of a streaming response. Dropping it ends the response.
pub(crate) struct Feed(pub(crate) mpsc::Sender<Result<Bytes, axum::BoxError>>);

impl Feed {
    pub(crate) fn new() -> (Self, Body) {
        let (sender, mut receiver) = mpsc::channel(1);
        (Self(sender), Body::from_stream(futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx))))
    }

    pub(crate) async fn send(&self, bytes: impl Into<Bytes>) {
        soon("the gate to read", self.0.send(Ok(bytes.into()))).await.unwrap();
    }

    pub(crate) async fn released(&self) {
        soon("the gate to release the shard's stream", self.0.closed()).await;
    }
}

impl Call {
    pub(crate) fn answer(self, code: u16, body: impl ToString) {
        let response = Response::builder().status(code).header("content-type", "application/json");
        self.reply.send(response.body(body.to_string().into()).unwrap()).unwrap();
    }

    pub(crate) fn stream(self, headers: &[(&str, &str)]) -> Feed {
        let (feed, body) = Feed::new();
        let response = headers
            .iter()
            .fold(Response::builder(), |response, (name, value)| response.header(*name, *value));
        self.reply.send(response.body(body).unwrap()).unwrap();
        feed
    }

    pub(crate) async fn switch_protocols(self) -> TokioIo<hyper::upgrade::Upgraded> {
        let response = Response::builder().status(101).header("connection", "Upgrade");
        let mut response = response.header("upgrade", &self.request.headers()["upgrade"]);
        if let Some(key) = self.request.headers().get("sec-websocket-key") {
            response = response
                .header("sec-websocket-accept", tungstenite::handshake::derive_accept_key(key.as_bytes()));
        }
        self.reply.send(response.body(Body::empty()).unwrap()).unwrap();
        TokioIo::new(hyper::upgrade::on(self.request).await.unwrap())
    }
}

pub(crate) const JSON: &[(&str, &str)] = &[("content-type", "application/json")];

impl Mock {
    pub(crate) async fn start(name: &'static str) -> Self {
        Self::start_with(name, &["h2", "http/1.1"], 100).await
    }

    pub(crate) async fn start_with(name: &'static str, protocols: &[&str], max_streams: u32) -> Self {
        let verifier = WebPkiClientVerifier::builder_with_provider(PROXIES.roots(), provider())
            .allow_unauthenticated()
            .build()
            .unwrap();
        let (chain, key) = SERVERS.server().der();
        let mut tls = rustls::ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .unwrap();
        tls.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
        let acceptor = TlsAcceptor::from(Arc::new(tls));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (sender, calls) = mpsc::channel(1024);
        let (echoed, workspaces, lookups) = Default::default();
        let shared = Arc::new(Shared { name, echoed, calls: sender, workspaces, lookups });
        let mock = Self { url, shared: shared.clone(), calls: calls.into() };
        tokio::spawn(async move {
            while let Ok((tcp, peer)) = listener.accept().await {
                tcp.set_nodelay(true).unwrap();
                let (acceptor, shared) = (acceptor.clone(), shared.clone());
                tokio::spawn(async move {
                    let Ok(stream) = acceptor.accept(tcp).await else { return };
                    let certificate = stream.get_ref().1.peer_certificates().map(|chain| chain[0].to_vec());
                    let link = json!({"port": peer.port(), "certified": certificate.is_some(), "certificate": certificate});
                    let service = service_fn(move |request| shared.clone().handle(request, link.clone()));
                    let mut builder = auto::Builder::new(TokioExecutor::new());
                    builder.http1().max_headers(2000).max_buf_size(1 << 20);
                    builder.http2().max_concurrent_streams(max_streams).max_header_list_size(1 << 20);
                    // As on an API server, an unread body holds up no other.
                    builder
                        .http2()
                        .initial_stream_window_size(256 << 10)
                        .initial_connection_window_size(1 << 30);
                    if let Err(error) =
                        builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await
                    {
                        // Shown only beside a test that fails.
                        println!("the mock shard lost a connection: {error:?}");
                    }
                });
            }
        });
        mock
    }

    /// A gate before one mock kcp shard, and a caller with a token.
    pub(crate) async fn behind_gate() -> (Self, Gate, Client) {
        let mock = Self::start("a").await;
        let gate = Gate::start(&config("kcp", &[&mock.url])).await;
        let client = gate.client.token("opaque");
        (mock, gate, client)
    }

    pub(crate) fn echoed(&self) -> Vec<Value> {
        self.shared.echoed.lock().unwrap().clone()
    }

    pub(crate) fn name_workspace(&self, path: &str, cluster: &str) {
        self.shared.workspaces.lock().unwrap().insert(path.into(), cluster.into());
    }

    /// The lookups of workspace paths so far, each as `<path> <authorization>`.
    pub(crate) fn lookups(&self) -> Vec<String> {
        self.shared.lookups.lock().unwrap().clone()
    }

    pub(crate) async fn next_call(&self) -> Call {
        soon("a request at the shard", self.try_next_call()).await.unwrap()
    }

    /// Waits for as long as it takes.
    pub(crate) async fn try_next_call(&self) -> Option<Call> {
        self.calls.lock().await.recv().await
    }

    pub(crate) async fn calls_so_far(&self) -> Vec<Call> {
        let mut calls = self.calls.lock().await;
        std::iter::from_fn(|| calls.try_recv().ok()).collect()
    }

    /// Both ends of a streaming response.
    pub(crate) async fn open(
        &self,
        client: &Client,
        target: &str,
        headers: &[(&str, &str)],
    ) -> (Stream, Feed) {
        let client = client.header("manual", "1");
        tokio::join!(client.open(target), async { self.next_call().await.stream(headers) })
    }
}

impl Shared {
    fn as_kcp(&self, request: &Request<Incoming>) -> Option<Response<Body>> {
        let (path, header) = (request.uri().path(), |name| request.headers().get(name)?.to_str().ok());
        if path.ends_with("/selfsubjectreviews") {
            let review = json!({"status": {"userInfo": {"groups": [header("impersonate-group")?]}}});
            return Some(Response::new(review.to_string().into()));
        }
        let path = path
            .strip_prefix("/clusters/")?
            .strip_suffix("/apis/core.kcp.io/v1alpha1/logicalclusters/cluster")?;
        self.lookups.lock().unwrap().push(format!("{path} {}", header("authorization")?));
        let cluster = self.workspaces.lock().unwrap().get(path).cloned();
        let object = json!({"metadata": {"name": "cluster", "annotations": {"kcp.io/cluster": cluster}}});
        Response::builder()
            .status(if cluster.is_some() { 200 } else { 404 })
            .body(object.to_string().into())
            .ok()
    }

    async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
        link: Value,
    ) -> Result<Response<Body>, Infallible> {
        if request.headers().contains_key("manual") || request.uri().path().starts_with("/manual") {
            let (reply, replied) = oneshot::channel();
            let _ = self.calls.send(Call { request, reply }).await;
            return Ok(replied.await.unwrap_or_default());
        }
        if request.uri().path().ends_with("/shardgate-seal") {
            return Ok(Response::builder().status(403).body(Body::empty()).unwrap());
        }
        if let Some(response) = self.as_kcp(&request) {
            return Ok(response);
        }
        let (head, body) = request.into_parts();
        let lines = |name| head.headers.get_all(name).iter().map(|v| v.to_str().unwrap()).collect::<Vec<_>>();
        let headers: serde_json::Map<_, _> =
            head.headers.keys().map(|name| (name.to_string(), json!(lines(name)))).collect();
        let echo = json!({
            "shard": self.name,
            "link": link,
            "version": format!("{:?}", head.version),
            "method": head.method.as_str(),
            "target": head.uri.path_and_query().unwrap().as_str(),
            "headers": headers,
            "body": body.collect().await.map(|body| String::from_utf8_lossy(&body.to_bytes()).into_owned()).ok(),
        });
        self.echoed.lock().unwrap().push(echo.clone());
        Ok(Response::new(echo.to_string().into()))
    }
}
