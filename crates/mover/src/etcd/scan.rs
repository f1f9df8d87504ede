//! Reads a range of keys in order, in pages that cost etcd little memory and time.

use std::{collections::VecDeque, ops::Range};

use anyhow::ensure;
use bytes::Bytes;
use futures_util::{Stream, stream};

use super::{Etcd, KeyValue, errors::AnswerTooLarge, proto::RangeRequest};

/// etcd builds a whole answer in memory, and limits it only by its number of keys. Any key may be followed by values of
/// over 1 MiB, so the sizes seen so far allow no larger page. Only for a distant etcd is that risk worth the round trips.
const MAX_PAGE_KEYS: usize = 64;
/// The target size of a page, by the sizes on the page before.
const PAGE_BYTES: usize = 4 << 20;

pub(crate) struct Scan<'a> {
    etcd: &'a Etcd,
    /// The keys that have not been fetched.
    rest: Range<Bytes>,
    /// Where the next request ends. For each page etcd counts all keys in the range, so a range of the whole rest would
    /// take quadratic time.
    window_end: Bytes,
    revision: i64,
    page_keys: usize,
    page: VecDeque<KeyValue>,
}

impl<'a> Scan<'a> {
    /// Without a `revision`, each page is read at the latest revision.
    pub(crate) fn new(etcd: &'a Etcd, keys: Range<Bytes>, revision: Option<i64>) -> Self {
        let revision = revision.unwrap_or(0);
        Self {
            etcd,
            window_end: keys.end.clone(),
            rest: keys,
            revision,
            page_keys: MAX_PAGE_KEYS,
            page: VecDeque::new(),
        }
    }

    pub(crate) async fn next(&mut self) -> anyhow::Result<Option<KeyValue>> {
        self.peek().await?;
        Ok(self.page.pop_front())
    }

    pub(crate) async fn peek(&mut self) -> anyhow::Result<Option<&KeyValue>> {
        while self.page.is_empty() && !self.rest.is_empty() {
            self.fetch().await?;
        }
        Ok(self.page.front())
    }

    pub(crate) fn into_stream(self) -> impl Stream<Item = anyhow::Result<KeyValue>> {
        stream::try_unfold(self, async |mut scan| Ok(scan.next().await?.map(|stored| (stored, scan))))
    }

    async fn fetch(&mut self) -> anyhow::Result<()> {
        let request = RangeRequest {
            key: self.rest.start.clone(),
            range_end: self.window_end.clone(),
            limit: self.page_keys as i64,
            revision: self.revision,
        };
        let page = match self.etcd.range(request).await {
            Err(error) if error.is::<AnswerTooLarge>() && self.page_keys > 1 => {
                self.page_keys = self.page_keys.div_ceil(8);
                return Ok(());
            }
            result => result?,
        };
        ensure!(
            page.kvs.is_sorted_by_key(|stored| &stored.key),
            "{} does not sort keys by their bytes; give the column `name` of kine's table a binary collation",
            self.etcd.address.name
        );
        let bytes: usize = page.kvs.iter().map(|kv| kv.key.len() + kv.value.len()).sum();
        let distance = self.etcd.distance;
        if let Some(fitting) = (PAGE_BYTES * distance.min(2) * page.kvs.len()).checked_div(bytes) {
            self.page_keys = fitting.clamp(1, MAX_PAGE_KEYS * (2 * distance - 1));
        }
        match page.kvs.first().zip(page.kvs.last()).filter(|_| page.more) {
            Some((first, last)) => {
                // The smallest key after the last one.
                self.rest.start = [&last.key[..], b"\0"].concat().into();
                let end = window_after(&first.key, &last.key).filter(|end| *end < self.rest.end);
                self.window_end = end.unwrap_or_else(|| self.rest.end.clone());
            }
            None => self.rest.start = std::mem::replace(&mut self.window_end, self.rest.end.clone()),
        }
        self.page = page.kvs.into_iter().filter(|stored| !self.etcd.is_own(&stored.key)).collect();
        Ok(())
    }
}

/// The end of a range that probably holds some dozens of pages like the one from `first` to `last`: the keys that share
/// one byte less than those two do.
fn window_after(first: &[u8], last: &[u8]) -> Option<Bytes> {
    let shared = first.iter().zip(last).take_while(|(ours, theirs)| ours == theirs).count();
    let (byte, prefix) = last[..shared.checked_sub(1)?].split_last()?;
    Some([prefix, &[byte.checked_add(1)?]].concat().into())
}
