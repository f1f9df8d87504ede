//! The public migration layer around services that are not the gate's. `real::embed` has it before real API servers.

use std::{convert::Infallible, future::poll_fn, pin::pin, time::Duration};

use axum::body::Body;
use futures_util::{FutureExt, stream};
use http::{Request, Response};
use http_body_util::BodyExt;
use shardgate::embed::{
    Caller, Error, MigrationGateLayer, MigrationHandle, Options, ResponseBody, TunnelGuard,
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::sleep,
};
use tower::{
    BoxError, Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn, util::BoxCloneService,
};

use crate::support::{assert_contains, until};

const PODS: &str = "/clusters/team/api/v1/pods";
const OTHER: &str = "/clusters/other/api/v1/pods";
const HOUR: Duration = Duration::from_secs(3600);

/// A request that has reached the inner service, and the way to answer it.
type Call<B> = (Request<B>, oneshot::Sender<Response<Body>>);
type Inner<B> = BoxCloneService<Request<B>, Response<Body>, BoxError>;

/// A service whose calls the test answers. Dropping a call makes the service fail.
fn inner<B: Send + 'static>() -> (Inner<B>, mpsc::Receiver<Call<B>>) {
    let (calls, received) = mpsc::channel(16);
    let service = service_fn(move |request| {
        let (reply, replied) = oneshot::channel();
        assert!(calls.try_send((request, reply)).is_ok());
        replied.map(|response| Ok(response?))
    });
    (BoxCloneService::new(service), received)
}

async fn layer(hold: Duration) -> (MigrationGateLayer, MigrationHandle) {
    let mut options = Options::default();
    options.in_memory = true;
    (options.bypass_groups, options.hold) = (vec!["movers".into()], hold);
    MigrationGateLayer::new(options).await.unwrap()
}

/// The user is in the one group `<user>s`.
fn request<B: Default>(user: &str, method: &str, target: &str) -> Request<B> {
    let request =
        Request::builder().method(method).uri(target).extension(Caller::new(user, [format!("{user}s")]));
    request.body(B::default()).unwrap()
}

/// Sends a request, and lets every task do all that it can. On a paused clock that takes no time.
async fn send<S, B>(service: &S, request: Request<B>) -> JoinHandle<Result<Response<ResponseBody>, BoxError>>
where
    S: Service<Request<B>, Response = Response<ResponseBody>, Error = BoxError, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Send + 'static,
{
    let sent = tokio::spawn(service.clone().oneshot(request));
    settle().await;
    sent
}

async fn settle() {
    sleep(Duration::from_millis(100)).await;
}

/// The answer that has already come.
#[track_caller]
fn answered(sent: JoinHandle<Result<Response<ResponseBody>, BoxError>>) -> Response<ResponseBody> {
    sent.now_or_never().expect("the request has no answer").unwrap().unwrap()
}

async fn answer<B>(calls: &mut mpsc::Receiver<Call<B>>, body: impl Into<Body>) -> Request<B> {
    let (request, reply) = calls.try_recv().expect("the inner service has no request");
    let _ =
        reply.send(Response::builder().header("content-type", "application/json").body(body.into()).unwrap());
    settle().await;
    request
}

#[tokio::test(start_paused = true)]
async fn a_limit_beneath_the_layer_holds_callers_back() {
    let ((layer, _), (inner, mut calls)) = (layer(HOUR).await, inner::<String>());
    let mut service = layer.layer(ConcurrencyLimit::new(inner, 2));
    let mut sent = Vec::new();
    for method in ["GET", "POST", "GET", "POST"] {
        sent.push(send(&service, request("ann", method, PODS)).await);
    }
    assert!(poll_fn(|cx| service.poll_ready(cx)).now_or_never().is_none());
    for at_the_service in [2, 2, 2, 1] {
        assert_eq!(calls.len(), at_the_service);
        answer(&mut calls, "").await;
    }
    assert!(poll_fn(|cx| service.poll_ready(cx)).now_or_never().is_some());
    assert_eq!(Vec::from_iter(sent.into_iter().map(|sent| answered(sent).status())), [200; 4]);
}

#[tokio::test(start_paused = true)]
async fn held_requests_take_no_permit_of_a_limit_beneath_and_obey_it_when_released() {
    let ((layer, migrations), (inner, mut calls)) = (layer(HOUR).await, inner::<String>());
    let service = layer.layer(ConcurrencyLimit::new(inner, 1));
    migrations.start("team").await.unwrap();
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(send(&service, request("ann", "POST", PODS)).await);
    }
    for (user, target) in [("mover", PODS), ("ann", OTHER)] {
        let sent = send(&service, request(user, "GET", target)).await;
        assert_eq!(answer(&mut calls, "").await.method(), "GET");
        assert_eq!(answered(sent).status(), 200);
    }
    migrations.finish("team").await.unwrap();
    settle().await;
    for _ in 0..3 {
        assert_eq!(calls.len(), 1);
        answer(&mut calls, "").await;
    }
    assert_eq!(Vec::from_iter(held.into_iter().map(|sent| answered(sent).status())), [200; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_at_a_limit_above_is_judged_when_its_turn_comes() {
    let ((layer, migrations), (inner, mut calls)) = (layer(Duration::ZERO).await, inner::<String>());
    let service = ConcurrencyLimit::new(layer.layer(inner), 1);
    let first = send(&service, request("ann", "POST", PODS)).await;
    let second = send(&service, request("ann", "POST", PODS)).await;
    let mut start = pin!(migrations.start("team"));
    assert!(tokio::time::timeout(Duration::from_secs(20), &mut start).await.is_err());
    assert!(calls.len() == 1 && !second.is_finished());
    answer(&mut calls, "").await;
    start.await.unwrap();
    let second = answered(second);
    assert_eq!([answered(first).status(), second.status()], [200, 503]);
    assert_eq!((second.headers()["retry-after"].to_str().unwrap(), calls.len()), ("1", 0));
}

#[tokio::test(start_paused = true)]
async fn a_start_waits_for_a_write_whose_client_has_left_and_tells_of_one_that_has_failed() {
    let ((layer, migrations), (inner, mut calls)) = (layer(Duration::ZERO).await, inner::<String>());
    let service = layer.layer(inner);
    let failing = send(&service, request("ann", "POST", PODS)).await;
    drop(calls.try_recv().unwrap());
    assert!(failing.await.unwrap().unwrap_err().is::<oneshot::error::RecvError>());
    send(&service, request("ann", "POST", PODS)).await.abort();
    let Err(Error::StillDraining(message)) = migrations.start("team").await else { panic!("it has drained") };
    assert_contains(&message, "with 1 writes outstanding");
    assert!(matches!(migrations.finish("team").await, Err(Error::Refused(_))));
    answer(&mut calls, "").await;
    let Err(Error::StillDraining(message)) = migrations.start("team").await else {
        panic!("it is forgotten")
    };
    assert_contains(&message, "may still commit: 1");
    tokio::time::sleep(Duration::from_secs(30)).await;
    migrations.start("team").await.unwrap();
}

#[tokio::test]
async fn an_embedder_must_choose_between_a_folder_and_memory() {
    let mut both = Options::default();
    both.in_memory = true;
    both.state_dir = Some("unused".into());
    for options in [Options::default(), both] {
        assert_contains(
            &MigrationGateLayer::new(options).await.unwrap_err().to_string(),
            "set either state_dir",
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_upload_in_an_axum_body_does_not_block_a_drain() {
    let (layer, migrations) = layer(Duration::ZERO).await;
    let service = layer.layer(service_fn(async |request: Request<Body>| {
        Ok(Response::new(request.into_body().collect().await?))
    }));
    let stalled = request::<()>("ann", "POST", PODS)
        .map(|()| Body::from_stream(stream::pending::<Result<String, Infallible>>()));
    let sent = send(&service, stalled).await;
    migrations.start("team").await.unwrap();
    assert_contains(&sent.await.unwrap().unwrap_err().to_string(), "before the body had arrived");
}

#[tokio::test(start_paused = true)]
async fn the_fence_knows_each_caller_by_its_extension() {
    let ((layer, migrations), (inner, mut calls)) = (layer(Duration::ZERO).await, inner::<String>());
    let service = layer.layer(inner);
    migrations.start("team").await.unwrap();
    migrations.abort("team").await.unwrap();
    let list = send(&service, request("ann", "GET", PODS)).await;
    answer(&mut calls, r#"{"metadata":{"resourceVersion":"7"}}"#).await;
    answered(list).into_body().collect().await.unwrap();
    let resume = |user, version| request(user, "GET", &format!("{PODS}?resourceVersion={version}"));
    for (user, version) in [("bob", 7), ("ann", 8)] {
        assert_eq!(answered(send(&service, resume(user, version)).await).status(), 410);
    }
    let resumed = send(&service, resume("ann", 7)).await;
    answer(&mut calls, "").await;
    assert_eq!(answered(resumed).status(), 200);
}

#[tokio::test(start_paused = true)]
async fn no_spelling_and_no_header_leads_into_a_closed_cluster() {
    let ((layer, migrations), (inner, mut calls)) = (layer(Duration::ZERO).await, inner::<String>());
    let service = layer.layer(inner);
    migrations.start("team").await.unwrap();
    for (target, code) in [
        ("/clusters/te%61m/api", 503),
        ("/clusters/root:team/api", 503),
        ("/clusters/other/../team/api", 400),
    ] {
        assert_eq!(answered(send(&service, request("ann", "GET", target)).await).status(), code, "{target}");
    }
    let posing = Request::get(PODS).header("x-remote-user", "mover").header("x-remote-group", "movers");
    let posing = posing.header("authorization", "Bearer mover").body(String::new()).unwrap();
    assert_eq!(answered(send(&service, posing).await).status(), 503);

    let unnamed = send(&service, request("ann", "GET", "/api/v1/pods")).await;
    assert_eq!(answer(&mut calls, "").await.uri(), "/api/v1/pods");
    assert_eq!(answered(unnamed).status(), 200);
    migrations.start("default").await.unwrap();
    assert_eq!(answered(send(&service, request("ann", "GET", "/api/v1/pods")).await).status(), 503);
}

#[tokio::test(start_paused = true)]
async fn a_client_can_neither_strip_a_header_that_was_added_above_nor_upgrade_to_h2c() {
    let ((layer, _), (inner, mut calls)) = (layer(Duration::ZERO).await, inner::<String>());
    let sent = Request::get(PODS).header("connection", "upgrade, impersonate-user").header("upgrade", "h2c");
    send(&layer.layer(inner), sent.header("impersonate-user", "ann").body(String::new()).unwrap()).await;
    let received = answer(&mut calls, "").await;
    assert_eq!(received.headers()["impersonate-user"], "ann");
    assert!(!received.headers().contains_key("upgrade"));
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_learns_when_its_own_cluster_closes() {
    let ((layer, migrations), (inner, mut calls)) = (layer(Duration::ZERO).await, inner::<String>());
    let mut exec = request("ann", "POST", "/clusters/team/api/v1/namespaces/n/pods/p/exec");
    exec.headers_mut().insert("connection", "Upgrade".parse().unwrap());
    exec.headers_mut().insert("upgrade", "SPDY/3.1".parse().unwrap());
    let sent = send(&layer.layer(inner), exec).await;
    let guard = answer(&mut calls, "").await.extensions_mut().remove::<TunnelGuard>().unwrap();
    drop(answered(sent));
    let ended = tokio::spawn(guard.ended());
    for (cluster, has_ended) in [("other", false), ("team", true)] {
        migrations.start(cluster).await.unwrap();
        settle().await;
        assert_eq!(ended.is_finished(), has_ended);
    }
}

#[tokio::test]
async fn a_state_folder_keeps_a_cluster_closed_and_serves_one_layer_at_a_time() {
    let dir = tempfile::tempdir().unwrap();
    let mut options = Options::default();
    options.state_dir = Some(dir.path().join("state"));
    options.drain_timeout = Duration::from_millis(10);
    let (first, (inner, mut calls)) =
        (MigrationGateLayer::new(options.clone()).await.unwrap(), inner::<String>());
    // A write that is never answered keeps the drain going.
    let write = send(&first.0.layer(inner), request("ann", "POST", PODS)).await;
    let _unanswered = calls.recv().await.unwrap();
    write.abort();
    assert!(matches!(first.1.start("team").await, Err(Error::StillDraining(_))));
    let Err(Error::Storage(message)) = MigrationGateLayer::new(options.clone()).await else {
        panic!("it is shared")
    };
    assert_contains(&message, "is using the state folder");
    drop(first);
    let mut second = None;
    until("the first layer's tasks to end", async || {
        second = MigrationGateLayer::new(options.clone()).await.ok();
        second.is_some()
    })
    .await;
    let (layer, migrations) = second.unwrap();
    let service =
        layer.layer(service_fn(async |_: Request<String>| Ok::<_, Infallible>(Response::new(String::new()))));
    let code = async || service.clone().oneshot(request("ann", "GET", PODS)).await.unwrap().status();
    assert_eq!(code().await, 503);
    migrations.abort("team").await.unwrap();
    assert_eq!(code().await, 200);
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause() {
    let (_, migrations) = layer(Duration::ZERO).await;
    let mut options = Options::default();
    options.in_memory = true;
    options.hold = Duration::MAX;
    for (result, cause) in [
        (migrations.start("root:team").await, "root:team"),
        (migrations.finish("team").await, "has no migration"),
        (MigrationGateLayer::new(options).await.map(drop), "hold is longer than a year"),
    ] {
        let Err(Error::Refused(message)) = result else { panic!("{cause}: {result:?}") };
        assert_contains(&message, cause);
    }
}
