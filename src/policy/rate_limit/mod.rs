//! The rate limiter of one quota: a token bucket for each limit, corrected by the service's counters, and an
//! AIMD congestion window for when the counters are absent or wrong.

mod bucket;
mod peers;
#[cfg(test)]
mod tests;
mod throttling;
mod usage;
mod window;

use std::time::Duration;

use enum_map::{EnumMap, enum_map};
use serde::{Deserialize, Serialize};

use self::bucket::TokenBucket;
pub use self::peers::{Demand, Peers, QueueHead};
pub use self::throttling::MAX_SHORT_WAIT;
use self::throttling::ThrottleHistory;
pub use self::usage::MINUTE;
use self::usage::{Cost, UsageLog};
use self::window::CongestionWindow;
use super::replicated::{Replicated, TimestampedMap};
use crate::job::PriorityClass;
use crate::protocol::QuotaDimension::{self, Requests, Tokens};
use crate::protocol::RateHints;
use crate::runtime::Time;

/// The fraction of each bucket that a burst of bulk jobs leaves for interactive jobs.
const INTERACTIVE_RESERVE: f64 = 0.2;
/// Within the reserve, bulk jobs use the refill only up to this fraction, interactive use included.
const BULK_REFILL_SHARE: f64 = 0.9;
/// For each call that awaits acceptance, the bucket must hold this many more calls before another is sent.
const LEVEL_PER_PENDING_CALL: f64 = 3.0;
/// The period over which interactive use is averaged, and for which a response's counters are valid.
const RECENT_USAGE_WINDOW: Duration = Duration::from_secs(5);
/// How long an instance yields to another before it checks the shared state again: three sync intervals.
const PEER_YIELD_DELAY: Duration = Duration::from_millis(750);

/// The limits that the service has reported for a quota. Shared between instances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceLimits {
    /// The token limit, then the request limit. Both take precedence over the configured limits.
    pub per_minute: [Option<u64>; 2],
    pub cooldown_until: Time,
}

/// One call's charge against the quota.
#[derive(Clone, Copy, Debug)]
pub struct QuotaReservation {
    id: u64,
    class: PriorityClass,
    pub tokens: u64,
    /// The multiplier of the charge, which accounts for the calls of other waiting instances.
    weight: f64,
    /// When the call was reserved, and later when it was sent.
    updated_at: Time,
    /// The result of `TokenBucket::on_sent` for each bucket. `None` until the call is sent.
    positions: Option<EnumMap<QuotaDimension, f64>>,
}

#[derive(Debug, Default)]
pub struct RateLimiter {
    /// The per-minute limits from the settings.
    configured_limits: EnumMap<QuotaDimension, Option<u64>>,
    pub reported_limits: Replicated<ServiceLimits>,
    pub peers: Peers,
    /// The first of this instance's jobs that is waiting for the quota.
    pub head: Option<QueueHead>,
    pub window: CongestionWindow,
    pub throttling: ThrottleHistory,
    buckets: EnumMap<QuotaDimension, TokenBucket>,
    usage: UsageLog,
    /// The seconds of refill that bulk jobs have used in advance, and the time of that value's last update.
    bulk_debt: (f64, Time),
    last_accepted_at: Time,
    last_rejected_at: Time,
    /// Calls are being sent although the bucket is empty.
    is_probing_level: bool,
    /// The largest accepted call in tokens, and the token limit at the time.
    largest_accepted_call: (u64, Option<u64>),
}

impl RateLimiter {
    /// Keeps the highest `tpm` and `rpm`, so that only one member of a quota group must configure them.
    pub fn configure(&mut self, tpm: Option<u64>, rpm: Option<u64>) {
        let limits = &mut self.configured_limits;
        (limits[Tokens], limits[Requests]) = (limits[Tokens].max(tpm), limits[Requests].max(rpm));
        self.apply_limits();
    }

    /// Call after each change of `reported_limits`.
    fn apply_limits(&mut self) {
        for (dimension, limit) in self.get_reported_limits() {
            self.buckets[dimension].limit = limit.or(self.configured_limits[dimension]);
        }
    }

    fn get_reported_limits(&self) -> EnumMap<QuotaDimension, Option<u64>> {
        EnumMap::from_array(self.reported_limits.per_minute)
    }

    /// Merges `reported_limits` with the shared entry. In a conflict, the later cooldown applies.
    pub fn merge_limits(&mut self, entries: &mut TimestampedMap<ServiceLimits>, pool: &str, now: Time) {
        let remote_limits = entries.get(pool).map(|entry| &entry.value);
        if let Some(remote_limits) =
            remote_limits.filter(|remote_limits| self.reported_limits.conflicts_with(remote_limits))
        {
            self.extend_cooldown(remote_limits.cooldown_until);
        }
        self.reported_limits.merge(entries, pool, now);
        self.apply_limits();
    }

    pub fn extend_cooldown(&mut self, until: Time) {
        self.reported_limits.cooldown_until = self.reported_limits.cooldown_until.max(until);
    }

    pub fn get_token_limit(&self) -> Option<u64> {
        self.buckets[Tokens].limit
    }

    pub fn is_ceiling_lowered(&self) -> bool {
        self.get_reported_limits()[Tokens].is_some_and(|limit| Some(limit) < self.configured_limits[Tokens])
    }

    pub fn exceeds_capacity(&self, tokens: u64) -> bool {
        self.get_token_limit().is_some_and(|limit| tokens > limit)
    }

    pub fn has_accepted(&self, tokens: u64) -> bool {
        let (largest_tokens, previous_limit) = self.largest_accepted_call;
        tokens <= largest_tokens && self.get_token_limit() >= previous_limit
    }

    /// When `job`, which must be the first waiting job, may be sent. Sets `head` if `job` waits for quota.
    pub fn poll_ready_at(&mut self, job: QueueHead, now: Time) -> Time {
        // After a cooldown the instance with the oldest job resumes first, so that only one is rejected.
        let delay = if self.peers.has_predecessor(job) { PEER_YIELD_DELAY } else { Duration::ZERO };
        let mut ready_at = self.reported_limits.cooldown_until + delay;
        // The token estimate is approximate, so the service decides on a call that could never fit.
        if !self.exceeds_capacity(job.tokens) && !self.poll_level_probe(job, now) {
            ready_at = ready_at.max(now + self.get_quota_wait(job, now));
        }
        if ready_at > now {
            self.head = Some(job);
            return ready_at;
        }
        // Other instances see the same level, so the pending calls may use only a fraction of the level.
        let unconfirmed_calls = self.window.count_pending(now) as f64 * LEVEL_PER_PENDING_CALL;
        let is_level_low =
            !self.get_bucket_wait(compute_cost(job.tokens, unconfirmed_calls), 0.0, now).is_zero();
        self.window.get_ready_at(is_level_low && !self.is_probing_level, now)
    }

    /// Whether `job` may be sent although the bucket is empty, to test if the counters understate the quota.
    /// An empty bucket delays interactive jobs only within a minute of a 429, or once a configured limit has
    /// been used. Otherwise only the congestion window limits them, restarting at one call.
    fn poll_level_probe(&mut self, job: QueueHead, now: Time) -> bool {
        let should_probe = job.class == PriorityClass::Interactive
            && !self.has_used_configured_limit(job.tokens, now)
            && self.reported_limits.per_minute != [None; 2]
            && now > self.last_rejected_at.max(self.reported_limits.cooldown_until) + MINUTE
            && !self.get_bucket_wait(compute_cost(job.tokens, 1.0), 0.0, now).is_zero();
        if !std::mem::replace(&mut self.is_probing_level, should_probe) && should_probe {
            self.window.restart();
        }
        should_probe
    }

    fn has_used_configured_limit(&self, tokens: u64, now: Time) -> bool {
        let (usage, cost) = (self.usage.sum_since(now - MINUTE, None), compute_cost(tokens, 1.0));
        let mut limits = self.configured_limits.into_iter();
        limits.any(|(dimension, limit)| {
            limit.is_some_and(|limit| usage[dimension] + cost[dimension] > limit as f64)
        })
    }

    fn get_quota_wait(&self, job: QueueHead, now: Time) -> Duration {
        let wait = self.get_bucket_wait(compute_cost(job.tokens, 1.0), 0.0, now);
        if self.peers.must_yield(job) {
            wait.max(PEER_YIELD_DELAY)
        } else if job.class == PriorityClass::Bulk && !self.is_above_reserve(job.tokens, now) {
            wait.max(Duration::from_secs_f64(self.get_bulk_debt(now).max(0.0) / self.get_bulk_share(now)))
        } else {
            wait
        }
    }

    fn get_bucket_wait(&self, cost: Cost, reserve_fraction: f64, now: Time) -> Duration {
        let waits = self
            .buckets
            .iter()
            .map(|(dimension, bucket)| bucket.get_wait(cost[dimension], reserve_fraction, now));
        waits.max().unwrap_or_default()
    }

    fn is_above_reserve(&self, tokens: u64, now: Time) -> bool {
        now < self.last_accepted_at + RECENT_USAGE_WINDOW
            && self.get_bucket_wait(compute_cost(tokens, 1.0), INTERACTIVE_RESERVE, now).is_zero()
    }

    fn get_interactive_share(&self, now: Time) -> f64 {
        let usage = self.usage.sum_since(now - RECENT_USAGE_WINDOW, Some(PriorityClass::Interactive));
        self.get_refill_time(usage).unwrap_or_default().div_duration_f64(RECENT_USAGE_WINDOW)
    }

    /// The fraction of the refill rate that this instance's bulk jobs may use within the reserve.
    fn get_bulk_share(&self, now: Time) -> f64 {
        let share = BULK_REFILL_SHARE - self.get_interactive_share(now) - self.peers.sum_interactive_share();
        share.max(1.0 - BULK_REFILL_SHARE) / self.peers.count_contenders(PriorityClass::Bulk)
    }

    /// Negative for a credit, which is at most half a second of this instance's share.
    fn get_bulk_debt(&self, now: Time) -> f64 {
        let ((debt, updated_at), share) = (self.bulk_debt, self.get_bulk_share(now));
        (debt - share * now.duration_since(updated_at).as_secs_f64()).max(-share / 2.0)
    }

    /// `None` if no limit is known.
    pub fn get_refill_time(&self, cost: Cost) -> Option<Duration> {
        self.buckets.iter().filter_map(|(dimension, bucket)| bucket.get_refill_time(cost[dimension])).max()
    }

    /// `None` if nothing is known to limit the quota.
    pub fn get_demand(&self, now: Time) -> Option<Demand> {
        let has_limit = self.buckets.values().any(|bucket| bucket.limit.is_some());
        (has_limit || now < self.reported_limits.cooldown_until + MINUTE).then(|| Demand {
            head: self.head,
            interactive_share: self.get_interactive_share(now),
            tokens_last_minute: self.usage.sum_since(now - MINUTE, None)[Tokens] as u64,
        })
    }

    pub fn reserve(&mut self, id: u64, tokens: u64, class: PriorityClass, now: Time) -> QuotaReservation {
        if class == PriorityClass::Bulk && !self.is_above_reserve(tokens, now) {
            let refill_time = self.get_refill_time(compute_cost(tokens, 1.0)).unwrap_or_default().min(MINUTE);
            self.bulk_debt = (self.get_bulk_debt(now) + refill_time.as_secs_f64(), now);
        }
        let weight = self.peers.count_contenders(class);
        let cost = compute_cost(tokens, weight);
        self.buckets.iter_mut().for_each(|(dimension, bucket)| bucket.reserve(cost[dimension], now));
        self.window.on_reserved(id, now);
        QuotaReservation { id, class, tokens, weight, updated_at: now, positions: None }
    }

    /// Whether a rejection has arrived since `call` was reserved, so that `call` should not be sent.
    pub fn is_revoked(&self, call: &QuotaReservation) -> bool {
        self.last_rejected_at > call.updated_at
    }

    pub fn on_sent(&mut self, call: &mut QuotaReservation, now: Time) {
        let cost = compute_cost(call.tokens, call.weight);
        call.positions = Some(cost.map(|dimension, cost| self.buckets[dimension].on_sent(cost)));
        call.updated_at = now;
        self.usage.record(now, call.class, compute_cost(call.tokens, 1.0));
        self.window.on_sent(call.id, now);
    }

    /// Reverses the charge of a `call` that was not sent, or that the service did not charge.
    pub fn refund(&mut self, call: &QuotaReservation, now: Time) {
        if call.positions.is_some() {
            self.usage.record(call.updated_at, call.class, compute_cost(call.tokens, -1.0));
        }
        let update_bucket = if call.positions.is_some() { TokenBucket::charge } else { TokenBucket::reserve };
        let cost = compute_cost(call.tokens, -call.weight);
        self.buckets.iter_mut().for_each(|(dimension, bucket)| update_bucket(bucket, cost[dimension], now));
        self.window.remove_call(call.id);
    }

    /// A provisioned deployment replaces the estimate with the call's actual `tokens`.
    pub fn correct_charge(&mut self, call: &QuotaReservation, tokens: u64, now: Time) {
        self.buckets[Tokens].charge((tokens as f64 - call.tokens as f64) * call.weight, now);
    }

    pub fn on_accepted(&mut self, call: &QuotaReservation, hints: &RateHints, now: Time) {
        self.on_headers(call, hints, call.weight - 1.0, now);
        if self.is_probing_level {
            self.buckets.values_mut().for_each(|bucket| bucket.clear_overdraft(now));
        }
        self.window.on_accepted(call.id);
        self.throttling.on_accepted();
        self.last_accepted_at = now;
        if !self.has_accepted(call.tokens) {
            self.largest_accepted_call = (call.tokens, self.get_token_limit());
        }
    }

    /// `peer_call_count` is the expected number of equal calls by other instances before the next local call.
    pub fn on_headers(
        &mut self,
        call: &QuotaReservation,
        hints: &RateHints,
        peer_call_count: f64,
        now: Time,
    ) {
        let [tokens, requests] = self.reported_limits.per_minute;
        self.reported_limits.per_minute =
            [hints.tokens_per_minute.or(tokens), hints.requests_per_minute.or(requests)];
        self.apply_limits();
        let peer_cost = compute_cost(call.tokens, peer_call_count);
        let counters = enum_map! { Tokens => hints.remaining_tokens, Requests => hints.remaining_requests };
        for (dimension, remaining) in counters {
            if let (Some(remaining), Some(positions)) = (remaining, call.positions) {
                let remaining = remaining as f64 - peer_cost[dimension];
                self.buckets[dimension].observe_counter(
                    remaining,
                    positions[dimension],
                    call.updated_at,
                    now,
                );
            }
        }
    }

    /// `is_confirmed` is from [`ThrottleHistory::confirm_wait`].
    pub fn on_throttled(&mut self, call: &QuotaReservation, is_confirmed: bool, now: Time) {
        self.last_rejected_at = now;
        // One job's slow rejections must not delay the calls that the service accepts.
        let is_isolated = !is_confirmed && now < self.last_accepted_at + MINUTE;
        let latency = if is_isolated { Duration::ZERO } else { now.duration_since(call.updated_at) };
        self.window.on_rejected(latency, is_confirmed);
    }
}

fn compute_cost(tokens: u64, call_count: f64) -> Cost {
    enum_map! { Tokens => tokens as f64 * call_count, Requests => call_count }
}
