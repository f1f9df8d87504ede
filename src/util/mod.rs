//! Small helpers that know nothing of HTTP or Kubernetes.

pub(crate) mod clock;
pub(crate) mod descriptors;
pub(crate) mod duration;
pub(crate) mod files;
pub(crate) mod log_queue;
pub(crate) mod secret;
pub(crate) mod sync;
pub(crate) mod text;
pub(crate) mod throttle;
