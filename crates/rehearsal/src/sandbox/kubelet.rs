//! The stand-in's kubelet API. Every container's log is empty, every `exec` succeeds, and nothing else is served.

use std::{convert::Infallible, path::Path, sync::Arc};

use bytes::Bytes;
use http::{
    HeaderName, HeaderValue, Request, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use transport::http::{
    Body, Response,
    tls::{self, KeyPair, ServerIdentity, ServerTls},
};
use wire::query;

use super::exec;
use crate::tunnel::Connection;

const BUFFER_BYTES: usize = 16 << 10;
const SPDY: HeaderValue = HeaderValue::from_static("SPDY/3.1");
const PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");

pub(super) struct Kubelet(Arc<ServerTls>);

impl Kubelet {
    /// Serves the API server's own certificate from `dir`. An API server does not verify a kubelet's by default.
    pub(super) fn new(dir: &Path) -> anyhow::Result<Self> {
        let pair = KeyPair::read(tls::read_certificates(&dir.join("server.crt"))?, &dir.join("server.key"))?;
        Ok(Self(Arc::new(ServerTls::new(ServerIdentity::new(pair, None)))))
    }

    /// A new connection, which is served until it is dropped.
    pub(super) fn connect(&self) -> Connection {
        let (client, server) = tokio::io::duplex(BUFFER_BYTES);
        let tls = self.0.clone();
        tokio::spawn(async move {
            let Ok(stream) = tls.accept(server, None).await else { return };
            let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(request))));
            let _ = auto::Builder::new(TokioExecutor::new())
                .serve_connection_with_upgrades(TokioIo::new(stream), service)
                .await;
        });
        Box::new(client)
    }
}

fn answer(request: Request<Incoming>) -> Response {
    let uri = request.uri();
    if uri.path().starts_with("/exec/") && request.headers().get(UPGRADE) == Some(&SPDY) {
        return accept_exec(request);
    }
    if !uri.path().starts_with("/containerLogs/") {
        let mut refusal = Response::new(Body::from("no container runs in a sandbox"));
        *refusal.status_mut() = StatusCode::NOT_IMPLEMENTED;
        return refusal;
    }
    // A log that is followed stays open. If it ended, its reader would ask again at once.
    Response::new(match query::value(uri.query().unwrap_or_default(), "follow") {
        Some(_) => Body::from_stream(futures_util::stream::pending::<Result<Bytes, Infallible>>()),
        None => Body::empty(),
    })
}

fn accept_exec(request: Request<Incoming>) -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    // The versions do not differ for a command that prints nothing, so the caller gets its first choice.
    let version = request.headers().get(PROTOCOL).map(|version| (PROTOCOL, version.clone()));
    response.headers_mut().extend([(CONNECTION, UPGRADE.into()), (UPGRADE, SPDY)].into_iter().chain(version));
    tokio::spawn(async move {
        let connection = hyper::upgrade::on(request).await.ok()?;
        exec::serve(TokioIo::new(connection)).await.ok()
    });
    response
}
