//! The demo's clients: a stock kube-rs watcher, and a writer. Each reports what it sees.

use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{ObjectMeta, PostParams},
    runtime::{
        WatchStreamExt, reflector,
        watcher::{self, Event, watcher},
    },
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::Narrator;

/// A ConfigMap client with kube's retries turned off, so that the demo shows what the gate answered.
pub(super) fn configmaps(gate_url: &str, who: &str) -> anyhow::Result<Api<ConfigMap>> {
    let mut config = kube::Config::new(gate_url.parse()?);
    config.default_retry = false;
    // The demo shards accept any token. The token and User-Agent let the gate's list of clients tell them apart.
    config.auth_info.token = Some(who.into());
    config.headers.push((axum::http::header::USER_AGENT, format!("demo-{who}").try_into()?));
    // The gate is plain HTTP here; this keeps kube from needing the system's CAs.
    config.root_cert = Some(Vec::new());
    Ok(Api::namespaced(config.try_into()?, "default"))
}

/// A kube-rs watcher that keeps a cache of ConfigMaps, as a controller does.
pub(super) struct Watcher {
    cache: reflector::Store<ConfigMap>,
    is_awake: watch::Sender<bool>,
    _task: AbortOnDropHandle<()>,
}

impl Watcher {
    pub(super) fn start(who: &'static str, api: Api<ConfigMap>, narrator: Narrator) -> Self {
        Self::new(who, api, narrator, true)
    }

    /// Starts a watcher that lists, and then pauses before its watch until `wake` is called.
    pub(super) fn start_drowsy(who: &'static str, api: Api<ConfigMap>, narrator: Narrator) -> Self {
        Self::new(who, api, narrator, false)
    }

    pub(super) fn wake(&self) {
        self.is_awake.send_replace(true);
    }

    fn new(who: &'static str, api: Api<ConfigMap>, narrator: Narrator, stays_awake: bool) -> Self {
        let (cache, writer) = reflector::store();
        let events = watcher(api, watcher::Config::default()).default_backoff().reflect(writer);
        let seen = cache.clone();
        let (is_awake, alarm) = watch::channel(stays_awake);
        let task = tokio::spawn(events.for_each(move |event| {
            let mut alarm = alarm.clone();
            let has_listed = matches!(event, Ok(Event::InitDone));
            let line = match event {
                Ok(Event::InitDone) if *alarm.borrow() => Some(format!("listed {} ConfigMaps", seen.len())),
                Ok(Event::InitDone) => {
                    Some(format!("listed {} ConfigMaps, and fell asleep before watching", seen.len()))
                }
                Ok(Event::Apply(object)) => Some(format!("saw {}", describe(&object))),
                Ok(_) => None,
                Err(watcher::Error::WatchError(status)) => {
                    Some(format!("its watch got an ERROR event, {} {}", status.code, status.reason))
                }
                Err(other) => Some(other.to_string()),
            };
            line.inspect(|line| narrator.say(who, line));
            async move {
                if has_listed {
                    let _ = alarm.wait_for(|is_awake| *is_awake).await;
                }
            }
        }));
        Self { cache, is_awake, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits until the cache holds exactly `names`, which must be sorted.
    pub(super) async fn until_it_has(&self, names: &[String]) {
        let cached = || {
            self.cache
                .state()
                .iter()
                .map(|object| object.name_any())
                .collect::<std::collections::BTreeSet<_>>()
        };
        while !cached().iter().eq(names) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

pub(super) async fn write(api: &Api<ConfigMap>, name: &str, narrator: &Narrator) -> kube::Result<()> {
    let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
    let created = api.create(&PostParams::default(), &ConfigMap { metadata, ..ConfigMap::default() }).await?;
    narrator.say("writer", format!("created {}", describe(&created)));
    Ok(())
}

fn describe(object: &ConfigMap) -> String {
    format!("{} at resourceVersion {}", object.name_any(), object.resource_version().unwrap_or_default())
}
