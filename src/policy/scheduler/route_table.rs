//! The state of every route and model, and the decisions that compare routes, such as hedging.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::call::{CallRequest, CallReservation, RouteCandidate};
use super::route_state::RouteState;
use super::sync::PendingSync;
use crate::job::PriorityClass;
use crate::policy::breaker::FailureCause;
use crate::policy::latency::{CallProgress, HedgeBudget, LatencyThresholds, Phase};
use crate::policy::output_limit::{OutputLengths, OutputStats};
use crate::policy::replicated::Replicated;
use crate::policy::route::Route;
use crate::policy::shared_state::SharedState;
use crate::protocol::{RequestMetadata, Usage};
use crate::runtime::Time;

/// Above this route count, client-defined routes that are idle or have never succeeded are evicted.
const MAX_ROUTES: usize = 256;
const IDLE_ROUTE_TTL: Duration = Duration::from_secs(10 * 60);
/// The hedge delay for a call with no output when no latency threshold is known.
const DEFAULT_HEDGE_DELAY: Duration = Duration::from_secs(120);
/// The hedge delay after `MIN_UNRESPONSIVE_CALLS` calls to a deployment that has never produced output.
const UNRESPONSIVE_HEDGE_DELAY: Duration = Duration::from_secs(10);
const MIN_UNRESPONSIVE_CALLS: u64 = 5;

#[derive(Debug, Default)]
struct ModelState {
    stats: Replicated<OutputStats>,
    lengths: OutputLengths,
}

/// An entry can be evicted during a call. Queries then read the default state, and updates insert an entry.
#[derive(Debug, Default)]
pub struct RouteTable {
    is_right_sizing_enabled: bool,
    routes: BTreeMap<Arc<str>, (Arc<Route>, RouteState)>,
    models: BTreeMap<String, ModelState>,
    default_route: RouteState,
    default_model: ModelState,
    hedge_budget: HedgeBudget,
}

impl RouteTable {
    pub fn new(is_right_sizing_enabled: bool) -> RouteTable {
        RouteTable { is_right_sizing_enabled, ..RouteTable::default() }
    }

    pub fn get_state(&self, route: &Route) -> &RouteState {
        self.routes.get(&route.state_key).map_or(&self.default_route, |(_, state)| state)
    }

    pub fn get_or_insert(&mut self, route: &Arc<Route>) -> &mut RouteState {
        let entry = self.routes.entry(route.state_key.clone());
        &mut entry.or_insert_with(|| (route.clone(), RouteState::default())).1
    }

    /// Inserts `route` and its model if they are missing, so that the next sync reads their shared state.
    pub fn register_route(&mut self, route: &Arc<Route>) -> &mut RouteState {
        self.models.entry(route.get_model_key()).or_default();
        self.get_or_insert(route)
    }

    fn get_model_state(&self, route: &Route) -> &ModelState {
        self.models.get(&route.get_model_key()).unwrap_or(&self.default_model)
    }

    /// Returns the pools that remain in use, or `None` if the route count is within `MAX_ROUTES`.
    pub fn evict_unused_routes(&mut self, now: Time) -> Option<BTreeSet<&str>> {
        if self.routes.len() <= MAX_ROUTES {
            return None;
        }
        self.routes.retain(|_, (route, state)| {
            let is_in_use = state.breaker.has_succeeded && now < state.last_requested_at + IDLE_ROUTE_TTL;
            is_in_use || !route.is_client_defined()
        });
        let models: BTreeSet<String> = self.routes.values().map(|(route, _)| route.get_model_key()).collect();
        self.models.retain(|key, _| models.contains(key));
        Some(self.routes.values().map(|(route, _)| &*route.pool).collect())
    }

    /// The routes of the requested model whose breaker is closed.
    pub fn list_available_routes<'a>(&self, request: &'a CallRequest) -> Vec<&'a Route> {
        request.list_primary_routes().filter(|route| !self.get_state(route).breaker.is_open()).collect()
    }

    /// A rejected probe does not prove that every request is rejected. A job with no other deployment
    /// therefore makes one call to a deployment that was disabled on that evidence.
    pub fn is_last_resort(&self, request: &CallRequest, candidate: &RouteCandidate) -> bool {
        !candidate.is_misconfigured
            && self.get_state(&candidate.route).breaker.get_disabled_signature().is_some()
            && request.list_primary_routes().all(|route| self.get_state(route).breaker.is_disabled())
    }

    /// The first candidate's cause, if every candidate is disabled.
    pub fn get_all_disabled_cause(&self, request: &CallRequest, now: Time) -> Option<FailureCause> {
        let mut first_cause = None;
        for candidate @ RouteCandidate { route, .. } in &request.candidates {
            let cause = self.get_state(route).get_terminal_cause(now)?;
            first_cause.get_or_insert((&route.key, cause));
            if self.is_last_resort(request, candidate) {
                return None;
            }
        }
        let (key, cause) = first_cause?;
        Some(FailureCause { summary: format!("deployment {key}: {}", cause.summary), ..cause.clone() })
    }

    /// The output token limit of a job's first call while the quota is contended.
    pub fn get_initial_limit(&self, request: &CallRequest, candidate: &RouteCandidate) -> Option<u32> {
        let ModelState { stats, lengths } = self.get_model_state(&candidate.route);
        let can_right_size = self.is_right_sizing_enabled && !candidate.request_options.unmodified;
        let right_sized_limit = lengths.right_sized_limit.or(stats.right_size).filter(|_| can_right_size);
        Some(stats.select_initial_limit(
            &request.metadata,
            request.get_full_limit(candidate)?,
            right_sized_limit,
        ))
    }

    /// Whether right-sizing is enabled but has too few samples to lower the charge of each call.
    pub fn is_right_sizing_pending(&self, route: &Route) -> bool {
        self.is_right_sizing_enabled && self.get_model_state(route).stats.right_size.is_none()
    }

    pub fn update_output_stats(&mut self, now: Time) {
        self.models.values_mut().for_each(|model| model.stats.update_from_samples(&mut model.lengths, now));
    }

    pub fn on_sent(&mut self, route: &Arc<Route>) {
        self.hedge_budget.deposit();
        self.get_or_insert(route).sent_call_count += 1;
    }

    pub fn record_usage(
        &mut self,
        call: &CallReservation,
        usage: &Usage,
        is_truncated: bool,
        started_at: Time,
        now: Time,
    ) {
        let ModelState { stats, lengths } = self.models.entry(call.route.get_model_key()).or_default();
        // Truncated responses are sampled too, because the rerun may happen on another instance.
        let tokens_per_choice = usage.completion_tokens / u64::from(call.metadata.choices.max(1));
        lengths.push(u32::try_from(tokens_per_choice).unwrap_or(u32::MAX), started_at, now);
        if is_truncated && call.output_limit.is_some() && call.output_limit < call.full_output_limit {
            lengths.on_truncated(stats.right_size.max(call.output_limit).unwrap_or(0));
        }
        stats.uses_reasoning |= usage.reasoning_tokens > 0;
    }

    pub fn check_overdue(
        &mut self,
        call: &mut CallReservation,
        progress: &CallProgress,
        alternatives: &[RouteCandidate],
        now: Time,
    ) -> bool {
        let (phase, state) = (progress.get_phase(), self.get_state(&call.route));
        let thresholds =
            alternatives.iter().map(|candidate| self.get_state(&candidate.route).get_thresholds());
        let thresholds = thresholds.fold(state.get_thresholds(), LatencyThresholds::or);
        let Some(overdue_at) = thresholds.get_overdue_at(progress, call.metadata.prompt_tokens) else {
            let is_unresponsive =
                !state.has_produced_output && state.sent_call_count >= MIN_UNRESPONSIVE_CALLS;
            let delay = if is_unresponsive { UNRESPONSIVE_HEDGE_DELAY } else { DEFAULT_HEDGE_DELAY };
            let is_late = now > progress.started_at + delay;
            return is_late && phase == Phase::FirstToken && !self.uses_reasoning(call);
        };
        if now > overdue_at && !std::mem::replace(&mut call.is_overdue[phase], true) {
            self.get_or_insert(&call.route).on_overdue(progress, false, now);
        }
        now > overdue_at
    }

    pub fn build_hedge_request(
        &mut self,
        route: &Route,
        progress: &CallProgress,
        request: &CallRequest,
        now: Time,
    ) -> Option<CallRequest> {
        let mut candidates = request.list_alternatives(route);
        candidates
            .retain(|candidate| now >= candidate.not_before && self.get_state(&candidate.route).is_healthy());
        if candidates.is_empty() {
            return None;
        }
        // A hedge away from an unhealthy deployment is a failover, and uses no budget.
        let state = self.get_state(route);
        let latency = &state.latency[progress.get_phase()];
        let is_failover = latency.has_no_on_time_call_since(progress.started_at) && !state.is_healthy();
        let is_allowed =
            is_failover || (request.class == PriorityClass::Interactive && self.hedge_budget.try_withdraw());
        // A hedge sends the same body as the primary call, so it must not be split.
        let metadata = RequestMetadata { min_segment_tokens: None, ..request.metadata };
        is_allowed.then(|| CallRequest { candidates, metadata, ..request.clone() })
    }

    pub fn on_lost_to_hedge(
        &mut self,
        call: &CallReservation,
        progress: &CallProgress,
        hedge_duration: Duration,
        now: Time,
    ) {
        let call_duration = now.duration_since(progress.started_at);
        if progress.get_phase() == Phase::FirstToken && self.uses_reasoning(call) {
            // `call_duration` is a lower bound of the reasoning time, which the threshold must allow for.
            self.get_or_insert(&call.route).latency[Phase::FirstToken].push(call_duration.as_secs_f64());
        }
        if hedge_duration * 2 < call_duration {
            self.get_or_insert(&call.route).on_overdue(progress, true, now);
        }
    }

    /// Records that `call` completed `phase`.
    pub fn record_latency(
        &mut self,
        call: &CallReservation,
        progress: &CallProgress,
        phase: Phase,
        alternatives: &[RouteCandidate],
        now: Time,
    ) {
        let Some(sample) = progress.get_sample(phase, now) else { return };
        let states = alternatives.iter().map(|candidate| self.get_state(&candidate.route));
        let mut thresholds = states.filter(|state| state.is_healthy()).map(RouteState::get_thresholds);
        let has_faster_route =
            thresholds.any(|route_thresholds| route_thresholds.get_threshold(phase) < Some(sample));
        let is_slow_sample = has_faster_route && !self.uses_reasoning(call);
        let state = self.get_or_insert(&call.route);
        if !call.is_overdue[phase] {
            state.latency[phase].record_on_time_call(progress.started_at);
        } else if is_slow_sample && state.latency[phase].has_no_on_time_call_since(progress.started_at) {
            // Samples from a slow period must not raise the threshold.
            return;
        }
        state.latency[phase].push(sample);
        if state.capabilities.baseline.differs_from(&state.get_thresholds()) {
            state.capabilities.baseline = state.get_thresholds();
        }
    }

    fn uses_reasoning(&self, call: &CallReservation) -> bool {
        call.metadata.reasoning || self.get_model_state(&call.route).stats.uses_reasoning
    }

    pub fn get_probe_due_at(&self) -> Time {
        self.routes.values().map(|(_, state)| state.get_probe_due_at()).min().unwrap_or(Time::NEVER)
    }

    pub fn needs_urgent_sync(&self) -> bool {
        self.routes.values().any(|(_, state)| state.needs_urgent_sync())
            || self.models.values().any(|model| model.stats.is_dirty())
    }

    /// `list_creation_times` returns the creation times of the jobs that are waiting for a route.
    pub fn prepare_sync(
        &mut self,
        shared_state: &mut SharedState,
        pending_sync: &mut PendingSync,
        list_creation_times: impl Fn(&Route) -> Vec<Time>,
    ) {
        for (key, (route, state)) in &mut self.routes {
            if state.merge_shared_state(route, shared_state, pending_sync) {
                pending_sync.probe_routes.push(route.clone());
            }
            let Some(max_concurrency) = route.deployment.max_concurrency else { continue };
            let entries = shared_state.slot_leases.entry(key.to_string()).or_default();
            let peer_leases = pending_sync.read_peer_values(entries);
            let (lease, limit) =
                state.slots.compute_lease(max_concurrency, &list_creation_times(route), &peer_leases);
            pending_sync.has_published |= lease != Default::default();
            pending_sync.slot_limits.push((route.clone(), limit));
            pending_sync.publish_value(entries, lease);
        }
        for (key, model) in &mut self.models {
            model.stats.merge(&mut shared_state.output_stats, key, pending_sync.now);
        }
    }

    pub fn on_synced(&mut self, shared_state: &SharedState, pending_sync: &PendingSync) {
        self.routes.iter_mut().for_each(|(key, (_, state))| state.mark_synced(shared_state, key));
        self.models
            .iter_mut()
            .for_each(|(key, model)| model.stats.mark_synced(&shared_state.output_stats, key));
        for (route, limit) in &pending_sync.slot_limits {
            self.get_or_insert(route).slots.limit = *limit;
        }
        pending_sync.probe_routes.iter().for_each(|route| self.get_or_insert(route).start_probe());
    }

    /// Divides the call slots equally with `peer_count` other instances. Returns the routes to probe.
    pub fn on_sync_failed(&mut self, peer_count: usize, now: Time) -> Vec<Arc<Route>> {
        let mut probe_routes = Vec::new();
        for (route, state) in self.routes.values_mut() {
            state.slots.limit =
                (route.deployment.max_concurrency.unwrap_or(0) / (peer_count as u32 + 1)).max(1);
            if state.get_probe_due_at() <= now {
                state.start_probe();
                probe_routes.push(route.clone());
            }
        }
        probe_routes
    }
}
