//! Asks an API server whether it is ready.

use std::time::Duration;

use http::{StatusCode, Uri};
use transport::{
    http::{Request, Response, discard},
    pool::SendError,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("does not answer within {0:?}")]
    Silent(Duration),
    #[error("answers /readyz with {0}")]
    Unready(StatusCode),
    #[error("refuses the kubeconfig's credential")]
    Refused,
    #[error(transparent)]
    Failed(#[from] SendError),
}

/// Returns the status code of `/readyz`. Only a 5xx is an error: a server that answers 401 or 403 is at least up.
pub(super) async fn ask<F: Future<Output = Result<Response, SendError>>>(
    send: impl FnOnce(Request) -> F,
    limit: Duration,
) -> Result<StatusCode, Problem> {
    let mut request = Request::default();
    *request.uri_mut() = Uri::from_static("/readyz");
    let response = tokio::time::timeout(limit, send(request)).await.map_err(|_| Problem::Silent(limit))??;
    let code = response.status();
    // Read to its end, so that the next probe can use the same connection.
    discard(response.into_body());
    if code.is_server_error() { Err(Problem::Unready(code)) } else { Ok(code) }
}
