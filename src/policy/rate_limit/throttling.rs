//! Whether a 429 applies to its job alone, or to the whole deployment.
//!
//! One request can be rejected for its own size or content, so a wait applies to other jobs only after a
//! second job has also been rejected.

use std::time::Duration;

use super::usage::MINUTE;
use crate::runtime::Time;

/// Waits up to this long are batched, and may be repeated by one job.
pub const MAX_SHORT_WAIT: Duration = Duration::from_secs(1);
/// How many of one job's rejections count as evidence about the deployment, if their waits are short.
const MAX_COUNTED_REJECTIONS: u32 = 3;

#[derive(Debug, Default)]
pub struct ThrottleHistory {
    /// Until this time, a job's first rejection is confirmed by an earlier job's rejection.
    unconfirmed_until: Time,
    /// The wait of the latest job that was rejected for the first time.
    previous_wait: Duration,
    /// The earliest retry of a previously rejected job. Such jobs retry one at a time.
    pub next_retry_at: Time,
    /// The number of cooldowns since the last accepted call.
    pub cooldown_count: u32,
}

impl ThrottleHistory {
    pub fn on_accepted(&mut self) {
        (self.unconfirmed_until, self.cooldown_count) = (Time(0), 0);
    }

    /// Returns the cooldown for all jobs, or `None` if `wait` applies to this job alone.
    /// `cooldown_until` is the end of the previous cooldown, and `rejection_count` excludes this rejection.
    pub fn confirm_wait(
        &mut self,
        wait: Duration,
        rejection_count: u32,
        cooldown_until: Time,
        now: Time,
    ) -> Option<Duration> {
        let is_congested = now < cooldown_until + MINUTE;
        let is_confirmed = match rejection_count {
            0 => is_congested || now < std::mem::replace(&mut self.unconfirmed_until, now + MINUTE),
            1..MAX_COUNTED_REJECTIONS => is_congested && wait <= MAX_SHORT_WAIT * 2,
            _ => false,
        };
        if !is_confirmed && rejection_count > 0 {
            self.next_retry_at = now + wait.min(MAX_SHORT_WAIT);
        }
        // Calls that were sent together are rejected together, and count once.
        self.cooldown_count += u32::from(is_confirmed && now >= cooldown_until);
        // A first rejection waits at most as long as the previous job, or twice `MAX_SHORT_WAIT` if longer.
        let wait = match rejection_count {
            0 => wait.min(std::mem::replace(&mut self.previous_wait, wait).max(MAX_SHORT_WAIT * 2)),
            _ => wait,
        };
        // Waiting for the refill of several calls costs no throughput, and avoids one rejection per call.
        is_confirmed.then(|| wait.max((wait * 4).min(MAX_SHORT_WAIT / 4)))
    }
}
