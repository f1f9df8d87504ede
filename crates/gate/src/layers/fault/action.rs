//! The actions that a fault can take. `docs/reference/faults.md` describes each, with its limits.

use std::{
    num::{NonZeroU32, NonZeroU64},
    time::Duration,
};

use http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::event::EventType;

/// A fault's one action, by what it acts on.
#[derive(Clone, Debug)]
pub enum FaultAction {
    Request(RequestAction),
    /// Watch actions and event actions also reach watches that are already open.
    Watch(WatchAction),
    Event(EventAction, EventFilter),
}

/// An action on a request as it arrives, or on its response.
#[derive(Clone, Debug)]
pub enum RequestAction {
    Respond(Respond),
    Delay(Delay),
    Hang,
    Reset,
    GoAway(GoAway),
    LoseResponse(LoseResponse),
    Throttle(Throttle),
    Truncate(Truncate),
    StaleList(StaleList),
}

/// An action on a whole watch.
#[derive(Clone, Debug)]
pub enum WatchAction {
    End(EndWatch),
    Stall,
}

/// An action on a single event of a watch.
#[derive(Clone, Copy, Debug)]
pub enum EventAction {
    Drop,
    Duplicate,
    Delay(Duration),
}

/// An HTTP status code that reports a failure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u16", into = "u16")]
pub struct Code(pub(super) StatusCode);

impl TryFrom<u16> for Code {
    type Error = String;

    fn try_from(code: u16) -> Result<Self, String> {
        let failure = StatusCode::from_u16(code).ok().filter(|_| (400..600).contains(&code));
        failure.map(Self).ok_or_else(|| format!("{code} is not a failure; give a code from 400 to 599"))
    }
}

impl From<Code> for u16 {
    fn from(code: Code) -> Self {
        code.0.as_u16()
    }
}

/// An action without options.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NoOptions {}

/// Answer in the gate, with the message that an API server gives for the code.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Respond {
    #[schema(value_type = u16, minimum = 400, maximum = 599)]
    pub code: Code,
    /// Rounded up to whole seconds; `0s` is none. Default: 1s for 429 and a too-large version, else none.
    #[serde(default, with = "wire::duration::optional")]
    #[schema(value_type = Option<String>, example = "1s")]
    pub retry_after: Option<Duration>,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub format: Option<Format>,
    /// `false` leaves `details.causes` out, as servers before Kubernetes 1.17 did.
    pub causes: Option<bool>,
}

impl Respond {
    /// A response with an API server's usual reason and message for `code`.
    pub fn plain(code: StatusCode, format: Format) -> Self {
        Self {
            code: Code(code),
            retry_after: None,
            reason: None,
            message: None,
            format: Some(format),
            causes: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "camelCase")]
pub enum Format {
    /// A Status, in JSON or protobuf as the request prefers
    #[default]
    #[serde(alias = "json")]
    Status,
    /// The message alone, as text/plain
    #[serde(alias = "plain")]
    Text,
    /// For watches: HTTP 200 and an ERROR event
    Event,
}

/// Forward late.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Delay {
    #[serde(with = "wire::duration")]
    #[schema(value_type = String, example = "2s")]
    pub duration: Duration,
    /// A random extra delay of up to this long.
    #[serde(default, with = "wire::duration::optional")]
    #[schema(value_type = Option<String>)]
    pub jitter: Option<Duration>,
}

/// Shut the client's connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GoAway {
    /// Serve this request, and let the connection's other streams finish.
    pub(crate) graceful: bool,
}

/// Let the shard commit the request, and keep its answer from the client.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoseResponse {
    /// What the client gets instead. Default: a reset.
    #[schema(value_type = Option<u16>, minimum = 400, maximum = 599)]
    pub code: Option<Code>,
}

/// Slow the response's body.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Throttle {
    #[schema(value_type = u32, minimum = 1)]
    pub bytes_per_second: NonZeroU32,
}

/// Break the stream inside the response's body.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Truncate {
    pub after_bytes: u64,
}

/// Answer a list at resourceVersion `0` with the shard's state as of `age` ago.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StaleList {
    #[serde(with = "wire::duration")]
    #[schema(value_type = String, example = "30s")]
    pub age: Duration,
}

/// End watches, between two events.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct EndWatch {
    pub how: How,
    /// Counted from when the fault reaches the watch. Default: at once, unless `afterEvents` is given.
    #[serde(with = "wire::duration::optional")]
    #[schema(value_type = Option<String>)]
    pub after: Option<Duration>,
    /// End after this many events. With `after`, whichever comes first.
    pub after_events: Option<u64>,
    /// With `expire`: leave the stream open after the `ERROR` event.
    pub linger: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "camelCase")]
pub enum How {
    /// A clean end, as at a server's timeout
    #[default]
    Close,
    /// A broken stream
    Reset,
    /// An ERROR 410 event
    Expire,
}

/// Which events an action picks.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct EventFilter {
    /// Default: ADDED, MODIFIED and DELETED.
    pub types: Option<Vec<EventType>>,
    /// Only changes that leave `generation` alone.
    pub status_only: bool,
}

impl EventFilter {
    pub(super) fn picks(&self, kind: EventType) -> bool {
        let is_named = self.types.as_ref().map_or(kind.is_change(), |types| types.contains(&kind));
        is_named && (!self.status_only || kind == EventType::Modified)
    }
}

/// Deliver events late, and in order.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DelayEvents {
    #[serde(with = "wire::duration")]
    #[schema(value_type = String, example = "2s")]
    pub duration: Duration,
    /// Default: ADDED, MODIFIED and DELETED.
    pub types: Option<Vec<EventType>>,
    /// Only changes that leave `generation` alone.
    #[serde(default)]
    pub status_only: bool,
}

pub type Count = NonZeroU64;
