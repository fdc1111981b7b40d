//! Selects the next jobs to run and their routes.

use std::sync::Arc;
use std::time::Duration;

use super::call::{CallRequest, CallReservation, RouteCandidate};
use super::limiters::RateLimiters;
use super::queue::{CallQueue, QueueKey, Waiter};
use super::route_table::RouteTable;
use crate::job::{WaitReason, Waiting};
use crate::policy::breaker::FailureCause;
use crate::policy::rate_limit::{QueueHead, RateLimiter};
use crate::policy::route::Route;
use crate::runtime::Time;

/// The maximum wait for a preferred route while another route is available.
const PREFERRED_ROUTE_TIMEOUT: Duration = Duration::from_millis(400);
/// The maximum wait for a preferred route while only a slow route is available.
const FAST_ROUTE_TIMEOUT: Duration = Duration::from_secs(5);
/// While a job waits for a call slot, another instance may release one at any time.
const SLOT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// `Err` if every route of the job is disabled.
pub type DispatchDecision = Result<CallReservation, FailureCause>;

/// One scan of the queue.
struct DispatchPass<'a> {
    routes: &'a mut RouteTable,
    limiters: &'a mut RateLimiters,
    /// Pools for which a job is waiting. Later jobs may not use them, or a large job would starve.
    reserved_pools: Vec<(Arc<str>, Waiting)>,
    /// Models, each with its candidate count, for which no route admitted a job. Later jobs reuse that
    /// result, which keeps the scan of a long queue cheap.
    blocked_models: Vec<(String, usize, Waiting)>,
    is_quota_contended: bool,
    now: Time,
}

pub fn dispatch_waiters(
    queue: &mut CallQueue,
    routes: &mut RouteTable,
    limiters: &mut RateLimiters,
    now: Time,
) -> (Vec<(QueueKey, DispatchDecision)>, Time) {
    let (reserved_pools, blocked_models) = (Vec::new(), Vec::new());
    let is_quota_contended = queue.is_quota_contended();
    let mut pass = DispatchPass { routes, limiters, reserved_pools, blocked_models, is_quota_contended, now };
    let result = queue.dequeue_ready_waiters(now, |key, waiter| pass.select_route(key, waiter));
    pass.limiters
        .retain_heads(|pool| pass.reserved_pools.iter().any(|(reserved_pool, _)| **reserved_pool == *pool));
    result
}

impl DispatchPass<'_> {
    fn select_route(&mut self, key: QueueKey, waiter: &Waiter) -> Result<DispatchDecision, Waiting> {
        let (request, now) = (&waiter.request, self.now);
        let mut has_tried_all_routes = request.can_use_all_routes(now);
        for (model, candidate_count, wait) in &self.blocked_models {
            if has_tried_all_routes && *candidate_count == request.candidates.len() && *model == request.model
            {
                return Err(*wait);
            }
        }
        if let Some(cause) = self.routes.get_all_disabled_cause(request, now) {
            return Ok(Err(cause));
        }
        // A waiting job's routes may have been evicted since it was enqueued.
        let mut is_avoided = |route| self.routes.register_route(route).is_avoided(now);
        let mut candidates: Vec<_> =
            request.candidates.iter().map(|candidate| (candidate, is_avoided(&candidate.route))).collect();
        candidates.sort_by_key(|&(candidate, is_slow)| (candidate.route.is_fallback, is_slow));

        let initial_reserved_count = self.reserved_pools.len();
        let (mut shortest_wait, mut fallback_at) = (None::<Waiting>, Time::NEVER);
        let should_right_size = self.is_quota_contended && !request.needs_full_limit;
        for (candidate, is_slow) in candidates {
            let initial_limit = should_right_size.then(|| self.routes.get_initial_limit(request, candidate));
            let limit = initial_limit.unwrap_or(request.get_full_limit(candidate));
            let tokens = self.limiters.get_call_metadata(request, candidate).get_quota_charge(limit);
            if self.limiters.get_or_insert(&candidate.route).exceeds_capacity(tokens)
                && self.has_larger_alternative(request, &candidate.route)
            {
                has_tried_all_routes = false;
                continue;
            }
            if let Err(wait) = self.check_admission(request, candidate, tokens) {
                // The reported wait reason is that of the requested model, not of a fallback.
                if candidate.route.is_fallback && shortest_wait.is_some() {
                    fallback_at = fallback_at.min(wait.until);
                } else if shortest_wait.is_none_or(|shortest| wait.until < shortest.until) {
                    shortest_wait = Some(wait);
                }
                continue;
            }
            let timeout = if is_slow { FAST_ROUTE_TIMEOUT } else { PREFERRED_ROUTE_TIMEOUT };
            if let Some(Waiting { reason, until }) = shortest_wait
                && until <= waiter.enqueued_at + timeout
                && !matches!(reason, WaitReason::Outage | WaitReason::Misconfigured | WaitReason::Backoff)
            {
                return Err(Waiting { reason: if is_slow { WaitReason::SlowRegion } else { reason }, until });
            }
            self.reserved_pools.truncate(initial_reserved_count);
            return Ok(Ok(self.reserve_call(key, request, candidate, limit)));
        }
        let wait = shortest_wait.unwrap_or(Waiting { reason: WaitReason::Settings, until: Time::NEVER });
        let wait = Waiting { until: wait.until.min(fallback_at), ..wait };
        if has_tried_all_routes {
            self.blocked_models.push((request.model.clone(), request.candidates.len(), wait));
        }
        Err(wait)
    }

    fn check_admission(
        &mut self,
        request: &CallRequest,
        candidate: &RouteCandidate,
        tokens: u64,
    ) -> Result<(), Waiting> {
        let (route, now) = (&candidate.route, self.now);
        let block_until =
            |reason, until: Time| Err(Waiting { reason, until: until.max(candidate.not_before) });
        let is_last_resort = self.routes.is_last_resort(request, candidate);
        let state = self.routes.get_or_insert(route);
        if let Some(open_state) = state.breaker.open_state.as_ref().filter(|_| !is_last_resort) {
            state.needs_probe = true;
            let reason =
                if state.breaker.is_disabled() { WaitReason::Misconfigured } else { WaitReason::Outage };
            return block_until(reason, open_state.next_probe);
        }
        if let Some((until, reason)) = state.condition.cooldown.filter(|&(until, _)| now < until) {
            return block_until(reason, until);
        }
        let limiter = self.limiters.get_or_insert(route);
        let retry_at = if candidate.throttle_count > 0 { limiter.throttling.next_retry_at } else { Time(0) };
        if now < candidate.not_before.max(retry_at) {
            return block_until(candidate.wait_reason, retry_at.max(limiter.reported_limits.cooldown_until));
        }
        if let Some(&(_, waiting)) = self.reserved_pools.iter().find(|(pool, _)| *pool == route.pool) {
            return Err(waiting);
        }
        let head = QueueHead { class: request.class, created: request.created_at, tokens };
        let until = limiter.poll_ready_at(head, now);
        if until > now {
            let reason =
                if limiter.is_ceiling_lowered() { WaitReason::CeilingLowered } else { WaitReason::Quota };
            self.reserved_pools.push((route.pool.clone(), Waiting { reason, until }));
            return Err(Waiting { reason, until });
        }
        if route.deployment.max_concurrency.is_some() && state.slots.in_use >= state.slots.limit {
            state.slots.is_exhausted = true;
            return block_until(WaitReason::Worker, now + SLOT_POLL_INTERVAL);
        }
        Ok(())
    }

    fn reserve_call(
        &mut self,
        key: QueueKey,
        request: &CallRequest,
        candidate: &RouteCandidate,
        limit: Option<u32>,
    ) -> CallReservation {
        let metadata = self.limiters.get_call_metadata(request, candidate);
        let limiter = self.limiters.get_or_insert(&candidate.route);
        let state = self.routes.get_or_insert(&candidate.route);
        state.on_reserved(self.now);
        CallReservation {
            route: candidate.route.clone(),
            output_limit: limit,
            full_output_limit: request.get_full_limit(candidate),
            request_options: candidate.request_options.merge_learned(state.capabilities.request_options),
            metadata,
            quota: limiter.reserve(key.id, metadata.get_quota_charge(limit), request.class, self.now),
            throttle_count: candidate.throttle_count,
            is_accepted: false,
            is_overdue: Default::default(),
        }
    }

    /// A request that exceeds a deployment's whole quota is sent only to the largest enabled deployment.
    fn has_larger_alternative(&self, request: &CallRequest, route: &Route) -> bool {
        let get_capacity = |route: &Route| {
            let limit = self.limiters.read_limiter(route, RateLimiter::get_token_limit).unwrap_or(u64::MAX);
            if self.routes.get_state(route).breaker.is_disabled() { 0 } else { limit }
        };
        request.list_primary_routes().any(|alternative| get_capacity(alternative) > get_capacity(route))
    }
}
