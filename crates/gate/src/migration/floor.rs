//! Judges a request by its cluster's floor.
//!
//! After a move that raised the destination's counter, every version of the origin is at or below the floor, and every
//! version of the destination is above it. So one comparison does the fence's job, with nothing to remember.

use http::{StatusCode, Uri};
use wire::{Continuation, RequestInfo, ResourceVersion, Status, is_dns_label, query};

use super::state::Floor;

impl Floor {
    /// Whether the floor applies to the request's resource. Aggregated APIs have resourceVersions of their own.
    pub(super) fn covers(&self, info: &RequestInfo) -> bool {
        !info.resource.is_empty()
            && !self.exempt_groups.iter().any(|group| *group == info.group)
            && !self.spares_resource(info)
    }

    pub(super) fn spares_resource(&self, info: &RequestInfo) -> bool {
        let is_requested =
            |name: &String| name.split_once('.').unwrap_or((name, "")) == (&*info.resource, &*info.group);
        self.exempt_resources.iter().any(is_requested)
    }

    /// Whether a list, watch or continue token resumes from a version at or below the floor.
    pub(super) fn expires(&self, info: &RequestInfo) -> bool {
        let is_old =
            |version: &ResourceVersion| version.number().is_some_and(|number| number <= self.revision);
        let page = info.continue_token.as_deref().and_then(Continuation::decode);
        info.resource_version.as_ref().is_some_and(is_old)
            || matches!(&page, Some(Continuation::At(version)) if is_old(version))
    }
}

pub(super) fn expired() -> Status {
    let message =
        "the logical cluster has been migrated, and this resourceVersion is from before; list again";
    Status::new(StatusCode::GONE, message)
}

/// A list of one object, which the caller of a list or watch of a core resource may make too.
pub(super) fn shortest_list(info: &RequestInfo) -> Option<Uri> {
    let RequestInfo { group, namespace, resource, .. } = info;
    let is_plain =
        group.is_empty() && is_dns_label(resource) && (namespace.is_empty() || is_dns_label(namespace));
    let namespace = if namespace.is_empty() { String::new() } else { format!("namespaces/{namespace}/") };
    format!("/api/v1/{namespace}{resource}?limit=1").parse().ok().filter(|_| is_plain)
}

/// Turns a read at `resourceVersion=0` into a consistent read. `None` for any other URI.
///
/// A shard answers a read at 0 from its watch cache, which may not hold the whole copy yet. Also, the cache of a quiet
/// resource keeps a version below the floor, so the gate would expire the client's next watch.
pub(crate) fn as_consistent_read(uri: &Uri) -> Option<Uri> {
    let raw = uri.query().filter(|raw| query::value(raw, "resourceVersion").as_deref() == Some("0"))?;
    // A watch with `sendInitialEvents` must keep its `resourceVersionMatch`. Any other read must lose it.
    let unwanted: &[&str] = match query::value(raw, "sendInitialEvents") {
        Some(_) => &["resourceVersion"],
        None => &["resourceVersion", "resourceVersionMatch"],
    };
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = format!("{}?{}", uri.path(), query::without(raw, unwanted)).parse().ok();
    Uri::from_parts(parts).ok()
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
    use http::{HeaderMap, Method};
    use wire::Address;

    use super::*;

    #[test]
    fn only_a_number_at_or_below_the_floor_expires() {
        let floor = Floor {
            revision: 100,
            exempt_groups: vec!["metrics.k8s.io".into()],
            exempt_resources: vec!["events".into()],
        };
        let page = |version: i64| {
            format!(
                "api/v1/pods?continue={}",
                BASE64_URL_SAFE_NO_PAD.encode(format!(r#"{{"rv":{version}}}"#))
            )
        };
        for (target, is_expired) in [
            ("api/v1/pods?resourceVersion=100", true),
            ("api/v1/pods?resourceVersion=101", false),
            ("api/v1/pods?watch=1&resourceVersion=99", true),
            ("api/v1/watch/pods?resourceVersion=0099", true),
            ("api/v1/pods?resourceVersion=0", false),
            ("api/v1/pods?resourceVersion=abc", false),
            ("api/v1/nodes/n?resourceVersion=5", false),
            ("apis/metrics.k8s.io/v1/pods?resourceVersion=5", false),
            ("apis/apps/v1/deployments?resourceVersion=5", true),
            ("api/v1/pods?continue=opaque", false),
            (&page(100), true),
            (&page(101), false),
            (&page(-1), false),
        ] {
            let uri = format!("/{target}").parse().unwrap();
            let (_, info) = Address::parse(&Method::GET, &uri, &HeaderMap::new(), false).unwrap();
            assert_eq!(floor.covers(&info) && floor.expires(&info), is_expired, "{target}");
        }
    }

    #[test]
    fn a_read_at_zero_loses_its_version_and_nothing_else() {
        for (query, expected) in [
            ("limit=5&resourceVersion=0", Some("limit=5")),
            ("resourceVersion=0&resourceVersionMatch=NotOlderThan&a=%3D", Some("a=%3D")),
            ("resource%56ersion=%30&resourceVersion=7", Some("")),
            (
                "sendInitialEvents=true&resourceVersion=0&resourceVersionMatch=NotOlderThan",
                Some("sendInitialEvents=true&resourceVersionMatch=NotOlderThan"),
            ),
            ("resourceVersion=7&resourceVersion=0", None),
            ("limit=5", None),
        ] {
            let changed = as_consistent_read(&format!("https://gate/api/v1/pods?{query}").parse().unwrap());
            let expected = expected.map(|query| format!("https://gate/api/v1/pods?{query}"));
            assert_eq!(changed.map(|uri| uri.to_string()), expected, "{query}");
        }
    }
}
