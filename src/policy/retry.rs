//! The retry policy: whether, when and where a job retries a failed call.
//!
//! `max_attempts` bounds the cost of one failing job, and the deadline bounds waiting. Throttled calls and
//! deployment failures therefore do not count against `max_attempts`. Every decision derives from the job
//! record, so all instances reach the same decision.

use std::sync::Arc;
use std::time::Duration;

use rand::Rng;

use super::background::should_use_background;
use super::breaker::FailureCause;
use super::route::Route;
use super::scheduler::{
    CallRequest, CallReservation, FailureAttribution, ProbeResult, RouteCandidate, get_retry_delay,
};
use crate::job::{Attempt, Code, FailureSource, Job, JobError, Outcome, WaitReason};
use crate::protocol::{CallError, ErrorKind, RequestMetadata, RequestOptions};
use crate::runtime::{Backoff, Time};

/// Multiplied by `max_attempts`: the maximum number of billable calls, whatever the failure source.
const BILLED_CALL_FACTOR: u32 = 2;
/// Multiplied by `max_attempts`: the maximum number of failures that no probe attributed to the deployment.
const UNCONFIRMED_FAILURE_FACTOR: u32 = 4;
const MAX_JOB_TIMEOUTS: u32 = 2;
const MAX_REQUEST_ADJUSTMENTS: u32 = 16;
/// The retry limit for a downstream failure with no retry delay. The last rejection becomes the job's error.
const MAX_DOWNSTREAM_RETRIES: u32 = 4;
/// Instances have different settings while a change is rolled out.
const MISSING_MODEL_GRACE_PERIOD: Duration = Duration::from_mins(10);

fn count_attempts(job: &Job, predicate: impl Fn(&Attempt) -> bool) -> u32 {
    job.get_current_attempts().iter().map(|attempt| u32::from(predicate(attempt))).sum()
}

fn count_billed_attempts(job: &Job) -> u32 {
    count_attempts(job, |attempt| attempt.is_billable() && !attempt.exempt)
}

/// The number of further crashes after which `job` fails as `worker_crashed`. `None` if it has had no crash.
pub fn count_remaining_crashes(job: &Job, max_attempts: u32) -> Option<u32> {
    let crash_count = count_attempts(job, Attempt::is_crash);
    (crash_count > 0).then(|| max_attempts.max(2).saturating_sub(crash_count))
}

/// When a job that has not reached its model may use a fallback model or a cached response.
pub fn get_fallback_time(job: &Job, fallback_after: Duration) -> Time {
    // The id is in the future after the clock has been set back.
    (job.id.get_created_at().min(job.timing_updated_at) + fallback_after).min(job.get_start_deadline())
}

/// The delay before another worker is offered a job whose model this worker has no deployment for.
/// `None` once the grace period has passed.
pub fn get_missing_model_delay(job: &Job, now: Time) -> Option<Duration> {
    let elapsed = now.duration_since(job.model_missing_since.unwrap_or(now));
    (elapsed < MISSING_MODEL_GRACE_PERIOD).then(|| (elapsed / 10).max(Backoff::MODEL_CALL.min_delay))
}

pub fn count_route_failures(job: &Job, route: &Route) -> u32 {
    count_attempts(job, |attempt| attempt.failure_source.is_some() && *attempt.deployment == *route.key)
}

/// Counts `job`'s own failures, except those followed by a `FailureSource::Deployment` on the same route.
fn count_job_failures(job: &Job) -> u32 {
    count_attempts(job, |attempt| {
        let exempts_attempt = |later_attempt: &Attempt| {
            later_attempt.number > attempt.number
                && later_attempt.deployment == attempt.deployment
                && later_attempt.failure_source == Some(FailureSource::Deployment)
        };
        attempt.failure_source == Some(FailureSource::Job)
            && !job.get_current_attempts().iter().any(exempts_attempt)
    })
}

/// Counts the failures that no probe attributed to the deployment.
fn count_unconfirmed_failures(job: &Job) -> u32 {
    count_attempts(job, |attempt| {
        matches!(attempt.failure_source, Some(FailureSource::Job | FailureSource::Shared))
    })
}

pub fn should_probe(
    job: &Job,
    reservation: &CallReservation,
    attribution: FailureAttribution,
    error_kind: ErrorKind,
    max_attempts: u32,
) -> bool {
    match attribution {
        // A first ordinary failure is retried without a probe: most are transient, and a probe adds latency.
        FailureAttribution::Undetermined => {
            !matches!(error_kind, ErrorKind::Unavailable | ErrorKind::Disconnected | ErrorKind::Stalled)
                || count_route_failures(job, &reservation.route) > 0
                || count_job_failures(job) + 1 >= max_attempts
        }
        // Two failing prompts would keep each other's failures `Shared` indefinitely, so a probe decides.
        FailureAttribution::Attributed(FailureSource::Shared) => {
            count_unconfirmed_failures(job) * 2 >= max_attempts * UNCONFIRMED_FAILURE_FACTOR
        }
        // The request itself may be the cause, so the deployment's stream settings are learned from a probe.
        FailureAttribution::RequestSpecific => {
            matches!(error_kind, ErrorKind::UnsupportedOptions(next_options) if next_options.no_streaming && !reservation.request_options.no_streaming)
        }
        _ => false,
    }
}

/// Why a job waits after a call that was throttled.
fn get_throttle_reason(attempt: &Attempt) -> Option<WaitReason> {
    match attempt.outcome {
        Outcome::Quota | Outcome::TooLarge => Some(WaitReason::Quota),
        Outcome::CeilingLowered => Some(WaitReason::CeilingLowered),
        Outcome::Capacity => Some(WaitReason::Capacity),
        Outcome::ProvisionedFull => Some(WaitReason::ProvisionedFull),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryDecision {
    pub outcome: Outcome,
    pub failure_source: Option<FailureSource>,
    pub retry_at: Time,
    pub request_options: Option<RequestOptions>,
    /// The job's error code if this is its last call.
    pub code: Code,
    /// The request would fail on every other deployment too.
    pub fails_job: bool,
}

/// What the retry decision needs to know about the call that failed.
#[derive(Clone, Copy)]
pub struct FailedCall<'a> {
    pub route: &'a Route,
    pub output_limit: Option<u32>,
    pub request_options: RequestOptions,
    /// Less than the job's if the call carried only a segment.
    pub prompt_tokens: u64,
}

pub fn decide_retry(
    job: &Job,
    call: FailedCall<'_>,
    error: &CallError,
    (attribution, probe_result): (FailureAttribution, Option<ProbeResult>),
    now: Time,
    rng: &mut impl Rng,
) -> RetryDecision {
    let build_retry = |outcome| RetryDecision {
        outcome,
        failure_source: None,
        retry_at: Time(0),
        request_options: None,
        code: Code::AttemptsExhausted,
        fails_job: false,
    };
    let exclude_route = |outcome, code| RetryDecision { retry_at: Time::NEVER, code, ..build_retry(outcome) };
    // The requested model may accept a request that a fallback model rejects.
    let fail_job =
        |outcome, code| RetryDecision { fails_job: !call.route.is_fallback, ..exclude_route(outcome, code) };
    let backoff = Backoff::MODEL_CALL.get_delay(count_route_failures(job, call.route) + 1, rng);
    let retry_at = now + get_retry_delay(error).unwrap_or(backoff).max(Backoff::MODEL_CALL.min_delay);
    let retry_with_options = |request_options| RetryDecision {
        request_options,
        code: Code::RequestRejected,
        ..build_retry(Outcome::Adjusted)
    };
    let handle_too_large = || {
        // `DEFAULT_CAP` must not fail a request that fits the quota without that output token limit.
        if call.output_limit > job.submission.metadata.output_limit {
            retry_with_options(Some(RequestOptions::UNMODIFIED))
        } else if (RequestMetadata { prompt_tokens: call.prompt_tokens, ..job.submission.metadata })
            .is_splittable()
        {
            RetryDecision { retry_at: now + Backoff::MODEL_CALL.min_delay, ..build_retry(Outcome::TooLarge) }
        } else {
            exclude_route(Outcome::TooLarge, Code::RequestExceedsQuota)
        }
    };
    let retry_with_backoff = |failure_source| {
        let outcome = match error.kind {
            ErrorKind::Disconnected => Outcome::Disconnected,
            ErrorKind::Stalled => Outcome::Stalled,
            ErrorKind::TimedOut => Outcome::TimedOut,
            ErrorKind::Misconfigured | ErrorKind::NoSuchDeployment => Outcome::Misconfigured,
            _ => Outcome::Outage,
        };
        RetryDecision { failure_source: Some(failure_source), retry_at, ..build_retry(outcome) }
    };

    let was_too_large = count_attempts(job, |attempt| {
        attempt.outcome == Outcome::TooLarge && *attempt.deployment == *call.route.key
    }) > 0;

    match (attribution, error.kind) {
        (FailureAttribution::RouteDisabled, _) => build_retry(Outcome::Misconfigured),
        (FailureAttribution::Throttled { outcome, retry_at }, _) => {
            RetryDecision { retry_at, ..build_retry(outcome) }
        }
        (FailureAttribution::Attributed(_), _) if probe_result == Some(ProbeResult::Failed) => {
            retry_with_backoff(FailureSource::Deployment)
        }
        (FailureAttribution::Attributed(failure_source), _) => retry_with_backoff(failure_source),
        (FailureAttribution::TooLarge, _) => handle_too_large(),
        // A very long retry delay, but the probe succeeded. A repeat shows that the request is too large.
        (FailureAttribution::Undetermined, ErrorKind::Quota(_)) => match probe_result {
            Some(ProbeResult::Succeeded) if was_too_large => handle_too_large(),
            Some(ProbeResult::Succeeded) => {
                RetryDecision { retry_at: now + backoff, ..build_retry(Outcome::TooLarge) }
            }
            _ => RetryDecision { retry_at, ..build_retry(Outcome::Quota) },
        },
        (FailureAttribution::Undetermined, _) => retry_with_backoff(match probe_result {
            None | Some(ProbeResult::Succeeded) => FailureSource::Job,
            Some(ProbeResult::Throttled | ProbeResult::Rejected(_)) => FailureSource::Shared,
            Some(ProbeResult::Failed) => FailureSource::Deployment,
        }),
        (FailureAttribution::RequestSpecific, ErrorKind::UnsupportedOptions(request_options)) => {
            retry_with_options(Some(request_options))
        }
        (FailureAttribution::RequestSpecific, ErrorKind::AmbiguousStream) => {
            retry_with_options(Some(RequestOptions { no_added_streaming: true, ..call.request_options }))
        }
        // Other requests may not use the downstream service, so only this job waits.
        (FailureAttribution::RequestSpecific, ErrorKind::Downstream) if error.hints.retry_after.is_some() => {
            RetryDecision { retry_at, ..build_retry(Outcome::Quota) }
        }
        (FailureAttribution::RequestSpecific, ErrorKind::Downstream)
            if count_job_failures(job) < MAX_DOWNSTREAM_RETRIES =>
        {
            retry_with_backoff(FailureSource::Job)
        }
        (FailureAttribution::RequestSpecific, ErrorKind::StaleToken) => retry_with_options(None),
        // A provisioned deployment may reject a long context that a standard one accepts.
        (FailureAttribution::RequestSpecific, ErrorKind::ContextExceeded)
            if call.route.deployment.provisioned =>
        {
            exclude_route(Outcome::BadRequest, Code::ContextLengthExceeded)
        }
        (FailureAttribution::RequestSpecific, ErrorKind::ContextExceeded) => {
            fail_job(Outcome::BadRequest, Code::ContextLengthExceeded)
        }
        (FailureAttribution::RequestSpecific, ErrorKind::ForeignState) => {
            exclude_route(Outcome::BadRequest, Code::RequestRejected)
        }
        (FailureAttribution::RequestSpecific, ErrorKind::NoSuchDeployment) => {
            exclude_route(Outcome::BadRequest, Code::ModelNotFound)
        }
        (FailureAttribution::RequestSpecific, ErrorKind::ContentFiltered) => {
            fail_job(Outcome::BadRequest, Code::ContentFilter)
        }
        (FailureAttribution::RequestSpecific, ErrorKind::Runaway) => {
            fail_job(Outcome::Runaway, Code::RunawayOutput)
        }
        (FailureAttribution::RequestSpecific, _) => fail_job(Outcome::BadRequest, Code::RequestRejected),
    }
}

/// The error message for a job whose last call failed with `code`.
pub fn format_error_message(code: Code, route: &Route, error: &CallError) -> String {
    let fix_hint = match code {
        Code::ContentFilter => ": change the prompt, or the deployment's content filter",
        Code::ContextLengthExceeded => ": shorten the input or lower the output token limit",
        Code::RequestRejected => ": correct the request",
        Code::ModelNotFound => ": set \"model\" to the name of a deployment",
        Code::RequestExceedsQuota => {
            ": the request exceeds the deployment's quota, so shorten it, lower its output token limit, \
             or raise the deployment's tokens per minute"
        }
        _ => "",
    };
    format!("deployment {}: {}{fix_hint}", route.key, error.summary)
}

pub fn build_all_disabled_error(cause: &FailureCause) -> JobError {
    match cause.code.as_deref() {
        Some("insufficient_quota") => {
            JobError::new(Code::InsufficientQuota, format!("{}: add credit to the account", cause.summary))
        }
        _ => JobError::new(
            Code::DeploymentMisconfigured,
            format!("{}: correct the deployment's settings; `outlast diagnose` tests them", cause.summary),
        ),
    }
}

/// Builds the request for a job's next call, or the error with which the job fails.
pub fn build_call_request(
    job: &Job,
    routes: Vec<Arc<Route>>,
    max_attempts: u32,
    fallback_after: Duration,
) -> Result<CallRequest, JobError> {
    if let Some(error) = check_attempt_limits(job, max_attempts) {
        return Err(error);
    }
    let fallback_at = get_fallback_time(job, fallback_after);
    let build_candidate = |route: Arc<Route>| {
        let is_on_route = |attempt: &&Attempt| *attempt.deployment == *route.key;
        let list_route_attempts = || job.get_current_attempts().iter().filter(is_on_route);
        let all_attempts = job.attempts.iter().filter(is_on_route);
        let retry_at = all_attempts.clone().map(|attempt| attempt.retry_at).max().unwrap_or_default();
        RouteCandidate {
            max_segment_tokens: all_attempts.fold(None, adjust_segment_limit),
            not_before: if route.is_fallback { retry_at.max(fallback_at) } else { retry_at },
            wait_reason: list_route_attempts()
                .next_back()
                .and_then(get_throttle_reason)
                .unwrap_or(WaitReason::Backoff),
            throttle_count: list_route_attempts().filter_map(get_throttle_reason).count() as u32,
            is_misconfigured: list_route_attempts().any(|attempt| attempt.outcome == Outcome::Misconfigured),
            request_options: list_route_attempts()
                .rev()
                .find_map(|attempt| attempt.request_options)
                .unwrap_or_default(),
            route: route.clone(),
        }
    };
    let candidates: Vec<RouteCandidate> = routes
        .into_iter()
        .map(build_candidate)
        .filter(|candidate| candidate.not_before != Time::NEVER)
        .collect();
    if candidates.iter().all(|candidate| candidate.route.is_fallback) {
        let build_not_found_error =
            || JobError::new(Code::ModelNotFound, "no deployment serves the job's model any more");
        return Err(job.error.clone().unwrap_or_else(build_not_found_error));
    }
    let submission = &job.submission;
    let last_segment = job.iter_completed_segments().next_back();
    let prompt_tokens =
        last_segment.map_or(submission.metadata.prompt_tokens, |(_, segment)| segment.remaining_tokens);
    let is_background = candidates
        .iter()
        .any(|candidate| should_use_background(job, &candidate.route, candidate.request_options));
    // A deployment that has asked for portable input is reachable, unlike the one that the job left.
    let is_moving =
        |attempt: &&Attempt| attempt.request_options.is_some_and(|options| options.portable_input);
    let destination = job.attempts.last().filter(is_moving).map(|attempt| attempt.deployment.clone());
    let origin = destination.or_else(|| submission.response.as_ref()?.origin.clone());
    Ok(CallRequest {
        // Each segment queues anew, so that a large job does not block the jobs that arrive while it runs.
        created_at: last_segment.and_then(|(attempt, _)| attempt.ended).unwrap_or(job.id.get_created_at()),
        class: submission.class,
        model: submission.model.clone(),
        metadata: RequestMetadata { prompt_tokens, is_background, ..submission.metadata },
        origin,
        is_split: last_segment.is_some(),
        needs_full_limit: count_attempts(job, |attempt| attempt.outcome == Outcome::Truncated) > 0,
        candidates,
    })
}

/// Halves a route's segment size after a call that was too large, and raises it by a quarter after a success.
fn adjust_segment_limit(max_tokens: Option<u64>, attempt: &Attempt) -> Option<u64> {
    match (attempt.outcome, attempt.segment) {
        (Outcome::TooLarge, Some(segment)) => Some(segment.tokens / 2),
        (Outcome::Succeeded, _) => max_tokens.map(|tokens| tokens.saturating_add(tokens / 4 + 1)),
        _ => max_tokens,
    }
}

/// Whether the request and the billed call limit allow a hedge. `job` is the record from before its running call.
pub fn can_hedge(job: &Job, max_attempts: u32) -> bool {
    !job.submission.metadata.has_side_effects
        && count_billed_attempts(job) + 1 < max_attempts * BILLED_CALL_FACTOR
}

fn check_attempt_limits(job: &Job, max_attempts: u32) -> Option<JobError> {
    let crash_count = count_attempts(job, Attempt::is_crash);
    let timeout_count = count_attempts(job, |attempt| {
        attempt.outcome == Outcome::TimedOut && attempt.failure_source == Some(FailureSource::Job)
    });
    let billed_count = count_billed_attempts(job);
    let adjustment_count = count_attempts(job, |attempt| attempt.outcome == Outcome::Adjusted);

    let (code, message) = if job.submission.metadata.has_side_effects && job.get_billed_call_count() > 0 {
        let cause = job.error.as_ref().map_or("its worker stopped", |error| &error.message);
        let fix_hint = "check the effects of its tools before you send it again";
        (
            Code::SideEffectsUncertain,
            format!("a call that may have run is not repeated ({cause}): {fix_hint}"),
        )
    } else if count_remaining_crashes(job, max_attempts) == Some(0) {
        (
            Code::WorkerCrashed,
            format!("a worker crashed {crash_count} times while it ran this job: check the app's log"),
        )
    } else if timeout_count >= MAX_JOB_TIMEOUTS.min(max_attempts) {
        let fix_hint =
            "raise OUTLAST__ATTEMPT_TIMEOUT, with functionTimeout in host.json, or request less output";
        (Code::AttemptTimeout, format!("the call timed out on a healthy deployment: {fix_hint}"))
    } else if adjustment_count >= MAX_REQUEST_ADJUSTMENTS {
        return job.error.clone();
    } else if count_job_failures(job) >= max_attempts
        || count_unconfirmed_failures(job) >= max_attempts * UNCONFIRMED_FAILURE_FACTOR
        || billed_count >= max_attempts * BILLED_CALL_FACTOR
    {
        let call_count = job.get_call_count();
        let last_error = job.error.as_ref().map_or("", |error| &error.message);
        let fix_hint = "resend the request, change the prompt, or raise OUTLAST__MAX_ATTEMPTS";
        (Code::AttemptsExhausted, format!("{call_count} calls failed, the last at {last_error}: {fix_hint}"))
    } else {
        return None;
    };
    Some(JobError { code, message, detail: job.error.as_ref().and_then(|error| error.detail.clone()) })
}
