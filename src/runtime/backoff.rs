use std::time::Duration;

use rand::{Rng, RngExt};

/// Exponential backoff with full jitter. `min_delay` prevents a busy loop.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub min_delay: Duration,
    pub initial_delay: Duration,
    pub max_delay: Duration,
}

impl Backoff {
    pub const MODEL_CALL: Backoff = Backoff {
        min_delay: Duration::from_millis(250),
        initial_delay: Duration::from_secs(1),
        max_delay: Duration::from_secs(60),
    };

    /// Short delays, because a billed response may be waiting to be stored.
    pub const STORAGE: Backoff = Backoff {
        min_delay: Duration::from_millis(50),
        initial_delay: Duration::from_millis(200),
        max_delay: Duration::from_secs(1),
    };

    pub const WEBHOOK: Backoff = Backoff {
        min_delay: Duration::from_secs(2),
        initial_delay: Duration::from_secs(5),
        max_delay: Duration::from_secs(6 * 3600),
    };

    /// The delay after `failure_count` consecutive failures.
    pub fn get_delay(&self, failure_count: u32, rng: &mut impl Rng) -> Duration {
        let upper_bound =
            self.initial_delay.saturating_mul(2u32.saturating_pow(failure_count.saturating_sub(1)));
        rng.random_range(self.min_delay..=upper_bound.min(self.max_delay))
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    #[test]
    fn delays_range_from_minimum_to_doubling_upper_bound() {
        let mut rng = StdRng::seed_from_u64(1);
        for (failure_count, upper_bound) in
            [(0, 1.0), (1, 1.0), (2, 2.0), (5, 16.0), (40, 60.0), (u32::MAX, 60.0)]
        {
            let delays: Vec<f64> = (0..500)
                .map(|_| Backoff::MODEL_CALL.get_delay(failure_count, &mut rng).as_secs_f64())
                .collect();
            assert!(delays.iter().all(|delay| (0.25..=upper_bound).contains(delay)));
            assert!(delays.iter().any(|&delay| delay > upper_bound * 0.9));
            assert!(delays.iter().any(|&delay| delay < 0.25 + upper_bound * 0.1));
        }
    }
}
