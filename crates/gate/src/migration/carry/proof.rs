//! Asks a shard whether a silent watch has had all its events. Silence proves nothing, because a server may be frozen.
//!
//! The questions go beside the watch, as its caller and with its selectors, so a failure does not disturb it.

use std::{sync::Arc, time::Duration};

use api::ConfirmedWatches;
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::HeaderValue;
use http_body_util::BodyExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use transport::{http::read_body, sync::lock};
use wire::{
    ClusterName,
    event::{EventType, ObjectMeta},
    query,
    scan::WatchScanner,
    watch::Encoding,
};

use super::{
    OPENING_AT_ONCE, OpenWatch, Step, Switch,
    progress::{Digest, Progress, Span, Stage},
    request::Setback,
    watch::{ANSWER_TIMEOUT, RETRY_INTERVAL},
};
use crate::{
    migration::{
        Coordinator,
        pace::{Queue, Turn},
    },
    upstream::Shard,
};

/// An API server sends a bookmark about 2 s before a watch's timeout, so this is the shortest watch that gets one.
const SHORT_WATCH: &str = "allowWatchBookmarks=true&timeoutSeconds=3";
/// How often a shard may answer without a proof. A resource that has no watch cache never gives a bookmark.
const MAX_INCONCLUSIVE: usize = 2;
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_SIZE: usize = 500;
const MAX_PAGE_BYTES: usize = 16 << 20;
const METADATA: HeaderValue =
    HeaderValue::from_static("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json");
const METADATA_LIST: HeaderValue = HeaderValue::from_static(
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json",
);

#[derive(Deserialize)]
struct Page {
    metadata: kube::core::ListMeta,
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
struct Item {
    metadata: ObjectMeta,
}

impl OpenWatch {
    /// For `Step::Prove`: asks the origin until it is known what the watch still lacks. Returns `false` if that fails.
    pub(crate) async fn prove(&self, switch: &Switch, goal: u64) -> bool {
        let mut inconclusive = 0;
        // `supervise` ends this loop with the watch.
        loop {
            match self.ask(goal, switch.handover.origin_revision, &switch.origin_turns).await {
                Ok(()) => return true,
                Err(Setback::Passing) => {}
                Err(Setback::Inconclusive) if inconclusive + 1 < MAX_INCONCLUSIVE => inconclusive += 1,
                Err(_) => return false,
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Asks once about the events up to `goal`, if that is needed. Changes after `copied` do not count.
    pub(super) async fn ask(&self, goal: u64, copied: u64, turns: &Arc<Queue>) -> Result<(), Setback> {
        let needs_proof =
            |progress: Progress| matches!(progress.step(goal, copied), Step::Prove | Step::ReadAndProve);
        if !needs_proof(self.place().1) {
            return Ok(());
        }
        let turn = turns.turn(self.request.rank, Instant::now(), false).await;
        let (shard, progress) = self.place();
        let update = |change: &dyn Fn(&mut Progress)| {
            let mut state = lock(&self.state);
            if Arc::ptr_eq(&state.shard, &shard) {
                change(&mut state.progress);
            }
        };
        match progress.stage {
            _ if !needs_proof(progress) => {}
            Stage::At { position, .. } => {
                let replayed =
                    timeout(ANSWER_TIMEOUT, self.replay(&shard, [position, goal, copied], turn)).await;
                let span = replayed.unwrap_or(Err(Setback::Passing))?;
                update(&|progress| progress.learn(span));
            }
            _ => {
                // An equal list does not show an object that has come and gone, so no event may be waiting for the client.
                let ensure_waiting = || lock(&self.state).is_waiting.then_some(()).ok_or(Setback::Passing);
                ensure_waiting()?;
                let (listed, revision) = self.list(&shard).await?;
                ensure_waiting()?;
                update(&|progress| progress.compare(listed, revision));
            }
        }
        if needs_proof(self.place().1) { Err(Setback::Inconclusive) } else { Ok(()) }
    }

    /// Watches the same objects from `position`, until an event or a bookmark reaches `goal`.
    async fn replay(
        &self,
        shard: &Shard,
        [position, goal, copied]: [u64; 3],
        turn: Option<Turn>,
    ) -> Result<Span, Setback> {
        let added = format!("resourceVersion={position}&{SHORT_WATCH}");
        let mut body =
            self.request.send(shard, (&["allowWatchBookmarks"], &added), Some(METADATA)).await?.into_body();
        drop(turn);
        let mut scanner = WatchScanner::new(Encoding::Json);
        let mut span = Span { last_change: 0, through: position };
        let mut events = Vec::new();
        while let Some(frame) = body.frame().await {
            let mut chunk = &frame.map_err(|_| Setback::Passing)?.into_data().unwrap_or_default()[..];
            while !chunk.is_empty() {
                chunk = &chunk[scanner.advance(chunk, &mut |event| events.push(event))..];
            }
            for event in events.drain(..) {
                // An `ERROR` event has no version.
                span.through = event.version.and_then(|version| version.number()).ok_or(Setback::Final)?;
                match event.kind {
                    Some(EventType::Bookmark) => {}
                    _ if span.through > copied => return Ok(Span { through: goal, ..span }),
                    _ => span.last_change = span.through,
                }
                if span.through >= goal {
                    return Ok(span);
                }
            }
        }
        Err(Setback::Inconclusive)
    }

    /// Lists the same objects. Returns their digest, and the list's revision.
    async fn list(&self, shard: &Shard) -> Result<(Digest, u64), Setback> {
        // A watch by the old path, `/watch/`, has no list.
        if !query::is_set(self.request.query(), "watch") {
            return Err(Setback::Final);
        }
        let mut digest = Digest::default();
        let mut token = String::new();
        loop {
            let added =
                format!("limit={PAGE_SIZE}&continue={}", utf8_percent_encode(&token, NON_ALPHANUMERIC));
            let read = async {
                let dropped = ["watch", "allowWatchBookmarks", "limit", "continue"];
                let response = self.request.send(shard, (&dropped, &added), Some(METADATA_LIST)).await?;
                read_body(response.into_body(), MAX_PAGE_BYTES).await.map_err(|_| Setback::Inconclusive)
            };
            let page = timeout(ANSWER_TIMEOUT, read).await.unwrap_or(Err(Setback::Passing))?;
            let Page { metadata, items } = serde_json::from_slice(&page).map_err(|_| Setback::Final)?;
            let number = |version: &str| version.parse().map_err(|_| Setback::Final);
            for item in items.into_iter().flatten() {
                digest.add(number(&item.metadata.resource_version)?);
            }
            match metadata.continue_ {
                Some(next) if !next.is_empty() && next != token => token = next,
                _ => return Ok((digest, number(&metadata.resource_version.unwrap_or_default())?)),
            }
        }
    }
}

/// Gets a proof up to `revision` for each of the cluster's watches in this process. A watch of objects that do not change
/// after that revision then needs no proof at a finish, where it would cost about a second.
pub(crate) async fn confirm_watches(
    coordinator: &Coordinator,
    cluster: &ClusterName,
    revision: u64,
) -> ConfirmedWatches {
    let active = coordinator.snapshot();
    let entries = coordinator
        .traffic
        .find(|entry| entry.is_live() && active.cluster_of(&entry.scope).as_ref() == Some(cluster));
    let watches = Vec::from_iter(entries.iter().filter_map(|entry| entry.carriable.get()));
    let turns = Queue::new(OPENING_AT_ONCE);
    let questions =
        FuturesUnordered::from_iter(watches.iter().map(|watch| watch.ask(revision, u64::MAX, &turns)));
    let _ = timeout(CONFIRM_TIMEOUT, questions.count()).await;
    let confirmed = watches.iter().filter(|watch| watch.place().1.position() >= Some(revision)).count();
    ConfirmedWatches { open: watches.len(), confirmed }
}
