//! Derives a client's user, credential hash and User-Agent from a request's headers.

use api::ClientName;
use http::{
    HeaderMap, HeaderValue, Uri,
    header::{HOST, USER_AGENT},
};
use transport::secret::Token;
use wire::{
    TokenSubject,
    headers::{self, IMPERSONATE_USER, REMOTE_USER},
    text::printable,
};

use crate::upstream::AuthMethod;

/// The most characters that are kept of a name or a User-Agent.
pub(super) const MAX_TEXT: usize = 200;

/// `request` must have passed the identity layer. The name is only a claim until a shard has accepted the request.
pub(super) fn client_name(auth: AuthMethod, request: &HeaderMap, key: &Token) -> ClientName {
    let text = |value: &HeaderValue| printable(value.as_bytes(), MAX_TEXT);
    let (user, credential) = match auth {
        AuthMethod::Anonymous => (Some("system:anonymous".into()), Vec::new()),
        AuthMethod::Kubeconfig => (Some("the kubeconfig's user".into()), Vec::new()),
        AuthMethod::Asserted => {
            let user = request.get(REMOTE_USER);
            (user.map(text), user.map(|user| user.as_bytes().to_vec()).unwrap_or_default())
        }
        AuthMethod::Token => {
            let token =
                headers::authorization(request).map(|value| value.as_bytes().to_vec()).unwrap_or_default();
            match TokenSubject::claimed_in(&token) {
                // Only a service account's token names its user. For other tokens, that depends on API server flags.
                Some(TokenSubject { issuer, name, pod }) => (
                    name.starts_with("system:serviceaccount:").then(|| printable(name.as_bytes(), MAX_TEXT)),
                    [issuer, name, pod].join("\n").into_bytes(),
                ),
                None => (None, token),
            }
        }
    };
    ClientName {
        user,
        credential: key.short_hash(&credential),
        impersonates: request.get(IMPERSONATE_USER).map(text),
        user_agent: request.get(USER_AGENT).map(text).unwrap_or_default(),
    }
}

/// The host that a request names, without its port, if its token is bound to a Pod.
pub(super) fn pod_host(uri: &Uri, request: &HeaderMap) -> Option<String> {
    let token = headers::authorization(request)?;
    TokenSubject::claimed_in(token.as_bytes()).filter(|subject| !subject.pod.is_empty())?;
    let authority = uri.authority().cloned().or_else(|| request.get(HOST)?.as_bytes().try_into().ok())?;
    Some(printable(authority.host().trim_matches(['[', ']']).as_bytes(), MAX_TEXT))
}
