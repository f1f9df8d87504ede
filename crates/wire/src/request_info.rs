//! The verb and resource of a request, as the API server derives them.

use compact_str::{CompactString, format_compact};
use http::Method;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{ResourceVersion, query::Query};

/// What a request does. A request outside the resource tree has its method as its verb.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Proxy,
    Post,
    Put,
    Head,
    /// Every other method, so that callers cannot invent metric labels.
    #[default]
    Other,
}

impl Verb {
    pub const ALL: [Self; 13] = [
        Self::Get,
        Self::List,
        Self::Watch,
        Self::Create,
        Self::Update,
        Self::Patch,
        Self::Delete,
        Self::DeleteCollection,
        Self::Proxy,
        Self::Post,
        Self::Put,
        Self::Head,
        Self::Other,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
            Self::Proxy => "proxy",
            Self::Post => "post",
            Self::Put => "put",
            Self::Head => "head",
            Self::Other => "other",
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Get | Self::List | Self::Watch)
    }

    /// Whether the request's body is an object or a patch.
    pub fn has_object(self) -> bool {
        matches!(self, Self::Create | Self::Update | Self::Patch)
    }

    pub fn is_deletion(self) -> bool {
        matches!(self, Self::Delete | Self::DeleteCollection)
    }

    pub fn is_write(self) -> bool {
        self.has_object() || self.is_deletion()
    }

    fn of_method(method: &Method, on_resource: bool) -> Self {
        match (method, on_resource) {
            (&Method::GET, _) | (&Method::HEAD, true) => Self::Get,
            (&Method::HEAD, false) => Self::Head,
            (&Method::POST, true) => Self::Create,
            (&Method::POST, false) => Self::Post,
            (&Method::PUT, true) => Self::Update,
            (&Method::PUT, false) => Self::Put,
            (&Method::PATCH, _) => Self::Patch,
            (&Method::DELETE, _) => Self::Delete,
            _ => Self::Other,
        }
    }
}

/// Whether a resource, given with its group, is one of the two that serve Events.
pub fn is_events(resource: &str) -> bool {
    matches!(resource, "events" | "events.events.k8s.io")
}

/// A request in the API server's terms. Parts that the request does not have are empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestInfo {
    pub verb: Verb,
    pub group: CompactString,
    pub resource: CompactString,
    pub subresource: CompactString,
    pub namespace: CompactString,
    pub name: CompactString,
    /// The resourceVersion from which a list or watch resumes.
    pub resource_version: Option<ResourceVersion>,
    /// Whether a list or watch says `resourceVersion=0`, and so accepts a state of any age.
    pub accepts_any_version: bool,
    /// Whether a watch begins with an `ADDED` event for every existing object, and so is a list too.
    pub begins_with_state: bool,
    /// The `continue` parameter of a paged list.
    pub continue_token: Option<Box<str>>,
    /// How many trailing segments of the path belong to a proxied service instead of the API.
    pub(super) proxied_segments: usize,
}

impl RequestInfo {
    /// `path` is percent-decoded and without its cluster prefix; `query` is raw.
    pub(super) fn parse(method: &Method, path: &str, query: &str) -> Self {
        let mut segments = Vec::with_capacity(8);
        segments.extend(path.trim_matches('/').split(['/']));
        let (group, rest) = match segments.as_slice() {
            ["api", _version, rest @ ..] if !rest.is_empty() => ("", rest),
            ["apis", group, _version, rest @ ..] if !rest.is_empty() => (*group, rest),
            _ => return Self { verb: Verb::of_method(method, false), ..Self::default() },
        };
        let (verb, rest) = match rest {
            ["watch", rest @ ..] => (Verb::Watch, rest),
            ["proxy", rest @ ..] => (Verb::Proxy, rest),
            _ => (Verb::of_method(method, true), rest),
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace] | ["namespaces", namespace, "status" | "finalize", ..] => {
                (*namespace, rest)
            }
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", rest),
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default();
        // kcp's wildcard clients append the API's identity hash to the resource, after a colon.
        let resource = part(0).split(':').next().unwrap_or_default();
        let (subresource, proxied_segments) = match (verb, part(2)) {
            (Verb::Proxy, _) => ("", rest.len().saturating_sub(2)),
            (_, "proxy") => ("proxy", rest.len() - 3),
            (_, subresource) => (subresource, 0),
        };
        let mut info = Self {
            verb,
            group: group.into(),
            resource: resource.into(),
            subresource: subresource.into(),
            namespace: namespace.into(),
            name: part(1).into(),
            proxied_segments,
            ..Self::default()
        };
        match verb {
            Verb::Delete if info.name.is_empty() => info.verb = Verb::DeleteCollection,
            Verb::Get if info.name.is_empty() => info.read_options(&Query::parse(query)),
            Verb::Watch => info.read_options(&Query::parse(query)),
            _ => {}
        }
        info
    }

    fn read_options(&mut self, query: &Query<'_>) {
        if self.verb == Verb::Get {
            self.verb = if query.is_watch() { Verb::Watch } else { Verb::List };
            let is_segment = |name: &String| name != "." && name != ".." && !name.contains(['/', '%']);
            self.name = query.selected_name().filter(is_segment).unwrap_or_default().into();
        }
        self.resource_version = query.resource_version.as_deref().and_then(ResourceVersion::specific);
        self.accepts_any_version = query.resource_version.as_deref() == Some("0");
        self.begins_with_state = self.verb == Verb::Watch
            && query.sends_initial_events().unwrap_or(self.resource_version.is_none());
        if self.verb == Verb::List {
            self.continue_token = query.continue_token.as_deref().filter(|t| !t.is_empty()).map(Into::into);
        }
    }

    /// Whether the request has a resourceVersion or a continue token, which is valid only on the shard that issued it.
    pub fn resumes(&self) -> bool {
        self.resource_version.is_some() || self.continue_token.is_some()
    }

    /// The resource and its group, as kubectl and the API server's messages spell them: `pods`, `deployments.apps`.
    pub fn qualified_resource(&self) -> CompactString {
        match self.group.as_str() {
            "" => self.resource.clone(),
            group => format_compact!("{}.{group}", self.resource),
        }
    }

    /// Whether the API server proxies the request to a Pod, Service or Node, so that the query is not the API's.
    pub fn is_proxied(&self) -> bool {
        self.verb == Verb::Proxy || self.subresource == "proxy"
    }

    /// Whether the request is a TokenReview, a SubjectAccessReview or the like: a POST that stores nothing.
    pub fn is_review(&self) -> bool {
        self.verb == Verb::Create
            && self.subresource.is_empty()
            && matches!(&*self.group, "authentication.k8s.io" | "authorization.k8s.io")
            && self.resource.ends_with("reviews")
    }

    /// Whether the API server lets the response stream without a time limit.
    pub fn is_long_running(&self) -> bool {
        matches!(self.verb, Verb::Watch | Verb::Proxy)
            || matches!(self.subresource.as_str(), "attach" | "exec" | "proxy" | "log" | "portforward")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(request: &str) -> RequestInfo {
        let (method, target) = request.split_once(' ').unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        RequestInfo::parse(&method.parse().unwrap(), path, query)
    }

    #[test]
    fn requests_are_read_as_the_api_server_reads_them() {
        // verb group/resource/subresource namespace/name
        for (request, expected) in [
            ("GET /", "get // /"),
            ("GET /api/v1", "get // /"),
            ("GET /apis/apps/v1/", "get // /"),
            ("GET /version?watch=1", "get // /"),
            ("POST /healthz", "post // /"),
            ("WATCH /healthz", "other // /"),
            ("GET /api/v1/pods", "list /pods/ /"),
            ("HEAD /api/v1/pods/", "list /pods/ /"),
            ("GET /api/v1/pods?watch", "watch /pods/ /"),
            ("GET /api/v1/pods:abc123?watch=1", "watch /pods/ /"),
            ("GET /api/v1/pods?fieldSelector=metadata.name%3Dx", "list /pods/ /x"),
            ("GET /api/v1/pods?fieldSelector=metadata.name%3Da/b", "list /pods/ /"),
            ("GET /api/v1/namespaces", "list /namespaces/ /"),
            ("GET /api/v1/namespaces/n", "get /namespaces/ n/n"),
            ("PUT /api/v1/namespaces/n/finalize", "update /namespaces/finalize n/n"),
            ("GET /api/v1/namespaces/n/pods/p?watch=1", "get /pods/ n/p"),
            ("GET /api/v1/namespaces/n/pods/p/log/extra", "get /pods/log n/p"),
            ("GET /api/v1/watch/namespaces/n/pods/p?watch=false", "watch /pods/ n/p"),
            ("POST /api/v1/watch/pods", "watch /pods/ /"),
            ("GET /api/v1/proxy/namespaces/n/pods/p/a/b", "proxy /pods/ n/p"),
            ("POST /apis/apps/v1/namespaces/n/deployments", "create apps/deployments/ n/"),
            ("PATCH /apis/apps/v1/namespaces/n/deployments/d/scale", "patch apps/deployments/scale n/d"),
            ("DELETE /api/v1/nodes/x", "delete /nodes/ /x"),
            ("DELETE /api/v1/nodes", "deletecollection /nodes/ /"),
            ("OPTIONS /api/v1/nodes", "other /nodes/ /"),
        ] {
            let RequestInfo { verb, group, resource, subresource, namespace, name, .. } = parse(request);
            let seen = format!("{} {group}/{resource}/{subresource} {namespace}/{name}", verb.as_str());
            assert_eq!(seen, expected, "{request}");
        }
    }

    #[test]
    fn only_lists_and_watches_resume() {
        for (request, resumes) in [
            ("GET /api/v1/pods?resourceVersion=5", true),
            ("GET /api/v1/pods?resourceVersion=00", true),
            ("GET /api/v1/pods?continue=abc", true),
            ("GET /api/v1/watch/nodes/x?resourceVersion=5", true),
            ("GET /api/v1/pods?resourceVersion=0", false),
            ("GET /api/v1/pods?resourceVersion=&continue=", false),
            ("GET /api/v1/pods?watch=1&continue=abc", false),
            ("GET /api/v1/nodes/x?resourceVersion=5", false),
            ("DELETE /api/v1/pods?resourceVersion=5", false),
            ("GET /api/v1?resourceVersion=5", false),
        ] {
            assert_eq!(parse(request).resumes(), resumes, "{request}");
        }
    }
}
