//! Which objects are locks of a leader election.

/// What marks a ConfigMap or an Endpoints object as a lock, in client-go and the libraries that copy it.
pub const LEADER_ANNOTATION: &str = "control-plane.alpha.kubernetes.io/leader";

/// Whether every object of this resource is a lock. `resource` is a plural, with or without its group.
pub fn is_lock_resource(resource: &str) -> bool {
    matches!(resource.split('.').next(), Some("leases" | "kopfpeerings" | "clusterkopfpeerings"))
}

/// Whether only an object's content tells if it is a lock.
pub fn may_be_lock(resource: &str) -> bool {
    matches!(resource, "configmaps" | "endpoints")
}

/// `object` is an object or a patch, in any encoding.
pub fn is_lock(resource: &str, object: &[u8]) -> bool {
    is_lock_resource(resource)
        || (may_be_lock(resource) && memchr::memmem::find(object, LEADER_ANNOTATION.as_bytes()).is_some())
}
