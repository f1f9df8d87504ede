//! The actions `throttle` and `truncate`, which slow or cut a body without parsing it.

use std::{sync::Arc, time::Duration};

use axum::body::BodyDataStream;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until};
use transport::http::Body;

use super::{
    Fault, Subject,
    action::{Throttle, Truncate},
    registry::BudgetClaim,
};

const SLICES_PER_SECOND: u32 = 20;
/// How long to wait before breaking a stream, because the break discards whatever hyper has not written yet.
const FLUSH_GRACE: Duration = Duration::from_millis(50);

pub(super) async fn broken() -> Result<Bytes, axum::Error> {
    sleep(FLUSH_GRACE).await;
    Err(axum::Error::new("a fault broke the stream"))
}

pub(super) fn throttle(body: Body, action: &Throttle, fault: Arc<Fault>) -> Body {
    let source = body.into_data_stream();
    let rate = action.bytes_per_second.get();
    let start = Throttled { source, rate, rest: Bytes::new(), due: Instant::now(), fault };
    Body::from_stream(stream::unfold(start, |mut state| async { Some((state.next().await?, state)) }))
}

struct Throttled {
    source: BodyDataStream,
    rate: u32,
    rest: Bytes,
    due: Instant,
    fault: Arc<Fault>,
}

impl Throttled {
    async fn next(&mut self) -> Option<Result<Bytes, axum::Error>> {
        if self.rest.is_empty() {
            match self.source.next().await? {
                // Time spent waiting for the shard does not allow a burst afterwards.
                Ok(chunk) => (self.rest, self.due) = (chunk, self.due.max(Instant::now())),
                error => return Some(error),
            }
        }
        let len = self.rest.len().min(self.rate.div_ceil(SLICES_PER_SECOND) as usize);
        self.due += Duration::from_secs(len as u64) / self.rate;
        let is_slowed = self.fault.ended.run_until_cancelled(sleep_until(self.due)).await.is_some();
        Some(Ok(self.rest.split_to(if is_slowed { len } else { self.rest.len() })))
    }
}

/// Breaks the stream after `after_bytes`. A body within that limit passes whole, and uses none of the fault's `count`.
pub(super) fn truncate(body: Body, action: &Truncate, claim: BudgetClaim, subject: Subject) -> Body {
    let mut room = action.after_bytes;
    let mut claim = Some(claim);
    Body::from_stream(body.into_data_stream().flat_map(move |mut chunk| {
        let mut is_cut = false;
        if let Ok(bytes) = &mut chunk {
            let len = bytes.len() as u64;
            if let Some(claim) = claim.take_if(|claim| len > room && !claim.fault.ended.is_cancelled()) {
                claim.fire(&subject);
                bytes.truncate(room as usize);
                is_cut = true;
            }
            room = room.saturating_sub(len);
        }
        stream::iter([chunk]).chain(stream::iter(is_cut.then_some(())).then(|()| broken()))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layers::fault::{Faults, registry::tests::add};

    #[tokio::test(start_paused = true)]
    async fn a_throttled_body_takes_its_size_over_the_rate_until_the_fault_ends() {
        for (lifetime, seconds) in [("1m", 10), ("3s", 3)] {
            let fault = add(&Faults::new(), "f", &format!("hang: {{}}, for: {lifetime}")).unwrap();
            let action = Throttle { bytes_per_second: 100.try_into().unwrap() };
            let began = Instant::now();
            let content = (0..1000).map(|n| n as u8).collect::<Vec<_>>();
            let read = transport::http::read_body(throttle(content.clone().into(), &action, fault), 1000);
            assert_eq!(read.await.unwrap(), content);
            assert_eq!(began.elapsed().as_secs(), seconds);
        }
    }
}
