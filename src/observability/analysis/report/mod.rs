//! The incident report: a fold over job summaries, with memory use independent of the job count.

mod incidents;
mod markdown;
mod window;

use std::collections::BTreeMap;

use serde::Serialize;
use utoipa::ToSchema;

pub use self::incidents::Incident;
use self::incidents::Timeline;
pub use self::window::{DEFAULT_SINCE, Window};
use super::{Coverage, HealthStatus, was_delayed};
use crate::job::{AttemptSummary, Code, JobId, JobSummary, Outcome, Status};
use crate::policy::SharedState;

/// Clients and upstreams control some row names, so names beyond this limit share `OVERFLOW_ROW_NAME`.
const MAX_TABLE_ROWS: usize = 100;
const OVERFLOW_ROW_NAME: &str = "(others)";
const NO_CLIENT_ROW_NAME: &str = "(no client key)";

#[derive(Debug, Serialize, ToSchema)]
pub struct Report {
    #[serde(flatten)]
    pub window: Window,
    pub coverage: Coverage,
    pub jobs: JobTotals,
    /// Sorted by start time.
    pub incidents: Vec<Incident>,
    pub calls: CallTotals,
    pub tokens: TokenTotals,
    pub deployments: BTreeMap<String, DeploymentTotals>,
    pub clients: BTreeMap<String, TokenTotals>,
}

/// The current status of the jobs that were unfinished at some time in the window.
#[derive(Debug, Default, Serialize, ToSchema)]
#[schema(as = Jobs)]
pub struct JobTotals {
    pub total: u64,
    pub succeeded: u64,
    pub degraded: u64,
    pub unfinished: u64,
    pub canceled: u64,
    /// Failed because of an error in the request.
    pub rejected: u64,
    /// Failed for any other reason.
    #[serde(rename = "lost")]
    pub failed: u64,
    /// Succeeded or unfinished jobs that had a failed call or waited for a deployment.
    pub delayed: u64,
    /// The longest time that one job waited because of quota and failures.
    pub longest_wait_ms: u64,
    pub errors: BTreeMap<Code, u64>,
}

/// All model calls of the jobs in the window.
#[derive(Debug, Default, Serialize, ToSchema)]
#[schema(as = Calls)]
pub struct CallTotals {
    pub total: u64,
    /// The mean over the jobs with at least one call.
    pub per_job: f64,
    /// The number of jobs with 0, 1, 2, 3 and more than 3 calls.
    pub jobs_by_calls: [u64; 5],
    /// Calls dropped from long attempt histories, which all other metrics exclude.
    pub unlisted: u64,
}

#[derive(Debug, Default, Serialize, ToSchema)]
pub struct DeploymentTotals {
    pub region: Option<String>,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub tokens: TokenTotals,
}

/// Token counts of the calls in the window.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
#[schema(as = Tokens)]
pub struct TokenTotals {
    pub prompt: u64,
    pub completion: u64,
    /// The `prompt` and `completion` tokens of calls whose output was discarded.
    pub discarded: u64,
    /// The quota charged for successful calls: prompt tokens plus the output token limit.
    pub charged: u64,
    /// The unused part of `charged`.
    #[serde(rename = "wasted_by_caps")]
    pub wasted_by_output_limits: u64,
}

impl TokenTotals {
    fn add_call(&mut self, call: &AttemptSummary) {
        let used_tokens = call.prompt_tokens.saturating_add(call.completion_tokens);
        let add_tokens = |sum: &mut u64, tokens: u64| *sum = sum.saturating_add(tokens);
        add_tokens(&mut self.prompt, call.prompt_tokens);
        add_tokens(&mut self.completion, call.completion_tokens);
        match call.outcome {
            Outcome::Succeeded => {
                add_tokens(&mut self.charged, call.charged_tokens);
                let unused_tokens = call.charged_tokens.saturating_sub(used_tokens);
                add_tokens(&mut self.wasted_by_output_limits, unused_tokens);
            }
            Outcome::Running => {}
            _ => add_tokens(&mut self.discarded, used_tokens),
        }
    }
}

/// Accepts jobs in any order.
pub struct ReportBuilder {
    report: Report,
    timelines: BTreeMap<String, Timeline>,
}

impl ReportBuilder {
    pub fn new(window: Window) -> ReportBuilder {
        let (coverage, jobs, incidents, calls, tokens, deployments, clients) = Default::default();
        let report = Report { window, coverage, jobs, incidents, calls, tokens, deployments, clients };
        ReportBuilder { report, timelines: BTreeMap::new() }
    }

    pub fn add_job(&mut self, id: JobId, job: &JobSummary) {
        let (window, report) = (self.report.window, &mut self.report);
        let is_service_failure =
            job.status == Status::Failed && !job.error.is_some_and(Code::is_client_error);
        let mut counted_failures = Vec::new();
        // An incident may have begun before the window.
        for call in job.attempts.iter().filter(|call| call.started <= window.until.0) {
            let Some(status) = HealthStatus::from_outcome(call.outcome) else { continue };
            let timeline = get_or_insert_row(&mut self.timelines, &call.deployment);
            timeline.region = timeline.region.take().or_else(|| call.region.clone());
            if status == HealthStatus::Healthy {
                timeline.record_success(call.started, window);
            } else {
                let is_first_failure = !counted_failures.contains(&(&call.deployment, status));
                counted_failures.push((&call.deployment, status));
                timeline.record_failure(status, call, is_first_failure.then_some(is_service_failure));
            }
        }
        if !window.overlaps(id.get_created_at(), job.ended) {
            return;
        }
        for call in job.attempts.iter().filter(|call| window.overlaps(call.started, call.ended)) {
            report.tokens.add_call(call);
            get_or_insert_row(&mut report.clients, job.client.as_deref().unwrap_or(NO_CLIENT_ROW_NAME))
                .add_call(call);
            let deployment_totals = get_or_insert_row(&mut report.deployments, &call.deployment);
            deployment_totals.tokens.add_call(call);
            deployment_totals.region = deployment_totals.region.take().or_else(|| call.region.clone());
            *deployment_totals.outcomes.entry(call.outcome).or_default() += 1;
        }
        report.jobs.add_job(job, is_service_failure, was_delayed(job) || !counted_failures.is_empty());
        report.calls.add_job(job);
    }

    pub fn finish(self, coverage: Coverage, shared_state: &SharedState) -> Report {
        let ReportBuilder { mut report, timelines } = self;
        report.coverage = coverage;
        report.incidents = incidents::build_incidents(&timelines, report.window, shared_state);
        let jobs_with_calls = report.jobs.total - report.calls.jobs_by_calls[0];
        report.calls.per_job = report.calls.total as f64 / jobs_with_calls.max(1) as f64;
        report
    }
}

impl JobTotals {
    fn add_job(&mut self, job: &JobSummary, is_service_failure: bool, is_affected: bool) {
        self.total += 1;
        *match job.status {
            Status::Succeeded => &mut self.succeeded,
            Status::Queued | Status::Running => &mut self.unfinished,
            Status::Canceled => &mut self.canceled,
            Status::Failed if is_service_failure => &mut self.failed,
            Status::Failed => &mut self.rejected,
        } += 1;
        self.degraded += u64::from(job.degraded);
        if let Some(code) = job.error.filter(|_| job.status == Status::Failed) {
            *self.errors.entry(code).or_default() += 1;
        }
        let is_unsuccessful = matches!(job.status, Status::Failed | Status::Canceled);
        self.delayed += u64::from(!is_unsuccessful && is_affected);
        self.longest_wait_ms = self.longest_wait_ms.max(job.timing.get_delay_ms());
    }
}

impl CallTotals {
    fn add_job(&mut self, job: &JobSummary) {
        self.total += u64::from(job.calls);
        self.jobs_by_calls[(job.calls as usize).min(4)] += 1;
        self.unlisted += u64::from(job.calls).saturating_sub(job.attempts.len() as u64);
    }
}

fn get_or_insert_row<'a, T: Default>(rows: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    let name = if rows.len() < MAX_TABLE_ROWS || rows.contains_key(name) { name } else { OVERFLOW_ROW_NAME };
    rows.entry(name.to_owned()).or_default()
}
