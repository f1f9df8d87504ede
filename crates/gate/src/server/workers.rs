//! Worker threads, each with its own runtime and its share of the client connections.
//!
//! A request stays on one thread. On a shared runtime, threads would wake each other every few requests.

use std::{io, sync::Arc};

use futures_util::FutureExt;
use tokio::runtime::{Builder, Handle};
use transport::descriptors::Descriptor;

/// What a runtime keeps open: its poller twice, its waker, and its end of the signal pipe.
const DESCRIPTORS_PER_RUNTIME: usize = 4;

/// The default has no threads, and serves on the current runtime.
#[derive(Clone, Default)]
pub struct Workers(Arc<[Arc<Handle>]>);

pub fn build_runtime(builder: &mut Builder) -> io::Result<tokio::runtime::Runtime> {
    // Run tasks that overflow a worker's queue first. Otherwise a shard's connection would keep reading while the
    // streams that it has woken wait, and their bytes would pile up outside every budget.
    builder.global_queue_interval(1).enable_all().build()
}

impl Workers {
    /// Starts threads that run until the process ends.
    pub fn start(count: usize) -> io::Result<Self> {
        let start_one = |_| {
            let runtime = build_runtime(&mut Builder::new_current_thread())?;
            let handle = runtime.handle().clone();
            let counted = [(); DESCRIPTORS_PER_RUNTIME].map(|()| Descriptor::take());
            std::thread::Builder::new().name("worker".into()).spawn(move || {
                let _counted = counted;
                runtime.block_on(std::future::pending::<()>());
            })?;
            Ok(Arc::new(handle))
        };
        (0..count).map(start_one).collect::<io::Result<_>>().map(Self)
    }

    /// Runs a connection on the worker with the fewest connections, as counted by the references to its `Arc`.
    pub(super) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let Some(worker) = self.0.iter().min_by_key(|worker| Arc::strong_count(worker)) else {
            return drop(tokio::spawn(connection));
        };
        let counted = worker.clone();
        worker.spawn(connection.map(|()| drop(counted)));
    }

    /// The live tasks of the workers and of the current runtime.
    pub(crate) fn tasks(&self) -> usize {
        let current = Handle::current();
        self.0
            .iter()
            .map(Arc::as_ref)
            .chain([&current])
            .map(|runtime| runtime.metrics().num_alive_tasks())
            .sum()
    }
}
