//! Right-sizing: a lower output token limit for a job's first call.
//!
//! Azure charges the limit against the quota, not the response length. The first call therefore has a limit
//! that most responses fit, and a truncated response is requested again with the full limit.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::samples::SampleWindow;
use crate::protocol::RequestMetadata;
use crate::runtime::Time;

const MIN_RIGHT_SIZED_LIMIT: u32 = 64;
const MAX_SAMPLES: usize = 256;
const MIN_SAMPLES: usize = 10;
const Z_SCORE_P98: f64 = 2.05;

/// Statistics of one model's responses, shared between instances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputStats {
    /// The model has reported reasoning tokens.
    #[serde(rename = "reasons")]
    pub uses_reasoning: bool,
    /// The right-sized limit for an instance that has too few samples of its own.
    pub right_size: Option<u32>,
}

impl OutputStats {
    /// Returns `right_sized_limit` if it saves at least a quarter of `full_limit` and the job can be rerun.
    pub fn select_initial_limit(
        &self,
        metadata: &RequestMetadata,
        full_limit: u32,
        right_sized_limit: Option<u32>,
    ) -> u32 {
        // Streamed text cannot be retracted, and hidden reasoning tokens would consume a small limit.
        let can_rerun = !(metadata.stream || metadata.reasoning || self.uses_reasoning)
            && !(metadata.has_side_effects || metadata.is_background);
        right_sized_limit.filter(|&limit| can_rerun && limit <= full_limit / 4 * 3).unwrap_or(full_limit)
    }

    /// Sets `right_size` to the estimate after a sampling round, unless the two are within a factor of 2.
    pub fn update_from_samples(&mut self, lengths: &mut OutputLengths, now: Time) {
        if lengths.end_round(now)
            && let Some(local_limit) = lengths.right_sized_limit
            && self.right_size.is_none_or(|shared_limit| {
                !(shared_limit / 2..=shared_limit.saturating_mul(2)).contains(&local_limit)
            })
        {
            self.right_size = Some(local_limit);
        }
    }
}

/// The lengths of a model's recent responses, in tokens.
///
/// Short responses finish first, so the first samples of a burst are biased. The estimate is therefore
/// updated in rounds. A round ends twice its longest call duration after its first call started.
#[derive(Debug, Default)]
pub struct OutputLengths {
    samples: SampleWindow<MAX_SAMPLES>,
    /// A limit that truncates at most about 2% of responses.
    pub right_sized_limit: Option<u32>,
    /// The start of the round's first call, and its longest call duration.
    round: Option<(Time, Duration)>,
}

impl OutputLengths {
    pub fn push(&mut self, tokens: u32, started_at: Time, now: Time) {
        self.samples.push(tokens.max(1).into());
        let (_, max_duration) = self.round.get_or_insert((started_at, Duration::ZERO));
        *max_duration = now.duration_since(started_at).max(*max_duration);
    }

    /// Raises the estimate without waiting for the round to end. `limit` applies if there is no estimate yet.
    pub fn on_truncated(&mut self, limit: u32) {
        if self.samples.len() >= MIN_SAMPLES {
            self.right_sized_limit = Some(self.right_sized_limit.unwrap_or(limit).max(self.estimate_limit()));
        }
    }

    fn end_round(&mut self, now: Time) -> bool {
        let has_ended = self.round.take_if(|&mut (start, duration)| now >= start + duration * 2).is_some();
        if has_ended && self.samples.len() >= MIN_SAMPLES {
            self.right_sized_limit = Some(self.estimate_limit());
        }
        has_ended
    }

    /// The higher of the observed 98th percentile and a log-normal fit, as a small sample lacks the tail.
    fn estimate_limit(&self) -> u32 {
        let sample_count = self.samples.len() as f64;
        let mean = self.samples.compute_sum(f64::ln) / sample_count;
        let squared_error = self.samples.compute_sum(|tokens| (tokens.ln() - mean).powi(2));
        let deviation = (squared_error / (sample_count - 1.0)).sqrt();
        // A small sample gets a wide margin: one estimate may serve a whole burst.
        let fitted_limit = (mean + deviation * (Z_SCORE_P98 + 5.0 / sample_count.sqrt())).exp();
        let [observed_p98] = self.samples.compute_percentiles([98]);
        // A response whose length equals the limit counts as truncated.
        ((fitted_limit.max(observed_p98 * 1.1)) as u32).max(MIN_RIGHT_SIZED_LIMIT)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn initial_limit_is_reduced_only_if_job_can_rerun() {
        let metadata = RequestMetadata { choices: 1, ..RequestMetadata::default() };
        let stats = OutputStats::default();
        assert_eq!(stats.select_initial_limit(&metadata, 9000, None), 9000);
        assert_eq!(stats.select_initial_limit(&metadata, 9000, Some(300)), 300);
        assert_eq!(stats.select_initial_limit(&metadata, 350, Some(300)), 350);
        let streaming_metadata = RequestMetadata { stream: true, ..metadata };
        assert_eq!(stats.select_initial_limit(&streaming_metadata, 9000, Some(300)), 9000);
        let reasoning_metadata = RequestMetadata { reasoning: true, ..metadata };
        assert_eq!(stats.select_initial_limit(&reasoning_metadata, 9000, Some(300)), 9000);
        let reasoning_stats = OutputStats { uses_reasoning: true, ..stats };
        assert_eq!(reasoning_stats.select_initial_limit(&metadata, 9000, Some(300)), 9000);
    }

    #[test]
    fn right_sized_limit_truncates_under_one_in_forty_responses() {
        let mut rng = StdRng::seed_from_u64(7);
        let distributions: [fn(&mut StdRng) -> f64; 4] = [
            |_| 100.0,
            |rng| rng.random_range(20.0..900.0),
            |rng| 100.0 * (0..12).map(|_| rng.random_range(-0.4..0.4)).sum::<f64>().exp(),
            |rng| if rng.random_bool(0.05) { 1500.0 } else { 50.0 },
        ];
        for distribution in distributions {
            let mut lengths = OutputLengths::default();
            let mut truncated_count = 0;
            for _ in 0..2000 {
                let tokens = distribution(&mut rng) as u32;
                truncated_count +=
                    usize::from(lengths.right_sized_limit.is_some_and(|limit| tokens >= limit));
                lengths.push(tokens, Time(0), Time(0));
                lengths.end_round(Time(0));
            }
            assert!(truncated_count < 50, "{truncated_count} of 2000 responses were truncated");
            assert!(lengths.right_sized_limit.unwrap() < 4096);
        }
    }

    #[test]
    fn estimate_waits_for_long_responses_of_burst() {
        let (mut output_stats, mut lengths) = (OutputStats::default(), OutputLengths::default());
        for tokens in (40..400).step_by(5) {
            let now = Time(u64::from(tokens) * 10);
            output_stats.update_from_samples(&mut lengths, now);
            lengths.push(tokens, Time(0), now);
            assert_eq!(output_stats.right_size, None);
        }
        output_stats.update_from_samples(&mut lengths, Time(8000));
        assert!(output_stats.right_size.is_some_and(|limit| limit > 400), "{output_stats:?}");
    }

    #[test]
    fn truncation_raises_limit_before_round_ends() {
        let mut lengths = OutputLengths::default();
        (0..100).for_each(|_| lengths.push(100, Time(0), Time(0)));
        assert!(lengths.end_round(Time(0)));
        lengths.push(100, Time(0), Time(300_000));
        for _ in 0..5 {
            let limit = lengths.right_sized_limit.unwrap();
            lengths.push(limit, Time(299_000), Time(300_000));
            lengths.on_truncated(limit);
            lengths.push(900, Time(299_000), Time(300_000));
        }
        assert!(!lengths.end_round(Time(300_000)) && lengths.right_sized_limit.unwrap() > 900);
    }

    #[test]
    fn truncation_raises_shared_limit_before_first_round_ends() {
        let (mut lengths, shared_limit) = (OutputLengths::default(), 200);
        for _ in 0..MIN_SAMPLES {
            assert_eq!(lengths.right_sized_limit, None);
            lengths.push(shared_limit, Time(0), Time(2000));
            lengths.on_truncated(shared_limit);
        }
        assert!(lengths.right_sized_limit > Some(shared_limit));
    }
}
