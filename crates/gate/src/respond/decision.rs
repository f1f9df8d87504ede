//! What the gate did with a request, for the metrics and the log.

use transport::http::Response;

/// What the gate did with a request. A response without a `Decision` in its extensions was forwarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Decision {
    #[default]
    Forwarded,
    /// Forwarded to a closed cluster.
    Bypassed,
    /// Forwarded after waiting for its cluster to reopen.
    Held,
    /// 410 from a closed cluster, as a status or as an event.
    Expired,
    /// 410 from the fence, as a status or as an event.
    Fenced,
    /// 503 from a closed cluster.
    Refused,
    /// A bad request, an unknown cluster, a bad credential, or a limit of the gate.
    Rejected,
    /// The shard did not answer, or is sealed.
    Failed,
    /// A fault answered, or withheld the answer.
    Injected,
}

impl Decision {
    pub(crate) const ALL: [Self; 9] = [
        Self::Forwarded,
        Self::Bypassed,
        Self::Held,
        Self::Expired,
        Self::Fenced,
        Self::Refused,
        Self::Rejected,
        Self::Failed,
        Self::Injected,
    ];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::Bypassed => "bypassed",
            Self::Held => "held",
            Self::Expired => "expired",
            Self::Fenced => "fenced",
            Self::Refused => "refused",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
            Self::Injected => "injected",
        }
    }

    pub(crate) fn mark(self, mut response: Response) -> Response {
        response.extensions_mut().insert(self);
        response
    }
}
