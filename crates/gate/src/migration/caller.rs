//! The identity of a request's sender, for the bypass and the fence.

use std::sync::Arc;

use http::{Extensions, HeaderMap};
use transport::secret::sha256;

use crate::upstream::{AuthMethod, CredentialHeaders, Fingerprint};

/// The authenticated user of a request, after any impersonation. Insert it into the request's extensions before the
/// request reaches the migration layer.
///
/// A request without a `Caller` never bypasses a closed cluster. The fence identifies it by `Authorization`.
#[derive(Clone, Debug)]
pub struct Caller(Arc<(String, Vec<String>)>);

impl Caller {
    /// The fence remembers versions separately for each `user`, and the bypass looks at `groups`.
    pub fn new(user: impl Into<String>, groups: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(Arc::new((user.into(), groups.into_iter().map(Into::into).collect())))
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &[u8]> {
        self.0.1.iter().map(String::as_bytes)
    }
}

/// The source of a request's identity.
pub(crate) enum Requester {
    /// A program that embeds the migration layer has supplied the user.
    Named(Caller),
    /// The request's credential headers identify the user.
    ByHeaders(AuthMethod),
}

impl Requester {
    pub(crate) fn of(request: &Extensions) -> Self {
        match request.get::<Caller>() {
            Some(caller) => Self::Named(caller.clone()),
            None => Self::ByHeaders(request.get().copied().unwrap_or(AuthMethod::Anonymous)),
        }
    }

    pub(super) fn fingerprint(&self, request: &HeaderMap) -> Fingerprint {
        match self {
            // No header's name begins with a colon, so no set of headers has this fingerprint.
            Self::Named(caller) => sha256(&[b":user:", caller.0.0.as_bytes()].concat()),
            Self::ByHeaders(_) => CredentialHeaders::of(request).fingerprint(),
        }
    }
}
