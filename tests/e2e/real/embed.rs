//! The public migration layer in a proxy that is not the gate, between kube-rs and two real API servers.

use std::{
    convert::Infallible,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, body::Body, extract::Request};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, reflector, watcher},
};
use shardgate::embed::{Caller, MigrationGateLayer, Options};
use tokio::net::TcpListener;
use tower::{ServiceBuilder, service_fn};

use crate::support::{
    http::Client,
    kube::{ApiServer, named, version},
    until,
};

#[tokio::test]
#[ignore = "needs kube-apiserver, etcd and kubectl; run scripts/test"]
async fn a_stock_watcher_follows_a_move_and_an_old_version_is_fenced() {
    let (a, b) = tokio::join!(ApiServer::shared(0), ApiServer::shared(1));
    let configmaps = "/api/v1/namespaces/embed/configmaps";
    for (server, name) in [(a, "only-on-a"), (b, "only-on-b")] {
        server.create_namespace("embed").await;
        server.root.send("POST", configmaps, named(name)).await.ok();
    }
    let route = Arc::new(Mutex::new(Client::new(&a.url).token("alice-token")));
    let upstream = route.clone();
    let proxy = service_fn(move |request: Request| {
        let (client, (head, body)) = (upstream.lock().unwrap().clone(), request.into_parts());
        async move {
            let response = client.begin(head.method.as_str(), &head.uri.to_string(), body).await.unwrap();
            Ok::<_, Infallible>(response.map(Body::new))
        }
    });
    let mut options = Options::default();
    options.in_memory = true;
    options.hold = Duration::from_secs(50);
    let (layer, migrations) = MigrationGateLayer::new(options).await.unwrap();
    let service = ServiceBuilder::new()
        .layer(axum::Extension(Caller::new("alice", ["devs"])))
        .layer(layer)
        .service(proxy);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback_service(service)).into_future());

    let api =
        Api::<ConfigMap>::namespaced(kube::Config::new(url.parse().unwrap()).try_into().unwrap(), "embed");
    let (cache, writer) = reflector::store();
    tokio::spawn(
        watcher(api, watcher::Config::default()).default_backoff().reflect(writer).for_each(async |_| {}),
    );
    let until_cached = async |expected: &[&str]| {
        until("the watcher's cache", async || {
            let mut names = Vec::from_iter(cache.state().iter().map(|object| object.name_any()));
            names.sort();
            names == expected
        })
        .await;
    };
    let client = Client::new(&url);
    until_cached(&["only-on-a"]).await;
    let before = client.send("POST", configmaps, named("before")).await.ok();
    until_cached(&["before", "only-on-a"]).await;

    migrations.start("default").await.unwrap();
    let mut held = pin!(client.send("POST", configmaps, named("held")));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut held).await.is_err());
    *route.lock().unwrap() = Client::new(&b.url).token("alice-token");
    migrations.finish("default").await.unwrap();
    held.await.ok();
    until_cached(&["held", "only-on-b"]).await;
    client.send("POST", configmaps, named("after")).await.ok();
    until_cached(&["after", "held", "only-on-b"]).await;

    // Another resource, so that no version which the watcher has received since can equal this one by chance.
    let old = format!("/api/v1/namespaces/embed/events?watch=1&resourceVersion={}", version(&before));
    client.open(&old).await.assert_expires().await;
}
