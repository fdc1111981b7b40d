//! Runs at most one probe per route, and reports its result to the scheduler.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::dispatcher::Dispatcher;
use crate::config::Timeouts;
use crate::policy::{ProbeResult, Route};
use crate::runtime::Time;
use crate::upstream::{PROBE_OUTPUT_LIMIT, ProbeParams, ProbeResponse, UpstreamClient};

type PendingProbe = Shared<BoxFuture<'static, ProbeResult>>;

pub(super) struct Prober {
    dispatcher: Arc<Dispatcher>,
    upstream: Arc<UpstreamClient>,
    /// How long a job may wait for a probe after `call_deadline`. Leaves time to save the job.
    grace_period: Duration,
    max_timeout: Duration,
    pending_probes: Mutex<BTreeMap<Arc<str>, PendingProbe>>,
}

impl Prober {
    pub fn new(dispatcher: Arc<Dispatcher>, upstream: Arc<UpstreamClient>, timeouts: &Timeouts) -> Prober {
        let grace_period =
            timeouts.invocation.saturating_sub(timeouts.inline_wait + timeouts.attempt) * 2 / 3;
        Prober {
            dispatcher,
            upstream,
            grace_period,
            max_timeout: timeouts.attempt,
            pending_probes: Mutex::default(),
        }
    }

    /// A probe that has not ended within the grace period after `call_deadline` counts as failed.
    pub async fn wait_for_probe(self: &Arc<Self>, route: &Arc<Route>, call_deadline: Time) -> ProbeResult {
        let (context, deadline) = (&self.dispatcher.context, call_deadline + self.grace_period);
        context.run_with_deadline(deadline, self.start_probe(route)).await.unwrap_or(ProbeResult::Failed)
    }

    /// Returns the route's pending probe, or starts one. The probe runs even if the future is dropped.
    pub fn start_probe(self: &Arc<Self>, route: &Arc<Route>) -> PendingProbe {
        let spawn_probe = || {
            let (sender, receiver) = oneshot::channel();
            let task = self.clone().run_probe(route.clone()).map(|result| _ = sender.send(result));
            // After a panic the deployment would never be probed again.
            self.dispatcher.context.spawn_critical("probe", task);
            receiver.map(|result| result.unwrap_or(ProbeResult::Failed)).boxed().shared()
        };
        self.pending_probes.lock().entry(route.state_key.clone()).or_insert_with(spawn_probe).clone()
    }

    async fn run_probe(self: Arc<Self>, route: Arc<Route>) -> ProbeResult {
        let (options, timeout, has_succeeded) = self.dispatcher.read_state(|scheduler, now| {
            let timeout = scheduler.get_probe_timeout(&route, self.max_timeout, now);
            (scheduler.get_request_options(&route), timeout, scheduler.has_succeeded(&route))
        });
        let Route { deployment, name, api, .. } = &*route;
        let params = ProbeParams { deployment, name, api: *api, output_limit: PROBE_OUTPUT_LIMIT, timeout };
        let ProbeResponse { response, request_options, .. } =
            self.upstream.probe(params, options, has_succeeded).await;
        self.pending_probes.lock().remove(&route.state_key);
        let result = response.result.as_ref().map(|_| request_options);
        let probe_result =
            self.dispatcher.update_state(|scheduler, now, rng| scheduler.on_probe(&route, result, now, rng));
        tracing::info!(
            deployment = &*route.key,
            outcome = %probe_result,
            http_status = response.metadata.http_status,
            request_id = response.metadata.request_id,
            cause = result.err().map(|error| &error.summary),
            "probe ended"
        );
        probe_result
    }
}
