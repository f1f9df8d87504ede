//! A scenario file as it is written. `docs/testing-clients.md` explains each key.

use std::{fmt, str::FromStr, time::Duration};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::ScenarioOverrides;
use crate::{
    kubernetes::FaultName,
    layers::fault::{Invalid, Match, Spec},
    rehearsal::judge::Kind,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct File {
    #[serde(rename = "version")]
    _version: u32,
    pub(super) name: Option<String>,
    #[serde(default)]
    pub(super) description: String,
    /// The default is above client-go's longest backoff, which is a minute.
    #[serde(default = "seconds::<90>", with = "crate::util::duration")]
    pub(super) recover_within: Duration,
    #[serde(default)]
    pub(super) restart: Restart,
    #[serde(default)]
    pub(super) allow: Vec<Kind>,
    pub(super) steps: Vec<RawStep>,
}

fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

/// Whether COMMAND is started again after it fails.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Restart {
    #[default]
    #[serde(alias = "Never")]
    Never,
    #[serde(alias = "OnFailure")]
    OnFailure,
}

/// A step as it is written. Exactly one key must be given, except that `optional` may accompany `fault`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct RawStep {
    pub(super) expect: Option<Expect>,
    pub(super) require: Option<Expect>,
    pub(super) fault: Option<Spec>,
    pub(super) optional: Option<bool>,
    pub(super) fired: Option<Fired>,
    pub(super) clear: Option<Vec<FaultName>>,
    #[serde(with = "crate::util::duration::optional")]
    pub(super) sleep: Option<Duration>,
    pub(super) migrate: Option<Migrate>,
    #[serde(with = "crate::util::duration::optional")]
    pub(super) recover: Option<Duration>,
    pub(super) set_status: Option<SetStatus>,
    pub(super) run: Option<Vec<String>>,
    pub(super) check: Option<Check>,
}

/// An `expect` or `require` step: waits for a matching request.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Expect {
    #[serde(rename = "match", default)]
    pub(crate) matcher: Match,
    #[serde(default = "seconds::<30>", with = "crate::util::duration")]
    pub(crate) within: Duration,
}

/// A `fired` step: waits until a fault has acted.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fired {
    /// The fault to wait for. Default: any fault that is in force.
    pub(crate) fault: Option<FaultName>,
    #[serde(default = "seconds::<30>", with = "crate::util::duration")]
    pub(crate) within: Duration,
}

/// A `migrate` step: closes the cluster for `window`, and then reopens it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Migrate {
    #[serde(default = "seconds::<2>", with = "crate::util::duration")]
    pub(crate) window: Duration,
    #[serde(default, with = "crate::util::duration::optional")]
    pub(crate) hold: Option<Duration>,
    #[serde(default, with = "crate::util::duration::optional")]
    pub(crate) fence: Option<Duration>,
}

/// A `check` step: runs a program again and again until it succeeds.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Check {
    pub(crate) run: Vec<String>,
    #[serde(default = "seconds::<30>", with = "crate::util::duration")]
    pub(crate) within: Duration,
}

/// A `setStatus` step as it is written. The command line can supply or override both fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SetStatus {
    object: Option<ObjectName>,
    status: Option<Map<String, Value>>,
}

/// A `setStatus` step with the command line's overrides applied.
pub(crate) struct StatusChange {
    pub(crate) object: ObjectName,
    /// A JSON merge patch for the object's `status`.
    pub(crate) status: Map<String, Value>,
}

impl SetStatus {
    pub(super) fn complete(self, overrides: &ScenarioOverrides) -> Result<StatusChange, Invalid> {
        let missing = "say which object's status to change and how, such as \
                       --object widgets.example.com/my-widget --status '{\"phase\": \"Ready\"}'";
        let (object, status) =
            (overrides.object.clone().or(self.object), overrides.status.clone().or(self.status));
        let (object, status) = object.zip(status).ok_or_else(|| Invalid::new("", missing))?;
        Ok(StatusChange { object, status })
    }
}

/// `RESOURCE[.GROUP]/[NAMESPACE/]NAME`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ObjectName {
    pub(crate) resource: String,
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

impl FromStr for ObjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_segment = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_:".contains(&b))
        };
        let (resource, namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [resource, name] => (resource, None, name),
            [resource, namespace, name] => (resource, Some(namespace), name),
            _ => ("", None, ""),
        };
        match [resource, name].into_iter().chain(namespace).all(is_segment) {
            true => Ok(Self {
                resource: resource.into(),
                namespace: namespace.map(Into::into),
                name: name.into(),
            }),
            false => Err(format!(
                "{text:?} is not RESOURCE[.GROUP]/[NAMESPACE/]NAME, such as widgets.example.com/my-widget"
            )),
        }
    }
}

impl TryFrom<String> for ObjectName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        write!(f, "{}/{namespace}{}", self.resource, self.name)
    }
}
