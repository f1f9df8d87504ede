//! Small helpers for state that threads share.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use arc_swap::{ArcSwap, Guard};

/// Locks a mutex, ignoring poison. Callers keep their data consistent between statements, so one panic is no reason to
/// fail every later request.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The current thread's number, counted from 0, so that threads can spread over several locks.
pub fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}

/// A value that can be replaced while other threads read it. Clones share the value.
pub struct Swap<T>(Arc<ArcSwap<T>>);

impl<T> Clone for Swap<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> From<T> for Swap<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(ArcSwap::from_pointee(value)))
    }
}

impl<T> Swap<T> {
    pub fn get(&self) -> Arc<T> {
        self.0.load_full()
    }

    /// Cheaper than `get`, but not to be held across an await.
    pub fn peek(&self) -> Guard<Arc<T>> {
        self.0.load()
    }

    pub fn set_shared(&self, value: Arc<T>) {
        self.0.store(value);
    }

    pub fn set(&self, value: T) {
        self.0.store(Arc::new(value));
    }
}
