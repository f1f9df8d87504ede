//! Which logical cluster a request is for, however it is spelled.

use http::{HeaderMap, Method, Uri, header::AUTHORIZATION};

use crate::{RequestInfo, Verb, WorkspacePath, names::InvalidName, query::unescape, token::claimed_cluster};

/// The clusters that a request reaches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// The request names no cluster.
    Unnamed,
    /// `*`: all of a shard's clusters.
    Wildcard,
    /// One cluster, as the caller spelled it.
    Cluster(WorkspacePath),
}

impl Scope {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Unnamed => "",
            Self::Wildcard => "*",
            Self::Cluster(path) => path.as_str(),
        }
    }
}

/// Where a request is going.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub scope: Scope,
    /// The length of the leading `/clusters/<x>` in the raw path, or 0.
    pub prefix_len: usize,
}

/// Where a request is going and what it does. The classify layer leaves it in the request's extensions, in an `Arc`.
#[derive(Debug)]
pub struct Classified {
    pub address: Address,
    pub info: RequestInfo,
}

/// Why a request's cluster cannot be determined with certainty.
#[derive(Debug, thiserror::Error)]
pub enum BadAddress {
    #[error("the request target is not a path")]
    NotAPath,
    #[error("the path has a malformed percent escape")]
    Escape,
    #[error(
        "the path has an empty, \".\" or \"..\" segment, so its cluster is ambiguous; send the clean path"
    )]
    Segment,
    #[error(transparent)]
    Cluster(#[from] InvalidName),
}

impl Address {
    /// Classifies a request as a shard would. `read_claim`: whether the shard routes by the token's claim, as kcp does.
    pub fn parse(
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        read_claim: bool,
    ) -> Result<(Self, RequestInfo), BadAddress> {
        let raw = uri.path();
        if !raw.starts_with('/') {
            return Err(BadAddress::NotAPath);
        }
        let path = unescape(raw).ok_or(BadAddress::Escape)?;
        let claim = if read_claim { applicable_claim(raw, headers) } else { None };
        let (mut cluster, mut rest, prefix_len) = match (claim.as_deref(), split_cluster(&path)) {
            (None, Some((cluster, rest))) => (Some(cluster), rest, raw_len(raw, path.len() - rest.len())),
            (claim, _) => (claim, &*path, 0),
        };
        // kcp looks for `/services/` after stripping the prefix, and the inner cluster is the one reached.
        if let Some((inner, inner_rest)) = split_virtual_workspace(rest) {
            cluster.map(scope).transpose()?;
            cluster = Some(inner);
            rest = inner_rest;
        }
        let info = RequestInfo::parse(method, rest, uri.query().unwrap_or_default());
        if !is_unambiguous(&path, info.proxied_segments)
            && !is_harmless_if_cleaned(method, &path, rest, &info, uri)
        {
            return Err(BadAddress::Segment);
        }
        Ok((Self { scope: cluster.map_or(Ok(Scope::Unnamed), scope)?, prefix_len }, info))
    }
}

fn scope(cluster: &str) -> Result<Scope, InvalidName> {
    if cluster == "*" { Ok(Scope::Wildcard) } else { cluster.parse().map(Scope::Cluster) }
}

/// The cluster in the bearer token's claim, if kcp would route by it. kcp decides that on the undecoded path.
fn applicable_claim(raw: &str, headers: &HeaderMap) -> Option<String> {
    let is_sharded = || headers.get("x-kubernetes-sharded-request").is_some_and(|value| !value.is_empty());
    if raw.starts_with("/clusters/") || raw.starts_with("/services/") || is_sharded() {
        return None;
    }
    claimed_cluster(headers.get(AUTHORIZATION)?.as_bytes())
}

/// Splits `/<segment><rest>`.
fn split_segment(path: &str) -> Option<(&str, &str)> {
    let path = path.strip_prefix('/')?;
    Some(path.split_at(path.find('/').unwrap_or(path.len())))
}

/// Splits `/clusters/<x><rest>`.
fn split_cluster(path: &str) -> Option<(&str, &str)> {
    split_segment(path.strip_prefix("/clusters")?)
}

/// Splits `/services/<kind>/…/clusters/<x><rest>`. By position, because an export may be named `clusters`.
fn split_virtual_workspace(path: &str) -> Option<(&str, &str)> {
    let (kind, mut rest) = split_segment(path.strip_prefix("/services")?)?;
    let parameters = match kind {
        "apiexport" | "replication" | "cache" => 2,
        "initializingworkspaces" | "terminatingworkspaces" | "apiresourceschema" => 1,
        "migratingworkspaces" => 0,
        _ => return split_cluster(&rest[rest.find("/clusters/")?..]),
    };
    for _ in 0..parameters {
        rest = split_segment(rest)?.1;
    }
    split_cluster(rest)
}

/// How many bytes of the percent-encoded `raw` make up its first `decoded_len` decoded bytes.
fn raw_len(raw: &str, decoded_len: usize) -> usize {
    (0..decoded_len).fold(0, |at, _| at + if raw.as_bytes().get(at) == Some(&b'%') { 3 } else { 1 })
}

/// Whether `path.Clean`, which shards apply at several points and which can change the cluster, leaves the path alone.
/// The tail of a proxy URL belongs to the service behind it, so it may hold anything but a `..` that climbs out of it.
fn is_unambiguous(path: &str, proxied_segments: usize) -> bool {
    let trimmed = path.trim_end_matches('/');
    if path.len() - trimmed.len() > 1 && proxied_segments == 0 {
        return false;
    }
    let mut from_the_end = trimmed.as_bytes().rsplit(|byte| *byte == b'/');
    let climbs = from_the_end.by_ref().take(proxied_segments).fold(0usize, |climbs, segment| match segment {
        b".." => climbs + 1,
        b"" | b"." => climbs,
        _ => climbs.saturating_sub(1),
    });
    // The leading slash leaves one empty segment.
    climbs == 0 && from_the_end.filter(|segment| matches!(*segment, b"" | b"." | b"..")).count() == 1
}

/// Whether a path with empty or `.` segments may pass, like `/api/v1/namespaces//pods`. `rest` follows the cluster.
///
/// Those segments must come after `/api` or `/apis`, where removing them cannot change the cluster. Removing them must
/// also leave the request the same, unless only the namespace is empty. The example is then either a list of Pods, or a get
/// of the namespace `pods`. The gate judges it as the list, which is the stricter reading.
fn is_harmless_if_cleaned(method: &Method, path: &str, rest: &str, info: &RequestInfo, uri: &Uri) -> bool {
    let before = &path[..path.len() - rest.len()];
    let is_in_api = (rest.starts_with("/api/") || rest.starts_with("/apis/"))
        && is_unambiguous(&format!("{before}/api"), 0);
    if !is_in_api || rest.split('/').any(|segment| segment == "..") {
        return false;
    }
    let kept = Vec::from_iter(rest.split('/').filter(|segment| !matches!(*segment, "" | ".")));
    let cleaned = RequestInfo::parse(method, &kept.join("/"), uri.query().unwrap_or_default());
    let named = ["/namespaces//", "/namespaces/./"]
        .iter()
        .fold(rest.to_owned(), |path, odd| path.replacen(odd, "/namespaces/n/", 1));
    let is_only_namespace =
        matches!(&*info.namespace, "" | ".") && is_unambiguous(named.trim_end_matches('/'), 0);
    let reads_many = |info: &RequestInfo| matches!(info.verb, Verb::List | Verb::Watch) && method.is_safe();
    let is_plain = |info: &RequestInfo| !reads_many(info) && !info.is_long_running() && !info.is_review();
    let is_no_laxer = match is_plain(&cleaned) {
        true => is_plain(info) || reads_many(info),
        false => reads_many(&cleaned) && cleaned.verb == info.verb,
    };
    cleaned == *info || (is_only_namespace && is_no_laxer)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use proptest::prelude::*;

    use super::*;
    use crate::{properties::clean, token::BASE64_URL};

    fn parse(target: &str, headers: &HeaderMap) -> Result<(Address, RequestInfo), BadAddress> {
        Address::parse(&Method::GET, &target.parse().unwrap(), headers, true)
    }

    /// `<cluster> <verb> <resource>`, or `400`.
    fn describe(target: &str, headers: &HeaderMap) -> String {
        let Ok((address, info)) = parse(target, headers) else { return "400".into() };
        let cluster = if address.scope == Scope::Unnamed { "-" } else { address.scope.as_str() };
        format!("{cluster} {} {}", info.verb.as_str(), info.resource).trim().into()
    }

    fn token_for(cluster: &str) -> HeaderMap {
        let payload = BASE64_URL.encode(format!(r#"{{"kubernetes.io":{{"clusterName":"{cluster}"}}}}"#));
        HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer e30.{payload}.c2ln").parse().unwrap())])
    }

    #[test]
    fn every_spelling_of_a_cluster_is_seen() {
        for (target, expected) in [
            ("/", "- get"),
            ("/api/v1/pods", "- list pods"),
            ("/clusters", "- get"),
            ("/clustersx/a", "- get"),
            ("/clusters/a", "a get"),
            ("/clusters/a/", "a get"),
            ("/clusters/a/api/v1/pods?watch=1", "a watch pods"),
            ("/%63lusters/root%3Aorg%2Fapi/v1/pods", "root:org list pods"),
            ("/clusters/%2A/api/v1/pods", "* list pods"),
            ("/clusters/a/clusters/b/api/v1/pods", "a get"),
            ("/services/apiexport/root:p/clusters/clusters/a/api/v1/pods", "a list pods"),
            ("/services/apiexport/clusters/x/clusters/*/api/v1/pods", "* list pods"),
            ("/services/replication/p/s/clusters/a/api/v1/pods", "a list pods"),
            ("/services/initializingworkspaces/root:i/clusters/a/api/v1/pods", "a list pods"),
            ("/services/terminatingworkspaces/t/clusters/a/api", "a get"),
            ("/services/apiresourceschema/c/clusters/*/api", "* get"),
            ("/services/migratingworkspaces/clusters/a/apis/g/v/dumps", "a list dumps"),
            ("/services/cache/shards/s/clusters/a/api/v1/pods", "a list pods"),
            ("/services/custom/x/y/z/clusters/a/api/v1/pods", "a list pods"),
            ("/services/apiexport/p/e", "- get"),
            ("/clusters/b/services/apiexport/p/e/clusters/a/api/v1/pods", "a list pods"),
        ] {
            assert_eq!(describe(target, &HeaderMap::new()), expected, "{target}");
        }
    }

    #[test]
    fn a_path_that_a_shard_might_clean_is_refused() {
        let proxy = "/clusters/a/api/v1/namespaces/n/services/s/proxy";
        for (target, is_refused) in [
            ("//clusters/a/api", true),
            ("/clusters//a/api", true),
            ("/clusters/a//b/api", true),
            ("/clusters/a/api//", false),
            ("/clusters/a/api/v1/namespaces//pods?watch=1", false),
            ("/clusters/a/api/v1/watch/namespaces//pods", false),
            ("/clusters/a/api/v1/namespaces//n/pods?watch=1", true),
            ("/clusters/a/apis//migration.kcp.io/v1alpha1/logicalclusterdumps/d", true),
            ("/clusters/a/api/v1//pods?watch=1", true),
            ("/clusters/a/api/v1/namespaces/n/./pods", true),
            ("/services/apiexport//e/clusters/a/api/v1/pods", true),
            ("/services//apiexport/p/e/clusters/a/api/v1/pods", true),
            ("/clusters/a/./api", true),
            ("/clusters/a/../b/api", true),
            ("/clusters/a/%2e%2e%2fb/api", true),
            ("/clusters/", true),
            ("/clusters/A/api", true),
            ("/clusters/%FF/services/migratingworkspaces/clusters/a", true),
            ("/api/%zz", true),
            ("/api/%", true),
            ("*", true),
            ("/clusters/a/api/v1/namespaces/../services/s/proxy/x", true),
            (&format!("{proxy}/../x"), true),
            (&format!("{proxy}/x//../../y"), true),
            (&format!("{proxy}/x/../y"), false),
            (&format!("{proxy}/http:%2F%2Fx/.//"), false),
            ("/api/v1/nodes/a..b", false),
        ] {
            assert_eq!(parse(target, &HeaderMap::new()).is_err(), is_refused, "{target}");
        }
    }

    #[test]
    fn a_tokens_claim_names_the_cluster_when_the_raw_path_does_not() {
        let mut headers = token_for("t");
        assert_eq!(describe("/api/v1/pods", &headers), "t list pods");
        assert_eq!(describe("/clusters/a/api/v1/pods", &headers), "a list pods");
        assert_eq!(describe("/services/x", &headers), "- get");
        assert_eq!(describe("/%63lusters/a/api/v1/pods", &headers), "t get");
        assert_eq!(describe("/api", &token_for("a/../b")), "400");
        let (unread, _) = Address::parse(&Method::GET, &Uri::from_static("/api"), &headers, false).unwrap();
        assert_eq!(unread.scope, Scope::Unnamed);
        headers.insert("x-kubernetes-sharded-request", "1".parse().unwrap());
        assert_eq!(describe("/api/v1/pods", &headers), "- list pods");
    }

    fn odd_paths() -> impl Strategy<Value = String> {
        let pieces = [
            "clusters/a",
            "clusters/b",
            "clusters",
            "api/v1",
            "nodes/n/proxy",
            "services/migratingworkspaces",
            "watch",
            "namespaces",
            "x",
            "",
            ".",
            "..",
            "../..",
        ];
        prop::collection::vec(prop::sample::select(pieces.to_vec()), 1..9)
            .prop_map(|p| format!("/{}", p.join("/")))
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4000))]

        #[test]
        fn cleaning_an_accepted_path_never_changes_its_cluster(path in odd_paths()) {
            if let Ok((address, _)) = parse(&path, &HeaderMap::new()) {
                prop_assert_eq!(address.scope, parse(&clean(&path), &HeaderMap::new()).unwrap().0.scope);
            }
        }

        #[test]
        fn percent_encoding_changes_nothing(path in odd_paths(), mask in any::<u64>()) {
            let encode = |(at, byte): (usize, u8)| match at > 0 && mask >> (at % 64) & 1 == 1 {
                true => format!("%{byte:02x}"),
                false => char::from(byte).to_string(),
            };
            let encoded: String = path.bytes().enumerate().map(encode).collect();
            let read = |raw: &str| {
                let (address, info) = parse(raw, &HeaderMap::new()).ok()?;
                Some((address.scope, info, unescape(&raw[address.prefix_len..])?.into_owned()))
            };
            prop_assert_eq!(read(&encoded), read(&path));
        }

        #[test]
        fn an_accepted_prefix_lies_within_the_path(target in "/(clusters/|services/)?([a-c/%2Ff?&=é:*.]|api/v1/){0,30}") {
            if let Ok(uri) = target.parse::<Uri>()
                && let Ok((address, _)) = Address::parse(&Method::GET, &uri, &HeaderMap::new(), true)
            {
                prop_assert!(uri.path().is_char_boundary(address.prefix_len));
            }
        }
    }
}
