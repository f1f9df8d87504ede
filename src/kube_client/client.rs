//! kube's client, over the gate's own connections.

use std::sync::Arc;

use anyhow::anyhow;
use http_body_util::BodyExt;

use super::Remote;
use crate::http::{Body, BoxError};

pub(crate) fn client(remote: Remote) -> kube::Client {
    let remote = Arc::new(remote);
    let transport = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let remote = remote.clone();
        async move {
            let response = remote.send(request.map(Body::new)).await.map_err(|error| format!("{error:#}"))?;
            // Replace a body error's text, because kube mistakes some texts for a clean end of the stream.
            Ok::<_, BoxError>(
                response.map(|body| body.map_err(|_| std::io::Error::other("the stream broke"))),
            )
        }
    });
    kube::Client::new(transport, "")
}

/// Shortens kube's error. A server's message is put on one line of bounded length.
pub(crate) fn describe(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => {
            anyhow!("{} {:.300}", status.code, status.message.replace(char::is_control, " "))
        }
        kube::Error::Service(cause) => anyhow!("{cause}"),
        other => anyhow!("{other}"),
    }
}
