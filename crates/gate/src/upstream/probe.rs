//! The gate's own questions to an API server: whom they are asked as, and whether the server is ready.

use std::time::Duration;

use http::{HeaderMap, HeaderValue, StatusCode, Uri, header::USER_AGENT};
use transport::{
    http::{OWN_USER_AGENT, Request, Response, discard},
    pool::SendError,
};
use wire::headers::REMOTE_USER;

use super::AuthMethod;

/// The user that the gate is when it presents `proxyClient` for a question of its own. It needs no role.
const OWN_USER: HeaderValue = HeaderValue::from_static("system:shardgate");

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("does not answer within {0:?}")]
    Silent(Duration),
    #[error("answers /readyz with {0}")]
    Unready(StatusCode),
    #[error("was not ready when it was last asked with a client's token")]
    WasUnready,
    #[error("refuses the kubeconfig's credential")]
    Refused,
    #[error(transparent)]
    Failed(#[from] SendError),
}

/// The credential of a question.
#[derive(Clone)]
pub(crate) struct Asker {
    pub(crate) auth: AuthMethod,
    pub(crate) headers: HeaderMap,
}

impl Asker {
    /// For a method that needs no header.
    pub(super) fn by(auth: AuthMethod) -> Self {
        Self { auth, headers: HeaderMap::new() }
    }

    pub(super) fn own_user() -> Self {
        Self { auth: AuthMethod::Asserted, headers: [(REMOTE_USER, OWN_USER)].into_iter().collect() }
    }

    /// Borrows the token of a client's request, without whom it impersonates.
    pub(super) fn with_token_of(request: &HeaderMap) -> Option<Self> {
        let token = wire::headers::authorization(request)?;
        Some(Self {
            auth: AuthMethod::Token,
            headers: [(http::header::AUTHORIZATION, token)].into_iter().collect(),
        })
    }

    pub(super) fn get(&self, target: Uri) -> Request {
        let mut request = Request::default();
        *request.uri_mut() = target;
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(USER_AGENT, OWN_USER_AGENT);
        request
    }
}

/// Returns the status code of `/readyz`. Only a 5xx is an error: a server that answers 401 or 403 is at least up.
pub(super) async fn ask<F: Future<Output = Result<Response, SendError>>>(
    asker: &Asker,
    send: impl FnOnce(Request) -> F,
    limit: Duration,
) -> Result<StatusCode, Problem> {
    let request = asker.get(Uri::from_static("/readyz"));
    let response = tokio::time::timeout(limit, send(request)).await.map_err(|_| Problem::Silent(limit))??;
    let code = response.status();
    // Read to its end, so that the next probe can use the same connection.
    discard(response.into_body());
    if code.is_server_error() { Err(Problem::Unready(code)) } else { Ok(code) }
}
