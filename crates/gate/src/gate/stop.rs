//! Stopping: become unready, close the port, let requests finish, end watches gradually, and deregister a replica.

use std::time::Duration;

use futures_util::future::join;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::{info, warn};

use super::Gate;
use crate::migration::ending;

/// At most this much of `shutdown.timeout` is reserved for closing the last connections and deregistering a replica.
const RESERVE: Duration = Duration::from_secs(2);
/// How often the remaining streams are ended. A closing connection may still admit requests, so once is not enough.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

impl Gate {
    /// Stops within the config's `shutdown.timeout`, and frees the ports and the state folder.
    /// `is_immediate` is for a person at a terminal: no delay, and streams end at once.
    pub async fn shut_down(self, is_immediate: bool) {
        let began = Instant::now();
        let limit = self.stopping.timeout;
        let reserve = RESERVE.min(limit / 4);
        let deadline = began + (limit - reserve);
        self.shutdown.unready.cancel();
        if !is_immediate {
            sleep_until(deadline.min(began + self.stopping.delay(self.replica.is_some()))).await;
        }
        self.stop_accepting();
        self.shutdown.connections.close();
        let end_streams = async {
            if !is_immediate {
                let spread = deadline.saturating_duration_since(Instant::now()) / 2;
                let _ =
                    timeout_at(deadline, ending::end_watches_over(&self.coordinator.traffic, spread)).await;
            }
            loop {
                ending::end_all(&self.coordinator.traffic);
                sleep(SWEEP_INTERVAL).await;
            }
        };
        let is_clean = tokio::select! {
            waited = timeout_at(deadline + reserve / 8, self.shutdown.connections.wait()) => waited.is_ok(),
            never = end_streams => never,
        };
        // Cut connections before deregistering. No barrier waits for a replica that has left, so such a replica must
        // not acknowledge any write.
        self.shutdown.cut.cancel();
        let closed = timeout_at(began + limit, self.shutdown.connections.wait()).await;
        let leave = async {
            if let Some(replica) = self.replica.as_ref().filter(|_| closed.is_ok()) {
                replica.leave().await;
            }
        };
        let _ = timeout_at(began + limit, join(leave, self.history.save())).await;
        if timeout_at(began + limit, self.coordinator.close_folder()).await.is_err() {
            warn!("the state folder stays locked until a write to it returns");
        }
        // Cutting is immediate, so this wait needs no timeout. It also covers the accept task, which holds the port.
        self.admin_shutdown.cut.cancel();
        self.admin_shutdown.connections.close();
        self.admin_shutdown.connections.wait().await;
        info!(all_requests_finished = is_clean, "stopped");
    }

    fn stop_accepting(&self) {
        self.shutdown.requested.cancel();
        // Removing the faults releases the requests that they delay.
        if let Some(faults) = &self.faults {
            faults.remove(|_| true);
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.stop_accepting();
        self.admin_shutdown.requested.cancel();
        self.replica.iter().for_each(|replica| replica.roster().left.cancel());
    }
}
