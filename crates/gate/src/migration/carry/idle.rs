//! Keeps the position of an idle watch recent, if its client has asked for no bookmarks, as kubectl does not.
//!
//! A proof replays the events since that position, and an API server may remember them for only 75 s.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{interval, timeout};
use transport::sync::lock;
use wire::query;

use super::{OpenWatch, request::Setback};
use crate::migration::{Coordinator, pace::Queue};

const ROUND: Duration = Duration::from_secs(30);
const ROUNDS_UNTIL_ASKED: u8 = 2;
/// As `idle_rounds`: the shard has refused the question, and is not asked again before the watch's next event.
const REFUSED: u8 = u8::MAX;
const ASKING_AT_ONCE: usize = 2;

/// Never returns.
pub(crate) async fn keep_idle_watches_provable(coordinator: Arc<Coordinator>) {
    let mut rounds = interval(ROUND);
    loop {
        rounds.tick().await;
        let entries = coordinator.traffic.find(|entry| entry.is_live() && entry.carriable.get().is_some());
        let due = entries
            .iter()
            .filter_map(|entry| entry.carriable.get())
            .filter_map(|watch| Some((watch, watch.due()?)));
        let turns = Queue::new(ASKING_AT_ONCE);
        let questions = due.map(|(watch, position)| {
            let asked = watch.ask(position.saturating_add(1), u64::MAX, &turns);
            async move {
                if asked.await == Err(Setback::Final) {
                    lock(&watch.state).idle_rounds = REFUSED;
                }
            }
        });
        let questions = FuturesUnordered::from_iter(questions);
        // A shorter time than a request waits for its turn, after which all would go at once.
        let _ = timeout(ROUND / 2, questions.count()).await;
    }
}

impl OpenWatch {
    /// Counts a round. Returns the watch's position if it is time to ask.
    fn due(&self) -> Option<u64> {
        if query::is_set(self.request.query(), "allowWatchBookmarks") {
            return None;
        }
        let mut state = lock(&self.state);
        state.idle_rounds = state.idle_rounds.saturating_add(1);
        if state.idle_rounds != ROUNDS_UNTIL_ASKED {
            return None;
        }
        state.idle_rounds = 0;
        state.progress.position()
    }
}
