//! Enters the versions in a response into its ledger, each before the client can act on it.

use super::{RequestFence, VersionSource};
use crate::{
    http::{Body, BodyObserver, Response, observe_body},
    kubernetes::{
        ResourceVersion,
        scan::{Scanner, Shape, WatchScanner},
        watch::Encoding,
        websocket::MessageScanner,
    },
};

impl RequestFence {
    pub(crate) fn read(self, response: Response) -> Response {
        let encoding = Encoding::of_response(response.headers()).filter(|_| response.status().is_success());
        let reader = match (encoding, self.shape) {
            (None, _) => return response,
            (Some(encoding), Shape::Event) => Reader::Watch(WatchScanner::new(encoding)),
            (Some(encoding), shape) => Reader::Single(Scanner::new(encoding, shape)),
        };
        response.map(|body| observe_body(body, VersionReader::new(self, reader)))
    }

    pub(crate) fn read_websocket(self, body: Body) -> Body {
        observe_body(body, VersionReader::new(self, Reader::WebSocket(MessageScanner::default())))
    }
}

enum Reader {
    Single(Scanner),
    Watch(WatchScanner),
    WebSocket(MessageScanner),
    Done,
}

struct VersionReader {
    request_fence: RequestFence,
    reader: Reader,
    /// Where a watch stands: at its last event or, before any, where it began.
    last: Option<ResourceVersion>,
}

impl VersionReader {
    fn new(request_fence: RequestFence, reader: Reader) -> Self {
        Self {
            last: request_fence.resumes_from.clone().filter(|_| request_fence.shape == Shape::Event),
            request_fence,
            reader,
        }
    }
}

impl BodyObserver for VersionReader {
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
                let name = Some(&self.request_fence.name)
                    .filter(|name| !name.is_empty())
                    .or(scanner.found.name.as_ref());
                match (&scanner.found.version, self.request_fence.shape, name) {
                    (Some(version), Shape::List, _) => {
                        self.request_fence.remember(VersionSource::List, version)
                    }
                    (Some(version), _, Some(name)) => self.request_fence.remember_object(name, version),
                    _ => return,
                }
                self.reader = Reader::Done;
            }
        }
    }

    fn on_end(&mut self, _is_complete: bool) {
        self.reader = Reader::Done;
        if let Some(version) = self.last.take() {
            self.request_fence.remember_watch(&version);
        }
    }
}

/// The client ended the watch.
impl Drop for VersionReader {
    fn drop(&mut self) {
        self.on_end(false);
    }
}
