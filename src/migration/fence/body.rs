//! Enters the versions in a response into its ledger, each before the client can act on it.

use super::{Ledger, Source};
use crate::{
    http::{Body, BodyObserver, Response, observe_body},
    kubernetes::{
        ResourceVersion,
        scan::{Scanner, Shape, WatchScanner},
        watch::Encoding,
        websocket::MessageScanner,
    },
};

impl Ledger {
    pub(crate) fn read(self, response: Response) -> Response {
        let encoding = Encoding::of_response(response.headers()).filter(|_| response.status().is_success());
        let reader = match (encoding, self.shape) {
            (None, _) => return response,
            (Some(encoding), Shape::Event) => Reader::Watch(WatchScanner::new(encoding)),
            (Some(encoding), shape) => Reader::Single(Scanner::new(encoding, shape)),
        };
        response.map(|body| observe_body(body, Reading::new(self, reader)))
    }

    pub(crate) fn read_websocket(self, body: Body) -> Body {
        observe_body(body, Reading::new(self, Reader::WebSocket(MessageScanner::default())))
    }
}

enum Reader {
    Single(Scanner),
    Watch(WatchScanner),
    WebSocket(MessageScanner),
    Done,
}

struct Reading {
    ledger: Ledger,
    reader: Reader,
    /// Where a watch stands: at its last event or, before any, where it began.
    last: Option<ResourceVersion>,
}

impl Reading {
    fn new(ledger: Ledger, reader: Reader) -> Self {
        Self { last: ledger.resumes_from.clone().filter(|_| ledger.shape == Shape::Event), ledger, reader }
    }
}

impl BodyObserver for Reading {
    fn on_data(&mut self, chunk: &[u8]) {
        match &mut self.reader {
            Reader::Done => {}
            Reader::Watch(scanner) => self.last = scanner.feed(chunk).or(self.last.take()),
            Reader::WebSocket(scanner) => {
                self.last = scanner.feed(chunk).or(self.last.take());
                if scanner.has_ended {
                    self.on_end(true);
                }
            }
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

    fn on_end(&mut self, _is_complete: bool) {
        self.reader = Reader::Done;
        if let Some(version) = self.last.take() {
            self.ledger.hand_watch(&version);
        }
    }
}

/// The client ended the watch.
impl Drop for Reading {
    fn drop(&mut self) {
        self.on_end(false);
    }
}
