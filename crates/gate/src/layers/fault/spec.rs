//! A fault as a user writes it, and the checks that refuse a fault that could never act.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de::Error};
use utoipa::ToSchema;
use wire::{FaultName, Verb, duration, event::EventType};

use super::{Match, action::*};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(10 * 60);

/// What to match, exactly one action, and when to stop.
#[serde_with::apply(Option => #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[schema(as = FaultSpec)]
pub struct Spec {
    /// If given, the same as in the URL.
    #[schema(value_type = Option<String>)]
    pub name: Option<FaultName>,
    /// Default: every request.
    #[serde(rename = "match")]
    pub matcher: Option<Match>,
    pub respond: Option<Respond>,
    pub delay: Option<Delay>,
    /// Never forward, and never answer.
    pub hang: Option<NoOptions>,
    /// Break the stream without forwarding.
    pub reset: Option<NoOptions>,
    pub go_away: Option<GoAway>,
    pub lose_response: Option<LoseResponse>,
    pub throttle: Option<Throttle>,
    pub truncate: Option<Truncate>,
    pub stale_list: Option<StaleList>,
    pub end_watch: Option<EndWatch>,
    /// Keep watches open and silent.
    pub stall_watch: Option<NoOptions>,
    pub drop_events: Option<EventFilter>,
    pub duplicate_events: Option<EventFilter>,
    pub delay_events: Option<DelayEvents>,
    /// The chance of acting on each match. Default: 1.
    #[schema(minimum = 0, maximum = 1)]
    pub probability: Option<f64>,
    /// Makes the choices of `probability` and `jitter` repeatable. Default: a random seed, which is shown.
    pub seed: Option<u64>,
    /// Let this many matches pass first.
    pub skip: Option<u64>,
    /// Act this many times at most. Default: no limit.
    #[schema(value_type = Option<u64>, minimum = 1)]
    pub count: Option<Count>,
    /// Act this many times at most on each resource or subresource with each verb. Only for actions on requests.
    #[schema(value_type = Option<u64>, minimum = 1)]
    pub count_each: Option<Count>,
    /// End after this long. Default: 10m.
    #[serde_with(skip_apply)]
    #[serde(rename = "for", with = "wire::duration::optional", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, example = "3m")]
    pub lifetime: Option<Duration>,
}

/// Refuses a key whose value is null. Treating the key as absent would widen a match to everything.
pub(super) fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    let blank =
        || D::Error::custom("the key has no value; give one, such as [a] or {}, or leave the key out");
    Option::deserialize(value)?.map(Some).ok_or_else(blank)
}

#[derive(Debug, thiserror::Error)]
#[error("{key}{}{cause}", if key.is_empty() { "" } else { ": " })]
pub struct Invalid {
    /// The path of the offending key, such as `match.verbs`.
    pub key: String,
    pub cause: String,
}

impl Invalid {
    pub fn new(key: impl Into<String>, cause: impl ToString) -> Self {
        Self { key: key.into(), cause: cause.to_string() }
    }

    pub fn unless(holds: bool, key: impl Into<String>, cause: impl ToString) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(key, cause)) }
    }

    /// Returns the only one of `kinds` that is given, each with its key. It is an error if none or several are given.
    pub fn unless_one<T, const N: usize>(kinds: [(&str, Option<Result<T, Self>>); N]) -> Result<T, Self> {
        let keys = kinds.each_ref().map(|(key, _)| *key).join(", ");
        let mut given = kinds.into_iter().filter_map(|(key, step)| Some((key, step?)));
        match (given.next(), given.next()) {
            (Some((key, step)), None) => step.map_err(|invalid| invalid.under(key)),
            (Some((first, _)), Some((second, _))) => {
                Err(Self::new(second, format!("this step is also a {first}; begin each step with a dash")))
            }
            _ => Err(Self::new("", format!("the step is empty; give one of {keys}"))),
        }
    }

    /// Prefixes the key's path with `parent`.
    pub fn under(self, parent: &str) -> Self {
        Self { key: format!("{parent}.{}", self.key).trim_end_matches('.').into(), ..self }
    }
}

impl Spec {
    pub fn lifetime(&self) -> Duration {
        self.lifetime.unwrap_or(DEFAULT_LIFETIME)
    }

    /// The key of every possible action, with the action if the spec has that key.
    fn actions(&self) -> [(&'static str, Option<FaultAction>); 14] {
        use FaultAction::{Event, Request, Watch};
        let spec = self.clone();
        let delay_events = |DelayEvents { duration, types, status_only }| {
            Event(EventAction::Delay(duration), EventFilter { types, status_only })
        };
        [
            ("respond", spec.respond.map(RequestAction::Respond).map(Request)),
            ("delay", spec.delay.map(RequestAction::Delay).map(Request)),
            ("hang", spec.hang.map(|_| Request(RequestAction::Hang))),
            ("reset", spec.reset.map(|_| Request(RequestAction::Reset))),
            ("goAway", spec.go_away.map(RequestAction::GoAway).map(Request)),
            ("loseResponse", spec.lose_response.map(RequestAction::LoseResponse).map(Request)),
            ("throttle", spec.throttle.map(RequestAction::Throttle).map(Request)),
            ("truncate", spec.truncate.map(RequestAction::Truncate).map(Request)),
            ("staleList", spec.stale_list.map(RequestAction::StaleList).map(Request)),
            ("endWatch", spec.end_watch.map(WatchAction::End).map(Watch)),
            ("stallWatch", spec.stall_watch.map(|_| Watch(WatchAction::Stall))),
            ("dropEvents", spec.drop_events.map(|filter| Event(EventAction::Drop, filter))),
            ("duplicateEvents", spec.duplicate_events.map(|filter| Event(EventAction::Duplicate, filter))),
            ("delayEvents", spec.delay_events.map(delay_events)),
        ]
    }

    pub(super) fn action_keys() -> [&'static str; 14] {
        Self::default().actions().map(|(key, _)| key)
    }

    /// Validates the spec, and returns its one action with that action's key.
    pub fn check(&self) -> Result<(&'static str, FaultAction), Invalid> {
        let mut given = self.actions().into_iter().filter_map(|(key, action)| Some((key, action?)));
        let (key, action) = given.next().ok_or_else(|| {
            let keys = Self::action_keys().join(", ");
            Invalid::new("", format!("the fault has no action; give one of {keys}, such as `hang: {{}}`"))
        })?;
        if let Some((second, _)) = given.next() {
            let cause = format!("a fault has exactly one action, and this has {key} too; add two faults");
            return Err(Invalid::new(second, cause));
        }
        let cause = "this counts requests, and the action is on watches or events; use `count`";
        Invalid::unless(
            self.count_each.is_none() || matches!(action, FaultAction::Request(_)),
            "countEach",
            cause,
        )?;
        let is_a_chance = self.probability.is_none_or(|chance| (0.0..=1.0).contains(&chance));
        Invalid::unless(is_a_chance, "probability", "give a number from 0 to 1")?;
        Invalid::unless(!self.lifetime().is_zero(), "for", "a fault that ends at once can never act")?;
        let after =
            self.end_watch.as_ref().filter(|end| end.after_events.is_none()).and_then(|end| end.after);
        let cause = format!(
            "the fault ends first, after {}; give it a longer `for`",
            duration::format(self.lifetime())
        );
        Invalid::unless(after.is_none_or(|after| after < self.lifetime()), "endWatch.after", cause)?;
        let matcher = self.matcher.clone().unwrap_or_default();
        matcher.check().map_err(|invalid| invalid.under("match"))?;
        check_action(&action, &matcher).map_err(|invalid| invalid.under(key))?;
        Ok((key, action))
    }
}

fn check_action(action: &FaultAction, matcher: &Match) -> Result<(), Invalid> {
    let reaches_watches = || {
        let cause = "this acts on watches only, and the match fits no watch";
        Invalid::unless(matcher.may_match(Verb::Watch), "", cause)
    };
    match action {
        FaultAction::Request(RequestAction::Respond(Respond { format: Some(Format::Event), .. })) => {
            let cause = "only a watch can get an event; match `verbs: [watch]`";
            Invalid::unless(matcher.verbs.as_deref() == Some(&[Verb::Watch]), "format", cause)
        }
        FaultAction::Request(RequestAction::StaleList(_)) => {
            let is_first_list = matcher.continued != Some(true) && matcher.resumes != Some(true);
            let cause = "this acts on lists at version 0 only, and the match fits no such list";
            Invalid::unless(matcher.may_match(Verb::List) && is_first_list, "", cause)
        }
        FaultAction::Request(_) => Ok(()),
        FaultAction::Watch(WatchAction::End(EndWatch {
            linger: true, how: How::Close | How::Reset, ..
        })) => Err(Invalid::new("linger", "only `how: expire` can leave the stream open")),
        FaultAction::Watch(_) => reaches_watches(),
        FaultAction::Event(_, filter) => {
            let has_types = filter.types.as_ref().is_none_or(|types| !types.is_empty());
            Invalid::unless(has_types, "types", "an empty list picks no event; leave the key out")?;
            let cause = "only a MODIFIED event can leave `generation` alone; add it to `types`";
            Invalid::unless(!filter.status_only || filter.picks(EventType::Modified), "statusOnly", cause)?;
            reaches_watches()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(yaml: &str) -> Result<&'static str, String> {
        let spec: Spec = serde_saphyr::from_str(&format!("{{{yaml}}}")).map_err(|error| error.to_string())?;
        spec.check().map(|(key, _)| key).map_err(|invalid| invalid.to_string())
    }

    #[test]
    fn a_fault_that_cannot_work_is_refused_with_the_reason() {
        for (yaml, reason) in [
            ("match: {}", "the fault has no action"),
            ("hang: {}, reset: {}", "reset: a fault has exactly one action, and this has hang too"),
            ("hang: {seconds: 1}", "unknown field `seconds`"),
            ("hang: {}, match: {verbs: [wach]}", "wach"),
            ("hang: {}, match: {verbs: []}", "match.verbs: an empty list"),
            ("hang: {}, match: {resources: [ConfigMap]}", "match.resources: \"ConfigMap\" is not"),
            ("hang: {}, match: {paths: [apis]}", "match.paths: \"apis\" does not begin with a slash"),
            ("hang: {}, match: {except: {}}", "match: no request can fit"),
            ("hang: {}, match: {except: {names: []}}", "match.except.names: an empty list"),
            ("hang: {}, match: {verbs: [get], continued: true}", "match: no request can fit"),
            ("hang: {}, match: {verbs: [post], resources: [pods]}", "match: no request can fit"),
            ("hang: {}, match: {resources: }", "the key has no value"),
            ("hang: , reset: {}", "the key has no value"),
            ("hang: {}, match: {paths: ['/api?watch=1']}", "has a query"),
            (
                "hang: {}, match: {resources: [pods], except: {resources: [pods, nodes]}}",
                "no request can fit",
            ),
            ("hang: {}, match: {apiGroups: [apps], resources: [jobs.batch]}", "no request can fit"),
            ("stallWatch: {}, match: {except: {resources: ['*']}}", "fits no watch"),
            ("endWatch: {after: 15m}", "endWatch.after: the fault ends first, after 10m"),
            ("hang: {}, probability: 1.5", "probability: give a number from 0 to 1"),
            ("hang: {}, for: 0s", "for: a fault that ends at once"),
            ("hang: {}, count: 0", "nonzero"),
            ("stallWatch: {}, countEach: 1", "countEach: this counts requests"),
            ("respond: {code: 200}", "200 is not a failure"),
            ("respond: {code: 410, format: event}", "respond.format: only a watch"),
            ("throttle: {bytesPerSecond: 0}", "nonzero"),
            ("endWatch: {linger: true}", "endWatch.linger: only `how: expire`"),
            ("endWatch: {}, match: {verbs: [list]}", "endWatch: this acts on watches only"),
            ("stallWatch: {}, match: {continued: true}", "fits no watch"),
            ("stallWatch: {}, match: {resources: [pods/log]}", "fits no watch"),
            ("stallWatch: {}, match: {paths: [/healthz]}", "fits no watch"),
            ("dropEvents: {}, match: {except: {verbs: [watch]}}", "fits no watch"),
            ("dropEvents: {types: []}", "dropEvents.types: an empty list"),
            ("dropEvents: {types: [DELETED], statusOnly: true}", "dropEvents.statusOnly: only a MODIFIED"),
            ("staleList: {age: 1s}, match: {verbs: [watch]}", "staleList: this acts on lists"),
        ] {
            let error = check(yaml).expect_err(yaml);
            assert!(error.contains(reason), "{yaml}: {error}");
        }
    }

    #[test]
    fn a_match_that_leaves_some_watches_is_accepted() {
        for matcher in
            ["{}", "{verbs: [list, watch]}", "{paths: [/a]}", "{except: {verbs: [watch], names: [a]}}"]
        {
            assert_eq!(check(&format!("endWatch: {{}}, match: {matcher}")), Ok("endWatch"), "{matcher}");
        }
    }
}
