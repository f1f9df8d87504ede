//! The stand-in's kubelet API. Every container's log is empty, and nothing else is served.

use std::{convert::Infallible, path::Path, sync::Arc};

use bytes::Bytes;
use http::{Request, StatusCode};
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

use crate::tunnel::Connection;

const BUFFER_BYTES: usize = 16 << 10;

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
            let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(&request))));
            let _ = auto::Builder::new(TokioExecutor::new())
                .serve_connection(TokioIo::new(stream), service)
                .await;
        });
        Box::new(client)
    }
}

fn answer(request: &Request<Incoming>) -> Response {
    let uri = request.uri();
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
