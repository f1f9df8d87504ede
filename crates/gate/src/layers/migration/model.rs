//! Drives the real coordinator, store and layer through random interleavings of requests, commands and
//! crashes, and after each step compares them with a model small enough to check by eye.
//!
//! The clock is paused, so a short sleep ends only when every task is idle. The test can therefore also check that
//! something has not happened.

use std::{
    collections::HashSet,
    convert::Infallible,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use api::Phase;
use bytes::Bytes;
use config::MigrationSettings;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
use tower::{Layer, ServiceExt};
use transport::http::{Body, Request, Response};
use wire::ShardKind;

use super::MigrationGateLayer;
use crate::{
    migration::{
        Admission, Coordinator, Route, Setup, barrier,
        state::{Action, Command, FinishOptions, Precondition, StartOptions},
        store::{Folder, OpenedStore},
    },
    upstream::AuthMethod,
};

const MAX_HELD: usize = 3;
const FOR_EVER: Duration = Duration::from_secs(3600);

/// A resourceVersion. The range is small, so that the two shards often use the same versions.
type Version = u8;

/// The kind of request that a client sends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ask {
    Write,
    List,
    Watch(Version),
}

/// One randomly chosen action of a client, a shard or the operator.
#[derive(Clone, Debug)]
enum Step {
    /// One of two callers sends a request.
    Send(u8, Ask),
    /// The shard answers a request, or sends an event on a watch, at this version.
    Answer(Index, Version),
    /// A client hangs up.
    Leave(Index),
    Start {
        destination: usize,
    },
    Finish,
    Abort,
}

fn steps() -> impl Strategy<Value = Step> {
    let version = || 1..4u8;
    let ask = prop_oneof![Just(Ask::Write), Just(Ask::List), version().prop_map(Ask::Watch)];
    prop_oneof![
        8 => (0..2u8, ask).prop_map(|(caller, ask)| Step::Send(caller, ask)),
        8 => (any::<Index>(), version()).prop_map(|(which, version)| Step::Answer(which, version)),
        2 => any::<Index>().prop_map(Step::Leave),
        2 => (0..2usize).prop_map(|destination| Step::Start { destination }),
        3 => Just(Step::Finish),
        1 => Just(Step::Abort),
    ]
}

/// Where a request is, as seen from outside the gate.
#[derive(Clone, Copy, Debug, PartialEq)]
enum RequestState {
    Held,
    /// Forwarded to the shard with this index, and not answered yet.
    Sent(usize),
    /// An open watch.
    Streaming,
    /// The client has this code, from the status or from an `ERROR` event.
    Answered(u16),
    Gone,
}

/// The model's view of one request.
struct Expected {
    caller: u8,
    ask: Ask,
    state: RequestState,
    /// The model's `epoch` when the request was admitted.
    epoch: u32,
    has_left: bool,
}

/// The expected state of the one cluster and its requests.
#[derive(Default)]
struct Model {
    phase: Option<Phase>,
    route: usize,
    destination: usize,
    /// The number of times that the cluster has reopened.
    epoch: u32,
    /// The versions that each caller has received since the last reopening, and so may resume from.
    handed: HashSet<(u8, Version)>,
    requests: Vec<Expected>,
}

impl Model {
    fn is_closed(&self) -> bool {
        self.phase.is_some_and(Phase::is_closed)
    }

    fn admit(&self, caller: u8, ask: Ask) -> RequestState {
        let held = self.requests.iter().filter(|request| request.state == RequestState::Held).count();
        let is_draining = self.phase == Some(Phase::Draining);
        match (ask, self.is_closed()) {
            (Ask::List, true) if is_draining => RequestState::Sent(self.route),
            (Ask::Watch(_), true) if !is_draining || held == MAX_HELD => RequestState::Answered(410),
            (_, true) if held < MAX_HELD => RequestState::Held,
            (_, true) => RequestState::Answered(503),
            (Ask::Watch(from), false) if self.epoch > 0 && !self.handed.contains(&(caller, from)) => {
                RequestState::Answered(410)
            }
            (_, false) => RequestState::Sent(self.route),
        }
    }

    fn pick(&self, which: &Index, wanted: impl Fn(&Expected) -> bool) -> Option<usize> {
        let found: Vec<_> = (0..self.requests.len()).filter(|id| wanted(&self.requests[*id])).collect();
        (!found.is_empty()).then(|| *which.get(&found))
    }

    fn answer(&mut self, id: usize, version: Version) {
        let request = &mut self.requests[id];
        request.state = if request.has_left { RequestState::Gone } else { RequestState::Answered(200) };
        match request.ask {
            Ask::List if request.epoch == self.epoch => drop(self.handed.insert((request.caller, version))),
            Ask::Watch(_) => (request.ask, request.state) = (Ask::Watch(version), RequestState::Streaming),
            _ => {}
        }
    }

    fn leave(&mut self, id: usize) {
        let request = &mut self.requests[id];
        request.has_left = true;
        match (request.ask, request.state) {
            (Ask::Write, RequestState::Sent(_)) => return,
            (Ask::Watch(last), RequestState::Streaming) => drop(self.handed.insert((request.caller, last))),
            _ => {}
        }
        request.state = RequestState::Gone;
    }

    /// Applies a start, finish or abort, and returns whether the gate should accept it.
    fn command(&mut self, step: &Step) -> bool {
        match (step, self.phase) {
            (Step::Start { destination }, _) if self.is_closed() => return *destination == self.destination,
            (Step::Start { destination }, _) => {
                (self.phase, self.destination) = (Some(Phase::Draining), *destination)
            }
            (Step::Finish, Some(Phase::Migrating)) => {
                (self.phase, self.route) = (Some(Phase::Completed), self.destination)
            }
            (Step::Abort, _) if self.is_closed() => self.phase = Some(Phase::Aborted),
            (Step::Finish, phase) => return phase == Some(Phase::Completed),
            (_, phase) => return phase == Some(Phase::Aborted),
        }
        if !self.is_closed() {
            self.epoch += 1;
            self.handed.clear();
        }
        for request in &mut self.requests {
            match (request.ask, request.state) {
                (Ask::Watch(_), RequestState::Held | RequestState::Sent(_) | RequestState::Streaming) => {
                    request.state = RequestState::Answered(410)
                }
                (_, RequestState::Held) => {
                    (request.state, request.epoch) = (RequestState::Sent(self.route), self.epoch)
                }
                _ => {}
            }
        }
        true
    }

    /// Moves from `Draining` to `Migrating` exactly when no write is outstanding at a shard.
    fn drain(&mut self) {
        let is_outstanding =
            |request: &Expected| request.ask == Ask::Write && matches!(request.state, RequestState::Sent(_));
        if self.phase == Some(Phase::Draining) && !self.requests.iter().any(is_outstanding) {
            self.phase = Some(Phase::Migrating);
        }
    }
}

/// The client's and the shard's handles on one request.
#[derive(Default)]
struct Ends {
    client: Option<JoinHandle<()>>,
    code: Option<u16>,
    at_shard: Option<(usize, oneshot::Sender<Response>)>,
    events: Option<mpsc::Sender<Bytes>>,
}

/// The real gate, from one start of its process to the next crash.
struct System {
    admission: Arc<Admission>,
    layer: MigrationGateLayer,
    requests: Vec<Arc<Mutex<Ends>>>,
    /// The task that waits for the latest start's drain, until `check` has seen it return.
    starting: Option<JoinHandle<bool>>,
}

impl System {
    fn start(dir: &Path) -> Self {
        let hold = FOR_EVER;
        let max_held = MAX_HELD as u32;
        let settings = MigrationSettings {
            bypass_groups: Vec::new(),
            hold,
            max_held,
            release_concurrency: 0,
            ..MigrationSettings::default()
        };
        let topology = crate::migration::state::example_topology(ShardKind::Kcp);
        let setup = Setup::new(settings, [].into(), None);
        let coordinator = Coordinator::start(
            topology,
            setup.into(),
            OpenedStore::folder(Folder::open(dir).unwrap()).unwrap(),
            None,
        )
        .unwrap();
        let admission = Arc::new(Admission::new(coordinator));
        let layer = MigrationGateLayer::assemble(admission.clone(), None, None);
        Self { admission, layer, requests: Vec::new(), starting: None }
    }

    fn send(&mut self, caller: u8, ask: Ask) {
        let (method, query) = match ask {
            Ask::Write => ("POST", String::new()),
            Ask::List => ("GET", String::new()),
            Ask::Watch(from) => ("GET", format!("watch=1&resourceVersion={from}")),
        };
        let request =
            http::Request::builder().method(method).uri(format!("/clusters/team/api/v1/pods?{query}"));
        let request = request
            .header("authorization", u16::from(caller))
            .extension(AuthMethod::Token)
            .body(Body::empty());
        let ends = Arc::<Mutex<Ends>>::default();
        let shards_end = ends.clone();
        let clients_end = ends.clone();
        let shard = tower::service_fn(move |request: Request| {
            let (reply, replied) = oneshot::channel();
            let route = request.extensions().get::<Route>().unwrap();
            assert!(
                shards_end.lock().unwrap().at_shard.replace((route.shard.0, reply)).is_none(),
                "sent twice"
            );
            replied.map(|response| Ok::<_, Infallible>(response.unwrap_or_default()))
        });
        let response = self.layer.layer(shard).oneshot(request.unwrap()).boxed();
        ends.lock().unwrap().client = Some(tokio::spawn(async move {
            let Ok(response) = response.await;
            let status = response.status().as_u16();
            let body = response.into_body().collect().await.unwrap().to_bytes();
            clients_end.lock().unwrap().code = Some(if body.ends_with(b"410}}\n") { 410 } else { status });
        }));
        self.requests.push(ends);
    }

    fn answer(&self, id: usize, ask: Ask, version: Version) {
        let ends = &mut *self.requests[id].lock().unwrap();
        let object = format!(r#"{{"metadata":{{"name":"x","resourceVersion":"{version}"}}}}"#);
        let (events, mut receiver) = mpsc::channel::<Bytes>(8);
        if let Some((_, reply)) = ends.at_shard.take() {
            let body = futures_util::stream::poll_fn(move |cx| {
                receiver.poll_recv(cx).map(|next| next.map(Ok::<_, Infallible>))
            });
            let response = http::Response::builder().header("content-type", "application/json");
            reply.send(response.body(Body::from_stream(body)).unwrap()).unwrap();
        }
        match ask {
            Ask::Watch(_) => {
                ends.events.get_or_insert(events).try_send(format!("{{\"object\":{object}}}\n").into())
            }
            _ => events.try_send(object.into()),
        }
        .unwrap();
    }

    async fn command(&mut self, step: &Step) -> bool {
        let action = match step {
            Step::Start { destination } => Action::Start(StartOptions {
                destination: ["a", "b"][*destination].parse().ok(),
                ..StartOptions::default()
            }),
            Step::Finish => Action::Finish(FinishOptions::default()),
            _ => Action::Abort { force: false },
        };
        let cluster = "team".parse().unwrap();
        let owner = Default::default();
        let precondition = Precondition::None;
        let coordinator = self.admission.coordinator.clone();
        let changed =
            coordinator.execute(Command { cluster, owner, precondition, action }, "a test".into()).await;
        let Ok(changed) = changed else { return false };
        if changed.phase.is_closed() {
            self.starting = Some(tokio::spawn(async move {
                barrier::drained(&coordinator, &changed, FOR_EVER).await.is_ok()
            }));
        }
        true
    }

    fn states(&self) -> Vec<RequestState> {
        let state = |ends: &Ends| match (ends.code, &ends.at_shard, &ends.events) {
            (_, Some((shard, reply)), _) if !reply.is_closed() => RequestState::Sent(*shard),
            (_, _, Some(events)) if !events.is_closed() => RequestState::Streaming,
            (Some(code), ..) => RequestState::Answered(code),
            _ if ends.client.as_ref().is_some_and(|task| !task.is_finished()) => RequestState::Held,
            _ => RequestState::Gone,
        };
        self.requests.iter().map(|ends| state(&ends.lock().unwrap())).collect()
    }
}

async fn check(system: &mut System, model: &mut Model) {
    tokio::time::sleep(Duration::from_millis(60)).await;
    model.drain();
    if let Some(start) = system.starting.take_if(|_| model.phase != Some(Phase::Draining)) {
        assert_eq!(start.now_or_never().map(Result::unwrap), Some(model.phase == Some(Phase::Migrating)));
    }
    assert!(
        !system.starting.as_ref().is_some_and(JoinHandle::is_finished),
        "start returned before the drain"
    );
    assert_eq!(system.states(), model.requests.iter().map(|request| request.state).collect::<Vec<_>>());
    let snapshot = system.admission.coordinator.snapshot();
    let team = "team".parse().unwrap();
    assert_eq!(snapshot.state.migrations.get(&team).map(|migration| migration.phase), model.phase);
    assert_eq!(snapshot.route(&team).unwrap().0, model.route);
}

async fn live(dir: &Path, model: &mut Model, steps: &[Step]) {
    // A restart forgets requests and versions, and nothing else.
    model.requests.clear();
    model.handed.clear();
    let mut system = System::start(dir);
    check(&mut system, model).await;
    for step in steps {
        match *step {
            Step::Send(caller, ask) => {
                let state = model.admit(caller, ask);
                model.requests.push(Expected { caller, ask, state, epoch: model.epoch, has_left: false });
                system.send(caller, ask);
            }
            Step::Answer(which, version) => {
                if let Some(id) =
                    model.pick(&which, |r| matches!(r.state, RequestState::Sent(_) | RequestState::Streaming))
                {
                    system.answer(id, model.requests[id].ask, version);
                    model.answer(id, version);
                }
            }
            Step::Leave(which) => {
                if let Some(id) =
                    model.pick(&which, |r| !r.has_left && !matches!(r.state, RequestState::Answered(_)))
                {
                    system.requests[id].lock().unwrap().client.take().unwrap().abort();
                    model.leave(id);
                }
            }
            _ => assert_eq!(system.command(step).await, model.command(step), "{step:?}"),
        }
        check(&mut system, model).await;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(410), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_gate_behaves_as_the_model(lives in prop::collection::vec(prop::collection::vec(steps(), 0..70), 1..4)) {
let dir = tempfile::tempdir().unwrap();let mut model = Model::default();
        for steps in lives {
            // Dropping the runtime simulates the crash.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            runtime.block_on(live(dir.path(), &mut model, &steps));
        }
    }
}
