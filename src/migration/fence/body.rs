//! Enters the versions in a response into its ledger, each before the client can act on it.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::{Ledger, Source};
use crate::{
    api::{
        ResourceVersion,
        scan::{Scanner, Shape, WatchScanner},
        watch::Encoding,
    },
    message::{Body, Response},
};

impl Ledger {
    pub(in crate::migration) fn read(self, response: Response) -> Response {
        let encoding = Encoding::of_response(response.headers()).filter(|_| response.status().is_success());
        let reader = match (encoding, self.shape) {
            (None, _) => return response,
            (Some(encoding), Shape::Event) => {
                Reader::Watch { scanner: WatchScanner::new(encoding), last: self.resumes_from.clone() }
            }
            (Some(encoding), shape) => Reader::Single(Scanner::new(encoding, shape)),
        };
        response.map(|body| Body::new(Scanned { body, ledger: self, reader }))
    }
}

enum Reader {
    Single(Scanner),
    Watch { scanner: WatchScanner, last: Option<ResourceVersion> },
    Done,
}

struct Scanned {
    body: Body,
    ledger: Ledger,
    reader: Reader,
}

impl Scanned {
    fn scan(&mut self, chunk: &[u8]) {
        match &mut self.reader {
            Reader::Done => {}
            Reader::Watch { scanner, last } => *last = scanner.feed(chunk).or(last.take()),
            Reader::Single(scanner) => {
                scanner.feed(chunk);
                // A Table has no name, and a create's URL has none.
                let name =
                    Some(&self.ledger.name).filter(|name| !name.is_empty()).or(scanner.found.name.as_ref());
                match (&scanner.found.version, self.ledger.shape, name) {
                    (Some(version), Shape::List, _) => self.ledger.hand(Source::List, version),
                    (Some(version), _, Some(name)) => self.ledger.hand_object(name, version),
                    _ => return,
                }
                self.reader = Reader::Done;
            }
        }
    }

    fn end(&mut self) {
        if let Reader::Watch { last: Some(version), .. } = std::mem::replace(&mut self.reader, Reader::Done) {
            self.ledger.hand(Source::Watch, &version);
        }
    }
}

impl http_body::Body for Scanned {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(chunk) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            self.scan(chunk);
        }
        if !matches!(frame, Some(Ok(_))) || self.body.is_end_stream() {
            self.end();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The client ended the watch.
impl Drop for Scanned {
    fn drop(&mut self) {
        self.end();
    }
}
