//! Which requests a fault is for.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use wire::{RequestInfo, Verb, WorkspacePath, event::ObjectMeta};

use super::{Invalid, Subject, spec::given};

const ANY: &str = "*";

/// A request matches if it matches every key that is given. A list matches if any of its items does.
#[serde_with::apply(Option => #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Match {
    /// Names or workspace paths.
    #[schema(value_type = Option<Vec<String>>)]
    pub clusters: Option<Vec<WorkspacePath>>,
    pub verbs: Option<Vec<Verb>>,
    /// `""` is the core group, and `*` any.
    pub api_groups: Option<Vec<String>>,
    /// `pods`, with its subresources; `pods/status`; `deployments.apps`; `*`.
    pub resources: Option<Vec<String>>,
    pub namespaces: Option<Vec<String>>,
    pub names: Option<Vec<String>>,
    /// Prefixes of the path, with or without its `/clusters/<name>`.
    pub paths: Option<Vec<String>>,
    /// Prefixes of the User-Agent.
    pub user_agents: Option<Vec<String>>,
    /// Whether the request asks for a later page of a list.
    pub continued: Option<bool>,
    /// Whether the request is a list or watch with a continue token, or a resourceVersion other than `0`.
    pub resumes: Option<bool>,
    /// Whether the request is for a leader election lock: a Lease, or a write of a ConfigMap or Endpoints that names a
    /// leader.
    pub locks: Option<bool>,
    #[schema(no_recursion)]
    pub except: Option<Box<Match>>,
}

fn any<T>(items: &Option<Vec<T>>, fits: impl FnMut(&T) -> bool) -> bool {
    items.as_ref().is_none_or(|items| items.iter().any(fits))
}

fn is(pattern: &str, value: &str) -> bool {
    pattern == value || (pattern == ANY && !value.is_empty())
}

fn is_resource(pattern: &str, info: &RequestInfo) -> bool {
    let (resource, subresource) = pattern.split_once('/').unzip();
    let resource = resource.unwrap_or(pattern);
    (is(resource, &info.resource) || resource == info.qualified_resource())
        && subresource.is_none_or(|subresource| is(subresource, &info.subresource))
}

impl Match {
    pub fn fits(&self, subject: &Subject) -> bool {
        self.fits_object(subject, &subject.info.namespace, &subject.info.name)
    }

    /// Like `fits`, but with the name and namespace of the event's object in place of the watch's.
    pub(super) fn fits_event(&self, watch: &Subject, object: &ObjectMeta) -> bool {
        match object.name.as_str() {
            "" => self.fits(watch),
            name => self.fits_object(watch, &object.namespace, name),
        }
    }

    fn fits_object(&self, subject: &Subject, namespace: &str, name: &str) -> bool {
        let info = &subject.info;
        any(&self.clusters, |cluster| subject.is_in(cluster))
            && any(&self.verbs, |verb| *verb == info.verb)
            && any(&self.api_groups, |group| {
                !info.resource.is_empty() && (group == ANY || *group == info.group)
            })
            && any(&self.resources, |resource| is_resource(resource, info))
            && any(&self.namespaces, |pattern| is(pattern, namespace))
            && any(&self.names, |pattern| is(pattern, name))
            && any(&self.paths, |prefix| subject.paths().iter().any(|path| path.starts_with(prefix)))
            && any(&self.user_agents, |prefix| subject.user_agent.starts_with(prefix))
            && self.continued.is_none_or(|continued| continued == info.continue_token.is_some())
            && self.resumes.is_none_or(|resumes| resumes == info.resumes())
            && self.locks.is_none_or(|locks| locks == subject.is_lock)
            && !self.except.as_ref().is_some_and(|except| except.fits_object(subject, namespace, name))
    }

    /// `false` only if no request with this verb can fit.
    pub(super) fn may_match(&self, verb: Verb) -> bool {
        let is_collection = matches!(verb, Verb::List | Verb::Watch);
        let names_a_resource = [&self.api_groups, &self.resources, &self.namespaces, &self.names]
            .iter()
            .any(|key| key.is_some());
        let leads_to_resources = |path: &String| {
            let roots = ["/api/", "/apis/", "/clusters/", "/services/"];
            roots.iter().any(|root| root.starts_with(path) || path.starts_with(root))
        };
        let is_in_its_group = |resource: &String| {
            let group = resource.split('/').next().and_then(|resource| resource.split_once('.'));
            group.is_none_or(|(_, group)| any(&self.api_groups, |wanted| is(wanted, group)))
        };
        any(&self.verbs, |wanted| *wanted == verb)
            && (self.continued != Some(true) || verb == Verb::List)
            && (self.resumes != Some(true) || is_collection)
            && !(names_a_resource && matches!(verb, Verb::Post | Verb::Put | Verb::Head))
            && (!is_collection || any(&self.resources, |resource| !resource.contains('/')))
            && (!is_collection || any(&self.paths, leads_to_resources))
            && any(&self.resources, is_in_its_group)
            && !self
                .except
                .as_ref()
                .is_some_and(|except| except.covers(self, verb, is_collection || names_a_resource))
    }

    /// `true` only if every request with this verb that fits `other` also fits `self`.
    fn covers(&self, other: &Self, verb: Verb, is_for_a_resource: bool) -> bool {
        fn includes<T: PartialEq>(wide: &Option<Vec<T>>, narrow: &Option<Vec<T>>) -> bool {
            wide.as_ref().is_none_or(|wide| {
                narrow.as_ref().is_some_and(|narrow| narrow.iter().all(|item| wide.contains(item)))
            })
        }
        let is_any = |items: &Option<Vec<String>>| is_for_a_resource && any(items, |item| item == ANY);
        any(&self.verbs, |covered| *covered == verb)
            && (is_any(&self.api_groups) || includes(&self.api_groups, &other.api_groups))
            && (is_any(&self.resources) || includes(&self.resources, &other.resources))
            && includes(&self.clusters, &other.clusters)
            && includes(&self.namespaces, &other.namespaces)
            && includes(&self.names, &other.names)
            && includes(&self.paths, &other.paths)
            && includes(&self.user_agents, &other.user_agents)
            && self.continued.is_none_or(|continued| other.continued == Some(continued))
            && self.resumes.is_none_or(|resumes| other.resumes == Some(resumes))
            && self.locks.is_none_or(|locks| other.locks == Some(locks))
            && self.except.is_none()
    }

    pub(super) fn has_names(&self) -> bool {
        self.names.is_some() || self.except.as_ref().is_some_and(|except| except.has_names())
    }

    pub(super) fn has_locks(&self) -> bool {
        self.locks.is_some() || self.except.as_ref().is_some_and(|except| except.has_locks())
    }

    pub fn check(&self) -> Result<(), Invalid> {
        self.check_items()?;
        let cause = "no request can fit all of it. `except` must leave something, only a list is continued, only a list or watch resumes, \
                     neither has a subresource, and post and put on a resource are called create and update";
        Invalid::unless(Verb::ALL.into_iter().any(|verb| self.may_match(verb)), "", cause)
    }

    fn check_items(&self) -> Result<(), Invalid> {
        let texts = [
            ("apiGroups", &self.api_groups),
            ("resources", &self.resources),
            ("namespaces", &self.namespaces),
            ("names", &self.names),
            ("paths", &self.paths),
            ("userAgents", &self.user_agents),
        ];
        let others = [
            ("clusters", self.clusters.as_ref().map(Vec::len)),
            ("verbs", self.verbs.as_ref().map(Vec::len)),
        ];
        for (key, len) in
            texts.map(|(key, items)| (key, items.as_ref().map(Vec::len))).into_iter().chain(others)
        {
            Invalid::unless(len != Some(0), key, "an empty list fits nothing; leave the key out to fit all")?;
        }
        let is_lower = |text: &str, more: &[u8]| {
            text == ANY
                || text.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-') || more.contains(&b))
        };
        for resource in self.resources.iter().flatten() {
            let is_plural = resource.splitn(2, '/').all(|part| !part.is_empty() && is_lower(part, b"."));
            let cause =
                format!("{resource:?} is not a resource; give the lower-case plural, such as configmaps");
            Invalid::unless(is_plural, "resources", cause)?;
        }
        for group in self.api_groups.iter().flatten() {
            let cause = format!("{group:?} is not an API group; give it without a version, such as apps");
            Invalid::unless(is_lower(group, b"."), "apiGroups", cause)?;
        }
        for path in self.paths.iter().flatten() {
            Invalid::unless(path.starts_with('/'), "paths", format!("{path:?} does not begin with a slash"))?;
            Invalid::unless(
                !path.contains('?'),
                "paths",
                format!("{path:?} has a query, which is never matched"),
            )?;
        }
        self.except.as_ref().map_or(Ok(()), |except| except.check_items().map_err(|e| e.under("except")))
    }

    /// Replaces each cluster name or workspace path, also under `except`, by the result of `resolve`.
    pub(super) fn resolve_clusters(
        &mut self,
        resolve: &impl Fn(&WorkspacePath) -> Result<WorkspacePath, Invalid>,
    ) -> Result<(), Invalid> {
        for cluster in self.clusters.iter_mut().flatten() {
            *cluster = resolve(cluster)?;
        }
        let except = self.except.as_mut();
        except.map_or(Ok(()), |except| except.resolve_clusters(resolve).map_err(|e| e.under("except")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matcher(yaml: &str) -> Match {
        serde_saphyr::from_str(&format!("{{{yaml}}}")).unwrap()
    }

    #[test]
    fn each_key_picks_its_requests() {
        let requests = [
            ('a', "GET /clusters/team/api/v1/namespaces/n/pods?resourceVersion=0"),
            ('b', "GET /clusters/team/api/v1/pods?continue=x"),
            ('c', "GET /clusters/root:org/apis/apps/v1/deployments?watch=1&resourceVersion=7"),
            ('d', "PUT /clusters/team/apis/apps/v1/namespaces/m/deployments/web/status"),
            ('e', "GET /clusters/team/apis/apps/v1"),
            ('f', "DELETE /api/v1/namespaces/n/pods/web"),
        ];
        for (yaml, expected) in [
            ("", "abcdef"),
            ("clusters: [team]", "abde"),
            ("clusters: ['root:org']", "c"),
            ("verbs: [list, delete]", "abf"),
            ("apiGroups: ['']", "abf"),
            ("apiGroups: [apps]", "cd"),
            ("apiGroups: ['*']", "abcdf"),
            ("resources: [deployments]", "cd"),
            ("resources: [deployments.apps]", "cd"),
            ("resources: [deployments.other, pod]", ""),
            ("resources: ['*/status']", "d"),
            ("resources: ['*']", "abcdf"),
            ("namespaces: [n]", "af"),
            ("names: [web]", "df"),
            ("names: [we]", ""),
            ("paths: [/apis/apps]", "cde"),
            ("paths: [/clusters/team/api/]", "ab"),
            ("userAgents: [agent-c, agent-f/1]", "cf"),
            ("continued: true", "b"),
            ("continued: false, verbs: [list]", "a"),
            ("resumes: true", "bc"),
            ("except: {resources: [pods], except: {verbs: [delete]}}", "cdef"),
        ] {
            let fits = |(id, line): &&(char, &str)| {
                matcher(yaml).fits(&Subject::of_line(line, &format!("agent-{id}/1.0")))
            };
            assert_eq!(
                requests.iter().filter(fits).map(|(id, _)| id).collect::<String>(),
                expected,
                "{yaml}"
            );
        }
    }

    #[test]
    fn an_event_is_matched_by_its_object() {
        let watch = Subject::of_line("GET /api/v1/pods?watch=1", "");
        let object =
            |name: &str| ObjectMeta { name: name.into(), namespace: "n".into(), ..Default::default() };
        let matcher = matcher("namespaces: [n], except: {names: [spared]}");
        assert!(!matcher.fits(&watch));
        assert!(matcher.fits_event(&watch, &object("hit")));
        assert!(!matcher.fits_event(&watch, &object("spared")));
    }
}
