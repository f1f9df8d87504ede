//! Copies bytes both ways after a 101, until both sides have closed or the gate ends the stream.

use std::sync::{Arc, Mutex};

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::io::InspectReader;
use tracing::debug;

use crate::{message::BoxError, sync::lock, traffic::Ticket};

/// Sees the shard's bytes before the client does.
pub(crate) type Tap = Box<dyn FnMut(&[u8]) + Send>;

/// What an upgrade needs if it succeeds. It is shared only because a request's extensions must be.
#[derive(Clone)]
pub(crate) struct Tunnel {
    ticket: Arc<Ticket>,
    tap: Option<Arc<Mutex<Tap>>>,
}

impl Tunnel {
    pub(crate) fn new(ticket: Arc<Ticket>, tap: Option<Tap>) -> Self {
        Self { ticket, tap: tap.map(|tap| Arc::new(Mutex::new(tap))) }
    }

    pub(super) async fn run(self, client: OnUpgrade, shard: OnUpgrade) {
        let Self { ticket, tap } = self;
        let copy = async move {
            let (client, shard) = tokio::try_join!(client, shard)?;
            let show = move |bytes: &[u8]| tap.iter().for_each(|tap| lock(tap)(bytes));
            tokio::io::copy_bidirectional(
                &mut TokioIo::new(client),
                &mut InspectReader::new(TokioIo::new(shard), show),
            )
            .await?;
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
}
