//! The failures of etcd that a caller deals with.

use anyhow::anyhow;
use tonic::{Code, Status};

use super::connection::{Address, MAX_MESSAGE_BYTES};

#[derive(Debug, thiserror::Error)]
#[error("etcd has compacted away a revision that was still needed")]
pub(crate) struct Compacted;

#[derive(Debug, thiserror::Error)]
#[error("a lease has expired")]
pub(crate) struct LeaseExpired;

#[derive(Debug, thiserror::Error)]
#[error("etcd's answer is larger than {MAX_MESSAGE_BYTES} bytes")]
pub(super) struct AnswerTooLarge;

#[derive(Debug, thiserror::Error)]
#[error("{0} refuses a value that large; give it the origin's --max-request-bytes")]
pub(crate) struct RequestTooLarge(String);

/// The member is lost, or has no leader. The call may still take effect.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unavailable(pub(super) String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{name} says {message:?}; give `etcd.certFile` a certificate whose user has a role with readwrite on the prefix {prefix}"
)]
pub(super) struct Denied {
    name: String,
    message: String,
    prefix: String,
}

/// Goes by the message, because etcd's grpc-proxy loses the status code.
pub(super) fn of(status: &Status, Address { name, prefix, .. }: &Address) -> anyhow::Error {
    let message = status.message();
    let says = |parts: &[&str]| parts.iter().any(|part| message.contains(part));
    let cause = std::iter::successors(std::error::Error::source(status), |&cause| cause.source()).last();
    if says(&["has been compacted"]) {
        Compacted.into()
    } else if says(&["lease not found"]) {
        LeaseExpired.into()
    } else if status.code() == Code::OutOfRange && says(&["too large"]) {
        AnswerTooLarge.into()
    } else if says(&["request is too large", "larger than max"]) {
        RequestTooLarge(name.clone()).into()
    } else if says(&["permission denied", "user name is empty", "user name not found"]) {
        Denied { name: name.clone(), message: message.into(), prefix: prefix.clone() }.into()
    } else if says(&["database space exceeded"]) {
        anyhow!(
            "{name} is full, and takes no writes, not even a lock. Raise its --quota-backend-bytes, or run `etcdctl compaction` \
             and `etcdctl defrag`, and then run `etcdctl alarm disarm`"
        )
    } else {
        let is_unavailable = cause.is_some()
            || matches!(
                status.code(),
                Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded | Code::Internal
            )
            || says(&["leader", "timed out", "context ", "server stopped", "too many requests"]);
        let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        let text = format!("{name} failed: {}{cause}", message.escape_debug());
        if is_unavailable { Unavailable(text).into() } else { anyhow!(text) }
    }
}
