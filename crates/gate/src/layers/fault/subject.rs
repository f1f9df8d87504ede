//! The attributes of a request that faults are matched against.

use std::sync::Arc;

use http::{HeaderName, header::USER_AGENT, request::Parts};
use wire::{
    Classified, ClusterName, FaultName, RequestInfo, Scope, WorkspacePath, headers::AUDIT_ID, lock,
    query::unescape,
};

use crate::layers::buffered::BufferedObject;

/// A callback in a request's extensions. It is called each time a fault acts on that request.
#[derive(Clone)]
pub struct InjectionListener(pub Arc<OnInjection>);

/// Takes the fault's name and the key of its action.
type OnInjection = dyn Fn(&FaultName, &'static str) + Send + Sync;

#[derive(Clone)]
pub struct Subject {
    /// For a create, `read_body` fills in the name from the body.
    pub info: RequestInfo,
    /// The `generateName` in the body of a create, once `read_body` has read it.
    pub(super) generate_name: String,
    /// Whether the request is for a leader election lock. For a ConfigMap or Endpoints, only `read_body` can tell.
    pub is_lock: bool,
    pub scope: Scope,
    /// The name of the cluster that `scope` refers to, if the gate knows it.
    pub(crate) cluster: Option<ClusterName>,
    /// The percent-decoded path.
    pub path: String,
    pub user_agent: String,
    pub(crate) audit_id: String,
    listener: Option<InjectionListener>,
}

impl Subject {
    pub fn new(parts: &Parts, classified: &Classified, cluster: Option<ClusterName>) -> Self {
        let header = |name: HeaderName| {
            parts
                .headers
                .get(name)
                .map(|value| String::from_utf8_lossy(value.as_bytes()).into())
                .unwrap_or_default()
        };
        Self {
            info: classified.info.clone(),
            generate_name: String::new(),
            is_lock: lock::is_lock_resource(&classified.info.resource),
            scope: classified.address.scope.clone(),
            cluster,
            path: unescape(parts.uri.path()).unwrap_or_default().into(),
            user_agent: header(USER_AGENT),
            audit_id: header(AUDIT_ID),
            listener: parts.extensions.get().cloned(),
        }
    }

    /// Takes the name and `generateName` from the body of a create, whose URL has no name, and recognizes a lock.
    pub fn read_body(&mut self, object: &BufferedObject) {
        self.is_lock = lock::is_lock(&self.info.resource, &object.bytes);
        if let Some(metadata) = object.metadata.as_ref().filter(|_| self.info.name.is_empty()) {
            self.info.name = metadata.name.as_str().into();
            self.generate_name.clone_from(&metadata.generate_name);
        }
    }

    /// Reports an injection to the request's `InjectionListener`, if it has one.
    pub fn note_injection(&self, fault: &FaultName, action: &'static str) {
        self.listener.iter().for_each(|listener| listener.0(fault, action));
    }

    pub(super) fn is_in(&self, cluster: &WorkspacePath) -> bool {
        cluster.as_str() == self.cluster.as_ref().map_or(self.scope.as_str(), ClusterName::as_str)
    }

    /// The path with and without its `/clusters/<name>` prefix.
    pub(super) fn paths(&self) -> [&str; 2] {
        let below = self.path.strip_prefix("/clusters/").and_then(|rest| Some(&rest[rest.find('/')?..]));
        [&self.path, below.unwrap_or(&self.path)]
    }

    /// From a request line such as `GET /api`.
    #[cfg(test)]
    pub(crate) fn of_line(line: &str, user_agent: &str) -> Self {
        let (method, target) = line.split_once(' ').unwrap();
        let request = http::Request::builder().method(method).uri(target).header(USER_AGENT, user_agent);
        let (parts, ()) = request.body(()).unwrap().into_parts();
        let (address, info) = wire::Address::parse(&parts.method, &parts.uri, &parts.headers, false).unwrap();
        Self::new(&parts, &Classified { address, info }, None)
    }
}
