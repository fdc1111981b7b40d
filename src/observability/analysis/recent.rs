//! Aggregates the recent calls of each deployment from the newest jobs.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

use super::queue_lag::QueueLag;
use super::{Coverage, HealthStatus};
use crate::job::{AttemptSummary, JobId, JobSummary, WaitReason};
use crate::runtime::{Time, to_millis};

pub const RECENT_WINDOW: Duration = Duration::from_secs(5 * 60);
pub(super) const MINUTE: Duration = Duration::from_secs(60);
/// With a closed breaker, failures are reported once they affect this many jobs in a minute.
const MIN_AFFECTED_JOBS: usize = 3;
/// Failures are reported only if there is also at least one affected job per this many calls.
const MAX_CALLS_PER_AFFECTED_JOB: usize = 5;

/// The calls that ended in the last five minutes.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Recent)]
pub struct RecentCallStats {
    pub calls: usize,
    #[serde(rename = "answered")]
    pub succeeded: usize,
    pub median_first_token_ms: Option<u64>,
}

#[derive(Debug, Default)]
pub struct RecentCalls {
    pub(super) now: Time,
    job_count: u64,
    pub(super) coverage: Coverage,
    pub(super) waiting: BTreeMap<WaitReason, u64>,
    pub(super) by_route: BTreeMap<String, RouteStats>,
    pub(super) queue_lag: QueueLag,
}

#[derive(Debug, Default)]
pub(super) struct RouteStats {
    pub region: Option<String>,
    pub charged_tokens_last_minute: u64,
    calls: Vec<CallSample>,
}

#[derive(Debug)]
struct CallSample {
    job_index: u64,
    started_at: Time,
    status: HealthStatus,
    first_token_ms: Option<u64>,
}

impl RecentCalls {
    pub fn new(now: Time) -> RecentCalls {
        RecentCalls { now, ..RecentCalls::default() }
    }

    pub fn finish(&mut self, listing_coverage: Coverage) {
        self.coverage = listing_coverage;
    }

    pub fn add_job(&mut self, id: JobId, job: &JobSummary) {
        self.queue_lag.add_job(id, job, self.now);
        self.job_count += 1;
        if let Some(reason) = job.waiting {
            *self.waiting.entry(reason).or_default() += 1;
        }
        for call in &job.attempts {
            let route_stats = self.by_route.entry(call.deployment.clone()).or_default();
            route_stats.add_call(self.job_count, call, self.now);
        }
    }
}

impl RouteStats {
    fn add_call(&mut self, job_index: u64, call: &AttemptSummary, now: Time) {
        self.region = self.region.take().or_else(|| call.region.clone());
        if now.duration_since(call.started) < MINUTE {
            self.charged_tokens_last_minute += call.charged_tokens;
        }
        let is_recent = call.ended.is_some_and(|ended_at| now.duration_since(ended_at) < RECENT_WINDOW);
        if let Some(status) = HealthStatus::from_outcome(call.outcome).filter(|_| is_recent) {
            let first_token_ms =
                call.first_token.map(|first_token_at| to_millis(first_token_at.duration_since(call.started)));
            self.calls.push(CallSample { job_index, started_at: call.started, status, first_token_ms });
        }
    }

    /// Considers only the calls that started at or after `window_start`.
    pub fn get_status(&self, window_start: Time) -> Option<HealthStatus> {
        let calls: Vec<_> = self.calls.iter().filter(|call| call.started_at >= window_start).collect();
        let is_widespread = |status: &HealthStatus| {
            let mut job_indexes: Vec<_> =
                calls.iter().filter(|call| call.status == *status).map(|call| call.job_index).collect();
            job_indexes.dedup();
            job_indexes.len() >= MIN_AFFECTED_JOBS.max(calls.len().div_ceil(MAX_CALLS_PER_AFFECTED_JOB))
        };
        // A single failure may be caused by the prompt, but throttling is not.
        let latest_status = calls.iter().max_by_key(|call| call.started_at).map(|call| call.status);
        let throttled_status = latest_status.filter(|status| status.is_throttled());
        [HealthStatus::Outage, HealthStatus::Capacity].into_iter().find(is_widespread).or(throttled_status)
    }

    pub fn summarize_calls(&self) -> RecentCallStats {
        let list_successful_calls = || self.calls.iter().filter(|call| call.status == HealthStatus::Healthy);
        let mut latencies_ms: Vec<u64> =
            list_successful_calls().filter_map(|call| call.first_token_ms).collect();
        latencies_ms.sort_unstable();
        let median_first_token_ms = latencies_ms.get(latencies_ms.len() / 2).copied();
        let succeeded = list_successful_calls().count();
        RecentCallStats { calls: self.calls.len(), succeeded, median_first_token_ms }
    }
}
