//! An AIMD congestion window: the number of calls that may be awaiting the service's acceptance or rejection.
//!
//! It bounds the rejections from a wrong or unknown bucket level, and ramps up traffic after a failure.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::runtime::Time;

const INITIAL_WINDOW_SIZE: f64 = 8.0;
/// The additive increase for each accepted call.
const WINDOW_INCREMENT: f64 = 0.25;
/// A call not rejected in this time counts as accepted: a reasoning model may delay its headers for minutes.
const MIN_REJECTION_TIMEOUT: Duration = Duration::from_millis(150);

#[derive(Debug)]
pub struct CongestionWindow {
    size: f64,
    /// Below this size the window doubles each round trip.
    slow_start_threshold: f64,
    /// Rises to the observed latency of rejections.
    rejection_timeout: Duration,
    /// By call id: when the call counts as accepted.
    pending_calls: BTreeMap<u64, Time>,
}

impl Default for CongestionWindow {
    fn default() -> CongestionWindow {
        let (size, rejection_timeout) = (INITIAL_WINDOW_SIZE, MIN_REJECTION_TIMEOUT);
        CongestionWindow {
            size,
            slow_start_threshold: size,
            rejection_timeout,
            pending_calls: BTreeMap::new(),
        }
    }
}

impl CongestionWindow {
    pub fn count_pending(&mut self, now: Time) -> usize {
        while let Some((&id, _)) = self.pending_calls.iter().find(|(_, accepted_at)| **accepted_at <= now) {
            self.on_accepted(id);
        }
        self.pending_calls.len()
    }

    /// With `must_await_call`, the next call waits for a pending call even if the window is not full.
    pub fn get_ready_at(&self, must_await_call: bool, now: Time) -> Time {
        let is_full = must_await_call || self.pending_calls.len() as f64 >= self.size.floor();
        let next_accepted_at = self.pending_calls.values().min().filter(|_| is_full);
        next_accepted_at.map_or(now, |&next_accepted_at| next_accepted_at.min(now + MIN_REJECTION_TIMEOUT))
    }

    /// The job's lease is written to storage between `on_reserved` and `on_sent`.
    pub fn on_reserved(&mut self, id: u64, now: Time) {
        self.pending_calls.insert(id, now + Duration::from_secs(1));
    }

    pub fn on_sent(&mut self, id: u64, now: Time) {
        self.pending_calls.entry(id).and_modify(|accepted_at| *accepted_at = now + self.rejection_timeout);
    }

    pub fn on_accepted(&mut self, id: u64) {
        // RFC 7661: a window that the traffic does not use is not validated, and must not grow.
        let can_grow = self.pending_calls.len() as f64 * 2.0 >= self.size || self.size < INITIAL_WINDOW_SIZE;
        if self.pending_calls.remove(&id).is_some() {
            self.rejection_timeout = MIN_REJECTION_TIMEOUT.max(self.rejection_timeout / 2);
            if can_grow {
                self.size += if self.size < self.slow_start_threshold { 1.0 } else { WINDOW_INCREMENT };
            }
        }
    }

    pub fn remove_call(&mut self, id: u64) {
        self.pending_calls.remove(&id);
    }

    /// Restarts the window at one call. Growth is additive if `is_confirmed`, and otherwise uses slow start.
    pub fn on_rejected(&mut self, latency: Duration, is_confirmed: bool) {
        self.rejection_timeout = self.rejection_timeout.max(latency * 3 / 2);
        self.restart();
        if is_confirmed {
            self.slow_start_threshold = 1.0;
        }
    }

    pub fn restart(&mut self) {
        (self.size, self.slow_start_threshold) = (1.0, INITIAL_WINDOW_SIZE);
    }
}
