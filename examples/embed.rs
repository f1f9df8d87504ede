//! The migration layer around a small axum server, which then moves its one cluster while a client uses it.
//!
//! Run it with `cargo run --example embed`. It prints each answer, and fails if one is not the expected one.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::ensure;
use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State},
    http::StatusCode,
    middleware,
    routing::get,
};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};
use shardgate::embed::{Caller, MigrationGateLayer, Options};
use tokio::net::TcpListener;

const CONFIGMAPS: &str = "/clusters/team/api/v1/configmaps";

/// A database, with a resourceVersion counter of its own.
#[derive(Clone)]
struct Storage {
    version: u64,
    items: Vec<Value>,
}

type SharedStorage = Arc<Mutex<Storage>>;

async fn list(State(storage): State<SharedStorage>) -> Json<Value> {
    let Storage { version, items } = storage.lock().unwrap().clone();
    Json(json!({"metadata": {"resourceVersion": version.to_string()}, "items": items}))
}

async fn create(State(storage): State<SharedStorage>) -> StatusCode {
    let mut storage = storage.lock().unwrap();
    storage.version += 1;
    let name = format!("created-at-{}", storage.version);
    storage.items.push(json!({"metadata": {"name": name}}));
    StatusCode::CREATED
}

/// Stands in for real authentication: it believes whatever name the client gives.
async fn authenticate(mut request: Request) -> Request {
    let user = request.headers().get("x-user").and_then(|user| user.to_str().ok()).unwrap_or_default();
    let caller = Caller::new(user, [if user == "mover" { "movers" } else { "users" }]);
    request.extensions_mut().insert(caller);
    request
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut options = Options::default();
    options.in_memory = true;
    options.bypass_groups = vec!["movers".into()];
    options.hold = Duration::from_secs(1);
    let (layer, migrations) = MigrationGateLayer::new(options).await?;

    let storage = Arc::new(Mutex::new(Storage { version: 9000, items: Vec::new() }));
    let app = Router::new()
        .route(CONFIGMAPS, get(list).post(create))
        .with_state(storage.clone())
        .layer(layer)
        // Added last, so it runs first, and the migration layer knows the caller.
        .layer(middleware::map_request(authenticate));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}{CONFIGMAPS}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());

    let client = Client::builder(TokioExecutor::new()).build_http();
    let expect = async |code: u16, user: &str, method: &str, query: &str| {
        let request = Request::builder().method(method).uri(format!("{url}{query}")).header("x-user", user);
        let status = client.request(request.body(Body::empty())?).await?.status();
        println!("  {user}: {method} {CONFIGMAPS}{query} -> {status}");
        ensure!(status == code, "expected {code}");
        Ok(())
    };

    println!("The cluster is open.");
    expect(201, "ann", "POST", "").await?;
    expect(200, "ann", "GET", "").await?;

    migrations.start("team").await?;
    println!(
        "It is closed and drained. A list cannot resume, a write waits and is refused, and the mover passes."
    );
    expect(410, "ann", "GET", "?resourceVersion=9001").await?;
    expect(503, "ann", "POST", "").await?;
    expect(200, "mover", "GET", "").await?;

    println!(
        "It moves to a database whose counter is behind. A write that comes meanwhile is held, and succeeds."
    );
    let move_and_finish = async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let items = storage.lock().unwrap().items.clone();
        *storage.lock().unwrap() = Storage { version: 10, items };
        anyhow::Ok(migrations.finish("team").await?)
    };
    tokio::try_join!(expect(201, "ann", "POST", ""), move_and_finish)?;

    println!("The fence refuses a version from before the move, and accepts one that was listed since.");
    expect(410, "ann", "GET", "?resourceVersion=9001").await?;
    expect(200, "ann", "GET", "").await?;
    expect(200, "ann", "GET", "?resourceVersion=11").await
}
