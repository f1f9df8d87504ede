//! What a client is called, in a way that holds no credential and outlasts the renewal of one.

use std::fmt;

use http::{HeaderMap, HeaderValue, header::USER_AGENT};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    kubernetes::{
        Subject,
        headers::{self, IMPERSONATE_USER, REMOTE_USER},
    },
    upstream::AuthMethod,
    util::{secret::Token, text::printable},
};

/// The most characters that are kept of a name or a User-Agent.
pub(super) const MAX_TEXT: usize = 200;
const MAX_PROGRAM: usize = 70;

/// A caller and its program. Its text is printable. It is part of the history's stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClientName {
    /// Null unless a certificate, a front proxy or a service account's token names the user.
    pub(crate) user: Option<String>,
    /// A keyed hash of the credential. It is the same on every replica, and after a JSON Web Token's renewal.
    pub(crate) credential: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) impersonates: Option<String>,
    /// Empty if the client sends none.
    pub(crate) user_agent: String,
}

impl ClientName {
    /// `request` must have passed the identity layer. The name is true once a shard has accepted the request.
    pub(super) fn of(auth: AuthMethod, request: &HeaderMap, key: &Token) -> Self {
        let text = |value: &HeaderValue| printable(value.as_bytes(), MAX_TEXT);
        let (user, credential) = match auth {
            AuthMethod::Anonymous => (Some("system:anonymous".into()), Vec::new()),
            AuthMethod::Kubeconfig => (Some("the kubeconfig's user".into()), Vec::new()),
            AuthMethod::Asserted => {
                let user = request.get(REMOTE_USER);
                (user.map(text), user.map(|user| user.as_bytes().to_vec()).unwrap_or_default())
            }
            AuthMethod::Token => {
                let token = headers::authorization(request)
                    .map(|value| value.as_bytes().to_vec())
                    .unwrap_or_default();
                match Subject::claimed_in(&token) {
                    // The user of any other issuer's token depends on the API server's flags.
                    Some(Subject { issuer, name, pod }) => (
                        name.starts_with("system:serviceaccount:")
                            .then(|| printable(name.as_bytes(), MAX_TEXT)),
                        [issuer, name, pod].join("\n").into_bytes(),
                    ),
                    None => (None, token),
                }
            }
        };
        Self {
            user,
            credential: key.short_hash(&credential),
            impersonates: request.get(IMPERSONATE_USER).map(text),
            user_agent: request.get(USER_AGENT).map(text).unwrap_or_default(),
        }
    }

    /// The user, or else the credential's hash, and whom it impersonates.
    pub(crate) fn caller(&self) -> String {
        let caller = self.user.clone().unwrap_or_else(|| format!("token {}", self.credential));
        self.impersonates.iter().fold(caller, |caller, other| format!("{caller} as {other}"))
    }

    /// The User-Agent up to its first space, such as `kubectl/v1.34.3`.
    pub(super) fn product(&self) -> &str {
        self.user_agent.split(' ').next().unwrap_or_default()
    }

    /// The User-Agent, short enough for a table. Of client-go's, the platform and the commit are left out.
    pub(crate) fn program(&self) -> String {
        match self.user_agent.split_once(") kubernetes/") {
            _ if self.user_agent.is_empty() => "no User-Agent".into(),
            None => self.user_agent.chars().take(MAX_PROGRAM).collect(),
            Some((_, commit_and_part)) => {
                let part = commit_and_part
                    .split_once('/')
                    .map(|(_, part)| part)
                    .filter(|part| Some(*part) != self.user.as_deref());
                Vec::from_iter([self.product()].into_iter().chain(part)).join(" ")
            }
        }
    }

    pub(crate) fn text_bytes(&self) -> usize {
        let optional = [&self.user, &self.impersonates].into_iter().flatten();
        optional.chain([&self.credential, &self.user_agent]).map(String::len).sum()
    }
}

impl fmt::Display for ClientName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.caller(), self.program())
    }
}
