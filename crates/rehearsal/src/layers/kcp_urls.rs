//! Keeps a kcp controller behind the gate of a rehearsal.
//!
//! Such a controller reads the URLs of virtual workspaces from objects, and calls them with its kubeconfig's CA and
//! credential, which only the gate accepts. So this layer puts the gate's address in place of the server's.

use std::{io, sync::Arc};

use futures_util::TryStreamExt;
use gate::layers::extra::Next;
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};
use transport::http::{Body, Request, Response};
use wire::Classified;

/// The resources whose status has such URLs. kcp serves them only as JSON, one line per response or event.
const RESOURCES: [&str; 4] = [
    "apiexportendpointslices.apis.kcp.io",
    "apiexports.apis.kcp.io",
    "cachedresourceendpointslices.cache.kcp.io",
    "workspacetypes.tenancy.kcp.io",
];
const MAX_LINE_BYTES: usize = 32 << 20;

/// Replaces the URL `server` with `gate` in responses. Neither URL has a path.
pub(super) struct KcpUrlsLayer {
    pub(super) server: String,
    pub(super) gate: String,
}

impl KcpUrlsLayer {
    pub(super) async fn handle(self: Arc<Self>, mut request: Request, next: Next) -> Response {
        let classified = request.extensions().get::<Arc<Classified>>();
        if !classified.is_some_and(|known| RESOURCES.contains(&known.info.qualified_resource().as_str())) {
            return next.run(request).await;
        }
        request.headers_mut().remove(ACCEPT_ENCODING);
        let [from, to] = [&self.server, &self.gate].map(|url| format!("\"{url}/services/"));
        let mut response = next.run(request).await;
        response.headers_mut().remove(CONTENT_LENGTH);
        response.map(|body| {
            let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
            let lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
            Body::from_stream(lines.map_ok(move |line| line.replace(&from, &to) + "\n"))
        })
    }
}
