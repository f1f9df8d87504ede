//! Locking without a panic of its own.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Every mutex here guards data that is whole between statements, so poison is no reason to fail
/// every later request.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
