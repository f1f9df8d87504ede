//! The three places in the stack where the code that starts a gate can add its own layers.

use std::{convert::Infallible, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneSyncService};
use transport::http::{Body, Request, Response};

use crate::respond::Handler;

/// A gate that is started from a `Config` has no extra layers.
#[derive(Default)]
pub struct ExtraLayers {
    /// Sees every classified request, also one that a migration holds or refuses.
    pub above_migration: Option<ExtraLayer>,
    /// Sees admitted requests, and their responses after faults have acted.
    pub above_faults: Option<ExtraLayer>,
    /// Sees the shard's own responses.
    pub above_forward: Option<ExtraLayer>,
}

type BoxedHandler = BoxCloneSyncService<Request, Response, Infallible>;

/// The rest of the stack, beneath an extra layer.
#[derive(Clone)]
pub struct Next(pub BoxedHandler);

impl Next {
    pub async fn run(self, request: Request) -> Response {
        let Ok(response) = self.0.oneshot(request).await;
        response
    }
}

/// A layer that is written as one async function.
pub struct ExtraLayer(Arc<dyn Fn(Request, Next) -> BoxFuture<'static, Response> + Send + Sync>);

impl ExtraLayer {
    pub fn new<T, F>(state: T, handle: fn(Arc<T>, Request, Next) -> F) -> Self
    where
        T: Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let state = Arc::new(state);
        Self(Arc::new(move |request, next| Box::pin(handle(state.clone(), request, next))))
    }
}

impl<S: Handler<Body = Body>> Layer<S> for ExtraLayer {
    type Service = BoxedHandler;

    fn layer(&self, inner: S) -> BoxedHandler {
        let handle = self.0.clone();
        let next = Next(BoxedHandler::new(inner));
        BoxedHandler::new(service_fn(move |request| handle(request, next.clone()).map(Ok)))
    }
}
