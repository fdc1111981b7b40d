//! Latency tracking: detects overdue calls and slow deployments.
//!
//! Thresholds derive from a deployment's own recent calls. A healthy model may reason for minutes, so an
//! overdue call counts against the deployment only if no call that started after it was on time.

use std::time::Duration;

use enum_map::{Enum, EnumMap};
use serde::{Deserialize, Serialize};

use super::samples::SampleWindow;
use crate::runtime::Time;

const MAX_SAMPLES: usize = 128;
const MIN_SAMPLES: usize = 5;
/// A hedge would save little time on a call shorter than this duration.
const MIN_OVERDUE_SECONDS: f64 = 1.0;
/// The assumed prompt processing rate, which extends the first-token threshold for a long prompt.
const PROMPT_TOKENS_PER_SECOND: f64 = 10_000.0;
/// Shorter responses give an unreliable token rate.
const MIN_RATE_SAMPLE_BYTES: u64 = 100;
/// A deployment is slow after eight overdue calls, or two that lost to a much faster hedge.
const SLOW_SCORE_THRESHOLD: u32 = 8;
const HEDGE_LOSS_SCORE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enum)]
pub enum Phase {
    FirstToken,
    Generation,
}

/// A call that exceeds these thresholds is overdue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LatencyThresholds {
    pub first_token_seconds: Option<f64>,
    pub seconds_per_byte: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CallProgress {
    pub started_at: Time,
    pub first_token_at: Option<Time>,
    pub output_bytes: u64,
}

impl CallProgress {
    pub fn get_phase(&self) -> Phase {
        if self.first_token_at.is_some() { Phase::Generation } else { Phase::FirstToken }
    }

    /// The latency of `phase` if it ends at `now`, in the unit of its threshold.
    pub fn get_sample(&self, phase: Phase, now: Time) -> Option<f64> {
        if phase == Phase::FirstToken {
            return Some(now.duration_since(self.started_at).as_secs_f64());
        }
        let seconds = now.duration_since(self.first_token_at?).as_secs_f64();
        (self.output_bytes >= MIN_RATE_SAMPLE_BYTES).then(|| seconds / self.output_bytes as f64)
    }
}

impl LatencyThresholds {
    pub fn from_samples(latency: &EnumMap<Phase, PhaseLatency>) -> LatencyThresholds {
        let first_token_seconds =
            latency[Phase::FirstToken].threshold.map(|seconds| seconds.max(MIN_OVERDUE_SECONDS));
        LatencyThresholds { first_token_seconds, seconds_per_byte: latency[Phase::Generation].threshold }
    }

    pub fn or(self, fallback: LatencyThresholds) -> LatencyThresholds {
        LatencyThresholds {
            first_token_seconds: self.first_token_seconds.or(fallback.first_token_seconds),
            seconds_per_byte: self.seconds_per_byte.or(fallback.seconds_per_byte),
        }
    }

    pub fn get_threshold(&self, phase: Phase) -> Option<f64> {
        match phase {
            Phase::FirstToken => self.first_token_seconds,
            Phase::Generation => self.seconds_per_byte,
        }
    }

    /// When a call becomes overdue if it produces no more output.
    pub fn get_overdue_at(&self, progress: &CallProgress, prompt_tokens: u64) -> Option<Time> {
        let seconds = match progress.get_phase() {
            Phase::FirstToken => self.first_token_seconds? + prompt_tokens as f64 / PROMPT_TOKENS_PER_SECOND,
            Phase::Generation => MIN_OVERDUE_SECONDS + self.seconds_per_byte? * progress.output_bytes as f64,
        };
        Some(
            progress.first_token_at.unwrap_or(progress.started_at)
                + Duration::try_from_secs_f64(seconds).ok()?,
        )
    }

    /// Whether `newer` adds a threshold or changes one by more than a factor of 2, and should be published.
    pub fn differs_from(&self, newer: &LatencyThresholds) -> bool {
        let differs = |old: Option<f64>, new: Option<f64>| match (old, new) {
            (Some(old), Some(new)) => !(old / 2.0..=old * 2.0).contains(&new),
            (old, new) => old.is_none() && new.is_some(),
        };
        differs(self.first_token_seconds, newer.first_token_seconds)
            || differs(self.seconds_per_byte, newer.seconds_per_byte)
    }
}

/// The state of a slow deployment, which jobs avoid. One trial job tests for recovery at `next_trial`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowState {
    pub since: Time,
    pub next_trial: Time,
}

impl SlowState {
    pub fn new(since: Time, now: Time) -> SlowState {
        let interval =
            (now.duration_since(since) / 5).clamp(Duration::from_secs(10), Duration::from_secs(60));
        SlowState { since, next_trial: now + interval }
    }
}

/// The latency samples of one phase of one deployment's recent calls.
#[derive(Debug, Default)]
pub struct PhaseLatency {
    samples: SampleWindow<MAX_SAMPLES>,
    samples_since_estimate: usize,
    threshold: Option<f64>,
    last_on_time_start: Time,
    slow_score: u32,
}

impl PhaseLatency {
    pub fn record_on_time_call(&mut self, started_at: Time) {
        if started_at >= self.last_on_time_start {
            self.last_on_time_start = started_at;
            self.slow_score = 0;
        }
    }

    pub fn has_no_on_time_call_since(&self, started_at: Time) -> bool {
        started_at >= self.last_on_time_start
    }

    /// Returns whether the deployment is now slow.
    pub fn on_overdue(&mut self, started_at: Time, has_lost_to_hedge: bool) -> bool {
        if self.has_no_on_time_call_since(started_at) {
            self.slow_score += if has_lost_to_hedge { HEDGE_LOSS_SCORE } else { 1 };
        }
        self.slow_score >= SLOW_SCORE_THRESHOLD
    }

    pub fn push(&mut self, sample: f64) {
        self.samples.push(sample);
        self.samples_since_estimate += 1;
        let is_outlier = self.threshold.is_some_and(|threshold| sample > threshold);
        let sample_count = self.samples.len();
        if sample_count >= MIN_SAMPLES && (is_outlier || self.samples_since_estimate >= sample_count / 8) {
            self.samples_since_estimate = 0;
            // The threshold rises with the spread of the samples.
            let [low, median, high] = self.samples.compute_percentiles([10, 50, 97]);
            self.threshold = Some((3.0 * median).max(high + 4.0 * (high - low)));
        }
    }
}

/// Hedges are billed, so they are limited to a small fraction of calls.
#[derive(Debug)]
pub struct HedgeBudget(f64);

impl Default for HedgeBudget {
    fn default() -> HedgeBudget {
        HedgeBudget(2.0)
    }
}

impl HedgeBudget {
    pub fn deposit(&mut self) {
        self.0 = (self.0 + 0.03).min(10.0);
    }

    pub fn try_withdraw(&mut self) -> bool {
        let has_balance = self.0 >= 1.0;
        self.0 -= f64::from(has_balance);
        has_balance
    }
}
