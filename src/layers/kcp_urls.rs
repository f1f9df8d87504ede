//! Keeps a kcp controller behind the gate of a rehearsal.
//!
//! Such a controller reads the URLs of virtual workspaces from objects, and calls them with its kubeconfig's CA and
//! credential, which only the gate accepts. So this layer puts the gate's address in place of the server's.

use std::{
    convert::Infallible,
    io,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};
use tower::{Layer, Service};

use crate::{
    http::{Answer, Body, Handler, Request, Response},
    kubernetes::Classified,
};

/// The resources whose status has such URLs. kcp serves them only as JSON, in which a response or an event is one line.
const RESOURCES: [&str; 4] = [
    "apiexportendpointslices.apis.kcp.io",
    "apiexports.apis.kcp.io",
    "cachedresourceendpointslices.cache.kcp.io",
    "workspacetypes.tenancy.kcp.io",
];
const MAX_LINE_BYTES: usize = 32 << 20;

/// Replaces the server's URL by the gate's. Neither has a path.
#[derive(Clone)]
pub(crate) struct KcpUrlsLayer {
    pub(crate) server: Arc<str>,
    pub(crate) gate: Arc<str>,
}

impl<S> Layer<S> for KcpUrlsLayer {
    type Service = KcpUrls<S>;

    fn layer(&self, inner: S) -> KcpUrls<S> {
        KcpUrls { inner, urls: self.clone() }
    }
}

/// The service of [`KcpUrlsLayer`].
#[derive(Clone)]
pub(crate) struct KcpUrls<S> {
    inner: S,
    urls: KcpUrlsLayer,
}

impl<S: Handler<Body = Body>> Service<Request> for KcpUrls<S> {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Answer>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let classified = request.extensions().get::<Arc<Classified>>();
        if !classified.is_some_and(|known| RESOURCES.contains(&known.info.qualified_resource().as_str())) {
            return Box::pin(self.inner.call(request));
        }
        request.headers_mut().remove(ACCEPT_ENCODING);
        let [from, to] = [&self.urls.server, &self.urls.gate].map(|url| format!("\"{url}/services/"));
        Box::pin(self.inner.call(request).map(|Ok(mut response)| {
            response.headers_mut().remove(CONTENT_LENGTH);
            Ok(response.map(|body| {
                let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
                let lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
                Body::from_stream(lines.map_ok(move |line| line.replace(&from, &to) + "\n"))
            }))
        }))
    }
}
