//! Records each request, from its headers to the last byte of its response. It changes neither request nor response.

use std::{sync::Arc, time::Duration};

use compact_str::CompactString;
use gate::{
    layers::{
        buffered::buffer_object,
        extra::Next,
        fault::{InjectionListener, LostResponse, Subject},
        forward::Filters,
    },
    respond::{code_of, reject, reject_skipped_layer},
};
use http::{StatusCode, header::RETRY_AFTER, request::Parts};
use http_body::Body as _;
use transport::http::{BodyObserver, Request, Response, observe_body};
use wire::{
    Classified, ClusterName, TOO_LARGE, Verb, WorkspacePath,
    event::{Event, Failure},
    headers, query,
    splitter::{Splitter, Wire},
    watch::Encoding,
};

use super::{
    End, Exchange, Log, Mark, Target, clipped,
    log::{MAX_OPEN, OpenExchange},
    write,
};

/// The most faults recorded for one request.
const MAX_MARKS: usize = 8;

/// Records each request and its response in `log`, and puts the request's initial `Exchange` in its extensions.
pub(crate) struct RecordLayer {
    pub(crate) log: Arc<Log>,
    /// Goes into each `Target`, since the gates of several clusters share the log.
    pub(crate) cluster: CompactString,
    /// The kcp workspace that the client's kubeconfig names.
    pub(crate) workspace: Option<WorkspacePath>,
}

impl RecordLayer {
    pub(crate) async fn handle(self: Arc<Self>, request: Request, next: Next) -> Response {
        let Some(classified) = request.extensions().get::<Arc<Classified>>().cloned() else {
            return reject_skipped_layer(request);
        };
        let (parts, mut body) = request.into_parts();
        let mut subject = Subject::new(&parts, &classified, Some(ClusterName::DEFAULT));
        let mut write = None;
        let info = &classified.info;
        let log = &self.log;
        if info.verb.has_object() && !info.is_long_running() {
            let object = match buffer_object(&parts, body).await {
                Ok(object) => object,
                Err(refusal) => return *refusal,
            };
            subject.read_body(&object);
            write = Some(write::summarize(&parts, &object));
            body = object.bytes.into();
        }
        let exchange = Exchange { write, ..describe(&self, &parts, &subject) };
        let mut request = Request::from_parts(parts, body);
        request.extensions_mut().insert(Arc::new(exchange.clone()));
        let entry = log.begin(exchange, &subject);
        let is_watch = info.verb == Verb::Watch;
        if log.counts().1 > MAX_OPEN {
            let message =
                format!("the client has {MAX_OPEN} requests open, which is all that a rehearsal takes");
            return follow(reject(request, StatusCode::TOO_MANY_REQUESTS, message), entry, false);
        }
        request.extensions_mut().insert(listener(&entry));
        if headers::is_upgrade(request.headers()) {
            let entry = entry.clone();
            let wire = Wire::WebSocket(Encoding::accepted(request.headers()));
            let events = (is_watch && headers::is_websocket(request.headers())).then(|| Splitter::new(wire));
            Filters::add(&mut request, |body| {
                observe_body(body, ResponseRecorder { entry, events, is_timeout: false, status: None })
            });
        }
        follow(next.run(request).await, entry, is_watch)
    }
}

fn describe(layer: &RecordLayer, parts: &Parts, subject: &Subject) -> Exchange {
    let info = &subject.info;
    let query = parts.uri.query().unwrap_or_default();
    let selectors =
        ["labelSelector", "fieldSelector"].map(|key| query::value(query, key).unwrap_or_default());
    let is_resource = !info.resource.is_empty();
    let is_own = layer.workspace.as_ref().is_none_or(|own| own.as_str() == subject.scope.as_str());
    let target = Target {
        cluster: layer.cluster.clone(),
        workspace: clipped(if is_own { "" } else { subject.scope.as_str() }),
        resource: clipped(&info.qualified_resource()),
        subresource: clipped(if is_resource { &info.subresource } else { &subject.path }),
        namespace: clipped(&info.namespace),
        name: clipped(&info.name),
        selectors: clipped(selectors.join(" ").trim()),
        user_agent: clipped(&subject.user_agent),
    };
    Exchange {
        verb: info.verb,
        target,
        version: info.resource_version.as_ref().map(|version| clipped(version.as_str())),
        page: info.continue_token.as_ref().map(write::hash),
        is_streaming_list: info.begins_with_state,
        is_lock: subject.is_lock,
        stores_nothing: info.is_review()
            || info.is_long_running()
            || info.subresource == "token"
            || query::value(query, "dryRun").is_some(),
        ..Exchange::default()
    }
}

/// Records the faults that act on the request. The listener holds only a weak reference: a write's future can outlive
/// its client, and dropping the entry is what records that the client left.
fn listener(entry: &Arc<OpenExchange>) -> InjectionListener {
    let entry = Arc::downgrade(entry);
    InjectionListener(Arc::new(move |fault, action| {
        let mark = Mark { fault: fault.clone(), action };
        entry.upgrade().inspect(|entry| {
            entry.update(|exchange, _| {
                if !exchange.marks.contains(&mark) && exchange.marks.len() < MAX_MARKS {
                    exchange.marks.push(mark);
                }
            });
        });
    }))
}

/// Records a response's headers, and wraps its body to record its events and its end.
fn follow(response: Response, entry: Arc<OpenExchange>, is_watch: bool) -> Response {
    let code = code_of(&response);
    let known = response.extensions();
    let seconds =
        response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u32>().ok());
    entry.update(|exchange, now| {
        exchange.answer = Some((now, code));
        exchange.decision = known.get().copied().unwrap_or_default();
        exchange.lost = known.get::<LostResponse>().map(|lost| lost.0.as_u16());
        exchange.retry_after = seconds.map(|seconds| Duration::from_secs(seconds.into()));
        known.get::<Failure>().into_iter().for_each(|failure| fail(exchange, failure, now));
    });
    // An empty body ends the exchange, except for a tunnel, which its filter ends, and a withheld response, which lasts
    // until its body is dropped.
    let goes_on = code == 0 || (code == 101 && known.get::<Failure>().is_none());
    if response.body().is_end_stream() && !goes_on {
        entry.end(End::Complete);
    }
    let encoding = Encoding::of_response(response.headers()).filter(|_| is_watch && code == 200);
    let events = encoding.map(|encoding| Splitter::new(Wire::Http(encoding)));
    let status = Encoding::of_response(response.headers()).filter(|_| code == 403 || code >= 500);
    response
        .map(|body| observe_body(body, ResponseRecorder { entry, events, is_timeout: code == 504, status }))
}

fn fail(exchange: &mut Exchange, failure: &Failure, now: Duration) {
    exchange.error.get_or_insert((now, failure.code));
    exchange.is_too_large |= failure.message.contains(TOO_LARGE);
}

/// Notes the events of a response in its entry, and how the response ends.
struct ResponseRecorder {
    entry: Arc<OpenExchange>,
    events: Option<Splitter>,
    is_timeout: bool,
    /// The encoding of a Status whose message is still to be recorded.
    status: Option<Encoding>,
}

impl BodyObserver for ResponseRecorder {
    fn on_end(&mut self, is_complete: bool) {
        self.entry.end(if is_complete { End::Complete } else { End::Broken });
    }

    fn on_data(&mut self, chunk: &[u8]) {
        // A Status arrives in one chunk, and contains this string in both JSON and protobuf.
        if self.is_timeout && memchr::memmem::find(chunk, TOO_LARGE.as_bytes()).is_some() {
            self.entry.update(|exchange, _| exchange.is_too_large = true);
        }
        if let Some(failure) =
            self.status.take().and_then(|encoding| Failure::read(encoding, &chunk.to_vec().into()))
        {
            let cause = wire::text::cause(failure.message.as_bytes());
            self.entry.update(|exchange, _| exchange.cause = Some(cause.into()));
        }
        let Some(splitter) = &mut self.events else { return };
        splitter.push(chunk);
        loop {
            match splitter.next_piece() {
                Ok(Some(piece)) => {
                    piece.event.iter().for_each(|event| self.entry.update(|e, now| count(e, event, now)))
                }
                Ok(None) => return,
                Err(_) => return self.events = None,
            }
        }
    }
}

fn count(exchange: &mut Exchange, event: &Event, now: Duration) {
    exchange.events += u64::from(event.kind.is_change());
    if let Some(version) = event.object.version() {
        exchange.last_version = Some(clipped(version.as_str()));
    }
    event.failure.iter().for_each(|failure| fail(exchange, failure, now));
}
