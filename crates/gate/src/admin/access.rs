//! Who may call the admin API, and the log of what each caller has changed or been refused.

use std::{
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use config::AdminCertificates;
use tracing::{info, warn};
use transport::{secret::Token, sync::Swap, throttle::LogThrottle};
use wire::{Status, text::printable};

use crate::{layers::identity::verified_user, migration::Actor, server::ClientConnection};

/// How many refusals in a row are logged before the log is throttled to one every ten seconds.
const LOGGED_REFUSALS: NonZeroU32 = NonZeroU32::new(20).unwrap();
const MAX_LOGGED_TEXT: usize = 200;

/// The credentials that the admin API accepts. A reload can replace each of them.
#[derive(Clone)]
pub(crate) struct Credentials {
    pub(crate) token: Swap<Token>,
    pub(crate) read_token: Swap<Option<Token>>,
    pub(crate) certificates: Swap<AdminCertificates>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    /// A valid certificate that the config does not name.
    None,
    Viewer,
    Operator,
}

struct Caller {
    identity: String,
    role: Role,
}

impl Credentials {
    /// Identifies the caller by the credential with the higher role, or by the certificate if the roles are equal.
    fn authenticate(&self, request: &Request) -> Result<Caller, String> {
        let offered = request.headers().get(header::AUTHORIZATION);
        let by_token = offered.and_then(|offered| {
            // Check the read token first, so that it stays read-only even if the admin token is set to the same value.
            if (**self.read_token.peek()).as_ref().is_some_and(|token| token.is_in(offered)) {
                return Some(Caller { identity: "read-token".into(), role: Role::Viewer });
            }
            self.token
                .peek()
                .is_in(offered)
                .then(|| Caller { identity: "admin-token".into(), role: Role::Operator })
        });
        match (self.by_certificate(request), by_token) {
            (Some(Ok(user)), Some(token)) if token.role > user.role => Ok(token),
            (Some(Ok(caller)), _) | (_, Some(caller)) => Ok(caller),
            (Some(Err(cause)), None) => Err(format!("the client certificate is not accepted: {cause}")),
            (None, None) => Err("send the admin token as `Authorization: Bearer <token>`".into()),
        }
    }

    /// Verifies the chain on every call, so that removing a CA or a name also affects open connections.
    fn by_certificate(&self, request: &Request) -> Option<Result<Caller, String>> {
        let trust = self.certificates.get();
        let connection = request.extensions().get::<Arc<ClientConnection>>()?;
        let verified = verified_user(trust.authorities.as_ref()?, connection.certificates.split_first()?);
        Some(verified.map(|(user, groups)| {
            // A browser also presents its certificate for cross-site requests, which carry `Origin`.
            let is_browser = request.headers().contains_key(header::ORIGIN);
            let role = match (trust.operators.include(&user, &groups), trust.viewers.include(&user, &groups))
            {
                (true, _) if !is_browser => Role::Operator,
                (false, false) => Role::None,
                _ => Role::Viewer,
            };
            Caller { identity: format!("user:{}", printable(user.as_bytes(), MAX_LOGGED_TEXT)), role }
        }))
    }
}

pub(super) struct Access {
    credentials: Credentials,
    log_throttle: LogThrottle,
    /// Refusals since the last one that was logged.
    unlogged: AtomicU64,
}

impl Access {
    pub(super) fn new(credentials: Credentials) -> Arc<Self> {
        Arc::new(Self {
            credentials,
            log_throttle: LogThrottle::with_burst(LOGGED_REFUSALS),
            unlogged: AtomicU64::new(0),
        })
    }
}

/// Authorizes every path under `/v1` by HTTP method, so that a new route cannot be left open by mistake. Leaves an
/// [`Actor`] in the request's extensions.
pub(super) async fn authorize(
    State(access): State<Arc<Access>>,
    mut request: Request,
    next: Next,
) -> Response {
    let method = request.method().clone();
    let path = printable(request.uri().path().as_bytes(), MAX_LOGGED_TEXT);
    if !path.starts_with("/v1") {
        return next.run(request).await;
    }
    let is_between_replicas = path.starts_with("/v1/peer");
    let needed = if method.is_safe() && !is_between_replicas { Role::Viewer } else { Role::Operator };
    let connection = request.extensions().get::<Arc<ClientConnection>>();
    let from = connection.map(|connection| connection.address.to_string()).unwrap_or_default();
    let shown_method = printable(method.as_str().as_bytes(), MAX_LOGGED_TEXT);
    let (identity, code, reason) = match access.credentials.authenticate(&request) {
        Ok(Caller { identity, role }) if role >= needed => {
            request.extensions_mut().insert(Actor { identity: identity.clone(), from: from.clone() });
            // Log before the call, because the change may go ahead even if the caller hangs up.
            if !method.is_safe() && !is_between_replicas {
                info!(identity, from, method = shown_method, path, "admin call");
            }
            return next.run(request).await;
        }
        Ok(Caller { identity, role: Role::None }) => {
            let reason = format!(
                "{identity} is named in neither admin.operators nor admin.viewers, and nor is any of its groups"
            );
            (Some(identity), StatusCode::FORBIDDEN, reason)
        }
        Ok(Caller { identity, .. }) => {
            let reason = format!(
                "{identity} can only read; use the admin token, or an operator's certificate outside a browser"
            );
            (Some(identity), StatusCode::FORBIDDEN, reason)
        }
        Err(reason) => (None, StatusCode::UNAUTHORIZED, reason),
    };
    if access.log_throttle.is_due() {
        let unlogged = access.unlogged.swap(0, Relaxed);
        warn!(
            identity,
            from,
            method = shown_method,
            path,
            code = code.as_u16(),
            reason,
            unlogged,
            "admin call refused"
        );
    } else {
        access.unlogged.fetch_add(1, Relaxed);
    }
    let challenge = (code == StatusCode::UNAUTHORIZED)
        .then_some([(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))]);
    (challenge, Status::new(code, reason)).into_response()
}
