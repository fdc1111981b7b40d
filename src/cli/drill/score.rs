//! Computes the metrics of a drill from its job results.

use std::time::Duration;

use super::{Metric, Scenario, Threshold};
use crate::job::PriorityClass;
use crate::upstream::simulator::Stats;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobResult {
    Complete,
    /// Truncated, or the response to another job.
    Incorrect,
    NoResponse,
}

/// Times are relative to the start of the drill.
#[derive(Clone, Copy, Debug)]
pub(super) struct JobRun {
    pub class: PriorityClass,
    pub sent_at: Duration,
    pub finished_at: Duration,
    pub result: JobResult,
}

#[derive(Clone, Debug)]
pub struct Score {
    pub job_count: usize,
    pub complete_count: usize,
    pub incorrect_count: usize,
    /// Seconds, sorted.
    latencies: Vec<f64>,
    last_completion_seconds: f64,
    bulk_share: f64,
    call_stats: Stats,
}

impl Score {
    pub(super) fn new(scenario: &Scenario, runs: Vec<JobRun>, call_stats: Stats) -> Score {
        let complete_runs: Vec<&JobRun> =
            runs.iter().filter(|run| run.result == JobResult::Complete).collect();
        let interactive_runs = complete_runs.iter().filter(|run| run.class == PriorityClass::Interactive);
        let mut latencies: Vec<f64> =
            interactive_runs.map(|run| (run.finished_at - run.sent_at).as_secs_f64()).collect();
        latencies.sort_by(f64::total_cmp);
        let last_completion = complete_runs.iter().map(|run| run.finished_at).max().unwrap_or_default();
        Score {
            job_count: runs.len(),
            complete_count: complete_runs.len(),
            incorrect_count: runs.iter().filter(|run| run.result == JobResult::Incorrect).count(),
            last_completion_seconds: last_completion.as_secs_f64(),
            bulk_share: compute_bulk_share(scenario, &complete_runs, &call_stats).unwrap_or_default(),
            latencies,
            call_stats,
        }
    }

    pub fn get_metric(&self, metric: Metric) -> f64 {
        let get_percentile = |percent: usize| {
            let rank = (self.latencies.len() * percent).div_ceil(100).saturating_sub(1);
            self.latencies.get(rank).copied().unwrap_or(f64::NAN)
        };
        let Stats { success_count, dropped_count, open_count, .. } = self.call_stats;
        match metric {
            Metric::Median => get_percentile(50),
            Metric::Mean => self.latencies.iter().sum::<f64>() / self.latencies.len() as f64,
            Metric::P95 => get_percentile(95),
            Metric::LastCompletion => self.last_completion_seconds,
            Metric::Throttled => self.call_stats.throttled_count as f64,
            Metric::Failed => self.call_stats.failure_count as f64,
            Metric::ExtraCalls => {
                let processed_count = success_count + dropped_count + open_count;
                processed_count.saturating_sub(self.complete_count as u64) as f64 * 100.0
                    / self.job_count as f64
            }
            Metric::BulkShare => self.bulk_share,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.complete_count == self.job_count
    }

    pub fn meets_thresholds(&self, thresholds: &[Threshold]) -> bool {
        self.is_complete()
            && thresholds.iter().all(|threshold| match *threshold {
                Threshold::AtMost(metric, max_value) => self.get_metric(metric) <= max_value,
                Threshold::AtLeast(metric, min_value) => self.get_metric(metric) >= min_value,
            })
    }

    /// Formats the completion count and the metrics that `thresholds` refer to.
    pub fn describe(&self, thresholds: &[Threshold]) -> String {
        let metrics = thresholds.iter().map(|threshold| threshold.get_metric());
        let metrics = metrics.map(|metric| metric.format_value("", self.get_metric(metric)));
        let incorrect_text =
            (self.incorrect_count > 0).then(|| format!("{} incorrect", self.incorrect_count));
        let complete_text = format!("{} of {}", self.complete_count, self.job_count);
        [complete_text].into_iter().chain(incorrect_text).chain(metrics).collect::<Vec<_>>().join(", ")
    }
}

/// Counts bulk jobs completed by the end of the interactive batch, so calls in flight are not counted.
fn compute_bulk_share(scenario: &Scenario, complete_runs: &[&JobRun], call_stats: &Stats) -> Option<f64> {
    let mut batches = scenario.batches.iter();
    let batch =
        batches.find(|batch| batch.class == PriorityClass::Interactive && batch.duration_seconds > 0)?;
    let tokens_per_call = call_stats.tokens_charged as f64 / call_stats.success_count as f64;
    let total_tpm = scenario.region_count as f64 * scenario.quota?.tpm as f64;
    let spare_call_count =
        total_tpm / 60.0 * batch.duration_seconds as f64 / tokens_per_call - f64::from(batch.job_count);
    let is_bulk_in_window = |run: &&&JobRun| {
        run.class == PriorityClass::Bulk && run.finished_at.as_secs() < batch.duration_seconds
    };
    Some(complete_runs.iter().filter(is_bulk_in_window).count() as f64 * 100.0 / spare_call_count)
}
