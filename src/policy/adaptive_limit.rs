//! An adaptive concurrency limit for low-priority storage operations, driven by their latency.
//!
//! Every instance observes the same latency, so they limit the total load on storage without coordination.

use std::time::Duration;

/// Two or three calls to an unloaded storage account take much less time than this threshold.
const LATENCY_THRESHOLD: Duration = Duration::from_millis(100);
const MIN_LIMIT: usize = 4;
/// Leaves the rest of an instance's connections for other work.
const MAX_LIMIT: usize = 48;
const FAST_OPERATIONS_PER_INCREASE: u32 = 4;

#[derive(Debug)]
pub struct AdaptiveLimit {
    limit: usize,
    fast_streak: u32,
}

impl Default for AdaptiveLimit {
    fn default() -> AdaptiveLimit {
        AdaptiveLimit { limit: MIN_LIMIT, fast_streak: 0 }
    }
}

impl AdaptiveLimit {
    pub fn get_limit(&self) -> usize {
        self.limit
    }

    /// Returns the number of permits to release for the completed operation: 0, 1 or 2.
    pub fn on_completed(&mut self, latency: Duration) -> usize {
        let other_permit_count = self.limit - 1;
        if latency > LATENCY_THRESHOLD {
            (self.limit, self.fast_streak) = (MIN_LIMIT.max(self.limit - 1), 0);
        } else if self.fast_streak + 1 == FAST_OPERATIONS_PER_INCREASE {
            (self.limit, self.fast_streak) = (MAX_LIMIT.min(self.limit + 1), 0);
        } else {
            self.fast_streak += 1;
        }
        self.limit - other_permit_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_grows_at_low_latency_and_shrinks_faster_at_high_latency() {
        let mut limit = AdaptiveLimit::default();
        let mut permit_count = limit.get_limit();
        let mut run_operations = |operation_count, latency| {
            (0..operation_count).for_each(|_| permit_count = permit_count - 1 + limit.on_completed(latency));
            assert_eq!(permit_count, limit.get_limit());
            permit_count
        };
        assert_eq!(run_operations(40, LATENCY_THRESHOLD), MIN_LIMIT + 10);
        assert_eq!(run_operations(10, LATENCY_THRESHOLD * 2), MIN_LIMIT);
        assert_eq!(run_operations(10, LATENCY_THRESHOLD * 2), MIN_LIMIT);
        assert_eq!(run_operations(1000, LATENCY_THRESHOLD), MAX_LIMIT);
    }
}
