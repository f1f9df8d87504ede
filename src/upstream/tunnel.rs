//! Copies bytes both ways after a 101, until both sides have closed or the gate ends the stream.

use std::sync::Arc;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tracing::debug;

use crate::{message::BoxError, traffic::Ticket};

pub(super) async fn run(client: OnUpgrade, shard: OnUpgrade, ticket: Arc<Ticket>) {
    let copy = async {
        let (client, shard) = tokio::try_join!(client, shard)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(shard)).await?;
        Ok::<_, BoxError>(())
    };
    tokio::select! {
        biased;
        _ = ticket.ending() => {}
        result = copy => if let Err(error) = result {
            debug!(%error, "tunnel broke");
        },
    }
}
