//! Converts the result of a model call to a change of its job.

use std::sync::Arc;

use serde_json::value::RawValue;

use super::Worker;
use crate::job::{Attempt, Degraded, Job, JobError, JobOutput, WaitReason, Waiting, Warning};
use crate::observability::telemetry;
use crate::policy::Route;
use crate::policy::retry::{self, RetryDecision};
use crate::protocol::{CallError, ModelResponse, RequestOptions};
use crate::runtime::Time;

/// A call's effect on its job.
#[derive(Clone)]
pub(super) enum RunOutcome {
    Retry(Option<JobError>),
    Failed(JobError),
    /// The call continues in the service's background mode.
    Detached,
    /// The response covers only some of the inputs.
    SegmentSucceeded(Arc<RawValue>),
    Succeeded(JobOutput),
}

impl RunOutcome {
    /// Also records `decision` in `attempt`.
    pub fn from_decision(
        decision: RetryDecision,
        route: &Route,
        attempt: &mut Attempt,
        error: &CallError,
    ) -> RunOutcome {
        attempt.outcome = decision.outcome;
        attempt.failure_source = decision.failure_source;
        attempt.retry_at = decision.retry_at;
        attempt.request_options = decision.request_options;
        let message = retry::format_error_message(decision.code, route, error);
        let error = JobError { code: decision.code, message, detail: error.detail.clone() };
        if decision.fails_job { RunOutcome::Failed(error) } else { RunOutcome::Retry(Some(error)) }
    }

    /// Returns whether `job`, which is queued, has changed.
    pub fn apply_to(self, job: &mut Job, now: Time) -> bool {
        match self {
            RunOutcome::Succeeded(output) => return job.succeed(output, now),
            RunOutcome::Failed(error) => return job.fail(error, now),
            RunOutcome::Detached => {
                (job.error, job.waiting) =
                    (None, Some(Waiting { reason: WaitReason::Background, until: now }))
            }
            RunOutcome::SegmentSucceeded(_) => job.error = None,
            RunOutcome::Retry(error) => job.error = error.or(job.error.take()),
        }
        true
    }
}

pub(super) fn build_output(
    job: &Job,
    route: &Route,
    attempt: &Attempt,
    options: RequestOptions,
    response: ModelResponse,
) -> JobOutput {
    let truncation = match (job.submission.metadata.output_limit, attempt.output_limit) {
        _ if response.is_truncated => Some(Warning::TruncatedByMaxOutputTokens),
        (Some(_), _) => Some(Warning::TruncatedByClientLimit),
        (None, Some(_)) => Some(Warning::TruncatedByDefaultLimit),
        // The model reached its own maximum, as it does in a direct call.
        (None, None) => None,
    };
    let warnings = [
        truncation.filter(|_| response.hit_output_limit),
        response.is_empty.then_some(Warning::EmptyResponse),
        options.portable_input.then_some(Warning::PortableInput),
    ];
    JobOutput {
        result: response.body.into(),
        degraded: route.is_fallback.then(|| Degraded::FallbackModel { model: route.get_model().to_owned() }),
        warnings: warnings.into_iter().flatten().collect(),
        streamed_bytes: None,
        turn: None,
    }
}

/// Logs and exports an attempt that has ended.
pub(super) fn report_attempt(
    worker: &Worker,
    job: &Job,
    route: &Route,
    attempt: &Attempt,
    completion: Option<&RawValue>,
    cause: Option<&str>,
) {
    telemetry::record_call(job, route, attempt, completion, worker.context.now());
    tracing::info!(
        job = %job.id,
        attempt = attempt.number,
        deployment = attempt.deployment,
        outcome = %attempt.outcome,
        http_status = attempt.http_status,
        request_id = attempt.request_id,
        first_token_ms = attempt.get_first_token_ms(),
        duration_ms = attempt.get_duration_ms(),
        prompt_tokens = attempt.usage.map(|usage| usage.prompt_tokens),
        completion_tokens = attempt.usage.map(|usage| usage.completion_tokens),
        cause,
        "call ended"
    );
}
