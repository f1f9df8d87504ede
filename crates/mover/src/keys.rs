//! What the keys of an API server's etcd mean for a move. Each key here is without the server's prefix.

use std::ops::Range;

use memchr::memmem;

use crate::etcd::KeyValue;

/// Keys that describe a server, and not the cluster that it serves. They are neither copied nor removed.
const OWN_PREFIXES: [&str; 3] = ["masterleases/", "peerserverleases/", "storageversions/"];
/// A server's identity Lease has one of these prefixes, and then a hash of 26 characters in base 32.
const IDENTITY_LEASES: [&str; 2] = ["leases/kube-system/apiserver-", "leases/kube-system/kube-apiserver-"];
const OWN_KEYS: [&str; 5] = [
    // Coordinated leader election.
    "leases/kube-system/leader-election-controller",
    "services/endpoints/default/kubernetes",
    "endpointslices/default/kubernetes",
    "configmaps/kube-system/extension-apiserver-authentication",
    // kine's.
    "health",
];

/// Resources that the API server reconciles against other resources, and that are therefore copied after those:
///
/// - The server finishes deleting a CustomResourceDefinition that has no objects.
/// - It deletes the APIService of a group that has no CustomResourceDefinition.
/// - It marks a FlowSchema whose priority level is missing.
/// - It deletes an IPAddress that is a minute old and has no Service, and frees such node ports in `ranges`.
///
/// The list is in key order.
const COPIED_LAST: [&str; 5] =
    [DEFINITIONS, "apiregistration.k8s.io/", "flowschemas/", "ipaddresses/", "ranges/"];
const DEFINITIONS: &str = "apiextensions.k8s.io/";

/// Further resources that controllers inside the API server write.
const ALSO_MAINTAINED: [&str; 3] = ["events/", "prioritylevelconfigurations/", "servicecidrs/"];

/// The seal, and then the role and binding that let anyone read it.
pub(super) const SEAL_KEYS: [&str; 3] = [
    "validatingwebhookconfigurations/shardgate-seal",
    "clusterroles/shardgate-seal",
    "clusterrolebindings/shardgate-seal",
];
/// The start of the name of each object by which the mover tests what a server enforces.
pub(super) const PROBE_PREFIX: &str = "shardgate-probe-";

/// The kinds of objects that decide which requests an API server admits. The server reads each from a cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rules {
    Rbac,
    MutatingWebhooks,
    ValidatingWebhooks,
    MutatingPolicies,
    ValidatingPolicies,
}

impl Rules {
    pub(super) const ALL: [Self; 5] = [
        Self::Rbac,
        Self::MutatingWebhooks,
        Self::ValidatingWebhooks,
        Self::MutatingPolicies,
        Self::ValidatingPolicies,
    ];

    /// The resources, each of which is also the first part of its objects' keys. A binding follows what it binds.
    pub(super) fn resources(self) -> &'static [&'static str] {
        match self {
            Self::Rbac => &["clusterroles", "clusterrolebindings", "roles", "rolebindings"],
            Self::MutatingWebhooks => &["mutatingwebhookconfigurations"],
            Self::ValidatingWebhooks => &["validatingwebhookconfigurations"],
            Self::MutatingPolicies => &["mutatingadmissionpolicies", "mutatingadmissionpolicybindings"],
            Self::ValidatingPolicies => &["validatingadmissionpolicies", "validatingadmissionpolicybindings"],
        }
    }

    pub(super) fn of(key: &[u8]) -> Option<Self> {
        let resource = key.split(|byte| *byte == b'/').next()?;
        Self::ALL.into_iter().find(|rules| is_any(rules.resources(), resource))
    }
}

/// Objects that a new server makes for itself.
const DEFAULT_KEYS: [&str; 9] = [
    "namespaces/default",
    "namespaces/kube-node-lease",
    "namespaces/kube-public",
    "namespaces/kube-system",
    "services/specs/default/kubernetes",
    "servicecidrs/kubernetes",
    "priorityclasses/system-cluster-critical",
    "priorityclasses/system-node-critical",
    "configmaps/kube-system/kube-apiserver-legacy-service-account-token-tracking",
];
/// Resources whose default objects are recognized by a label or annotation, because their names vary by release.
const DEFAULT_MARKS: [(&str, &str); 7] = [
    ("clusterroles/", "rbac-defaults"),
    ("clusterrolebindings/", "rbac-defaults"),
    ("roles/", "rbac-defaults"),
    ("rolebindings/", "rbac-defaults"),
    ("flowschemas/", "apf.kubernetes.io/autoupdate-spec"),
    ("prioritylevelconfigurations/", "apf.kubernetes.io/autoupdate-spec"),
    ("apiregistration.k8s.io/", "kube-aggregator.kubernetes.io/automanaged"),
];

fn has_any(prefixes: &[&str], key: &[u8]) -> bool {
    prefixes.iter().any(|prefix| key.starts_with(prefix.as_bytes()))
}

fn is_any(keys: &[&str], key: &[u8]) -> bool {
    keys.iter().any(|known| known.as_bytes() == key)
}

pub(super) fn is_own(key: &[u8]) -> bool {
    let is_hash =
        |rest: &[u8]| rest.len() == 26 && rest.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'2'..=b'7'));
    has_any(&OWN_PREFIXES, key)
        || is_any(&OWN_KEYS, key)
        || is_shardgates(key)
        || IDENTITY_LEASES.iter().any(|prefix| key.strip_prefix(prefix.as_bytes()).is_some_and(is_hash))
}

/// Whether the key is a part of a seal or of a probe.
fn is_shardgates(key: &[u8]) -> bool {
    let is_probe = || {
        let rest = key.splitn(2, |byte| *byte == b'/').nth(1).unwrap_or_default();
        rest.strip_prefix(b"default/").unwrap_or(rest).starts_with(PROBE_PREFIX.as_bytes())
    };
    is_any(&SEAL_KEYS, key) || (Rules::of(key).is_some() && is_probe())
}

/// If the key is a CustomResourceDefinition that is being deleted, its value without the mark of that deletion.
/// Only a value in plain JSON can be recognized.
pub(super) fn definition_before_deletion(key: &[u8], value: &[u8]) -> Option<Vec<u8>> {
    if !key.starts_with(DEFINITIONS.as_bytes()) {
        return None;
    }
    let mut definition: serde_json::Value = serde_json::from_slice(value).ok()?;
    definition.get_mut("metadata")?.as_object_mut()?.remove("deletionTimestamp")?;
    serde_json::to_vec(&definition).ok()
}

/// The built-in resources whose keys do not begin with their plural.
const OTHERWISE_NAMED: [(&str, &str); 5] = [
    ("nodes", "minions"),
    ("services", "services/specs"),
    ("endpoints", "services/endpoints"),
    ("replicationcontrollers", "controllers"),
    ("ingresses", "ingress"),
];
/// Keys that no API serves.
const NOT_OBJECTS: [&str; 3] = ["masterleases/", "peerserverleases/", "ranges/"];

/// The prefix that the keys of a resource's objects have if it is a custom resource, and if it is built in.
pub(super) fn prefixes_of(group: &str, plural: &str) -> [String; 2] {
    let built_in =
        OTHERWISE_NAMED.iter().find(|(name, _)| *name == plural).map_or(plural, |(_, prefix)| prefix);
    [format!("{group}/{plural}/"), format!("{built_in}/")]
}

/// Where an object's key puts it.
#[derive(Debug, PartialEq)]
pub(super) struct Place<'a> {
    /// What all keys of the resource begin with, up to a slash.
    pub(super) prefix: &'a str,
    /// The resource's plural. Without a group in the key, that is only the usual naming.
    pub(super) resource: &'a str,
    pub(super) has_group: bool,
    /// Empty if the object has none.
    pub(super) namespace: &'a str,
}

impl<'a> Place<'a> {
    /// `None` if the key is not an object's.
    pub(super) fn of(key: &'a [u8]) -> Option<Self> {
        let key = std::str::from_utf8(key).ok().filter(|_| !has_any(&NOT_OBJECTS, key))?;
        let (first, mut rest) = key.split_once('/')?;
        let has_group = first.contains('.');
        let mut resource = first;
        if has_group || first == "services" {
            (resource, rest) = rest.split_once('/')?;
        }
        let prefix = &key[..key.len() - rest.len()];
        let renamed = OTHERWISE_NAMED.iter().find(|(_, stored)| prefix.strip_suffix('/') == Some(stored));
        let namespace = rest.split_once('/').map_or("", |(namespace, _)| namespace);
        Some(Self { prefix, resource: renamed.map_or(resource, |(plural, _)| plural), has_group, namespace })
    }
}

/// Ranges that hold each of a server's own objects, and few other keys. The seal is first, because an aggregated API
/// server that has it in its cache refuses writes.
pub(super) fn ranges_with_own_objects() -> impl Iterator<Item = Range<String>> {
    let prefixes = SEAL_KEYS.into_iter().chain(IDENTITY_LEASES).chain(OWN_KEYS).chain(["storageversions/"]);
    prefixes.map(|prefix| prefix.to_owned()..format!("{prefix}\x7f"))
}

/// Whether a sealed API server goes on changing this key by itself, so that no client has lost a write there.
pub(super) fn is_busywork(key: &[u8], stored: &KeyValue) -> bool {
    let is_status = key.starts_with(b"apiregistration.k8s.io/") && stored.was_updated();
    is_status || is_default(key, &stored.value) && !key.starts_with(b"namespaces/")
}

pub(super) fn is_event(key: &[u8]) -> bool {
    key.starts_with(b"events/")
}

/// Within one batch, the keys of a stage are written only once those of the earlier stages have been.
pub(super) fn stage(key: &[u8]) -> u8 {
    match has_any(&COPIED_LAST, key) {
        false => 0,
        true if key.starts_with(DEFINITIONS.as_bytes()) => 1,
        true => 2,
    }
}

/// Whether the API server may write this object by itself, with no client.
pub(super) fn is_maintained(key: &[u8], value: &[u8]) -> bool {
    has_any(&COPIED_LAST, key) || has_any(&ALSO_MAINTAINED, key) || is_default(key, value)
}

/// Whether a new, unused server could hold this object. Encryption hides labels, so an encrypted value has no marks.
pub(super) fn is_default(key: &[u8], value: &[u8]) -> bool {
    let is_marked = |(prefix, mark): &(&str, &str)| {
        key.starts_with(prefix.as_bytes()) && memmem::find(value, mark.as_bytes()).is_some()
    };
    is_own(key)
        || is_any(&DEFAULT_KEYS, key)
        || has_any(&["events/", "ipaddresses/", "ranges/"], key)
        || DEFAULT_MARKS.iter().any(is_marked)
}

/// Ranges that hold every key once, in the order in which to copy them. An empty end stands for the end of all keys.
pub(super) fn copy_order() -> Vec<Range<String>> {
    let last = COPIED_LAST.map(under);
    gaps_around(&last).chain(last.clone()).collect()
}

/// The ranges that hold every key outside `ranges`, which are in key order and do not overlap.
pub(super) fn gaps_around(ranges: &[Range<String>]) -> impl Iterator<Item = Range<String>> {
    let starts = std::iter::once(String::new()).chain(ranges.iter().map(|range| range.end.clone()));
    let ends = ranges.iter().map(|range| range.start.clone()).chain([String::new()]);
    starts.zip(ends).map(|(start, end)| start..end)
}

/// The keys that begin with `prefix`, which ends in a slash.
pub(super) fn under(prefix: &str) -> Range<String> {
    prefix.to_owned()..after_all_under(prefix)
}

/// The first key after those that begin with `prefix`, which ends in a slash. The character after a slash is `0`.
pub(super) fn after_all_under(prefix: &str) -> String {
    format!("{}0", prefix.strip_suffix('/').unwrap_or(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_has_one_place_in_the_order_and_what_is_repaired_comes_last() {
        let place = |key: &str| {
            let holds =
                |range: &Range<String>| *range.start <= *key && (range.end.is_empty() || *key < *range.end);
            let places = Vec::from_iter(
                copy_order().iter().enumerate().filter(|(_, range)| holds(range)).map(|(at, _)| at),
            );
            assert_eq!(places.len(), 1, "{key}");
            places[0]
        };
        for key in ["", "a", "flowschemas", "flowschemas.example.com/x", "flowschemas0", "ranges", "zz", "~"]
        {
            assert!(place(key) < place("apiregistration.k8s.io/x"), "{key}");
        }
        for (first, then) in [
            ("services/specs/a/b", "ipaddresses/10.0.0.9"),
            ("services/specs/a/b", "ranges/servicenodeports"),
            ("prioritylevelconfigurations/x", "flowschemas/x"),
            ("zed.io/xs/a/b", "apiextensions.k8s.io/customresourcedefinitions/xs.zed.io"),
            ("apiextensions.k8s.io/customresourcedefinitions/x", "apiregistration.k8s.io/apiservices/x"),
        ] {
            assert!(
                place(first) < place(then) && stage(first.as_bytes()) < stage(then.as_bytes()),
                "{first}"
            );
        }
    }

    #[test]
    fn a_key_names_its_resource_and_namespace() {
        for (key, expected) in [
            ("pods/team/web", Some("pods/ pods team")),
            ("minions/n1", Some("minions/ nodes ")),
            ("services/specs/team/web", Some("services/specs/ services team")),
            ("services/endpoints/team/web", Some("services/endpoints/ endpoints team")),
            ("example.com/ingress/team/web", Some("example.com/ingress/ ingress team")),
            (
                "apiregistration.k8s.io/apiservices/v1.apps",
                Some("apiregistration.k8s.io/apiservices/ apiservices "),
            ),
            ("ranges/servicenodeports", None),
            ("health", None),
        ] {
            let place =
                Place::of(key.as_bytes()).map(|at| format!("{} {} {}", at.prefix, at.resource, at.namespace));
            assert_eq!(place.as_deref(), expected, "{key}");
        }
    }

    #[test]
    fn a_users_object_is_neither_a_servers_own_nor_a_default() {
        for key in [
            "leases/kube-system/kube-controller-manager",
            "leases/kube-system/apiserver-network-proxy",
            "services/endpoints/default/kubernetes-dashboard",
            "namespaces/default2",
            "clusterrolebindings/system:made-by-a-user",
            "configmaps/default/rbac-defaults",
        ] {
            assert!(!is_maintained(key.as_bytes(), b"k8s:enc:aescbc"), "{key}");
        }
        assert!(is_own(b"clusterroles/shardgate-seal") && !is_own(b"roles/default/shardgate-seal"));
        assert!(is_own(b"leases/kube-system/apiserver-eqt674mfxb4j56mrjjkoe7b7ii"));
        assert!(is_default(b"clusterroles/view", b"..kubernetes.io/bootstrapping..rbac-defaults.."));
    }
}
