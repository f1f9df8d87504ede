//! Ends a paced request's turn once the shard has done the work for it.

use http::{StatusCode, Uri, header::CONTENT_ENCODING};
use transport::http::{BodyObserver, Response, observe_body};
use wire::query;

use crate::migration::pace::Turn;

/// The annotation on the bookmark that follows a watch's initial events, in JSON and in protobuf alike.
const INITIAL_EVENTS_END: &[u8] = b"k8s.io/initial-events-end";

/// The point in a response at which the request's turn ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TurnEnd {
    Headers,
    InitialEvents,
    Body,
}

impl TurnEnd {
    pub(super) fn of(uri: &Uri, is_stream: bool) -> Self {
        let sends_initial_events =
            || query::value(uri.query()?, "sendInitialEvents").filter(|value| value == "true");
        match is_stream {
            false => Self::Body,
            true if sends_initial_events().is_some() => Self::InitialEvents,
            true => Self::Headers,
        }
    }
}

pub(super) fn keep_until(end: TurnEnd, turn: Turn, response: Response) -> Response {
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        turn.end_overloaded();
        return response;
    }
    let is_unreadable = end == TurnEnd::InitialEvents && response.headers().contains_key(CONTENT_ENCODING);
    if end == TurnEnd::Headers || is_unreadable || response.status() != StatusCode::OK {
        return response;
    }
    response.map(|body| observe_body(body, Keeper { turn: Some(turn), end }))
}

struct Keeper {
    turn: Option<Turn>,
    end: TurnEnd,
}

impl BodyObserver for Keeper {
    /// If the annotation is split between two chunks, the turn ends at the pacer's timeout instead.
    fn on_data(&mut self, chunk: &[u8]) {
        self.turn.take_if(|_| {
            self.end == TurnEnd::InitialEvents && memchr::memmem::find(chunk, INITIAL_EVENTS_END).is_some()
        });
    }

    fn on_end(&mut self, _is_complete: bool) {
        self.turn = None;
    }
}
