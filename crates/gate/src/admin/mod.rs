//! The admin API: clusters, migrations with their clients and history, faults, replicas, status, probes, metrics, a page for
//! people, and its own OpenAPI document.

mod access;
mod arrivals;
mod clients;
mod clusters;
mod destination;
mod faults;
mod gates;
mod history;
mod input;
pub mod json;
mod migrations;
mod operations;
mod page;
mod places;
mod replicas;
mod report;
mod unknown_writes;
mod watches;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

pub(crate) use access::Credentials;
use axum::{
    extract::State,
    http::{StatusCode, header},
    middleware,
};
use json::ClusterQuestion;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use tower_http::{
    catch_panic::CatchPanicLayer, limit::RequestBodyLimitLayer,
    sensitive_headers::SetSensitiveRequestHeadersLayer, timeout::RequestBodyDeadlineLayer,
};
use transport::sync::lock;
use utoipa::openapi::{
    Components, InfoBuilder, License, OpenApi,
    security::{Http, HttpAuthScheme, SecurityScheme},
};
use utoipa_axum::{router::OpenApiRouter, routes};
use wire::{ClusterName, Status};

use crate::{
    activity::Activity,
    kcp::Follower,
    layers::{
        fault::{Fault, FaultState, Faults},
        observe::Metrics,
    },
    migration::{Admission, Coordinator, Setup},
    replicas::Replica,
    respond::{Handler, panic_response},
    server::{ConnectionLimiter, LimitCounters, Workers},
};

/// How long a read waits for the store before answering from this replica's last known state.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// Why changed files could not be reloaded, by group of files. Shown by `/v1/status`.
pub(crate) type ReloadProblems = Arc<Mutex<BTreeMap<String, String>>>;

pub(crate) struct Admin {
    pub(crate) credentials: Credentials,
    pub(crate) coordinator: Arc<Coordinator>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) faults: Option<Arc<Faults>>,
    pub(crate) follower: Option<Arc<Follower>>,
    pub(crate) replica: Option<Arc<Replica>>,
    pub(crate) reload_problems: ReloadProblems,
    /// The connection limiter of the client listener.
    pub(crate) limiter: Arc<ConnectionLimiter>,
    pub(crate) limits_reached: Arc<LimitCounters>,
    /// The address of the client listener.
    pub(crate) listen: SocketAddr,
    pub(crate) workers: Workers,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) stopping: CancellationToken,
}

impl Admin {
    fn setup(&self) -> Arc<Setup> {
        self.coordinator.snapshot().setup.clone()
    }

    fn reload_problems(&self) -> Vec<String> {
        lock(&self.reload_problems).values().cloned().collect()
    }

    fn active_faults(&self) -> Vec<Arc<Fault>> {
        let all = self.faults.iter().flat_map(|faults| faults.all().to_vec());
        all.filter(|fault| fault.state() == FaultState::Active).collect()
    }

    /// Posts the question to `path` on every other replica. Returns the answers, and a warning for each missing one.
    async fn ask_peers<T: DeserializeOwned>(
        &self,
        path: &str,
        cluster: Option<&ClusterName>,
    ) -> (Vec<T>, Vec<String>) {
        let Some(replica) = &self.replica else { return Default::default() };
        replica.peers.collect_tables(path, ClusterQuestion::about(cluster)).await
    }

    /// Refreshes the state, so that a read sees every change that any replica has confirmed to a caller. Returns a
    /// warning if that fails.
    async fn catch_up(&self) -> Vec<String> {
        let problem = match tokio::time::timeout(READ_TIMEOUT, self.coordinator.refresh()).await {
            Ok(Ok(())) => return Vec::new(),
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => format!("no answer within {READ_TIMEOUT:?}"),
        };
        vec![format!("this is the replica's last state, because it cannot read the store: {problem}")]
    }
}

type AdminState = State<Arc<Admin>>;

fn routes() -> OpenApiRouter<Arc<Admin>> {
    OpenApiRouter::new()
        .routes(routes!(migrations::list))
        .routes(routes!(migrations::get, migrations::start, migrations::abort))
        .routes(routes!(migrations::finish))
        .routes(routes!(watches::confirm))
        .routes(routes!(watches::confirm_own))
        .routes(routes!(watches::report_rewrite))
        .routes(routes!(clusters::list))
        .routes(routes!(clients::list))
        .routes(routes!(clients::own))
        .routes(routes!(history::list))
        .routes(routes!(history::of_cluster))
        .routes(routes!(history::report))
        .routes(routes!(history::own))
        .routes(routes!(page::document))
        .routes(routes!(page::gate::parts))
        .routes(routes!(page::view))
        .routes(routes!(unknown_writes::get))
        .routes(routes!(unknown_writes::own))
        .routes(routes!(faults::list, faults::clear))
        .routes(routes!(faults::get, faults::add, faults::remove))
        .routes(routes!(gates::find))
        .routes(routes!(replicas::list))
        .routes(routes!(replicas::remove))
        .routes(routes!(replicas::presence))
        .routes(routes!(replicas::handed))
        .routes(routes!(replicas::dumped))
        .routes(routes!(operations::status))
        .routes(routes!(operations::livez))
        .routes(routes!(operations::readyz))
        .routes(routes!(operations::healthz))
        .routes(routes!(operations::metrics))
        .routes(routes!(operations::openapi))
}

/// The OpenAPI document, generated from the same `routes` as the router so that the two cannot differ.
fn document() -> OpenApi {
    let mut document = routes().into_openapi();
    document.info = InfoBuilder::new()
        .title("shardgate admin API")
        .version(env!("CARGO_PKG_VERSION"))
        .license(Some(License::new(env!("CARGO_PKG_LICENSE"))))
        .build();
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_with(Components::new).add_security_scheme("token", scheme);
    document
}

pub(crate) fn service(admin: Admin) -> impl Handler {
    let admin = Arc::new(admin);
    axum::Router::from(routes())
        .merge(page::redirects())
        .fallback(async || Status::new(StatusCode::NOT_FOUND, "no such route; /openapi.json lists them"))
        .method_not_allowed_fallback(async || {
            Status::new(StatusCode::METHOD_NOT_ALLOWED, "this route has no such method; see /openapi.json")
        })
        // A request meets these layers from the bottom up.
        .layer(RequestBodyDeadlineLayer::new(input::BODY_TIMEOUT))
        .layer(RequestBodyLimitLayer::new(input::MAX_BODY_BYTES))
        .layer(middleware::map_response(input::too_large_as_status))
        .layer(middleware::from_fn_with_state(
            access::Access::new(admin.credentials.clone()),
            access::authorize,
        ))
        .layer(CatchPanicLayer::custom(panic_response))
        .layer(SetSensitiveRequestHeadersLayer::new([header::AUTHORIZATION]))
        .with_state(admin)
}
