//! Reads the resourceVersions in a response, so that the fence remembers each before the client can act on it.

use std::io::{self, Write};

use flate2::write::MultiGzDecoder;
use http::{
    HeaderMap, HeaderValue,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};
use transport::http::{Body, BodyObserver, Response, observe_body};
use wire::{
    ResourceVersion, headers,
    scan::{Scanner, Shape, WatchScanner},
    watch::Encoding,
    websocket::MessageScanner,
};

use super::{RequestFence, VersionSource};

impl RequestFence {
    /// Changes a request's headers to ask for an encoding that `read` understands. Only a watch loses gzip, because the
    /// gate must be able to end a watch between two events.
    pub(crate) fn ask_for_readable(&self, request: &mut HeaderMap) {
        let accepts_gzip = headers::items(request, &ACCEPT_ENCODING).any(|coding| coding == "gzip");
        headers::ask_for_readable(request);
        if accepts_gzip && self.shape != Shape::Event {
            request.insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
    }

    pub(crate) fn read(self, response: Response) -> Response {
        let headers = response.headers();
        let is_gzip = self.shape != Shape::Event
            && headers.get(CONTENT_ENCODING).is_some_and(|coding| coding == "gzip");
        let encoding = if is_gzip { Encoding::of_content(headers) } else { Encoding::of_response(headers) };
        let encoding = encoding.filter(|_| response.status().is_success());
        let reader = match (encoding, self.shape) {
            (None, _) => return response,
            (Some(encoding), Shape::Event) => Reader::Watch(WatchScanner::new(encoding)),
            (Some(encoding), shape) => Reader::Single(Scanner::new(encoding, shape)),
        };
        let reader = VersionReader::new(self, reader);
        response.map(|body| match is_gzip {
            true => observe_body(body, Inflater(Some(MultiGzDecoder::new(reader)))),
            false => observe_body(body, reader),
        })
    }

    pub(crate) fn read_websocket(self, body: Body) -> Body {
        observe_body(body, VersionReader::new(self, Reader::WebSocket(MessageScanner::default())))
    }
}

/// The scanner for a response's format. `Done` once there is nothing more to read.
enum Reader {
    Single(Scanner),
    Watch(WatchScanner),
    WebSocket(MessageScanner),
    Done,
}

struct VersionReader {
    request_fence: RequestFence,
    reader: Reader,
    /// A watch's position: the version of its last event or, before any event, the version that it resumed from.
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
                // Prefer the name in the URL, since a Table has no name. For a create, only the response has the name.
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

/// If the client ends the watch, the body is dropped before its end, and the last version must still be remembered.
impl Drop for VersionReader {
    fn drop(&mut self) {
        self.on_end(false);
    }
}

impl Write for VersionReader {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        self.on_data(chunk);
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Decompresses a response for its reader, but only as far as the version. The client gets the shard's own bytes.
struct Inflater(Option<MultiGzDecoder<VersionReader>>);

impl BodyObserver for Inflater {
    fn on_data(&mut self, chunk: &[u8]) {
        self.0.take_if(|decoder| {
            let inflated = decoder.write_all(chunk).and_then(|()| decoder.flush());
            inflated.is_err() || matches!(decoder.get_ref().reader, Reader::Done)
        });
    }

    fn on_end(&mut self, _is_complete: bool) {
        self.0 = None;
    }
}
