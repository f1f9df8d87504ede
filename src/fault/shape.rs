//! Slows or cuts a body, whatever is in it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Fault, Subject,
    action::{Throttle, Truncate},
    registry::Claim,
};
use crate::message::Body;

const SLICES_PER_SECOND: u32 = 20;
/// A broken stream loses what hyper has yet to write, so that gets this long to leave.
const FLUSH_GRACE: Duration = Duration::from_millis(50);

pub(super) async fn broken() -> Result<Bytes, axum::Error> {
    sleep(FLUSH_GRACE).await;
    Err(axum::Error::new("a fault broke the stream"))
}

pub(super) fn throttle(body: Body, action: &Throttle, fault: Arc<Fault>) -> Body {
    let rate = action.bytes_per_second.get();
    let slice_len = rate.div_ceil(SLICES_PER_SECOND) as usize;
    let start = (body.into_data_stream(), Bytes::new(), Instant::now(), fault);
    Body::from_stream(stream::unfold(start, move |(mut source, mut rest, mut due, fault)| async move {
        if rest.is_empty() {
            match source.next().await? {
                // Silence earns no burst.
                Ok(chunk) => (rest, due) = (chunk, due.max(Instant::now())),
                Err(error) => return Some((Err(error), (source, rest, due, fault))),
            }
        }
        let slice = rest.split_to(slice_len.min(rest.len()));
        due += Duration::from_secs(slice.len() as u64) / rate;
        if fault.ended.run_until_cancelled(sleep_until(due)).await.is_none() {
            let whole = [slice, std::mem::take(&mut rest)].concat();
            return Some((Ok(whole.into()), (source, rest, due, fault)));
        }
        Some((Ok(slice), (source, rest, due, fault)))
    }))
}

/// A body that is no longer than the limit passes whole, and costs the fault nothing.
pub(super) fn truncate(body: Body, action: &Truncate, claim: Claim, subject: Subject) -> Body {
    let (mut room, mut claim) = (action.after_bytes, Some(claim));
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
    use crate::fault::{Faults, registry::tests::add};

    #[tokio::test(start_paused = true)]
    async fn a_throttled_body_takes_its_size_over_the_rate_until_the_fault_ends() {
        for (lifetime, seconds) in [("1m", 10), ("3s", 3)] {
            let fault = add(&Faults::new(), "f", &format!("hang: {{}}, for: {lifetime}")).unwrap();
            let action = Throttle { bytes_per_second: 100.try_into().unwrap() };
            let (began, content) = (Instant::now(), (0..1000).map(|n| n as u8).collect::<Vec<_>>());
            let read = crate::message::read_body(throttle(content.clone().into(), &action, fault), 1000);
            assert_eq!(read.await.unwrap(), content);
            assert_eq!(began.elapsed().as_secs(), seconds);
        }
    }
}
