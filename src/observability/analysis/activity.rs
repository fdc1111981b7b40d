//! The dashboard's charts and job lists, for the jobs accepted in a time span that ends now.

use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

use super::{Coverage, HealthStatus, was_delayed};
use crate::job::{
    ApiTimestamp, AttemptSummary, Code, JobId, JobSummary, Outcome, PriorityClass, Status, Timing, WaitReason,
};
use crate::runtime::{Time, to_millis};

const BUCKET_COUNT: u64 = 30;
const MAX_LISTED_JOBS: usize = 20;

#[derive(Debug, Serialize, ToSchema)]
pub struct Activity {
    pub since: ApiTimestamp,
    pub bucket_ms: u64,
    /// Oldest first.
    pub buckets: Vec<Bucket>,
    /// Newest first. With a backlog, half of the rows are jobs at the queue head.
    pub jobs: Vec<JobRow>,
    /// The newest jobs that failed, waited for a deployment, or had a throttled or failed call.
    #[serde(rename = "troubled_jobs")]
    pub jobs_with_issues: Vec<JobRow>,
    pub coverage: Coverage,
}

/// Jobs are bucketed by creation time, and calls by start time.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct Bucket {
    pub succeeded: u64,
    pub failed: u64,
    pub canceled: u64,
    pub unfinished: u64,
    #[serde(rename = "calls_answered")]
    pub calls_succeeded: u64,
    pub calls_throttled: u64,
    pub calls_failed: u64,
    pub calls_other: u64,
    /// `queue_ms`, `held_ms` and `model_ms` are sums over the jobs in a terminal state.
    pub queue_ms: u64,
    #[serde(rename = "held_ms")]
    pub delay_ms: u64,
    pub model_ms: u64,
}

/// An explicit allowlist of fields, so that a field added to the job summary is not exposed by default.
#[derive(Debug, Serialize, ToSchema)]
pub struct JobRow {
    #[schema(value_type = String, format = "uuid")]
    id: JobId,
    status: Status,
    class: PriorityClass,
    model: String,
    client: Option<String>,
    error: Option<Code>,
    waiting: Option<WaitReason>,
    degraded: bool,
    created_at: ApiTimestamp,
    ended_at: Option<ApiTimestamp>,
    timing: Timing,
    calls: u32,
    attempts: Vec<CallRow>,
}

#[derive(Debug, Serialize, ToSchema)]
struct CallRow {
    deployment: String,
    outcome: Outcome,
    kind: CallKind,
    started_at: ApiTimestamp,
    ended_at: Option<ApiTimestamp>,
    http_status: Option<u16>,
    code: Option<String>,
    request_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum CallKind {
    #[serde(rename = "answered")]
    Succeeded,
    Throttled,
    Failed,
    Other,
}

impl CallKind {
    fn from_summary(call: &AttemptSummary) -> CallKind {
        match HealthStatus::from_outcome(call.outcome) {
            Some(HealthStatus::Healthy) => CallKind::Succeeded,
            Some(status) if status.is_throttled() => CallKind::Throttled,
            Some(_) => CallKind::Failed,
            None => CallKind::Other,
        }
    }
}

impl Activity {
    /// Buckets are aligned to multiples of `bucket_ms`, so that their values are stable between refreshes.
    pub fn new(span: Duration, now: Time) -> Activity {
        let bucket_ms = (to_millis(span) / BUCKET_COUNT).max(1);
        Activity {
            since: ApiTimestamp(Time((now.0 / bucket_ms + 1).saturating_sub(BUCKET_COUNT) * bucket_ms)),
            bucket_ms,
            buckets: vec![Bucket::default(); BUCKET_COUNT as usize],
            jobs: Vec::new(),
            jobs_with_issues: Vec::new(),
            coverage: Coverage::default(),
        }
    }

    /// Jobs must be added newest first.
    pub fn add_job(&mut self, id: JobId, job: &JobSummary) {
        if id.get_created_at() < self.since.0 {
            return;
        }
        self.coverage.jobs_read += 1;
        self.coverage.oldest_read = Some(ApiTimestamp(id.get_created_at()));
        self.count_job(id, job);
        self.add_job_rows(id, job);
    }

    /// Adds the jobs at the queue head. Jobs with calls are listed even if created before `since`.
    pub fn add_queue_head_jobs(&mut self, jobs: &[(JobId, JobSummary)]) {
        if jobs.iter().any(|(_, job)| job.calls > 0) {
            for rows in [&mut self.jobs, &mut self.jobs_with_issues] {
                rows.truncate(MAX_LISTED_JOBS / 2);
            }
        }
        for (id, job) in jobs {
            if id.get_created_at() >= self.since.0 {
                self.coverage.queue_head_jobs_read += 1;
                self.count_job(*id, job);
            }
            if job.calls > 0 {
                self.add_job_rows(*id, job);
            }
        }
    }

    fn count_job(&mut self, id: JobId, job: &JobSummary) {
        self.get_bucket_mut(id.get_created_at()).add_job(job);
        for call in job.attempts.iter().filter(|call| call.outcome != Outcome::Running) {
            let bucket = self.get_bucket_mut(call.started);
            *match CallKind::from_summary(call) {
                CallKind::Succeeded => &mut bucket.calls_succeeded,
                CallKind::Throttled => &mut bucket.calls_throttled,
                CallKind::Failed => &mut bucket.calls_failed,
                CallKind::Other => &mut bucket.calls_other,
            } += 1;
        }
    }

    fn add_job_rows(&mut self, id: JobId, job: &JobSummary) {
        let is_unsuccessful =
            |call| matches!(CallKind::from_summary(call), CallKind::Throttled | CallKind::Failed);
        let has_issue =
            job.status == Status::Failed || was_delayed(job) || job.attempts.iter().any(is_unsuccessful);
        for (rows, is_included) in [(&mut self.jobs, true), (&mut self.jobs_with_issues, has_issue)] {
            if is_included && rows.len() < MAX_LISTED_JOBS {
                rows.push(JobRow::from_summary(id, job));
            }
        }
    }

    /// A truncated listing that includes a job older than `since` still covers the whole span.
    pub fn finish(&mut self, listing_coverage: Coverage) {
        self.coverage.truncated =
            listing_coverage.truncated && listing_coverage.oldest_read >= Some(self.since);
    }

    /// Clamps to the last bucket, because another instance's clock may be ahead.
    fn get_bucket_mut(&mut self, time: Time) -> &mut Bucket {
        let index = to_millis(time.duration_since(self.since.0)) / self.bucket_ms;
        &mut self.buckets[index.min(BUCKET_COUNT - 1) as usize]
    }
}

impl Bucket {
    fn add_job(&mut self, job: &JobSummary) {
        *match job.status {
            Status::Succeeded => &mut self.succeeded,
            Status::Failed => &mut self.failed,
            Status::Canceled => &mut self.canceled,
            Status::Queued | Status::Running => &mut self.unfinished,
        } += 1;
        if job.status.is_terminal() {
            self.queue_ms += job.timing.queue_ms;
            self.delay_ms += job.timing.get_delay_ms();
            self.model_ms += job.timing.get_model_ms();
        }
    }
}

impl JobRow {
    fn from_summary(id: JobId, job: &JobSummary) -> JobRow {
        let build_call_row = |call: &AttemptSummary| CallRow {
            deployment: call.deployment.clone(),
            outcome: call.outcome,
            kind: CallKind::from_summary(call),
            started_at: ApiTimestamp(call.started),
            ended_at: call.ended.map(ApiTimestamp),
            http_status: call.http_status,
            code: call.code.clone(),
            request_id: call.request_id.clone(),
        };
        JobRow {
            id,
            status: job.status,
            class: job.class,
            model: job.model.clone(),
            client: job.client.clone(),
            error: job.error,
            waiting: job.waiting,
            degraded: job.degraded,
            created_at: ApiTimestamp(id.get_created_at()),
            ended_at: job.ended.map(ApiTimestamp),
            timing: job.timing,
            calls: job.calls,
            attempts: job.attempts.iter().map(build_call_row).collect(),
        }
    }
}
