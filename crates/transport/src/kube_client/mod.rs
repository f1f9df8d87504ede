//! The client for shardgate's own calls to an API server. Every call has a timeout, and fails with an `ApiError`.

mod remote;

use std::{fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, StatusCode};
use http_body_util::BodyExt;
pub use remote::Remote;
use serde::de::DeserializeOwned;
use wire::{event::Failure, watch::Encoding};

use crate::http::{Body, BoxError, read_body};

const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub struct ApiError {
    /// Which server failed to do what.
    summary: String,
    /// The HTTP status, if the server answered with an error.
    pub code: Option<u16>,
    /// The server's message, or why there was no answer.
    pub cause: Option<String>,
    advice: &'static str,
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)?;
        self.code
            .and_then(|code| StatusCode::from_u16(code).ok())
            .iter()
            .try_for_each(|code| write!(f, ": {code}"))?;
        self.cause.iter().try_for_each(|cause| write!(f, ": {cause}"))?;
        f.write_str(self.advice)
    }
}

impl ApiError {
    pub fn is_not_found(&self) -> bool {
        self.code == Some(404)
    }

    /// Whether a write lost a race: the object has changed or already exists (409), or is gone (404).
    pub fn is_conflict(&self) -> bool {
        matches!(self.code, Some(404 | 409))
    }

    /// Whether the server rejected the call, so that it had no effect and a retry would have none either.
    pub fn is_refusal(&self) -> bool {
        self.code.is_some_and(|code| (400..500).contains(&code) && code != 429)
    }
}

/// A client of one API server.
#[derive(Clone)]
pub struct ApiClient {
    /// For kube's typed calls, which go through [`Self::call`], and for watches.
    pub kube: kube::Client,
    /// What error messages call the server, such as `the store`.
    pub name: String,
    pub timeout: Duration,
    /// Maps an error's HTTP status to a suggested fix, which is appended to the message.
    pub advice: fn(Option<u16>) -> &'static str,
}

impl ApiClient {
    pub fn new(kube: kube::Client, name: impl Into<String>, timeout: Duration) -> Self {
        Self { kube, name: name.into(), timeout, advice: |_| "" }
    }

    /// Awaits one of kube's calls. `what` names the call in an error.
    pub async fn call<T>(
        &self,
        what: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let Ok(answer) = tokio::time::timeout(self.timeout, Box::pin(call)).await else {
            let summary =
                format!("{} did not answer within {:?}, when asked for {what}", self.name, self.timeout);
            return Err(ApiError { summary, code: None, cause: None, advice: (self.advice)(None) });
        };
        answer.map_err(|error| match error {
            kube::Error::Api(status) => self.error(what, Some(status.code), Some(&status.message)),
            other => self.error(what, None, Some(&describe(other).to_string())),
        })
    }

    /// Sends a request, and returns the body of its successful answer.
    pub async fn send(&self, request: http::request::Builder, body: Vec<u8>) -> Result<Bytes, ApiError> {
        let what = name_of(&request);
        let exchange = async {
            let response = self.kube.send(request.body(body.into()).map_err(kube::Error::HttpError)?).await?;
            let code = response.status();
            let body = read_body(Body::new(response.into_body()), MAX_ANSWER_BYTES).await;
            Ok((code, body.map_err(kube::Error::Service)?))
        };
        let (code, body) = self.call(&what, exchange).await?;
        if code.is_success() {
            return Ok(body);
        }
        // A proxy, and a failing `/readyz`, answer with plain text.
        let message = Failure::read(Encoding::Json, &body)
            .map_or_else(|| String::from_utf8_lossy(&body).into(), |failure| failure.message);
        Err(self.error(&what, Some(code.as_u16()), Some(message.trim()).filter(|text| !text.is_empty())))
    }

    /// Like `send`, and parses the answer as JSON.
    pub async fn request<T: DeserializeOwned>(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
    ) -> Result<T, ApiError> {
        let what = name_of(&request);
        // The parser's message is left out, because it can quote the answer, which may hold a Secret.
        serde_json::from_slice(&self.send(request, body).await?)
            .map_err(|_| self.error(&what, None, Some("its answer is not a Kubernetes API server's")))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.request(http::Request::get(path), Vec::new()).await
    }

    /// Like `get`, but `None` for a 404.
    pub async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, ApiError> {
        self.get(path)
            .await
            .map(Some)
            .or_else(|error| if error.is_not_found() { Ok(None) } else { Err(error) })
    }

    fn error(&self, what: &str, code: Option<u16>, cause: Option<&str>) -> ApiError {
        ApiError {
            summary: format!("{} did not serve {what}", self.name),
            code,
            cause: cause.map(|cause| wire::text::cause(cause.as_bytes())),
            advice: (self.advice)(code),
        }
    }
}

/// Names a request in errors: `/api/v1/pods` for a GET, and `POST /api/v1/pods` for a POST.
fn name_of(request: &http::request::Builder) -> String {
    let path = request.uri_ref().map_or("a malformed path", http::Uri::path);
    match request.method_ref().filter(|method| **method != Method::GET) {
        Some(method) => format!("{method} {path}"),
        None => path.into(),
    }
}

/// A kube client that sends through `remote`, and so uses this crate's pools and credentials.
pub fn client(remote: Remote) -> kube::Client {
    let remote = Arc::new(remote);
    let transport = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let remote = remote.clone();
        async move {
            let response = remote.send(request.map(Body::new)).await.map_err(|error| format!("{error:#}"))?;
            // Replace a body error's message, because kube mistakes some messages for a clean end of the stream.
            Ok::<_, BoxError>(
                response.map(|body| body.map_err(|_| std::io::Error::other("the stream broke"))),
            )
        }
    });
    kube::Client::new(transport, "")
}

/// Shortens kube's error. A server's message is put on one line of bounded length.
pub fn describe(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => {
            anyhow::anyhow!("{} {:.300}", status.code, status.message.replace(char::is_control, " "))
        }
        kube::Error::Service(cause) => anyhow::anyhow!("{cause}"),
        other => anyhow::anyhow!("{other}"),
    }
}
