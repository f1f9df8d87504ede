//! Copies bytes both ways after a 101, until both sides have closed or the gate ends the stream.

use std::{
    io,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::TryStreamExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    time::{sleep, timeout},
};
use tokio_util::io::{ReaderStream, StreamReader};
use tracing::debug;
use transport::{
    http::{Body, BoxError},
    sync::lock,
};

use crate::migration::traffic::{EndReason, RequestKind, Ticket};

/// How long one side of a filtered watch may go on after the other has closed.
const CLOSE_GRACE: Duration = Duration::from_millis(500);

type Filter = Box<dyn FnOnce(Body) -> Body + Send>;

/// Functions through which layers wrap the bytes that a shard sends through a tunnel, as they would wrap a response's
/// body. The `Arc<Mutex>` is there only because request extensions must be `Clone` and `Sync`.
#[derive(Clone, Default)]
pub struct Filters(Arc<Mutex<Vec<Filter>>>);

impl Filters {
    pub fn add<B>(request: &mut http::Request<B>, filter: impl FnOnce(Body) -> Body + Send + 'static) {
        lock(&request.extensions_mut().get_or_insert_default::<Self>().0).push(Box::new(filter));
    }
}

pub(super) async fn run(client: OnUpgrade, shard: OnUpgrade, filters: Filters, ticket: Arc<Ticket>) {
    let filters = std::mem::take(&mut *lock(&filters.0));
    let ended = async {
        // At shutdown, allow time for a filter to close the WebSocket, and for the client to answer.
        if ticket.ending().await == EndReason::Shutdown && ticket.entry.kind == RequestKind::Watch {
            sleep(2 * CLOSE_GRACE).await;
        }
    };
    tokio::select! {
        biased;
        () = ended => {}
        result = copy(client, shard, filters, ticket.entry.kind) => if let Err(error) = result {
            debug!(%error, "tunnel broke");
        },
    }
}

async fn copy(
    client: OnUpgrade,
    shard: OnUpgrade,
    filters: Vec<Filter>,
    kind: RequestKind,
) -> Result<(), BoxError> {
    let (client, shard) = tokio::try_join!(client, shard)?;
    let mut client = TokioIo::new(client);
    let mut shard = TokioIo::new(shard);
    if filters.is_empty() {
        copy_bidirectional(&mut client, &mut shard).await?;
        return Ok(());
    }
    let (from_shard, mut to_shard) = tokio::io::split(shard);
    let (mut from_client, mut to_client) = tokio::io::split(client);
    // The innermost layer added its filter last, and must see the bytes first.
    let raw = Body::from_stream(ReaderStream::new(from_shard));
    let filtered = filters.into_iter().rev().fold(raw, |body, filter| filter(body));
    let mut filtered = StreamReader::new(filtered.into_data_stream().map_err(io::Error::other));
    let down = async {
        tokio::io::copy_buf(&mut filtered, &mut to_client).await?;
        to_client.shutdown().await
    };
    let up = async {
        // A filter may keep the tunnel open after the shard has closed, so the client is still read.
        if tokio::io::copy(&mut from_client, &mut to_shard).await.is_err() {
            tokio::io::copy(&mut from_client, &mut tokio::io::sink()).await?;
        }
        to_shard.shutdown().await
    };
    if kind != RequestKind::Watch {
        tokio::try_join!(down, up)?;
        return Ok(());
    }
    let mut down = pin!(down);
    let mut up = pin!(up);
    // A filter may also delay the shard's close, so the client's close alone must end the tunnel.
    tokio::select! {
        sent = &mut down => { sent?; timeout(CLOSE_GRACE, up).await?? }
        sent = &mut up => { sent?; timeout(CLOSE_GRACE, down).await?? }
    }
    Ok(())
}
