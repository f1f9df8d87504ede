//! An HTTP client that sends exactly what it is told to.

use std::sync::Arc;

use axum::{BoxError, body::Body};
use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName, Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;
use tungstenite::handshake::derive_accept_key;

use super::{
    pki::{Authority, Leaf, SERVERS, provider},
    soon,
};

pub(crate) const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

const WEBSOCKET_KEY: &str = "c2l4dGVlbiBieXRlcyAuLg==";

/// Fields 1 and 2 of a protobuf message, which is as far as Kubernetes' wrappers go.
#[derive(prost::Message)]
pub(crate) struct Pair {
    #[prost(bytes = "bytes", tag = "1")]
    pub(crate) first: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(crate) second: Bytes,
}

pub(crate) type Socket = Either<TlsStream<TcpStream>, TcpStream>;

/// A caller. Each request has a connection to itself, unless `sharing` is used.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) url: String,
    pub(crate) certificate: Option<Leaf>,
    pub(crate) headers: HeaderMap,
    http2: bool,
    /// The name to send in the handshake and to expect, with the CAs that the certificate must come from.
    server: Option<(String, Arc<rustls::RootCertStore>)>,
    shared: Option<conn::http2::SendRequest<Body>>,
}

impl Client {
    pub(crate) fn new(url: &str) -> Self {
        let http2 = url.starts_with("https");
        Self {
            url: url.into(),
            certificate: None,
            headers: HeaderMap::new(),
            http2,
            server: None,
            shared: None,
        }
    }

    /// The same caller at another server.
    pub(crate) fn at(&self, url: &str) -> Self {
        Self { url: url.into(), shared: None, ..self.clone() }
    }

    pub(crate) fn header(&self, name: &str, value: &str) -> Self {
        let mut next = self.clone();
        next.headers.append(
            name.parse::<HeaderName>().unwrap(),
            http::HeaderValue::from_bytes(value.as_bytes()).unwrap(),
        );
        next
    }

    pub(crate) fn token(&self, token: &str) -> Self {
        self.header("authorization", &format!("Bearer {token}"))
    }

    pub(crate) async fn merge_patch(&self, target: &str, patch: Value) -> Value {
        self.header("content-type", "application/merge-patch+json").send("PATCH", target, patch).await.ok()
    }

    pub(crate) fn certificate(&self, leaf: Leaf) -> Self {
        Self { certificate: Some(leaf), ..self.clone() }
    }

    /// Connects as with a kubeconfig's `tls-server-name` and `certificate-authority`.
    pub(crate) fn expecting(&self, name: &str, authority: &Authority) -> Self {
        Self { server: Some((name.into(), authority.roots())), ..self.clone() }
    }

    pub(crate) fn http1(&self) -> Self {
        Self { http2: false, ..self.clone() }
    }

    pub(crate) fn upgrading(&self, protocol: &str) -> Self {
        self.http1().header("connection", "Upgrade").header("upgrade", protocol)
    }

    pub(crate) fn websocket(&self) -> Self {
        let client = self.upgrading("websocket").header("origin", "http://localhost");
        client.header("sec-websocket-version", "13").header("sec-websocket-key", WEBSOCKET_KEY)
    }

    /// A caller whose requests share one HTTP/2 connection.
    pub(crate) async fn sharing(&self) -> Self {
        self.try_sharing().await.unwrap()
    }

    pub(crate) async fn try_sharing(&self) -> Result<Self, BoxError> {
        let mut builder = conn::http2::Builder::new(TokioExecutor::new());
        builder
            .initial_stream_window_size(64 << 10)
            .initial_connection_window_size(1 << 30)
            .max_header_list_size(1 << 20);
        let (sender, connection) = builder.handshake(TokioIo::new(self.connect().await?)).await?;
        tokio::spawn(connection);
        Ok(Self { shared: Some(sender), ..self.clone() })
    }

    pub(crate) async fn connect(&self) -> std::io::Result<Socket> {
        let (scheme, address) = self.url.split_once("://").unwrap();
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        if scheme == "http" {
            return Ok(Either::Right(tcp));
        }
        let (name, roots) = self.server.clone().unwrap_or_else(|| ("127.0.0.1".into(), SERVERS.roots()));
        let builder = rustls::ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots);
        let mut config = match self.certificate.as_ref().map(Leaf::der) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).unwrap(),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![if self.http2 { "h2" } else { "http/1.1" }.into()];
        Ok(Either::Left(TlsConnector::from(Arc::new(config)).connect(name.try_into().unwrap(), tcp).await?))
    }

    /// Returns when the response's headers have come.
    pub(crate) async fn begin(
        &self,
        method: &str,
        target: &str,
        body: Body,
    ) -> Result<Response<Incoming>, BoxError> {
        let mut request = Request::builder().method(method).body(body).unwrap();
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().entry("content-type").or_insert("application/json".parse().unwrap());
        if self.http2 {
            let host = request.headers_mut().remove("host");
            let url = host.map_or(self.url.clone(), |host| format!("https://{}", host.to_str().unwrap()));
            *request.uri_mut() = format!("{url}{target}").parse().unwrap();
            let client = if self.shared.is_some() { self.clone() } else { self.try_sharing().await? };
            return Ok(soon(target, client.shared.unwrap().send_request(request)).await?);
        }
        *request.uri_mut() = target.parse().unwrap();
        request.headers_mut().entry("host").or_insert("localhost".parse().unwrap());
        let (mut sender, connection) = conn::http1::Builder::new()
            .max_headers(2000)
            .handshake(TokioIo::new(self.connect().await?))
            .await?;
        tokio::spawn(connection.with_upgrades());
        Ok(soon(target, sender.send_request(request)).await?)
    }

    pub(crate) async fn send(&self, method: &str, target: &str, body: impl ToString) -> Reply {
        Reply::read(self.begin(method, target, body.to_string().into()).await.unwrap()).await
    }

    /// `None` if the connection breaks.
    pub(crate) async fn try_send(&self, method: &str, target: &str, body: impl ToString) -> Option<Reply> {
        let (head, body) = self.begin(method, target, body.to_string().into()).await.ok()?.into_parts();
        Some(Reply {
            code: head.status.as_u16(),
            headers: head.headers,
            body: body.collect().await.ok()?.to_bytes(),
        })
    }

    pub(crate) async fn get(&self, target: &str) -> Reply {
        self.send("GET", target, "").await
    }

    /// Opens a response that streams.
    pub(crate) async fn open(&self, target: &str) -> Stream {
        self.try_open(target).await.unwrap_or_else(|code| panic!("{target}: {code:?}"))
    }

    /// The error is the status code, if one came.
    pub(crate) async fn try_open(&self, target: &str) -> Result<Stream, Option<u16>> {
        let (head, body) = self.begin("GET", target, Body::empty()).await.map_err(|_| None)?.into_parts();
        let stream = Stream { headers: head.headers, body, buffer: BytesMut::new() };
        if head.status == 200 { Ok(stream) } else { Err(Some(head.status.as_u16())) }
    }

    /// Opens a watch over WebSocket.
    pub(crate) async fn open_websocket(&self, target: &str) -> Messages {
        let response = self.websocket().begin("GET", target, Body::empty()).await.unwrap();
        assert_eq!(response.status(), 101, "{target}");
        assert_eq!(response.headers()["sec-websocket-accept"], derive_accept_key(WEBSOCKET_KEY.as_bytes()));
        Messages(TokioIo::new(hyper::upgrade::on(response).await.unwrap()))
    }

    pub(crate) async fn tunnel(&self, method: &str, target: &str) -> TokioIo<hyper::upgrade::Upgraded> {
        let response = self.begin(method, target, Body::empty()).await.unwrap();
        assert_eq!(response.status(), 101, "{:?}", Reply::read(response).await);
        TokioIo::new(hyper::upgrade::on(response).await.unwrap())
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) code: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Reply {
    pub(crate) async fn read(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let body = soon("a whole body", body.collect()).await.unwrap().to_bytes();
        Self { code: head.status.as_u16(), headers: head.headers, body }
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The body, given that the request succeeded.
    #[track_caller]
    pub(crate) fn ok(&self) -> Value {
        assert!((200..300).contains(&self.code), "{self:?}");
        self.json()
    }

    /// The message, given that this is a well-formed `Status` with this code.
    #[track_caller]
    pub(crate) fn failure(&self, code: u16) -> String {
        assert_eq!(self.code, code, "{self:?}");
        assert_eq!(self.headers["content-type"], "application/json");
        let status = self.json();
        assert_eq!(
            (&status["kind"], &status["status"], &status["code"]),
            (&"Status".into(), &"Failure".into(), &code.into())
        );
        status["message"].as_str().unwrap().into()
    }
}

/// How a stream stopped.
#[derive(Debug, PartialEq)]
pub(crate) enum End {
    Clean,
    Cut,
}

pub(crate) struct Stream {
    pub(crate) headers: HeaderMap,
    body: Incoming,
    buffer: BytesMut,
}

impl Stream {
    async fn fill(&mut self) -> Result<(), End> {
        let frame =
            soon("more of a stream", self.body.frame()).await.ok_or(End::Clean)?.map_err(|_| End::Cut)?;
        self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
        Ok(())
    }

    pub(crate) async fn bytes(&mut self, count: usize) -> Result<Bytes, End> {
        while self.buffer.len() < count {
            self.fill().await?;
        }
        Ok(self.buffer.split_to(count).freeze())
    }

    /// Drops the next chunk, whenever that comes, and returns its size. `None` at the end.
    pub(crate) async fn skip(&mut self) -> Option<usize> {
        Some(self.body.frame().await?.ok()?.into_data().map_or(0, |chunk| chunk.len()))
    }

    /// The next event of a JSON watch.
    pub(crate) async fn event(&mut self) -> Result<Value, End> {
        loop {
            if let Some(newline) = memchr::memchr(b'\n', &self.buffer) {
                return Ok(serde_json::from_slice(&self.buffer.split_to(newline + 1)).unwrap());
            }
            self.fill().await?;
        }
    }

    /// The next event of a protobuf watch.
    pub(crate) async fn frame(&mut self) -> Result<Bytes, End> {
        let length = u32::from_be_bytes(self.bytes(4).await?.as_ref().try_into().unwrap());
        self.bytes(length as usize).await
    }

    /// Reads to the end, and returns what was left.
    pub(crate) async fn rest(mut self) -> (Bytes, End) {
        loop {
            if let Err(end) = self.fill().await {
                return (self.buffer.freeze(), end);
            }
        }
    }

    /// Asserts that a JSON watch sends one `ERROR` 410 and nothing more.
    pub(crate) async fn assert_expires(mut self) {
        let event = self.event().await.unwrap();
        let (kind, status) = (&event["type"], &event["object"]);
        assert_eq!(
            (kind, &status["code"], &status["reason"]),
            (&"ERROR".into(), &410.into(), &"Expired".into()),
            "{event}"
        );
        assert_eq!(self.rest().await, (Bytes::new(), End::Clean));
    }
}

/// The client's end of a WebSocket.
pub(crate) struct Messages(TokioIo<hyper::upgrade::Upgraded>);

impl Messages {
    /// The first byte of the next frame, and its payload of less than 64 KiB.
    pub(crate) async fn next(&mut self) -> (u8, Bytes) {
        self.try_next().await.unwrap()
    }

    /// Sends a masked close frame, and leaves the connection open.
    pub(crate) async fn close(&mut self) {
        self.0.write_all(&[0x88, 0x80, 0, 0, 0, 0]).await.unwrap();
    }

    /// `None` once the connection has ended.
    pub(crate) async fn try_next(&mut self) -> Option<(u8, Bytes)> {
        let first = soon("a frame", self.0.read_u8()).await.ok()?;
        let length = match self.0.read_u8().await.unwrap() {
            126 => self.0.read_u16().await.unwrap(),
            short => short.into(),
        };
        let mut payload = vec![0; length.into()];
        self.0.read_exact(&mut payload).await.unwrap();
        Some((first, payload.into()))
    }
}
