//! The flags of `shardgate fault add`, and their conversion to a fault's `Spec`.

use std::{num::NonZeroU32, time::Duration};

use anyhow::ensure;
use gate::layers::fault::{Match, Spec, action::*};
use serde::de::{DeserializeOwned, IntoDeserializer};
use wire::{Verb, WorkspacePath, duration, event::EventType};

/// Parses an enum through serde, as a fault file would spell it, so that the error lists the valid values.
fn word<T: DeserializeOwned>(text: String) -> Result<T, serde::de::value::Error> {
    T::deserialize(text.into_deserializer())
}

fn verb(text: &str) -> Result<Verb, serde::de::value::Error> {
    word(text.to_lowercase())
}

fn event_type(text: &str) -> Result<EventType, serde::de::value::Error> {
    word(text.to_uppercase())
}

fn code(text: &str) -> Result<Code, String> {
    text.parse::<u16>().map_err(|_| "give an HTTP status code, such as 503")?.try_into()
}

#[derive(clap::Args)]
#[command(next_help_heading = "Match (lists are comma-separated; by default, every request)")]
pub(super) struct MatchFlags {
    /// Names or workspace paths
    #[arg(long, value_delimiter = ',')]
    cluster: Option<Vec<WorkspacePath>>,
    /// get, list, watch, create, update, patch, delete, deletecollection
    #[arg(long, value_delimiter = ',', value_parser = verb)]
    verb: Option<Vec<Verb>>,
    /// Such as apps; '' is the core group
    #[arg(long, alias = "group", value_name = "GROUP", value_delimiter = ',')]
    api_group: Option<Vec<String>>,
    /// Such as configmaps, deployments.apps or pods/status
    #[arg(long, value_delimiter = ',')]
    resource: Option<Vec<String>>,
    /// The namespace of the request or, for an event action, of the event's object
    #[arg(short, long, value_delimiter = ',')]
    namespace: Option<Vec<String>>,
    /// The object's name
    #[arg(long = "name", value_name = "NAME", value_delimiter = ',')]
    object_name: Option<Vec<String>>,
    /// Such as /apis/metrics.k8s.io
    #[arg(long, value_name = "PREFIX", value_delimiter = ',')]
    path: Option<Vec<String>>,
    /// May be repeated
    #[arg(long, value_name = "PREFIX")]
    user_agent: Option<Vec<String>>,
    /// Only later pages of a list
    #[arg(long)]
    continued: bool,
    /// Only lists and watches with a continue token, or a resourceVersion other than 0
    #[arg(long)]
    resumes: bool,
}

impl MatchFlags {
    pub(super) fn into_match(self) -> Option<Match> {
        let matcher = Match {
            clusters: self.cluster,
            verbs: self.verb,
            api_groups: self.api_group,
            resources: self.resource,
            namespaces: self.namespace,
            names: self.object_name,
            paths: self.path,
            user_agents: self.user_agent,
            continued: self.continued.then_some(true),
            resumes: self.resumes.then_some(true),
            locks: None,
            except: None,
        };
        (matcher != Match::default()).then_some(matcher)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Action (exactly one)")]
pub(super) struct ActionFlags {
    /// Answer with this code, as an API server words it
    #[arg(long, value_name = "CODE", value_parser = code)]
    respond: Option<Code>,
    /// With --respond: the Retry-After
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    retry_after: Option<Duration>,
    /// With --respond: another reason
    #[arg(long)]
    reason: Option<String>,
    /// With --respond: another message
    #[arg(long)]
    message: Option<String>,
    /// With --respond: the form of the answer [default: status]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Forward late
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    delay: Option<Duration>,
    /// With --delay: up to this much more
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    jitter: Option<Duration>,
    /// Never answer
    #[arg(long)]
    hang: bool,
    /// Break the stream
    #[arg(long)]
    reset: bool,
    /// Shut the connection
    #[arg(long)]
    go_away: bool,
    /// Let the shard commit the request; the client gets this code, or a reset
    #[arg(long, value_name = "CODE", value_parser = code)]
    lose_response: Option<Option<Code>>,
    /// Slow the response's body
    #[arg(long, value_name = "BYTES_PER_SECOND")]
    throttle: Option<NonZeroU32>,
    /// Cut the response's body
    #[arg(long, value_name = "AFTER_BYTES")]
    truncate: Option<u64>,
    /// Give lists at version 0 the state of this long ago
    #[arg(long, value_name = "AGE", value_parser = duration::parse)]
    stale_list: Option<Duration>,
    /// End watches
    #[arg(long, value_name = "HOW", value_enum)]
    end_watch: Option<Option<How>>,
    /// With --end-watch: after this long
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    after: Option<Duration>,
    /// With --end-watch: after this many events
    #[arg(long, value_name = "COUNT")]
    after_events: Option<u64>,
    /// With --end-watch expire: leave the stream open
    #[arg(long)]
    linger: bool,
    /// Keep watches open and silent
    #[arg(long)]
    stall_watch: bool,
    /// Drop events, of these types or of all but BOOKMARK and ERROR
    #[arg(long, value_name = "TYPE", value_delimiter = ',', num_args = 0..=1, value_parser = event_type)]
    drop_events: Option<Vec<EventType>>,
    /// Send events twice
    #[arg(long, value_name = "TYPE", value_delimiter = ',', num_args = 0..=1, value_parser = event_type)]
    duplicate_events: Option<Vec<EventType>>,
    /// Send events late, and in order
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    delay_events: Option<Duration>,
    /// With an event action: ADDED, MODIFIED, DELETED, BOOKMARK, ERROR
    #[arg(long, alias = "type", value_name = "TYPE", value_delimiter = ',', value_parser = event_type)]
    types: Vec<EventType>,
    /// With an event action: only changes that leave `generation` alone
    #[arg(long)]
    status_only: bool,
}

impl ActionFlags {
    pub(super) fn into_spec(self) -> anyhow::Result<Spec> {
        self.check_options()?;
        let Self {
            retry_after,
            reason,
            message,
            format,
            jitter,
            after,
            after_events,
            linger,
            status_only,
            ..
        } = self;
        let types =
            |own: Vec<EventType>| Some([own, self.types.clone()].concat()).filter(|all| !all.is_empty());
        let filter = |own| EventFilter { types: types(own), status_only };
        Ok(Spec {
            respond: self.respond.map(|code| Respond {
                code,
                retry_after,
                reason,
                message,
                format,
                causes: None,
            }),
            delay: self.delay.map(|duration| Delay { duration, jitter }),
            hang: self.hang.then(Default::default),
            reset: self.reset.then(Default::default),
            go_away: self.go_away.then(Default::default),
            lose_response: self.lose_response.map(|code| LoseResponse { code }),
            throttle: self.throttle.map(|bytes_per_second| Throttle { bytes_per_second }),
            truncate: self.truncate.map(|after_bytes| Truncate { after_bytes }),
            stale_list: self.stale_list.map(|age| StaleList { age }),
            end_watch: self.end_watch.map(|how| EndWatch {
                how: how.unwrap_or_default(),
                after,
                after_events,
                linger,
            }),
            stall_watch: self.stall_watch.then(Default::default),
            drop_events: self.drop_events.map(filter),
            duplicate_events: self.duplicate_events.map(filter),
            delay_events: self.delay_events.map(|duration| DelayEvents {
                duration,
                types: types(Vec::new()),
                status_only,
            }),
            ..Spec::default()
        })
    }

    /// Refuses an option whose action was not given, because the option would otherwise be silently ignored.
    fn check_options(&self) -> anyhow::Result<()> {
        let respond = ("--respond", self.respond.is_some());
        let end_watch = ("--end-watch", self.end_watch.is_some());
        let on_events =
            self.drop_events.is_some() || self.duplicate_events.is_some() || self.delay_events.is_some();
        let events = ("--drop-events, --duplicate-events or --delay-events", on_events);
        for (option, is_given, (action, has_action)) in [
            ("--retry-after", self.retry_after.is_some(), respond),
            ("--reason", self.reason.is_some(), respond),
            ("--message", self.message.is_some(), respond),
            ("--format", self.format.is_some(), respond),
            ("--jitter", self.jitter.is_some(), ("--delay", self.delay.is_some())),
            ("--after", self.after.is_some(), end_watch),
            ("--after-events", self.after_events.is_some(), end_watch),
            ("--linger", self.linger, end_watch),
            ("--types", !self.types.is_empty(), events),
            ("--status-only", self.status_only, events),
        ] {
            ensure!(has_action || !is_given, "{option} works only with {action}");
        }
        Ok(())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits (they override a file's)")]
pub(super) struct LimitFlags {
    /// End after this long [default: 10m]
    #[arg(long = "for", value_name = "DURATION", value_parser = duration::parse)]
    lifetime: Option<Duration>,
    /// Act this many times at most
    #[arg(long)]
    count: Option<Count>,
    /// Let this many matches pass first
    #[arg(long, value_name = "COUNT")]
    skip: Option<u64>,
    /// The chance of acting on each match, from 0 to 1
    #[arg(long)]
    probability: Option<f64>,
    /// Make the choices of --probability and --jitter repeat
    #[arg(long)]
    seed: Option<u64>,
}

impl LimitFlags {
    pub(super) fn apply(self, spec: Spec) -> Spec {
        Spec {
            lifetime: self.lifetime.or(spec.lifetime),
            count: self.count.or(spec.count),
            skip: self.skip.or(spec.skip),
            probability: self.probability.or(spec.probability),
            seed: self.seed.or(spec.seed),
            ..spec
        }
    }
}
