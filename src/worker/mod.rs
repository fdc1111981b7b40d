//! The queue trigger handler: runs a job until it reaches a terminal state or is deferred.

mod admission;
mod background;
mod background_cleanup;
mod call_outcome;
mod dispatcher;
mod hedged_call;
mod job_handle;
mod job_runner;
mod lease;
mod memory;
mod probe;
mod quarantine;
mod response_cache;
mod run;
mod segments;
mod state_sync;
mod stream_buffer;
mod turns;
mod upstream_call;
mod webhook;

use std::sync::Arc;

use self::dispatcher::Dispatcher;
use self::job_handle::{JobHandle, TimeBudget};
use self::job_runner::JobRunner;
use self::memory::MemoryBudget;
use self::probe::Prober;
use self::quarantine::Quarantine;
use self::response_cache::ResponseCache;
use self::webhook::WebhookSender;
use crate::config::Settings;
use crate::job::PriorityClass;
use crate::policy::RouteCatalog;
use crate::runtime::{RuntimeContext, Transport};
use crate::storage::{JobRepository, StoreError, parse_job_id};
use crate::upstream::UpstreamClient;

pub struct Worker {
    settings: Arc<Settings>,
    context: RuntimeContext,
    repository: Arc<JobRepository>,
    catalog: RouteCatalog,
    dispatcher: Arc<Dispatcher>,
    upstream: Arc<UpstreamClient>,
    prober: Arc<Prober>,
    webhook_sender: WebhookSender,
    memory: MemoryBudget,
    quarantine: Quarantine,
    response_cache: ResponseCache,
}

/// A failure after which the queue message must be redelivered.
#[derive(Debug, thiserror::Error)]
pub enum DeliveryError {
    #[error(transparent)]
    Storage(#[from] StoreError),
    #[error("the invocation timed out")]
    TimedOut,
}

impl Worker {
    pub fn start(
        settings: Arc<Settings>,
        context: RuntimeContext,
        repository: Arc<JobRepository>,
        upstream: UpstreamClient,
        webhook_transport: Arc<dyn Transport>,
    ) -> Worker {
        let (upstream, dispatcher) = (Arc::new(upstream), Dispatcher::start(&settings, context.clone()));
        let prober = Arc::new(Prober::new(dispatcher.clone(), upstream.clone(), &settings.timeouts));
        let sync_loop =
            state_sync::run_sync_loop(dispatcher.clone(), prober.clone(), repository.get_store().clone());
        context.spawn_critical("shared state sync", sync_loop);
        Worker {
            catalog: RouteCatalog::new(&settings.deployments),
            webhook_sender: WebhookSender::new(settings.clone(), context.clone(), webhook_transport),
            memory: MemoryBudget::new(),
            quarantine: Quarantine::new(settings.limits.max_attempts),
            response_cache: ResponseCache::new(context.clone()),
            settings,
            context,
            repository,
            dispatcher,
            upstream,
            prober,
        }
    }

    /// On success the job is terminal or has another queue message. Returns within the invocation timeout.
    /// `class` is the priority class of the message's queue.
    pub async fn handle_message(&self, class: PriorityClass, message: &str) -> Result<(), DeliveryError> {
        let Some(id) = parse_job_id(message) else {
            tracing::warn!("dropped a queue message that names no job");
            return Ok(());
        };
        let Worker { context, repository, settings, .. } = self;
        let budget = TimeBudget::new(&settings.timeouts, context.now());
        // Leaves the job time to start its call before `start_deadline`.
        let permit_deadline = context.now() + settings.timeouts.inline_wait / 4;
        let read_job = || async {
            let permit =
                context.run_with_deadline(permit_deadline, repository.acquire_bulk_permit(class)).await;
            repository.read_job_with_permit(id, permit.flatten()).await
        };
        let delivery_future = async {
            let Some(record) = repository.retry_until(budget.start_deadline, read_job).await? else {
                return Ok::<_, StoreError>(());
            };
            JobRunner::run(self, JobHandle { repository, record, budget }).await
        };
        let result = match context.run_with_deadline(budget.invocation_deadline, delivery_future).await {
            Some(result) => result.map_err(DeliveryError::from),
            None => Err(DeliveryError::TimedOut),
        };
        result.inspect_err(|error| tracing::warn!(job = %id, %error, "delivery will be repeated"))
    }
}
