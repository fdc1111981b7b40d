//! One app instance: the handlers and worker shared by the Functions host, `serve` and simulations.

use std::sync::Arc;

use axum::Router;

use super::api::{Access, Api};
use crate::config::Settings;
use crate::runtime::{NetworkTransport, RuntimeContext, Transport};
use crate::storage::{JobRepository, Store};
use crate::upstream::UpstreamClient;
use crate::worker::Worker;

pub struct AppDependencies {
    pub settings: Settings,
    pub access: Access,
    pub context: RuntimeContext,
    pub store: Arc<dyn Store>,
    pub model_transport: Arc<dyn Transport>,
    pub webhook_transport: Arc<dyn Transport>,
}

#[derive(Clone)]
pub struct App {
    pub settings: Arc<Settings>,
    pub context: RuntimeContext,
    pub repository: Arc<JobRepository>,
    pub worker: Arc<Worker>,
    pub api: Arc<Api>,
    /// The HTTP functions.
    pub router: Router,
}

impl AppDependencies {
    pub fn for_production(settings: Settings, access: Access, store: Arc<dyn Store>) -> AppDependencies {
        let network_transport = Arc::new(NetworkTransport::new(settings.timeouts.connect));
        AppDependencies {
            settings,
            access,
            context: RuntimeContext::for_production(),
            store,
            model_transport: network_transport.clone(),
            webhook_transport: network_transport,
        }
    }
}

impl App {
    /// Does no I/O.
    pub fn start(
        AppDependencies { settings, access, context, store, model_transport, webhook_transport }: AppDependencies,
    ) -> App {
        let (settings, repository) =
            (Arc::new(settings), Arc::new(JobRepository::new(store, context.clone())));
        let upstream = UpstreamClient::new(model_transport, settings.identity.clone());
        let worker =
            Worker::start(settings.clone(), context.clone(), repository.clone(), upstream, webhook_transport);
        let api = Arc::new(Api::new(settings.clone(), context.clone(), repository.clone(), access));
        let router = api.build_router(Router::new());
        App { settings, context, repository, worker: Arc::new(worker), api, router }
    }

    /// Returns within the invocation timeout. Returns false on a storage error or a timeout.
    pub async fn run_sweep(&self) -> bool {
        let (now, timeouts) = (self.context.now(), &self.settings.timeouts);
        let sweep_future = self.repository.run_sweep(now + timeouts.attempt);
        match self.context.run_with_deadline(now + timeouts.invocation, sweep_future).await {
            Some(Ok(_)) => return true,
            Some(Err(error)) => tracing::warn!(%error, "the sweep failed"),
            None => tracing::warn!("the sweep ran out of time"),
        }
        false
    }
}
