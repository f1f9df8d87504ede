//! Lists and watches objects on an API server, for the kcp follower and for replicas.
//!
//! A `Feed` fails at the first irregularity, and `Health::supervise` restarts it after a pause. kube's own watcher is
//! not used: it reconnects without a pause after a clean close, and keeps its resourceVersion after an HTTP 410.

mod health;

use std::{convert::Infallible, fmt::Debug, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::TryStreamExt;
pub(crate) use health::Health;
use kube::{
    Api, Resource,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::{
        Notify,
        mpsc::{self, Receiver, Sender},
    },
    time::{Instant, timeout},
};
use transport::kube_client::describe;

const PAGE_SIZE: u32 = 500;
const PAGE_TIMEOUT: Duration = Duration::from_secs(15);
pub(crate) const MAX_OBJECTS: usize = 100_000;
pub(crate) const MAX_PENDING_ITEMS: usize = 256;
/// How long each watch lasts. It is short, because only a watch's clean end proves that no event was missed.
const WATCH_SECONDS: u32 = 5;
const WATCH_TIME: Duration = Duration::from_secs(WATCH_SECONDS as u64);
/// A watch that is still open this long after its timeout counts as stalled.
const STALL_MARGIN: Duration = Duration::from_secs(3);

pub(crate) enum Event<T> {
    /// All objects. This is the first event, and comes again on request or after the watch has expired.
    Listed(Vec<T>),
    Changed(T),
    /// A deleted object, in its last state.
    Deleted(T),
    /// No change before `as_of` has been missed. `by_watch` is false after a list, and true after a watch's clean end.
    Current {
        as_of: Instant,
        by_watch: bool,
    },
}

pub(crate) struct FeedItem<T> {
    pub(crate) event: Event<T>,
    /// The resourceVersion that the feed has reached with this event.
    pub(crate) version: String,
}

/// Lists objects of kind `K`, then watches them, and delivers each as a `T`.
pub(crate) struct Feed<K, T> {
    pub(crate) api: Api<K>,
    /// Only its label and field selectors are meant to be set.
    pub(crate) selection: ListParams,
    /// Reduces an object to what the consumer needs.
    pub(crate) read: fn(K) -> T,
    /// A notification makes the feed drop its watch and relist.
    pub(crate) list_again: Arc<Notify>,
}

impl<K: Resource + Clone + Debug + DeserializeOwned, T> Feed<K, T> {
    /// Runs until the feed or `consume` fails. What the feed sent before it failed still reaches `consume`.
    pub(crate) async fn run<F: Future<Output = anyhow::Result<()>>>(
        self,
        consume: impl FnOnce(Receiver<FeedItem<T>>) -> F,
    ) -> anyhow::Result<Infallible> {
        let (sender, receiver) = mpsc::channel(MAX_PENDING_ITEMS);
        let (fed, consumed) = tokio::join!(self.produce(sender), consume(receiver));
        consumed.and(fed)
    }

    async fn produce(self, items: Sender<FeedItem<T>>) -> anyhow::Result<Infallible> {
        let mut last_expired = None::<Instant>;
        loop {
            let began = Instant::now();
            let (objects, version) = self.list().await.context("cannot list")?;
            send(&items, Event::Listed(objects), &version).await?;
            send(&items, Event::Current { as_of: began, by_watch: false }, &version).await?;
            tokio::select! {
                Err(error) = self.keep_watching(version, &items) => {
                    // Any compaction can expire a watch, so only two expiries within `WATCH_TIME` are a failure.
                    if !error.is::<Expired>() || last_expired.replace(Instant::now()).is_some_and(|at| at.elapsed() < WATCH_TIME) {
                        return Err(error);
                    }
                }
                () = self.list_again.notified() => {}
            }
        }
    }

    async fn keep_watching(
        &self,
        mut version: String,
        items: &Sender<FeedItem<T>>,
    ) -> anyhow::Result<Infallible> {
        loop {
            let began = Instant::now();
            let watched = timeout(WATCH_TIME + STALL_MARGIN, self.watch(&mut version, items)).await;
            watched.map_err(|_| anyhow!("the watch has stalled"))?.context("cannot watch")?;
            ensure!(began.elapsed() >= WATCH_TIME.mul_f64(0.98), "the watch was closed early");
            let as_of = Instant::now().min(began + WATCH_TIME);
            send(items, Event::Current { as_of, by_watch: true }, &version).await?;
        }
    }

    /// Lists without a resourceVersion, so that the result is never older than anything seen before.
    async fn list(&self) -> anyhow::Result<(Vec<T>, String)> {
        let mut objects = Vec::new();
        let mut parameters = self.selection.clone().limit(PAGE_SIZE);
        for _ in 0..MAX_OBJECTS.div_ceil(PAGE_SIZE as usize) {
            let page = timeout(PAGE_TIMEOUT, self.api.list(&parameters)).await;
            let page = page.map_err(|_| anyhow!("no answer within {PAGE_TIMEOUT:?}"))?.map_err(describe)?;
            objects.extend(page.items.into_iter().map(self.read));
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                let version = page.metadata.resource_version.context("the list has no resourceVersion")?;
                return Ok((objects, version));
            }
        }
        bail!("there are more than {MAX_OBJECTS} objects; delete those that have ended")
    }

    async fn watch(&self, version: &mut String, items: &Sender<FeedItem<T>>) -> anyhow::Result<()> {
        let ListParams { label_selector, field_selector, .. } = self.selection.clone();
        let parameters =
            WatchParams { label_selector, field_selector, ..WatchParams::default() }.timeout(WATCH_SECONDS);
        let mut events = pin!(self.api.watch(&parameters, version).await.map_err(watch_error)?);
        while let Some(event) = events.try_next().await.map_err(watch_error)? {
            let (seen, as_event): (K, fn(T) -> Event<T>) = match event {
                WatchEvent::Added(seen) | WatchEvent::Modified(seen) => (seen, Event::Changed),
                WatchEvent::Deleted(seen) => (seen, Event::Deleted),
                WatchEvent::Bookmark(bookmark) => {
                    *version = bookmark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) => return Err(watch_error(kube::Error::Api(status))),
            };
            *version = seen.meta().resource_version.clone().context("an event has no resourceVersion")?;
            send(items, as_event((self.read)(seen)), version).await?;
        }
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Expired(anyhow::Error);

fn watch_error(error: kube::Error) -> anyhow::Error {
    match &error {
        kube::Error::Api(status) if status.code == 410 => Expired(describe(error)).into(),
        _ => describe(error),
    }
}

async fn send<T>(items: &Sender<FeedItem<T>>, event: Event<T>, version: &str) -> anyhow::Result<()> {
    items
        .send(FeedItem { event, version: version.into() })
        .await
        .map_err(|_| anyhow!("nobody reads the feed"))
}
