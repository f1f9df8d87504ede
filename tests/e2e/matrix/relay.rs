//! Stands between the gate and a real API server, to do on demand what the server does only every
//! few minutes: end all watches in the ordinary way. It changes nothing else, and notes what passes.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
};

use axum::body::Body;
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade};
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncWriteExt, net::TcpListener, sync::Notify};

use crate::support::http::Client;

const WEBSOCKET_NORMAL_CLOSE: &[u8] = b"\x88\x02\x03\xe8";

pub(super) struct Relay {
    pub(super) url: String,
    server: Client,
    targets: Mutex<Vec<String>>,
    watches_end: Arc<Notify>,
    /// Makes each namespace's next resuming watch ask for a version that the server has forgotten.
    pub(super) expires_watches: AtomicBool,
}

/// What a client has asked of ConfigMaps.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Asked {
    /// Lists, and watches that begin with the whole state.
    pub(super) lists: usize,
    /// Watches from a version.
    pub(super) resumes: usize,
}

impl Relay {
    pub(super) async fn start(server_url: &str) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, server) =
            (format!("http://{}", listener.local_addr().unwrap()), Client::new(server_url).http1());
        let (targets, watches_end, expires_watches) = Default::default();
        let relay = Arc::new(Self { url, server, targets, watches_end, expires_watches });
        let serving = relay.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let relay = serving.clone();
                let service = service_fn(move |request| relay.clone().forward(request));
                tokio::spawn(
                    http1::Builder::new().serve_connection(TokioIo::new(socket), service).with_upgrades(),
                );
            }
        });
        relay
    }

    /// Ends every open watch cleanly. Call it only while the watches are idle, or it may cut an event in two.
    pub(super) fn end_watches(&self) {
        self.watches_end.notify_waiters();
    }

    pub(super) fn asked(&self, namespace: &str) -> Asked {
        let (targets, path) = (self.targets.lock().unwrap(), format!("/namespaces/{namespace}/configmaps"));
        let (resumes, lists): (Vec<_>, Vec<_>) =
            targets.iter().filter(|t| t.contains(&path)).partition(|t| resumes(t));
        Asked { lists: lists.len(), resumes: resumes.len() }
    }

    async fn forward(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, axum::BoxError> {
        let mut target = request.uri().to_string();
        if resumes(&target) && self.expires_watches.load(Ordering::Relaxed) {
            // The server uses the first of two `resourceVersion` parameters.
            let expired = target.replacen('?', "?resourceVersion=1&", 1);
            let prefix = &expired[..expired.find('&').unwrap()];
            if !self
                .targets
                .lock()
                .unwrap()
                .iter()
                .any(|earlier| earlier.starts_with(prefix) && resumes(earlier))
            {
                target = expired;
            }
        }
        let ended = self.watches_end.clone().notified_owned();
        let near = upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let mut server = self.server.clone();
        server.headers = head.headers;
        let mut response = server.begin(head.method.as_str(), &target, Body::new(body)).await?;
        self.targets.lock().unwrap().push(target.clone());
        if response.status() == 101 {
            let far = upgrade::on(&mut response);
            tokio::spawn(async move {
                let (mut near, mut far) =
                    (TokioIo::new(near.await.unwrap()), TokioIo::new(far.await.unwrap()));
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                    () = ended => drop(near.write_all(WEBSOCKET_NORMAL_CLOSE).await),
                }
            });
            return Ok(response.map(Body::new));
        }
        Ok(response.map(|body| match is_watch(&target) {
            true => Body::from_stream(body.into_data_stream().take_until(ended)),
            false => Body::new(body),
        }))
    }
}

fn is_watch(target: &str) -> bool {
    target.to_lowercase().contains("watch=true")
}

fn resumes(target: &str) -> bool {
    let has_version = target
        .split(['?', '&'])
        .filter_map(|pair| pair.strip_prefix("resourceVersion="))
        .any(|v| !["", "0"].contains(&v));
    is_watch(target) && has_version && !target.contains("sendInitialEvents=true")
}
