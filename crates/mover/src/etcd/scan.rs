//! Reads a range of keys in order, in pages of bounded size.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;

use super::{Etcd, KeyValue, TooLarge, proto::RangeRequest};

/// The target size of a page. etcd limits a page only by key count, so the count adapts to the sizes seen so far.
const PAGE_BYTES: usize = 4 << 20;
const FIRST_PAGE_KEYS: usize = 64;
const MAX_PAGE_KEYS: usize = 2048;

pub(crate) struct Scan<'a> {
    etcd: &'a Etcd,
    /// The keys that have not been fetched. `None` after the last page.
    rest: Option<Range<Bytes>>,
    revision: i64,
    page_keys: usize,
    page: VecDeque<KeyValue>,
}

impl<'a> Scan<'a> {
    /// Without a `revision`, each page is read at the latest revision.
    pub(crate) fn new(etcd: &'a Etcd, keys: Range<Bytes>, revision: Option<i64>) -> Self {
        let revision = revision.unwrap_or(0);
        Self { etcd, rest: Some(keys), revision, page_keys: FIRST_PAGE_KEYS, page: VecDeque::new() }
    }

    pub(crate) async fn next(&mut self) -> anyhow::Result<Option<KeyValue>> {
        while self.page.is_empty()
            && let Some(rest) = self.rest.clone()
        {
            self.fetch(rest).await?;
        }
        Ok(self.page.pop_front())
    }

    async fn fetch(&mut self, Range { start, end }: Range<Bytes>) -> anyhow::Result<()> {
        let request = RangeRequest {
            key: start,
            range_end: end.clone(),
            limit: self.page_keys as i64,
            revision: self.revision,
        };
        let page = match self.etcd.range(request).await {
            Err(error) if error.is::<TooLarge>() && self.page_keys > 1 => {
                self.page_keys = self.page_keys.div_ceil(8);
                return Ok(());
            }
            result => result?,
        };
        let bytes: usize = page.kvs.iter().map(|kv| kv.key.len() + kv.value.len()).sum();
        let fitting = PAGE_BYTES * page.kvs.len() / bytes.max(1);
        self.page_keys = fitting.clamp(1, MAX_PAGE_KEYS.min(4 * self.page_keys));
        // The smallest key after the last one.
        self.rest =
            page.kvs.last().filter(|_| page.more).map(|last| [&last.key[..], b"\0"].concat().into()..end);
        self.page = page.kvs.into();
        Ok(())
    }
}
