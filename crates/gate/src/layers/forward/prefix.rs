//! The `/clusters/<x>` prefix, which kcp needs and a plain API server does not know.

use http::{HeaderMap, HeaderValue, header::LOCATION};
use wire::{ClusterName, ShardKind};

/// Adds or strips the prefix as this kind of shard needs, or returns `None` if `target` needs no change. `prefix_len`
/// is the length of the target's prefix, and `implied` is the cluster of a target that has none.
pub(crate) fn adapt(
    target: &str,
    prefix_len: usize,
    kind: ShardKind,
    implied: Option<&ClusterName>,
) -> Option<String> {
    match kind {
        ShardKind::Kcp => implied.map(|cluster| format!("/clusters/{cluster}{target}")),
        ShardKind::Kubernetes if prefix_len == 0 => None,
        ShardKind::Kubernetes => {
            let rest = target.get(prefix_len..)?;
            // The slash after the cluster may be encoded, or absent.
            let rest = ["/", "%2F", "%2f"].iter().find_map(|slash| rest.strip_prefix(slash)).unwrap_or(rest);
            Some(format!("/{rest}"))
        }
    }
}

/// Names the cluster in the prefix, because the shard that a cluster has moved to may not know its workspace path.
pub(super) fn by_name(target: &str, prefix_len: usize, cluster: &ClusterName) -> Option<String> {
    target.get(prefix_len..).filter(|_| prefix_len > 0).map(|rest| format!("/clusters/{cluster}{rest}"))
}

/// Puts a stripped prefix back on a redirect, which would otherwise lead to another cluster.
pub(super) fn restore_in_redirect(response: &mut HeaderMap, prefix: &str, base_path: &str) {
    let location = response.get(LOCATION).and_then(|value| value.to_str().ok());
    let Some(path) = location.filter(|path| path.starts_with('/') && !path.starts_with("//")) else { return };
    let path = path.strip_prefix(base_path).filter(|rest| rest.starts_with('/')).unwrap_or(path);
    if let Ok(restored) = HeaderValue::try_from(format!("{prefix}{path}")) {
        response.insert(LOCATION, restored);
    }
}
