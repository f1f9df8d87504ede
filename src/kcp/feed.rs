//! Lists and watches the objects. It gives up at the first doubt, and its caller pauses and begins again.
//!
//! kube's own watcher reconnects without a pause after a clean close, and keeps its version after an HTTP 410.

use std::{pin::pin, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use kube::{
    Api,
    api::{DynamicObject, ListParams, WatchEvent, WatchParams},
};
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, timeout},
};

use super::object;
use crate::{api::ClusterName, state::Observed};

const PAGE_SIZE: u32 = 500;
const PAGE_TIMEOUT: Duration = Duration::from_secs(15);
pub(super) const MAX_OBJECTS: usize = 100_000;
/// Short, because only the end of a watch shows that its silence meant no change.
const WATCH_SECONDS: u32 = 5;
const WATCH_TIME: Duration = Duration::from_secs(WATCH_SECONDS as u64);
const STALL_MARGIN: Duration = Duration::from_secs(3);

pub(super) enum News {
    /// Every object, in place of all that was known.
    Listed(Vec<(ClusterName, Observed)>),
    /// By UID. `None` has no more to do with any cluster.
    Changed(String, Option<(ClusterName, Observed)>),
    /// With its last state.
    Deleted(ClusterName, Observed),
    /// Nothing before this moment has been missed.
    Current { as_of: Instant, by_watch: bool },
}

/// Ends only with the reason.
pub(super) async fn run(
    api: Api<DynamicObject>,
    news: Sender<News>,
) -> anyhow::Result<std::convert::Infallible> {
    let began = Instant::now();
    let (objects, mut version) = list(&api).await.context("cannot list")?;
    news.send(News::Listed(objects)).await?;
    news.send(News::Current { as_of: began, by_watch: false }).await?;
    loop {
        let began = Instant::now();
        let watched = timeout(WATCH_TIME + STALL_MARGIN, watch(&api, &mut version, &news)).await;
        watched.map_err(|_| anyhow!("the watch has stalled"))?.context("cannot watch")?;
        ensure!(began.elapsed() >= WATCH_TIME.mul_f64(0.98), "the watch was closed early");
        news.send(News::Current { as_of: Instant::now().min(began + WATCH_TIME), by_watch: true }).await?;
    }
}

/// Without a version, so that it is never older than what has been seen.
async fn list(api: &Api<DynamicObject>) -> anyhow::Result<(Vec<(ClusterName, Observed)>, String)> {
    let (mut objects, mut parameters) = (Vec::new(), ListParams::default().limit(PAGE_SIZE));
    for _ in 0..MAX_OBJECTS.div_ceil(PAGE_SIZE as usize) {
        let page = timeout(PAGE_TIMEOUT, api.list(&parameters)).await;
        let page = page.map_err(|_| anyhow!("no answer within {PAGE_TIMEOUT:?}"))?.map_err(describe)?;
        objects.extend(page.items.iter().filter_map(object::read));
        parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if parameters.continue_token.is_none() {
            return Ok((objects, page.metadata.resource_version.context("the list has no resourceVersion")?));
        }
    }
    bail!("there are more than {MAX_OBJECTS} objects; delete those that have ended")
}

async fn watch(api: &Api<DynamicObject>, version: &mut String, news: &Sender<News>) -> anyhow::Result<()> {
    let parameters = WatchParams::default().timeout(WATCH_SECONDS);
    let mut events = pin!(api.watch(&parameters, version).await.map_err(describe)?);
    while let Some(event) = events.try_next().await.map_err(describe)? {
        let (seen, is_deleted) = match event {
            WatchEvent::Added(seen) | WatchEvent::Modified(seen) => (seen, false),
            WatchEvent::Deleted(seen) => (seen, true),
            WatchEvent::Bookmark(bookmark) => {
                *version = bookmark.metadata.resource_version;
                continue;
            }
            WatchEvent::Error(status) => return Err(describe(kube::Error::Api(status))),
        };
        let change = match object::read(&seen) {
            Some((cluster, last)) if is_deleted => News::Deleted(cluster, last),
            now => News::Changed(object::uid(&seen).unwrap_or_default(), now),
        };
        news.send(change).await?;
        *version = seen.metadata.resource_version.context("an event has no resourceVersion")?;
    }
    Ok(())
}

fn describe(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => {
            anyhow!("{} {:.200}", status.code, status.message.escape_debug().to_string())
        }
        kube::Error::Service(cause) => anyhow!("{cause}"),
        other => anyhow!("{other}"),
    }
}
