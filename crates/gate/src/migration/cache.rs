//! A cache of the shards' answers to the gate's own requests: path lookups and identity reviews. Clients choose the
//! keys, so both the number of entries and the rate of those requests are bounded.

use std::{
    convert::Infallible,
    hash::Hash,
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use quick_cache::sync::Cache;
use tokio::sync::Mutex;

const QUESTIONS_PER_SECOND: NonZeroU32 = NonZeroU32::new(200).unwrap();

struct Entry<V> {
    answer: Option<V>,
    /// Whether the key has ever had an answer. Such keys skip the rate limit, so that made-up keys cannot starve them.
    is_proven: bool,
    /// When the shard was asked, and when the result expires.
    validity: Option<(Instant, Instant)>,
}

pub(super) struct RateLimitedCache<K, V> {
    /// Only the holder of an entry's lock asks the shard, so concurrent requests for one key share the answer.
    known: Cache<K, Arc<Mutex<Entry<V>>>>,
    limiter: DefaultDirectRateLimiter,
}

impl<K: Clone + Eq + Hash, V: Clone> RateLimitedCache<K, V> {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            known: Cache::new(capacity),
            limiter: RateLimiter::direct(Quota::per_second(QUESTIONS_PER_SECOND)),
        }
    }

    /// Returns the cached answer, or else calls `ask`, which also says how long to cache its result. With `since`, a
    /// cached answer counts only if it was asked for then or later. Returns `None` if the rate limit forbids asking.
    pub(super) async fn get<F: Future<Output = (Option<V>, Duration)>>(
        &self,
        key: &K,
        since: Option<Instant>,
        ask: impl FnOnce() -> F,
    ) -> Option<V> {
        let known = self.known.get(key);
        let is_new = known.is_none();
        // Checked before the key is inserted, so that a flood of new keys cannot evict the proven keys either.
        if is_new && self.limiter.check().is_err() {
            return None;
        }
        let blank =
            || Ok::<_, Infallible>(Arc::new(Entry { answer: None, is_proven: false, validity: None }.into()));
        let Ok(entry) = known.map_or_else(|| self.known.get_or_insert_with(key, blank), Ok);
        let mut entry = entry.lock().await;
        let now = Instant::now();
        let is_answered = entry.answer.is_some();
        if entry.validity.is_some_and(|(asked, until)| now < until && (!is_answered || since <= Some(asked)))
        {
            return entry.answer.clone();
        }
        if !is_new && !entry.is_proven && self.limiter.check().is_err() {
            return None;
        }
        let (answer, lifetime) = Box::pin(ask()).await;
        let is_proven = entry.is_proven || answer.is_some();
        let validity = Some((now, Instant::now() + lifetime));
        *entry = Entry { answer: answer.clone(), is_proven, validity };
        answer
    }
}
