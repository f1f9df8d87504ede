//! The clients of a disturbed move. Every operation is recorded, and the history is checked after each move.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{sync::Notify, time::sleep};

use super::{
    super::{CONFIGMAPS, MOVE_PATIENCE, Mover, number},
    Tally,
    site::Site,
};
use crate::support::{
    http::Client,
    kube::{ApiServer, named, names},
    process::Finished,
    until,
};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
/// The pause between a client's operations, and during a close.
const USUAL_PAUSE: Duration = Duration::from_millis(1000);
const SHORT_PAUSE: Duration = Duration::from_millis(10);
const CLOSE_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    /// Creates a ConfigMap through a gate, or at the origin itself.
    Create,
    DirectCreate,
    /// Creates one through a gate that a policy denies.
    DeniedCreate,
    /// Changes or reads the ConfigMap `counter` through a gate.
    Patch,
    Read,
}

#[derive(Debug)]
struct Operation {
    kind: Kind,
    name: String,
    began: Instant,
    ended: Instant,
    /// The object's version, if the operation succeeded.
    version: Option<u64>,
}

pub(super) struct History {
    /// An ordinary user at each gate.
    gates: Vec<Client>,
    operations: RefCell<Vec<Operation>>,
    /// How many of them have been counted.
    counted: Cell<usize>,
    /// The output of every run of the mover.
    runs: RefCell<String>,
    hurry_until: Cell<Instant>,
    is_over: Cell<bool>,
    wake: Notify,
}

fn policy(round: u64) -> Value {
    let rule = json!({"apiGroups": [""], "apiVersions": ["*"], "operations": ["CREATE"], "resources": ["configmaps"]});
    let validation = json!({"expression": format!("!object.metadata.name.startsWith('denied-{round}-')")});
    json!({"metadata": {"name": "deny"}, "spec": {"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}})
}

impl History {
    pub(super) async fn start(site: &Site) -> Self {
        let root = &site.servers[0].root;
        let binding = json!({"metadata": {"name": "deny"}, "spec": {"policyName": "deny", "validationActions": ["Deny"]}});
        root.send("POST", &format!("{ADMISSION}/validatingadmissionpolicies"), policy(0)).await.ok();
        root.send("POST", &format!("{ADMISSION}/validatingadmissionpolicybindings"), binding).await.ok();
        root.send("POST", CONFIGMAPS, named("counter")).await.ok();
        Self {
            gates: site.gates.iter().map(|gate| gate.client.token("alice-token")).collect(),
            operations: RefCell::default(),
            counted: Cell::new(0),
            runs: RefCell::default(),
            hurry_until: Cell::new(Instant::now()),
            is_over: Cell::new(false),
            wake: Notify::new(),
        }
    }

    /// Changes the policy, so that the destination's old copy of it does not deny this round's writes.
    pub(super) async fn deny_anew(&self, origin: &ApiServer, round: u64) {
        origin
            .root
            .merge_patch(&format!("{ADMISSION}/validatingadmissionpolicies/deny"), policy(round))
            .await;
        until("the policy", async || {
            sleep(Duration::from_millis(200)).await;
            origin
                .root
                .send("POST", &format!("{CONFIGMAPS}?dryRun=All"), named(&format!("denied-{round}-x")))
                .await
                .code
                == 422
        })
        .await;
    }

    /// Runs all clients beside `work`, and waits for their last answers.
    pub(super) async fn around(&self, origin: &Client, round: u64, work: impl Future<Output = ()>) {
        self.is_over.set(false);
        let at_gates = self.gates.iter().flat_map(|gate| {
            [Kind::Create, Kind::DeniedCreate, Kind::Patch, Kind::Read].map(|kind| (gate, kind))
        });
        let clients = at_gates
            .chain([(origin, Kind::DirectCreate); 2])
            .map(|(client, kind)| self.repeat(client, kind, round));
        let work = async {
            work.await;
            self.is_over.set(true);
            self.wake.notify_waiters();
        };
        tokio::join!(join_all(clients), work);
    }

    async fn repeat(&self, client: &Client, kind: Kind, round: u64) {
        let counter = format!("{CONFIGMAPS}/counter");
        let mut connection = None;
        while !self.is_over.get() {
            let prefix = if kind == Kind::DeniedCreate { "denied" } else { "made" };
            let name = format!("{prefix}-{round}-{:016x}", fastrand::u64(..));
            let began = Instant::now();
            if connection.is_none() {
                connection = client.try_sharing().await.ok();
            }
            let reply = match (&connection, kind) {
                (None, _) => None,
                (Some(client), Kind::Read) => client.try_send("GET", &counter, "").await,
                (Some(client), Kind::Patch) => {
                    let patcher = client.header("content-type", "application/merge-patch+json");
                    patcher.try_send("PATCH", &counter, json!({"data": {"by": name}})).await
                }
                (Some(client), _) => client.try_send("POST", CONFIGMAPS, named(&name)).await,
            };
            connection.take_if(|_| reply.is_none());
            let version = reply.filter(|reply| reply.code < 300).map(|reply| number(&reply.json()));
            self.operations.borrow_mut().push(Operation {
                kind,
                name,
                began,
                ended: Instant::now(),
                version,
            });
            let pause = if Instant::now() < self.hurry_until.get() { SHORT_PAUSE } else { USUAL_PAUSE };
            let _ = tokio::time::timeout(pause, self.wake.notified()).await;
        }
    }

    /// Has the clients work as fast as they can for a while.
    pub(super) async fn hurry(&self, time: Duration) {
        self.hurry_until.set(Instant::now() + time);
        self.wake.notify_waiters();
        sleep(time).await;
    }

    pub(super) async fn hurry_in_the_close(&self, mover: &Mover) {
        self.until_step(mover, "closing").await;
        self.hurry(CLOSE_TIME).await;
    }

    /// Waits until the mover has begun a step, or will not begin it.
    pub(super) async fn until_step(&self, mover: &Mover, step: &str) {
        let began = Instant::now();
        let status = format!("/proc/{}/status", mover.0.child.id().unwrap());
        while !mover.0.output().contains(step)
            && !std::fs::read_to_string(&status).unwrap().contains("zombie")
        {
            assert!(began.elapsed() < MOVE_PATIENCE, "{}", mover.0.output());
            sleep(Duration::from_millis(5)).await;
        }
    }

    pub(super) fn note_run(&self, run: &Finished) {
        self.runs.borrow_mut().extend([&*run.stdout, &*run.stderr]);
    }

    /// Checks the whole history against the shard that serves the cluster now.
    pub(super) async fn check(&self, serving: &ApiServer, tally: &Tally) {
        let only_names =
            serving.root.header("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
        let list = only_names.get(CONFIGMAPS).await.ok();
        let stored = BTreeSet::from_iter(names(&list));
        let operations = self.operations.borrow();
        let counted = self.counted.replace(operations.len());
        for (index, operation) in operations.iter().enumerate() {
            let Operation { kind, name, version, .. } = operation;
            let is_missing = version.is_some() && !stored.contains(&**name);
            match kind {
                Kind::Create => {
                    assert!(!is_missing, "a write that a gate acknowledged is missing: {operation:?}")
                }
                Kind::DirectCreate if is_missing && index >= counted => {
                    assert!(
                        self.runs.borrow().contains(name),
                        "a missing direct write was not named: {operation:?}"
                    );
                    tally.add("direct writes that are missing, and were named", 1);
                }
                Kind::DeniedCreate => {
                    assert!(
                        version.is_none() && !stored.contains(&**name),
                        "a denied write was stored: {operation:?}"
                    );
                }
                _ => {}
            }
            let outcome = if version.is_some() { "succeeded" } else { "failed" };
            tally.add(&format!("operations: {kind:?} {outcome}"), u64::from(index >= counted));
        }

        // The operations are in the order of their ends, so each has a prefix of them that ended before it began.
        let on_counter =
            operations.iter().filter(|operation| matches!(operation.kind, Kind::Patch | Kind::Read));
        let mut highest: Vec<(Instant, u64)> = Vec::new();
        for operation in on_counter {
            let Some(version) = operation.version else { continue };
            let before = highest[..highest.partition_point(|(ended, _)| *ended < operation.began)].last();
            assert!(
                before.is_none_or(|(_, seen)| version >= *seen),
                "{operation:?} went back from {before:?}"
            );
            highest.push((operation.ended, highest.last().map_or(version, |(_, seen)| version.max(*seen))));
        }
        assert!(!highest.is_empty());
    }
}
