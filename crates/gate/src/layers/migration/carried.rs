//! The body of a watch that a move may carry: the origin's events, and then the destination's, as `migration::carry` says.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use http_body::{Body as _, Frame};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use transport::http::{Body, Response};
use wire::{
    Classified, ShardKind,
    gzip::{self, GzipWatch},
    scan::WatchScanner,
    watch::Encoding,
};

use crate::{
    layers::{
        forward::{add_forwarded_for, prefix},
        identity::CertificateExpiry,
    },
    migration::{
        Route,
        carry::{Credential, OpenWatch, Step, Switch, WatchRequest},
        closed,
        traffic::TrackedRequest,
    },
    server::ClientConnection,
    upstream::AuthMethod,
};

/// An API server ends a watch that falls behind, as a slow one does while the mover puts every key again. For this long
/// after a move, the gate opens such a watch again.
const RESUMING_PERIOD: Duration = Duration::from_secs(600);

/// Makes a watch of a plain API server carriable. Returns what must wrap its response.
pub(super) fn register<B>(
    request: &http::Request<B>,
    route: &Route,
    entry: &Arc<TrackedRequest>,
) -> Option<impl FnOnce(Response) -> Response + use<B>> {
    let shard = route.shards.get(route.shard.0).filter(|shard| shard.kind == ShardKind::Kubernetes)?;
    let extensions = request.extensions();
    // A gate on a kubeconfig has no second shard.
    let auth = *extensions.get::<AuthMethod>().filter(|auth| **auth != AuthMethod::Kubeconfig)?;
    let Classified { address, info } = &**extensions.get::<Arc<Classified>>()?;
    let client = extensions.get::<Arc<ClientConnection>>()?;
    let target = request.uri().path_and_query()?.as_str();
    let adapted = prefix::adapt(target, address.prefix_len, shard.kind, None);
    let mut headers = request.headers().clone();
    add_forwarded_for(&mut headers, client.ip.clone());
    let expires = extensions.get().filter(|_| auth == AuthMethod::Asserted).map(|CertificateExpiry(at)| *at);
    let request = WatchRequest::new(
        Credential::shared(auth, &headers, expires),
        adapted.as_deref().unwrap_or(target),
        info,
    );
    let watch = entry.carriable.get_or_init(|| OpenWatch::new(request, info, shard.clone()).into()).clone();
    let entry = entry.clone();
    Some(move |response: Response| {
        let headers = response.headers();
        let is_gzip = GzipWatch::of_response(headers).is_some();
        let scanner = match is_gzip {
            true => Encoding::of_content(headers).map(WatchScanner::gzip),
            false => Encoding::of_response(headers).map(WatchScanner::new),
        };
        let Some(scanner) =
            scanner.filter(|_| response.status() == StatusCode::OK && !response.body().is_end_stream())
        else {
            watch.lose();
            return response;
        };
        response.map(|source| {
            let source = Some(source);
            Body::new(Carried { watch, entry, source, unread: Bytes::new(), scanner, is_gzip, moving: None })
        })
    })
}

struct Carried {
    watch: Arc<OpenWatch>,
    entry: Arc<TrackedRequest>,
    /// A shard's response. `None` while the next is being opened, and after the end.
    source: Option<Body>,
    unread: Bytes,
    scanner: WatchScanner,
    /// Whether the client's response is compressed. Only a streaming list is, so the destination's response is not.
    is_gzip: bool,
    /// `None` until the first move, so that an ordinary watch stays small.
    moving: Option<Box<Moving>>,
}

/// The requests to shards run as tasks, so that a client that does not read keeps no other watch from its turn.
#[derive(Default)]
struct Moving {
    proving: Option<AbortOnDropHandle<bool>>,
    opening: Option<(AbortOnDropHandle<Option<Body>>, Failure)>,
    resumes_until: Option<Instant>,
    /// Whether `source` has sent anything. A watch that ends without an event is not opened again.
    has_read: bool,
}

/// How the response ends if the next source cannot be opened.
#[derive(Clone, Copy, PartialEq)]
enum Failure {
    Expire,
    End,
}

type Next = Option<Result<Frame<Bytes>, axum::Error>>;

impl http_body::Body for Carried {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let this = self.get_mut();
        loop {
            if ready!(this.poll_opening(cx)) == Some(Failure::Expire) {
                return Poll::Ready(this.expire());
            }
            let step = (this.source.is_some() && this.scanner.is_between_events())
                .then(|| this.watch.step())
                .flatten();
            let is_leaving = step.is_some();
            match step {
                None | Some((Step::Read, ..)) => {}
                Some((Step::Expire, ..)) => return Poll::Ready(this.expire()),
                Some((Step::Switch, switch, _)) => {
                    this.switch(switch);
                    continue;
                }
                Some((step, switch, goal)) => match this.poll_proof(cx, switch, goal) {
                    Poll::Ready(true) => continue,
                    Poll::Ready(false) => return Poll::Ready(this.expire()),
                    Poll::Pending if step == Step::Prove => return Poll::Pending,
                    Poll::Pending => {}
                },
            }
            let Some(source) = &mut this.source else { return Poll::Ready(None) };
            if this.unread.is_empty() {
                let Poll::Ready(next) = Pin::new(source).poll_frame(cx) else {
                    this.watch.note_waiting();
                    return Poll::Pending;
                };
                match next {
                    Some(Ok(frame)) => this.unread = frame.into_data().unwrap_or_default(),
                    _ if is_leaving => return Poll::Ready(this.expire()),
                    _ if this.resume() => continue,
                    end => return Poll::Ready(end),
                }
            }
            let (used, is_wanted) = this.watch.read(&mut this.scanner, &this.unread);
            let piece = this.unread.split_to(used);
            this.moving.iter_mut().for_each(|moving| moving.has_read |= used > 0);
            if is_wanted && !piece.is_empty() {
                let compresses = this.is_gzip && !this.scanner.is_gzip();
                return Poll::Ready(Some(Ok(Frame::data(if compresses {
                    gzip::member(&piece)
                } else {
                    piece
                }))));
            }
        }
    }
}

impl Carried {
    fn expire(&mut self) -> Next {
        self.watch.lose();
        self.source = None;
        self.moving = None;
        let event = self.scanner.encoding().error_event(&closed::expired());
        Some(Ok(Frame::data(if self.is_gzip { gzip::member(&event) } else { event })))
    }

    fn poll_proof(&mut self, cx: &mut Context<'_>, switch: Arc<Switch>, goal: u64) -> Poll<bool> {
        let proving = &mut self.moving.get_or_insert_default().proving;
        let task = proving.get_or_insert_with(|| {
            let watch = self.watch.clone();
            AbortOnDropHandle::new(tokio::spawn(async move { watch.prove(&switch, goal).await }))
        });
        let is_known = ready!(Pin::new(task).poll(cx)).unwrap_or(false);
        *proving = None;
        Poll::Ready(is_known)
    }

    fn switch(&mut self, switch: Arc<Switch>) {
        let watch = self.watch.clone();
        let entry = self.entry.clone();
        let encoding = self.scanner.encoding();
        self.open(async move { watch.switch(&switch, &entry, encoding).await }, Failure::Expire);
        self.moving.get_or_insert_default().resumes_until = Some(Instant::now() + RESUMING_PERIOD);
    }

    /// Returns whether the watch is being opened again, now that its shard has ended it.
    fn resume(&mut self) -> bool {
        let is_due = |moving: &Moving| {
            moving.has_read && moving.resumes_until.is_some_and(|until| Instant::now() < until)
        };
        let resumes = self.moving.as_deref().is_some_and(is_due) && self.scanner.is_between_events();
        if resumes {
            let watch = self.watch.clone();
            let encoding = self.scanner.encoding();
            self.open(async move { watch.resume(encoding).await }, Failure::End);
        }
        resumes
    }

    fn open(&mut self, next: impl Future<Output = Option<Body>> + Send + 'static, failure: Failure) {
        self.source = None;
        self.unread = Bytes::new();
        self.scanner = WatchScanner::new(self.scanner.encoding());
        let moving = self.moving.get_or_insert_default();
        moving.proving = None;
        moving.has_read = false;
        moving.opening = Some((AbortOnDropHandle::new(tokio::spawn(next)), failure));
    }

    /// Waits for the next source, if one is being opened.
    fn poll_opening(&mut self, cx: &mut Context<'_>) -> Poll<Option<Failure>> {
        let Some(Moving { opening, .. }) = self.moving.as_deref_mut() else { return Poll::Ready(None) };
        let Some((task, failure)) = opening else { return Poll::Ready(None) };
        self.source = ready!(Pin::new(task).poll(cx)).ok().flatten();
        let failure = self.source.is_none().then_some(*failure);
        *opening = None;
        Poll::Ready(failure)
    }
}
