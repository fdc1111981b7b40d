//! A token bucket that tracks one of the service's limits: tokens or requests.

use std::time::Duration;

use crate::runtime::Time;

#[derive(Debug, Default)]
pub struct TokenBucket {
    /// The capacity, which is also the refill per minute. `None`: every call is admitted.
    pub limit: Option<u64>,
    /// The capacity minus the level at `updated_at`. Includes the cost of reserved calls.
    deficit: f64,
    updated_at: Time,
    /// The total cost of the calls that are reserved and not yet sent.
    unsent_cost: f64,
    /// The running total of the costs of sent calls.
    sent_total: f64,
    /// `sent_total` after the call that returned the newest counter.
    observed_total: f64,
}

impl TokenBucket {
    /// The time in which `amount` is refilled.
    pub fn get_refill_time(&self, amount: f64) -> Option<Duration> {
        let seconds = amount.max(0.0) * 60.0 / self.limit? as f64;
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// The time until the level reaches `cost` plus `reserve_fraction` of the capacity.
    pub fn get_wait(&self, cost: f64, reserve_fraction: f64, now: Time) -> Duration {
        let available_level =
            self.limit.unwrap_or(0) as f64 * (1.0 - reserve_fraction) - self.get_deficit(now);
        self.get_refill_time(cost - available_level).unwrap_or_default()
    }

    /// A negative `cost` is a refund.
    pub fn charge(&mut self, cost: f64, now: Time) {
        (self.deficit, self.updated_at) = (self.get_deficit(now) + cost, now);
    }

    /// A negative `cost` cancels a reservation.
    pub fn reserve(&mut self, cost: f64, now: Time) {
        self.unsent_cost += cost;
        self.charge(cost, now);
    }

    /// Raises a negative level to zero, apart from the reserved calls.
    pub fn clear_overdraft(&mut self, now: Time) {
        let max_deficit = self.limit.unwrap_or(0) as f64 + self.unsent_cost;
        self.charge((max_deficit - self.get_deficit(now)).min(0.0), now);
    }

    /// Returns the call's position (`sent_total` after the call), for `observe_counter`.
    pub fn on_sent(&mut self, cost: f64) -> f64 {
        self.unsent_cost -= cost;
        self.sent_total += cost;
        self.sent_total
    }

    /// Sets the level from the service's counter, which was `remaining` after the call at `position`.
    pub fn observe_counter(&mut self, remaining: f64, position: f64, sent_at: Time, now: Time) {
        if let Some(limit) = self.limit.filter(|_| position >= self.observed_total) {
            (self.deficit, self.updated_at, self.observed_total) =
                (limit as f64 - remaining, sent_at, position);
            self.charge(self.sent_total - position + self.unsent_cost, now);
        }
    }

    fn get_deficit(&self, now: Time) -> f64 {
        let minutes = now.duration_since(self.updated_at).as_secs_f64() / 60.0;
        self.limit.map_or(0.0, |limit| (self.deficit - limit as f64 * minutes).max(0.0))
    }
}
