//! The state of one route, and its updates from the outcome of each call and probe.

use std::time::Duration;

use enum_map::EnumMap;
use rand::Rng;

use super::call::CallReservation;
use super::limiters::RateLimiters;
use super::sync::PendingSync;
use crate::job::{FailureSource, JobId, Outcome, WaitReason};
use crate::policy::breaker::{CircuitBreaker, FailureCause, FailureHistory, OpenReason};
use crate::policy::concurrency::CallSlots;
use crate::policy::latency::{CallProgress, LatencyThresholds, Phase, PhaseLatency, SlowState};
use crate::policy::rate_limit::{MAX_SHORT_WAIT, MINUTE, RateLimiter};
use crate::policy::replicated::{Replicated, Timestamped};
use crate::policy::route::Route;
use crate::policy::shared_state::{Capabilities, RouteCondition, SharedState};
use crate::protocol::{CallError, ErrorKind, QuotaDimension, RequestOptions};
use crate::runtime::{Backoff, Time};

/// No rate limit requires a wait of over a minute. Azure requests a day both at a daily limit and for a
/// request that exceeds the quota, so the deployment is tested again after this interval.
const LONG_WAIT_RETRY_INTERVAL: Duration = Duration::from_secs(25);
/// After a 429 with a longer retry delay, a probe determines whether the request's size is the cause.
const MAX_PLAUSIBLE_WAIT: Duration = Duration::from_mins(10);
/// A splittable call that is larger than any accepted call is halved after this many rejections.
const THROTTLES_PER_SPLIT: u32 = 3;
const VERIFICATION_INTERVAL: Duration = Duration::from_mins(5);
const MIN_PROBE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long other instances do not probe a deployment after one instance has claimed the probe.
const PROBE_LEASE_DURATION: Duration = Duration::from_secs(5);

/// The cause of a failed call, inferred from the deployment's recent history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureAttribution {
    /// A 429. The job may retry at `retry_at`, unless the deployment is in a cooldown.
    Throttled {
        outcome: Outcome,
        retry_at: Time,
    },
    RouteDisabled,
    TooLarge,
    Attributed(FailureSource),
    /// Only a probe can determine whether the job or the deployment caused the failure.
    Undetermined,
    /// The failure does not indicate the deployment's health.
    RequestSpecific,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum ProbeResult {
    #[strum(serialize = "answered")]
    Succeeded,
    #[strum(serialize = "turned_away")]
    Throttled,
    Failed,
    /// Contains the signature of [`ErrorKind::Rejected`].
    Rejected(u64),
}

/// The delay that the service requested, or [`LONG_WAIT_RETRY_INTERVAL`] if no rate limit explains it.
pub fn get_retry_delay(error: &CallError) -> Option<Duration> {
    let delay = error.hints.retry_after?;
    Some(if delay <= MINUTE + MAX_SHORT_WAIT { delay } else { LONG_WAIT_RETRY_INTERVAL })
}

#[derive(Debug, Default)]
pub struct RouteState {
    pub last_requested_at: Time,
    pub breaker: Replicated<CircuitBreaker>,
    pub condition: Replicated<RouteCondition>,
    pub capabilities: Replicated<Capabilities>,
    failure_history: FailureHistory,
    /// The failure streak as of the last sync.
    published_streak: u32,
    pub latency: EnumMap<Phase, PhaseLatency>,
    pub slots: CallSlots,
    /// When a probe last confirmed `capabilities.request_options`.
    verified_at: Time,
    /// The open breaker has blocked a job since the last probe. Otherwise no probe is sent.
    pub needs_probe: bool,
    is_probing: bool,
    /// The deployment rejected this instance. Another instance's rejection may be due to outdated settings.
    is_disabled_locally: bool,
    pub sent_call_count: u64,
    pub has_produced_output: bool,
}

impl RouteState {
    pub fn is_healthy(&self) -> bool {
        !self.breaker.is_open() && self.condition.slow.is_none()
    }

    /// A slow deployment is tried last, except by one trial job at `next_trial`.
    pub fn is_avoided(&self, now: Time) -> bool {
        self.condition.slow.is_some_and(|slow_state| now < slow_state.next_trial)
    }

    /// Why the route is disabled, if jobs should fail and no longer wait for it.
    pub fn get_terminal_cause(&self, now: Time) -> Option<&FailureCause> {
        let is_confirmed = self.is_disabled_locally && !self.is_probing;
        self.breaker.get_disabled_cause().filter(|_| is_confirmed && self.breaker.is_disabled_past_grace(now))
    }

    pub fn get_thresholds(&self) -> LatencyThresholds {
        LatencyThresholds::from_samples(&self.latency).or(self.capabilities.baseline)
    }

    /// The timeout grows while the breaker is open. Otherwise a slow deployment would never pass a probe.
    pub fn get_probe_timeout(&self, max_timeout: Duration, now: Time) -> Duration {
        let since = self.breaker.open_state.as_ref().map_or(now, |open_state| open_state.since);
        (now.duration_since(since) / 5).min(max_timeout).max(MIN_PROBE_TIMEOUT)
    }

    /// `Time::NEVER` if no probe is needed.
    pub fn get_probe_due_at(&self) -> Time {
        match self.breaker.open_state.as_ref().filter(|_| self.needs_probe && !self.is_probing) {
            Some(_) if self.breaker.is_disabled() && !self.is_disabled_locally => Time(0),
            open_state => open_state.map_or(Time::NEVER, |open_state| open_state.next_probe),
        }
    }

    pub fn needs_verification(&self, call: &CallReservation, now: Time) -> bool {
        (call.request_options.unmodified || self.capabilities.probe_rejection.is_some())
            && now >= self.verified_at + VERIFICATION_INTERVAL
    }

    pub fn on_reserved(&mut self, now: Time) {
        self.slots.in_use += 1;
        if let Some(slow_state) =
            self.condition.slow.as_mut().filter(|slow_state| now >= slow_state.next_trial)
        {
            *slow_state = SlowState::new(slow_state.since, now);
        }
    }

    pub fn start_probe(&mut self) {
        (self.is_probing, self.needs_probe) = (true, false);
    }

    pub fn on_first_token(&mut self, now: Time) {
        self.has_produced_output = true;
        self.failure_history.on_success(Phase::FirstToken, now);
    }

    pub fn on_last_token(&mut self, call: &CallReservation, started_at: Time) {
        let is_on_time = !call.is_overdue.as_slice().contains(&true);
        self.condition.slow.take_if(|slow_state| is_on_time && started_at > slow_state.since);
    }

    /// A deployment that fails its background calls may still serve others, so it is avoided but not blocked.
    pub fn on_background_result(&mut self, is_success: bool, started_at: Time, now: Time) {
        match is_success {
            true => _ = self.condition.slow.take_if(|slow_state| started_at > slow_state.since),
            false => _ = self.condition.slow.get_or_insert(SlowState::new(now, now)),
        }
    }

    pub fn on_overdue(&mut self, progress: &CallProgress, has_lost_to_hedge: bool, now: Time) {
        if self.latency[progress.get_phase()].on_overdue(progress.started_at, has_lost_to_hedge) {
            self.condition.slow.get_or_insert(SlowState::new(now, now));
        }
    }

    pub fn on_response(&mut self, call: &CallReservation, started_at: Time, now: Time) {
        self.breaker.has_succeeded = true;
        self.failure_history.on_success(Phase::Generation, now);
        // A call that started before the rejections does not contradict them.
        if let Some(signature) = self.breaker.get_disabled_signature()
            && self.breaker.open_state.take_if(|open_state| started_at >= open_state.since).is_some()
        {
            (self.capabilities.probe_rejection, self.verified_at) = (Some(signature), Time(0));
        }
        let options = &mut self.capabilities.request_options;
        options.limit_field = call.request_options.limit_field.or(options.limit_field);
        // The service may refuse encrypted reasoning only for the responses that it stores.
        options.no_added_include |= call.request_options.no_added_include && !call.metadata.is_background;
    }

    pub fn on_failure(
        &mut self,
        limiter: &mut RateLimiter,
        call: &CallReservation,
        error: &CallError,
        (job_id, is_first_failure, progress): (JobId, bool, &CallProgress),
        now: Time,
        rng: &mut impl Rng,
    ) -> FailureAttribution {
        use ErrorKind::*;
        use FailureAttribution::{Attributed, RequestSpecific, TooLarge, Undetermined};
        let is_quota_rejection = matches!(error.kind, Quota(_) | LargerThanQuota);
        // A call that timed out was charged, although its acceptance was not observed.
        if is_quota_rejection || (!call.is_accepted && error.kind != TimedOut) {
            limiter.refund(&call.quota, now);
        }
        if !call.is_accepted {
            limiter.on_headers(&call.quota, &error.hints, 0.0, now);
        }
        let has_accepted = limiter.has_accepted(call.quota.tokens);
        match error.kind {
            LargerThanQuota => TooLarge,
            Quota(_) if limiter.exceeds_capacity(call.quota.tokens) => TooLarge,
            Quota(_) if error.hints.retry_after > Some(MAX_PLAUSIBLE_WAIT) && !has_accepted => Undetermined,
            Quota(_) | Capacity | ProvisionedFull => self.on_throttled(limiter, call, error, now, rng),
            Misconfigured | NoSuchDeployment if self.breaker.has_succeeded => Undetermined,
            NoSuchDeployment if call.route.is_client_defined() => RequestSpecific,
            Misconfigured | NoSuchDeployment => self.disable_route(error, now),
            // Timeouts may be due to long responses, so they do not count against the deployment.
            TimedOut => Undetermined,
            Unavailable | Disconnected | Stalled => {
                match self.breaker.open_state.as_ref().map(|open_state| &open_state.kind) {
                    Some(OpenReason::Suspected) => return Attributed(FailureSource::Shared),
                    Some(_) => return Attributed(FailureSource::Deployment),
                    None => {}
                }
                let history = &mut self.failure_history;
                let source = history.get_failure_source(job_id, progress.started_at, now);
                if is_first_failure && history.on_first_failure(job_id, progress.get_phase(), now) {
                    self.breaker.open(OpenReason::Suspected, get_retry_delay(error), now);
                }
                source.map_or(Undetermined, Attributed)
            }
            Rejected { signature } if self.breaker.get_disabled_signature() == Some(signature) => {
                self.disable_route(error, now)
            }
            Rejected { signature } if self.capabilities.probe_rejection != Some(signature) => Undetermined,
            AmbiguousStream => {
                self.capabilities.request_options.no_added_streaming = true;
                RequestSpecific
            }
            _ => RequestSpecific,
        }
    }

    pub fn on_rejection(
        &mut self,
        error: &CallError,
        probe_result: ProbeResult,
        now: Time,
    ) -> FailureAttribution {
        match probe_result {
            ProbeResult::Rejected(signature) if error.kind == (ErrorKind::Rejected { signature }) => {
                self.disable_route(error, now)
            }
            ProbeResult::Failed => FailureAttribution::Attributed(FailureSource::Deployment),
            _ => FailureAttribution::RequestSpecific,
        }
    }

    pub fn on_probe(
        &mut self,
        limiters: &mut RateLimiters,
        route: &Route,
        result: Result<RequestOptions, &CallError>,
        now: Time,
        rng: &mut impl Rng,
    ) -> ProbeResult {
        use ErrorKind::*;
        self.is_probing = false;
        let probe_result = match result {
            Ok(options) => {
                self.breaker.has_succeeded = true;
                (self.capabilities.probe_rejection, self.verified_at) = (None, now);
                self.capabilities.request_options = RequestOptions { unmodified: false, ..options };
                ProbeResult::Succeeded
            }
            Err(error) => match error.kind {
                Quota(_) | Capacity | ProvisionedFull => {
                    let wait =
                        get_retry_delay(error).unwrap_or_else(|| Backoff::MODEL_CALL.get_delay(1, rng));
                    self.start_cooldown(|| limiters.get_or_insert(route), error.kind, now + wait);
                    ProbeResult::Throttled
                }
                Misconfigured | NoSuchDeployment | StaleToken => {
                    self.disable_route(error, now);
                    return ProbeResult::Failed;
                }
                Unavailable | Downstream | Disconnected | Stalled | TimedOut => {
                    self.breaker.open(OpenReason::Outage, get_retry_delay(error), now);
                    self.failure_history.on_probe(false, now);
                    return ProbeResult::Failed;
                }
                Rejected { signature } if self.capabilities.probe_rejection != Some(signature) => {
                    if self.breaker.is_disabled() {
                        self.disable_route(error, now);
                        return ProbeResult::Rejected(signature);
                    }
                    ProbeResult::Rejected(signature)
                }
                // The deployment processed the request far enough to validate it.
                _ => {
                    self.verified_at = now;
                    ProbeResult::Succeeded
                }
            },
        };
        self.failure_history.on_probe(true, now);
        if self.breaker.open_state.take().is_some() {
            limiters.get_or_insert(route).window.restart();
        }
        probe_result
    }

    fn on_throttled(
        &mut self,
        limiter: &mut RateLimiter,
        call: &CallReservation,
        error: &CallError,
        now: Time,
        rng: &mut impl Rng,
    ) -> FailureAttribution {
        let route_cooldown = self.condition.cooldown.map_or(Time(0), |(until, _)| until);
        let outcome = match error.kind {
            ErrorKind::Capacity => Outcome::Capacity,
            ErrorKind::ProvisionedFull => Outcome::ProvisionedFull,
            // A limiter with a short window rejects a call below the per-minute limit indefinitely.
            ErrorKind::Quota(None | Some(QuotaDimension::Tokens))
                if call.metadata.is_splittable()
                    && !limiter.has_accepted(call.quota.tokens)
                    && (call.throttle_count + 1).is_multiple_of(THROTTLES_PER_SPLIT) =>
            {
                Outcome::TooLarge
            }
            _ if limiter.is_ceiling_lowered() => Outcome::CeilingLowered,
            _ => Outcome::Quota,
        };
        let backoff = Backoff::MODEL_CALL
            .get_delay(1 + call.throttle_count.max(limiter.throttling.cooldown_count), rng);
        let wait = get_retry_delay(error).unwrap_or(backoff);
        let cooldown_until = route_cooldown.max(limiter.reported_limits.cooldown_until);
        let cooldown = limiter.throttling.confirm_wait(wait, call.throttle_count, cooldown_until, now);
        limiter.on_throttled(&call.quota, cooldown.is_some(), now);
        if let Some(cooldown) = cooldown {
            self.start_cooldown(|| limiter, error.kind, now + cooldown);
            let retry_at = if cooldown < wait { now + wait } else { Time(0) };
            return FailureAttribution::Throttled { outcome, retry_at };
        }
        // The delay grows with each rejection, so that the oldest job does not take every retry.
        let delay = wait.max(MINUTE.min(wait + MAX_SHORT_WAIT / 2 * call.throttle_count.saturating_sub(1)));
        FailureAttribution::Throttled { outcome, retry_at: now + delay }
    }

    /// Stops all calls to the quota, or only to the deployment if `kind` is not a quota error.
    fn start_cooldown<'a>(
        &mut self,
        get_limiter: impl FnOnce() -> &'a mut RateLimiter,
        kind: ErrorKind,
        until: Time,
    ) {
        let reason = match kind {
            ErrorKind::Capacity => WaitReason::Capacity,
            ErrorKind::ProvisionedFull => WaitReason::ProvisionedFull,
            _ => return get_limiter().extend_cooldown(until),
        };
        self.condition.cooldown = self.condition.cooldown.max(Some((until, reason)));
    }

    fn disable_route(&mut self, error: &CallError, now: Time) -> FailureAttribution {
        self.is_disabled_locally = true;
        self.breaker.open(OpenReason::Disabled(error.into()), None, now);
        FailureAttribution::RouteDisabled
    }

    pub fn needs_urgent_sync(&self) -> bool {
        let is_dirty = self.breaker.is_dirty() || self.condition.is_dirty() || self.capabilities.is_dirty();
        let has_new_streak = self.failure_history.get_failure_streak() != self.published_streak;
        is_dirty || has_new_streak || self.slots.is_exhausted
    }

    /// Merges with the shared state. Returns whether this instance has claimed a probe.
    pub fn merge_shared_state(
        &mut self,
        route: &Route,
        state: &mut SharedState,
        pending_sync: &PendingSync,
    ) -> bool {
        let (key, now) = (&*route.state_key, pending_sync.now);
        self.breaker.merge(&mut state.breakers, key, now);
        state.record_address(route);
        self.merge_failure_streaks(key, state, pending_sync);
        self.condition.merge(&mut state.conditions, key, now);
        self.capabilities.merge(&mut state.capabilities, key, now);
        let is_probe_due = self.get_probe_due_at() <= now;
        if is_probe_due {
            let mut breaker = self.breaker.clone();
            breaker
                .open_state
                .iter_mut()
                .for_each(|open_state| open_state.next_probe = now + PROBE_LEASE_DURATION);
            state.breakers.insert(key.to_owned(), Timestamped { updated_at: now, value: breaker });
        }
        is_probe_due
    }

    /// Sums the instances' failure streaks, so that the breaker opens before any one reaches the threshold.
    fn merge_failure_streaks(&mut self, key: &str, state: &mut SharedState, pending_sync: &PendingSync) {
        let (streak, now) = (self.failure_history.get_failure_streak(), pending_sync.now);
        if streak == self.published_streak {
            return;
        }
        let streaks = state.streaks.entry(key.to_owned()).or_default();
        streaks.remove(&pending_sync.instance_id);
        if self.breaker.is_open() {
            return;
        }
        if self.failure_history.is_confirmed_by(streaks.values().map(|entry| entry.value).sum()) {
            streaks.clear();
            self.breaker.open(OpenReason::Suspected, None, now);
            self.breaker.merge(&mut state.breakers, key, now);
        } else if streak > 0 {
            streaks.insert(pending_sync.instance_id.clone(), Timestamped { updated_at: now, value: streak });
        }
    }

    pub fn mark_synced(&mut self, state: &SharedState, key: &str) {
        self.published_streak = self.failure_history.get_failure_streak();
        self.breaker.mark_synced(&state.breakers, key);
        self.condition.mark_synced(&state.conditions, key);
        self.capabilities.mark_synced(&state.capabilities, key);
    }
}
