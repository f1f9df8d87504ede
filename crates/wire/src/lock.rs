//! Recognizes the objects that leader election uses as locks.

/// The annotation that marks a ConfigMap or an Endpoints object as a lock, in client-go and the libraries that copy it.
pub const LEADER_ANNOTATION: &str = "control-plane.alpha.kubernetes.io/leader";

/// Whether every object of this resource is a lock. `resource` is a plural, with or without its group.
pub fn is_lock_resource(resource: &str) -> bool {
    matches!(resource.split('.').next(), Some("leases" | "kopfpeerings" | "clusterkopfpeerings"))
}

/// Whether an object of this resource is a lock only if it has [`LEADER_ANNOTATION`].
pub fn may_be_lock(resource: &str) -> bool {
    matches!(resource, "configmaps" | "endpoints")
}

/// Whether `object`, which is an object or a patch in any encoding, is a lock.
pub fn is_lock(resource: &str, object: &[u8]) -> bool {
    is_lock_resource(resource)
        || (may_be_lock(resource) && memchr::memmem::find(object, LEADER_ANNOTATION.as_bytes()).is_some())
}
