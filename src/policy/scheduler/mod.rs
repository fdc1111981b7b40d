//! One instance's queue of waiting jobs, and its state for each deployment.
//!
//! Jobs are enqueued, [`Scheduler::dispatch`] reserves their calls, and each outcome updates the state.

mod call;
mod dispatch;
mod limiters;
mod queue;
mod route_state;
mod route_table;
mod sync;

use std::sync::Arc;
use std::time::Duration;

use rand::Rng;

pub use self::call::{CallRequest, CallReservation, RouteCandidate};
pub use self::dispatch::DispatchDecision;
use self::limiters::RateLimiters;
use self::queue::CallQueue;
pub use self::queue::{Deferral, QueueKey, WaitEstimate};
pub use self::route_state::{FailureAttribution, ProbeResult, get_retry_delay};
use self::route_table::RouteTable;
pub use self::sync::SYNC_TIMEOUT;
use self::sync::{PendingSync, SyncState};
use super::latency::{CallProgress, Phase};
use super::route::Route;
use super::shared_state::SharedState;
use crate::job::JobId;
use crate::protocol::{CallError, RateHints, RequestOptions, Usage};
use crate::runtime::Time;

#[derive(Debug)]
pub struct Scheduler {
    queue: CallQueue,
    routes: RouteTable,
    limiters: RateLimiters,
    sync: SyncState,
}

impl Scheduler {
    /// `instance_id` identifies this instance in the shared state.
    pub fn new(instance_id: String, is_right_sizing_enabled: bool) -> Scheduler {
        let (routes, sync) = (RouteTable::new(is_right_sizing_enabled), SyncState::new(instance_id));
        Scheduler { queue: CallQueue::default(), routes, limiters: RateLimiters::default(), sync }
    }

    pub fn enqueue(&mut self, request: CallRequest, now: Time, rng: &mut impl Rng) -> QueueKey {
        if let Some(pools) = self.routes.evict_unused_routes(now) {
            self.limiters.retain_pools(pools);
        }
        for RouteCandidate { route, .. } in &request.candidates {
            self.routes.register_route(route).last_requested_at = now;
            self.limiters.get_or_insert(route).configure(route.deployment.tpm, route.deployment.rpm);
        }
        self.queue.enqueue(request, now, rng)
    }

    pub fn remove_waiter(&mut self, queue_key: QueueKey) {
        self.queue.remove_waiter(queue_key);
    }

    /// Reserves every call that may start now. Also returns when to dispatch again if no event occurs.
    pub fn dispatch(&mut self, now: Time) -> (Vec<(QueueKey, DispatchDecision)>, Time) {
        let Scheduler { queue, routes, limiters, sync } = self;
        routes.update_output_stats(now);
        let oldest_enqueued_at = queue.get_oldest_enqueued_at();
        if let Some(until) = oldest_enqueued_at.and_then(|since| sync.get_wait_deadline(since, now)) {
            return (Vec::new(), until);
        }
        let (decisions, wake_at) = dispatch::dispatch_waiters(queue, routes, limiters, now);
        sync.on_dispatch(!decisions.is_empty(), now);
        (decisions, wake_at)
    }

    /// `scheduled_at` is from the job's previous deferral, if any. At most `max_jobs_ahead` jobs of one model
    /// wait in memory, so that the host has capacity to deliver jobs of other models.
    pub fn estimate_wait(
        &self,
        key: QueueKey,
        scheduled_at: Option<Time>,
        max_wait_until: Time,
        max_jobs_ahead: u64,
        now: Time,
    ) -> Option<WaitEstimate> {
        let quota_state = (&self.routes, &self.limiters);
        self.queue.estimate_wait(quota_state, key, scheduled_at, max_wait_until, max_jobs_ahead, now)
    }

    /// Schedules the redelivery of a job that is leaving the wait queue.
    pub fn defer(
        &mut self,
        request: &CallRequest,
        estimate: WaitEstimate,
        scheduled_at: Option<Time>,
        now: Time,
        rng: &mut impl Rng,
    ) -> Deferral {
        self.queue.defer((&self.routes, &self.limiters), request, estimate, scheduled_at, now, rng)
    }

    pub fn get_request_options(&self, route: &Arc<Route>) -> RequestOptions {
        self.routes.get_state(route).capabilities.request_options
    }

    pub fn get_probe_timeout(&self, route: &Arc<Route>, max_timeout: Duration, now: Time) -> Duration {
        self.routes.get_state(route).get_probe_timeout(max_timeout, now)
    }

    pub fn has_succeeded(&self, route: &Arc<Route>) -> bool {
        self.routes.get_state(route).breaker.has_succeeded
    }

    /// After a successful call: whether a probe should test if the deployment rejects the added fields for
    /// every request, or still rejects the probe request.
    pub fn needs_verification(&self, call: &CallReservation, now: Time) -> bool {
        self.routes.get_state(&call.route).needs_verification(call, now)
    }

    pub fn disable_added_streaming(&mut self, route: &Arc<Route>) {
        self.routes.get_or_insert(route).capabilities.request_options.no_added_streaming = true;
    }

    /// Whether another call was throttled since `call` was reserved, so that `call` would probably get a 429.
    pub fn is_revoked(&self, call: &CallReservation) -> bool {
        self.limiters.read_limiter(&call.route, |limiter| limiter.is_revoked(&call.quota))
    }

    /// Releases the call slot, and refunds the quota charge unless `was_sent`.
    pub fn release_reservation(&mut self, call: &CallReservation, was_sent: bool, now: Time) {
        let slots = &mut self.routes.get_or_insert(&call.route).slots;
        slots.in_use = slots.in_use.saturating_sub(1);
        if !was_sent {
            self.limiters.get_or_insert(&call.route).refund(&call.quota, now);
        }
    }

    pub fn on_sent(&mut self, call: &mut CallReservation, now: Time) {
        self.limiters.get_or_insert(&call.route).on_sent(&mut call.quota, now);
        self.routes.on_sent(&call.route);
    }

    pub fn on_accepted(&mut self, call: &mut CallReservation, hints: &RateHints, now: Time) {
        call.is_accepted = true;
        self.limiters.get_or_insert(&call.route).on_accepted(&call.quota, hints, now);
    }

    pub fn on_first_token(
        &mut self,
        call: &CallReservation,
        progress: &CallProgress,
        alternatives: &[RouteCandidate],
        now: Time,
    ) {
        self.routes.get_or_insert(&call.route).on_first_token(now);
        self.routes.record_latency(call, progress, Phase::FirstToken, alternatives, now);
    }

    pub fn on_last_token(
        &mut self,
        call: &CallReservation,
        progress: &CallProgress,
        alternatives: &[RouteCandidate],
        now: Time,
    ) {
        self.routes.record_latency(call, progress, Phase::Generation, alternatives, now);
        self.routes.get_or_insert(&call.route).on_last_token(call, progress.started_at);
    }

    pub fn on_response(
        &mut self,
        call: &CallReservation,
        usage: &Usage,
        is_truncated: bool,
        started_at: Time,
        now: Time,
    ) {
        self.routes.get_or_insert(&call.route).on_response(call, started_at, now);
        self.routes.record_usage(call, usage, is_truncated, started_at, now);
        // Only a provisioned deployment refunds unused tokens.
        if call.route.deployment.provisioned {
            let tokens = usage.prompt_tokens.saturating_add(usage.completion_tokens);
            self.limiters.get_or_insert(&call.route).correct_charge(&call.quota, tokens, now);
        }
    }

    /// Records that a polled call has succeeded, or has failed for lack of capacity.
    pub fn on_background_result(
        &mut self,
        route: &Arc<Route>,
        is_success: bool,
        started_at: Time,
        now: Time,
    ) {
        self.routes.register_route(route).on_background_result(is_success, started_at, now);
    }

    /// Records that the service has accepted a call in background mode. Its latency is not measured.
    pub fn on_background_call(&mut self, call: &CallReservation, started_at: Time, now: Time) {
        let state = self.routes.get_or_insert(&call.route);
        state.on_first_token(now);
        state.on_response(call, started_at, now);
    }

    /// `context` is the job's id, whether this is its first failure on the deployment, and the progress.
    pub fn on_failure(
        &mut self,
        call: &CallReservation,
        error: &CallError,
        context: (JobId, bool, &CallProgress),
        now: Time,
        rng: &mut impl Rng,
    ) -> FailureAttribution {
        let limiter = self.limiters.get_or_insert(&call.route);
        self.routes.get_or_insert(&call.route).on_failure(limiter, call, error, context, now, rng)
    }

    /// Attributes a job's rejection, given the result of the probe that followed it.
    pub fn attribute_rejection(
        &mut self,
        route: &Arc<Route>,
        error: &CallError,
        probe_result: ProbeResult,
        now: Time,
    ) -> FailureAttribution {
        self.routes.get_or_insert(route).on_rejection(error, probe_result, now)
    }

    /// Records the result of a probe: the request options that the deployment accepted, or the failure.
    pub fn on_probe(
        &mut self,
        route: &Arc<Route>,
        result: Result<RequestOptions, &CallError>,
        now: Time,
        rng: &mut impl Rng,
    ) -> ProbeResult {
        self.routes.get_or_insert(route).on_probe(&mut self.limiters, route, result, now, rng)
    }

    /// `alternatives` are the job's other routes, which supply any threshold that the route of `call` lacks.
    pub fn check_overdue(
        &mut self,
        call: &mut CallReservation,
        progress: &CallProgress,
        alternatives: &[RouteCandidate],
        now: Time,
    ) -> bool {
        self.routes.check_overdue(call, progress, alternatives, now)
    }

    /// `None` if there is no healthy alternative or the hedge budget does not allow a hedge.
    pub fn build_hedge_request(
        &mut self,
        call: &CallReservation,
        progress: &CallProgress,
        request: &CallRequest,
        now: Time,
    ) -> Option<CallRequest> {
        self.routes.build_hedge_request(&call.route, progress, request, now)
    }

    /// Records that a call was canceled in favor of a hedge that had run for `hedge_duration`.
    pub fn on_lost_to_hedge(
        &mut self,
        call: &CallReservation,
        progress: &CallProgress,
        hedge_duration: Duration,
        now: Time,
    ) {
        self.routes.on_lost_to_hedge(call, progress, hedge_duration, now);
    }

    pub fn get_sync_due_at(&self) -> Time {
        let Scheduler { queue, routes, limiters, sync } = self;
        let is_urgent =
            limiters.needs_urgent_sync() || routes.needs_urgent_sync() || queue.needs_urgent_sync();
        sync.get_due_at(queue.has_waiters(), is_urgent).min(routes.get_probe_due_at())
    }

    /// Merges local and shared state in both directions. The result applies only once `state` is stored.
    pub fn prepare_sync(&mut self, state: &mut SharedState, now: Time) -> PendingSync {
        state.prune_expired(now);
        let mut pending_sync = self.sync.start_sync(now);
        // Routes merge first, because a changed address removes the pool's shared limits.
        self.routes
            .prepare_sync(state, &mut pending_sync, |route| self.queue.list_creation_times(route, now));
        self.limiters.prepare_sync(state, &mut pending_sync);
        pending_sync.schedule_updates = self.queue.publish_schedules(state, now);
        self.sync.peer_count = pending_sync.peer_count;
        pending_sync
    }

    /// Call after `state` is stored. Returns the routes that this instance must probe.
    pub fn on_synced(
        &mut self,
        state: &SharedState,
        pending_sync: PendingSync,
        now: Time,
    ) -> Vec<Arc<Route>> {
        self.routes.on_synced(state, &pending_sync);
        self.limiters.on_synced(state);
        self.sync.finish_sync(Some(&pending_sync), now);
        self.queue.on_synced(state, pending_sync.schedule_updates);
        pending_sync.probe_routes
    }

    /// Continues with the local state. Returns the routes to probe.
    pub fn on_sync_failed(&mut self, now: Time) -> Vec<Arc<Route>> {
        self.limiters.on_sync_failed();
        self.sync.finish_sync(None, now);
        self.routes.on_sync_failed(self.sync.peer_count, now)
    }
}
