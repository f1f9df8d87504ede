//! Sets, changes and lifts a shard's seal, and confirms each change at its API servers.
//!
//! The seal is a ValidatingWebhookConfiguration that matches every write, fails closed, and names a Service that cannot
//! exist. It is put straight into etcd, so the mover needs no right to write through the API. It stops `system:masters`
//! too. It cannot stop a write that has passed admission, nor one of a webhook configuration or an admission policy.
//!
//! Each change is a compare-and-swap under the shard's lock.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use transport::kube_client::ApiError;
use wire::seal::{ANNOTATION, NAME, Seal, WEBHOOK};

use crate::{
    api_server::ApiServer,
    end::MoveEnd,
    etcd::{Lease, Lock, Write},
    keys::SEAL_KEYS,
    storage::Storage,
};

/// Spares the API server's own controllers, without which it would not be ready, and reviews, which store nothing. Of
/// the requests to a proxy, only the probe is refused.
const CONDITION: &str = "request.userInfo.username != 'system:apiserver' && \
                         !(request.resource.group in ['authentication.k8s.io', 'authorization.k8s.io']) && \
                         (request.operation != 'CONNECT' || request.name == 'shardgate-seal')";
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(20);
/// A change is in force within milliseconds. The pause between two probes grows up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
pub(super) const WHY_UNREAD: &str = "It needs the admission plugins for webhooks and policies, and the origin's feature gates. If it \
                                     encrypts webhook configurations or roles, add `identity: {}` as their last provider";

/// A shard's seal, or its absence, as it was last read or written.
pub(super) struct StoredSeal<'a> {
    storage: &'a Storage,
    pub(super) seal: Option<Seal>,
    /// The value of the seal's first key. It has a random UID, so no two puts have the same.
    value: Option<Bytes>,
}

impl<'a> StoredSeal<'a> {
    pub(super) async fn read(storage: &'a Storage) -> anyhow::Result<Self> {
        let Some(stored) = storage.etcd.get(storage.absolute(SEAL_KEYS[0].as_bytes())).await? else {
            return Ok(Self { storage, seal: None, value: None });
        };
        let shard = &storage.shard;
        let seal = Seal::read(&stored.value).map_err(|problem| anyhow!("shard \"{shard}\" {problem}"))?;
        let seal = seal.with_context(|| {
            format!(
                "the ValidatingWebhookConfiguration {NAME} on shard \"{shard}\" is not as a move has left it. If the cluster \
                 has left that shard, delete the object and run that move again"
            )
        })?;
        Ok(Self { storage, seal: Some(seal), value: Some(stored.value) })
    }

    pub(super) fn permanent(&self) -> Option<&Seal> {
        self.seal.as_ref().filter(|seal| seal.is_permanent())
    }

    /// Puts a permanent seal, which anyone can read, as gates must.
    pub(super) async fn put(&mut self, lock: &Lock, seal: Seal) -> anyhow::Result<()> {
        let values = [webhook(&seal)?]
            .into_iter()
            .chain(readable_by_anyone())
            .map(|object| Bytes::from(object.to_string()));
        let writes =
            self.keys().into_iter().zip(values).map(|(key, value)| Write::Put { key, value, lease: 0 });
        self.change(lock, writes.collect(), Some(seal)).await
    }

    /// Puts a seal that lasts as long as `lease`.
    pub(super) async fn put_temporary(
        &mut self,
        lock: &Lock,
        seal: Seal,
        lease: &Lease,
    ) -> anyhow::Result<()> {
        let [key, ..] = self.keys();
        self.change(lock, vec![lease.put(key, webhook(&seal)?.to_string().into())], Some(seal)).await
    }

    pub(super) async fn lift(&mut self, lock: &Lock) -> anyhow::Result<()> {
        self.change(lock, self.keys().map(|key| Write::Delete { key }).into(), None).await
    }

    /// Fails if the seal has changed, or the lock is lost.
    pub(super) async fn ensure_unchanged(&self, lock: &Lock) -> anyhow::Result<()> {
        let [key, ..] = self.keys();
        ensure!(lock.swap(key, self.value.as_ref(), Vec::new()).await?, self.changed());
        Ok(())
    }

    /// The first of `writes` is that of the seal's first key.
    async fn change(&mut self, lock: &Lock, writes: Vec<Write>, seal: Option<Seal>) -> anyhow::Result<()> {
        let [key, ..] = self.keys();
        let value = match writes.first() {
            Some(Write::Put { value, .. }) => Some(value.clone()),
            _ => None,
        };
        if !lock.swap(key.clone(), self.value.as_ref(), writes).await? {
            // An attempt whose answer was lost may have made the change.
            let stored = self.storage.etcd.get(key).await?;
            ensure!(stored.map(|stored| stored.value) == value, self.changed());
        }
        self.value = value;
        self.seal = seal;
        Ok(())
    }

    fn keys(&self) -> [Bytes; 3] {
        SEAL_KEYS.map(|key| self.storage.absolute(key.as_bytes()))
    }

    fn changed(&self) -> String {
        format!("something else has changed or deleted the seal of shard \"{}\"", self.storage.shard)
    }
}

/// Waits until each of the shard's API servers refuses writes or, without `is_sealed`, takes them.
pub(super) async fn confirm(shard: &MoveEnd, is_sealed: bool) -> anyhow::Result<()> {
    let confirmed = shard.on_each_server(async |server| {
        until(CONFIRM_TIMEOUT, async || {
            let refusal = server.probe_admission(NAME).await?;
            Ok(match refusal {
                Some(refusal) if !is_by_seal(&refusal) => Some(refusal.to_string()),
                _ if refusal.is_some() == is_sealed => None,
                _ if is_sealed => Some(format!("it still takes writes. {WHY_UNREAD}")),
                _ => Some("it still refuses writes".into()),
            })
        })
        .await
    });
    confirmed.await.with_context(|| {
        format!("cannot confirm the change of the seal on shard \"{}\"", shard.storage.shard)
    })
}

/// Fails unless a probe reaches the place in admission at which a seal would refuse it.
pub(super) async fn ensure_confirmable(server: &ApiServer) -> anyhow::Result<()> {
    match server.probe_admission(NAME).await? {
        Some(refusal) if !is_by_seal(&refusal) => bail!(
            "{refusal}. The mover confirms seals and policies by a GET of the proxy of a Service that does not exist; let \
             its user get services/proxy for the names shardgate-* in the namespace default"
        ),
        _ => Ok(()),
    }
}

fn is_by_seal(refusal: &ApiError) -> bool {
    refusal.cause.as_ref().is_some_and(|cause| wire::seal::is_refusal(cause.as_bytes()))
}

/// Repeats `probe` while it returns what is still wrong, which becomes the error after `limit`.
pub(super) async fn until(
    limit: Duration,
    mut probe: impl AsyncFnMut() -> anyhow::Result<Option<String>>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    while let Some(problem) = probe().await? {
        if began.elapsed() > limit {
            bail!("after {limit:?}, {problem}");
        }
        sleep((began.elapsed() / 8).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
    }
    Ok(())
}

fn webhook(seal: &Seal) -> anyhow::Result<Value> {
    let writes = json!({"operations": ["CREATE", "UPDATE", "DELETE"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]});
    // A refused client sees the Service's name and path in its error. The API would not accept that path, so nobody edits
    // the seal by accident.
    let service = (&*format!("now-on-shard-{}", seal.destination), &*format!("/since/{:.0}", seal.since));
    let hook = failing_webhook(WEBHOOK, service, json!([writes, probe_rule()]), CONDITION);
    let mut object = object(
        "admissionregistration.k8s.io/v1",
        "ValidatingWebhookConfiguration",
        NAME,
        json!({"webhooks": [hook]}),
    );
    object["metadata"]["annotations"] = json!({ANNOTATION: serde_json::to_string(seal)?});
    Ok(object)
}

fn readable_by_anyone() -> [Value; 2] {
    let rule = json!({
        "apiGroups": ["admissionregistration.k8s.io"],
        "resources": ["validatingwebhookconfigurations"],
        "resourceNames": [NAME],
        "verbs": ["get"],
    });
    role_and_binding("ClusterRole", NAME, rule, &["system:authenticated", "system:unauthenticated"])
}

/// Matches the request of [`ApiServer::probe_admission`].
pub(super) fn probe_rule() -> Value {
    json!({"operations": ["CONNECT"], "apiGroups": [""], "apiVersions": ["*"], "resources": ["services/proxy"]})
}

/// A webhook that refuses all that it matches. Its Service is in a namespace that nobody can create, so nothing is dialled.
pub(super) fn failing_webhook(
    name: &str,
    (service, path): (&str, &str),
    rules: Value,
    condition: &str,
) -> Value {
    json!({
        "name": name,
        "clientConfig": {"service": {"namespace": "shardgate.io", "name": service, "path": path}},
        "rules": rules,
        "matchConditions": [{"name": "applies", "expression": condition}],
        "failurePolicy": "Fail",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    })
}

/// `kind` is `Role` or `ClusterRole`.
pub(super) fn role_and_binding(kind: &str, name: &str, rule: Value, groups: &[&str]) -> [Value; 2] {
    let subjects = Vec::from_iter(groups.iter().map(|group| json!({"kind": "Group", "name": group})));
    let binding = json!({"roleRef": {"kind": kind, "name": name}, "subjects": subjects});
    let version = "rbac.authorization.k8s.io/v1";
    [
        object(version, kind, name, json!({"rules": [rule]})),
        object(version, &format!("{kind}Binding"), name, binding),
    ]
}

/// An object as an API server would store it, with the fields of `body`.
pub(super) fn object(api_version: &str, kind: &str, name: &str, mut body: Value) -> Value {
    let uid = format!("{:032x}", fastrand::u128(..));
    body["apiVersion"] = api_version.into();
    body["kind"] = kind.into();
    body["metadata"] =
        json!({"name": name, "uid": uid, "creationTimestamp": format!("{:.0}", Timestamp::now())});
    body
}
