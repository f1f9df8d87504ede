//! A scenario file as it is written. `docs/reference/scenarios.md` explains each key.

use std::{fmt, num::NonZeroUsize, time::Duration};

use gate::layers::fault::{Invalid, Match, Spec};
use serde::{Deserialize, Deserializer, de};
use serde_json::{Map, Value};
use wire::FaultName;

use super::ScenarioOverrides;
use crate::{ObjectName, judge::Kind};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct File {
    #[serde(rename = "version")]
    _version: config::Version1,
    pub(super) name: Option<String>,
    #[serde(default)]
    pub(super) description: String,
    /// The default is above client-go's longest backoff, which is a minute.
    #[serde(default = "seconds::<90>", with = "wire::duration")]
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

/// When COMMAND is restarted after it exits.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Restart {
    #[default]
    #[serde(alias = "Never")]
    Never,
    #[serde(alias = "OnFailure")]
    OnFailure,
    /// Also after exit status 0. Only `explore` does that.
    #[serde(skip)]
    Always,
}

/// A step as it is written. Exactly one key must be given, except that `optional` may accompany `fault` or `fired`.
#[derive(Default, Deserialize)]
#[serde(remote = "Self", default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct RawStep {
    pub(super) expect: Option<Expect>,
    pub(super) require: Option<Expect>,
    pub(super) fault: Option<Spec>,
    pub(super) optional: Option<bool>,
    pub(super) fired: Option<Fired>,
    pub(super) clear: Option<Vec<FaultName>>,
    #[serde(with = "wire::duration::optional")]
    pub(super) sleep: Option<Duration>,
    pub(super) migrate: Option<Migrate>,
    #[serde(with = "wire::duration::optional")]
    pub(super) recover: Option<Duration>,
    pub(super) set_status: Option<SetStatus>,
    pub(super) run: Option<Vec<String>>,
    pub(super) check: Option<Check>,
    #[serde(deserialize_with = "work")]
    pub(super) work: Option<Work>,
}

/// A step is a map, or the bare word `work`.
impl<'de> Deserialize<'de> for RawStep {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct MapOrWord;

        impl<'de> de::Visitor<'de> for MapOrWord {
            type Value = RawStep;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a step, such as `sleep: 5s`")
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<RawStep, E> {
                let step =
                    (word == "work").then(|| RawStep { work: Some(Work::default()), ..RawStep::default() });
                step.ok_or_else(|| E::custom("expected a key and a value, such as `sleep: 5s`"))
            }

            fn visit_unit<E: de::Error>(self) -> Result<RawStep, E> {
                Ok(RawStep::default())
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<RawStep, A::Error> {
                RawStep::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(MapOrWord)
    }
}

/// A `work` step: plays the workload's next steps, but never its last.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Work {
    /// Default: all.
    pub(crate) steps: Option<NonZeroUsize>,
}

fn work<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Work>, D::Error> {
    let given = match Value::deserialize(deserializer)? {
        Value::Null | Value::Bool(true) => Ok(Work::default()),
        word if word == "all" => Ok(Work::default()),
        number @ Value::Number(_) => Deserialize::deserialize(number).map(|steps| Work { steps }),
        other => Work::deserialize(other),
    };
    given.map(Some).map_err(|_| de::Error::custom("give a number of steps, or `all` for all but the last"))
}

/// An `expect` or `require` step: waits for a matching request.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Expect {
    #[serde(rename = "match", default)]
    pub(crate) matcher: Match,
    #[serde(default = "seconds::<30>", with = "wire::duration")]
    pub(crate) within: Duration,
}

/// A `fired` step: waits until a fault has acted.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fired {
    /// The fault to wait for. Default: any fault that is in force.
    pub(crate) fault: Option<FaultName>,
    #[serde(default = "seconds::<30>", with = "wire::duration")]
    pub(crate) within: Duration,
    /// After a fault first acts, also waits until none of the faults has acted for this long.
    #[serde(default, with = "wire::duration::optional")]
    pub(crate) quiet: Option<Duration>,
    /// From the step's `optional`: the scenario goes on if no fault acts.
    #[serde(skip)]
    pub(crate) is_optional: bool,
}

/// A `migrate` step: closes the cluster for `window`, and then reopens it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Migrate {
    #[serde(default = "seconds::<2>", with = "wire::duration")]
    pub(crate) window: Duration,
    #[serde(default, with = "wire::duration::optional")]
    pub(crate) hold: Option<Duration>,
    #[serde(default, with = "wire::duration::optional")]
    pub(crate) fence: Option<Duration>,
}

/// A `check` step: runs a program again and again until it succeeds.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Check {
    pub(crate) run: Vec<String>,
    #[serde(default = "seconds::<30>", with = "wire::duration")]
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
        let object = overrides.object.clone().or(self.object);
        let status = overrides.status.clone().or(self.status);
        let (object, status) = object.zip(status).ok_or_else(|| Invalid::new("", missing))?;
        Ok(StatusChange { object, status })
    }
}
