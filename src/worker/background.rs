//! Follows a call in the service's background mode by polling, from whichever invocation has the job's message.
//!
//! A poll is idempotent, so it needs no lease, and a killed worker loses nothing.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use super::call_outcome::{RunOutcome, build_output, report_attempt};
use super::job_handle::JobHandle;
use super::upstream_call::{build_call_params, get_request_bytes};
use super::{Worker, turns};
use crate::job::{Attempt, BackgroundCall, Job, Outcome, WaitReason, Waiting};
use crate::policy::retry::{self, FailedCall};
use crate::policy::{FailureAttribution, Route, background};
use crate::protocol::responses::ENCRYPTED_REASONING;
use crate::protocol::{CallError, ErrorKind, ModelResponse, ResponseStatus};
use crate::storage::StoreError;
use crate::upstream::{CallParams, Operation, UpstreamResponse};

/// The poll interval is a tenth of the call's age, within these bounds.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);
/// A longer interval is spent in the queue, which frees the worker's slot.
const MAX_INLINE_INTERVAL: Duration = Duration::from_secs(2);
/// How long after a poll is due a duplicate message waits for the scheduled message to make that poll.
const DUPLICATE_GRACE_PERIOD: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// A call is abandoned after this long in the service's queue, or after polls have failed for this long.
const MAX_QUEUED_TIME: Duration = Duration::from_mins(5);
const MAX_UNREACHABLE_TIME: Duration = Duration::from_mins(5);
/// Allows for a rollout of incorrect settings to be reverted.
const MAX_ROUTE_MISSING_TIME: Duration = Duration::from_hours(1);
/// A new response may not be readable at once.
const NOT_FOUND_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// A 429 that is reported later than this may follow billed work.
const MAX_ADMISSION_TIME: Duration = Duration::from_mins(1);

enum PollResult {
    Response(ModelResponse),
    /// The service reports that the call has failed.
    Failed(CallError),
    /// The poll returned no call status. The call is abandoned if polls keep failing for `timeout`.
    Unreachable {
        timeout: Duration,
    },
}

/// Polls the job's background call once. Breaks if a queue message exists for the next poll.
pub(super) async fn poll_call(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
    mut call: BackgroundCall,
    attempt: Attempt,
) -> Result<ControlFlow<()>, StoreError> {
    let (context, job) = (&worker.context, handle.get_job());
    let due_at = job.due;
    if context.now() < due_at && is_waiting_for_poll(job) {
        return wait_for_scheduled_poll(worker, handle).await;
    }
    // An instance without the route in its settings skips the poll.
    let (route, mut poll_result) =
        (find_route(worker, job, &call), PollResult::Unreachable { timeout: MAX_ROUTE_MISSING_TIME });
    if let Some(route) = &route {
        poll_result = send_poll(worker, job, route, &mut call).await;
    }
    let now = context.now();
    let age = now.duration_since(attempt.started);
    call.failing_since =
        matches!(poll_result, PollResult::Unreachable { .. }).then(|| call.failing_since.unwrap_or(now));
    let failing_time = now.duration_since(call.failing_since.unwrap_or(now));
    let failure = match (poll_result, route) {
        (PollResult::Response(response), Some(route)) if response.status == ResponseStatus::Finished => {
            return complete_job(worker, handle, &route, (call, attempt), response).await.map(Continue);
        }
        (PollResult::Response(response), _)
            if response.status == ResponseStatus::Queued && age >= MAX_QUEUED_TIME =>
        {
            let summary = format!("the background call was still queued after {MAX_QUEUED_TIME:?}");
            Some((CallError::new(ErrorKind::Capacity, summary), false))
        }
        (PollResult::Failed(error), _) => {
            Some((error, attempt.first_token.is_some() || age >= MAX_ADMISSION_TIME))
        }
        (PollResult::Unreachable { timeout }, _) if failing_time >= timeout => {
            let summary =
                format!("polls of the background call have failed for {} s", failing_time.as_secs());
            Some((CallError::new(ErrorKind::Disconnected, summary), true))
        }
        _ => None,
    };
    if let Some((error, may_have_run)) = failure {
        return fail_call(worker, handle, (&call, attempt), &error, may_have_run).await.map(Continue);
    }

    let interval = (age / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
    let poll_at = (now + interval).min(job.get_timeout_at());
    let is_inline = interval <= MAX_INLINE_INTERVAL
        && poll_at < handle.budget.start_deadline
        && !context.get_shutdown().is_requested();
    let is_superseded = |job: &Job| is_waiting_for_poll(job) && job.due != due_at && job.due != poll_at;
    let record_poll = |job: &mut Job, _| {
        if is_superseded(job) {
            return false;
        }
        let Some(stored_call) =
            job.background_call.as_mut().filter(|stored| stored.upstream_id == call.upstream_id)
        else {
            return false;
        };
        stored_call.clone_from(&call);
        job.record_wait(Waiting { reason: WaitReason::Background, until: poll_at }, now, poll_at)
    };
    let is_current = handle.update_job(record_poll).await?;
    if !is_current && is_superseded(handle.get_job()) {
        return Ok(Break(()));
    }
    if is_current && !is_inline {
        return handle.requeue_job(poll_at).await.map(Break);
    }
    if is_current {
        context.sleep_until(poll_at).await;
    }
    Ok(Continue(()))
}

/// Repeats a rejected poll without encrypted reasoning, which `call` records, and then without `include`.
async fn send_poll(worker: &Worker, job: &Job, route: &Route, call: &mut BackgroundCall) -> PollResult {
    let mut client_values = job.submission.response.as_ref().map_or(&[][..], |context| &context.include);
    loop {
        let mut include: Vec<_> =
            client_values.iter().map(String::as_str).filter(|name| *name != ENCRYPTED_REASONING).collect();
        include.extend((!call.request_options.no_added_include).then_some(ENCRYPTED_REASONING));
        let operation = Operation::Retrieve { id: &call.upstream_id, include: &include };
        let UpstreamResponse { metadata, result, .. } =
            send_request(worker, job, route, call, operation).await;
        match (metadata.http_status, result) {
            (_, Ok(response)) => return PollResult::Response(response),
            (Some(200..300), Err(error)) if error.detail.is_some() || error.kind == ErrorKind::Runaway => {
                return PollResult::Failed(error);
            }
            (Some(400), _) if !call.request_options.no_added_include => {
                call.request_options.no_added_include = true
            }
            (Some(400), _) if !include.is_empty() => client_values = &[],
            (Some(404), _) => return PollResult::Unreachable { timeout: NOT_FOUND_GRACE_PERIOD },
            _ => return PollResult::Unreachable { timeout: MAX_UNREACHABLE_TIME },
        }
    }
}

fn is_waiting_for_poll(job: &Job) -> bool {
    job.get_background_attempt().is_some()
        && job.waiting.is_some_and(|waiting| waiting.reason == WaitReason::Background)
}

/// Handles a message that arrives before the next poll is due, and drops it if another delivery makes that poll.
///
/// If every delivery polled and requeued, duplicates would multiply for the duration of the call. The message
/// cannot be dropped at once: after a crash or with clock skew, it may be the job's only message.
async fn wait_for_scheduled_poll(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
) -> Result<ControlFlow<()>, StoreError> {
    let (context, due_at) = (&worker.context, handle.get_job().due);
    let sleep_future = context.sleep_until(due_at + DUPLICATE_GRACE_PERIOD);
    if context.run_until_shutdown(handle.budget.call_deadline, sleep_future).await.is_none() {
        return handle.requeue_job(due_at).await.map(Break);
    }
    // If the read fails, the conditional write after the poll detects the other delivery.
    let _ = handle.repository.refresh_job(&mut handle.record).await;
    let job = handle.get_job();
    Ok(if is_waiting_for_poll(job) && job.due != due_at { Break(()) } else { Continue(()) })
}

async fn complete_job(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
    route: &Arc<Route>,
    (call, mut attempt): (BackgroundCall, Attempt),
    response: ModelResponse,
) -> Result<(), StoreError> {
    let job = handle.get_job().clone();
    (attempt.outcome, attempt.ended) = (Outcome::Succeeded, Some(worker.context.now()));
    (attempt.usage, attempt.usage_estimated) = (response.usage.or(attempt.usage), response.usage.is_none());
    worker
        .dispatcher
        .update_state(|scheduler, now, _| scheduler.on_background_result(route, true, attempt.started, now));
    let _memory = worker
        .memory
        .reserve(job.submission.class, 2 * (get_request_bytes(&job) + response.body.get().len()))
        .await;
    let mut output = build_output(&job, route, &attempt, call.request_options, response);
    let blob = handle.retry_storage(|| handle.repository.read_request_blob(&job)).await?;
    // The request is missing only if the job has ended meanwhile, or storage has lost it.
    if let Some(request) = job.select_request(blob.as_deref()) {
        turns::store_turn(worker, (&job, handle.budget), request, &attempt, &mut output).await?;
    }
    if handle
        .commit_job(|job, now| job.end_background_attempt(&attempt) && job.succeed(output.clone(), now))
        .await?
    {
        report_attempt(worker, &job, route, &attempt, Some(&output.result), None);
    }
    turns::discard_unused_turn(handle, &output).await
}

async fn fail_call(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
    (call, mut attempt): (&BackgroundCall, Attempt),
    error: &CallError,
    may_have_run: bool,
) -> Result<(), StoreError> {
    let (job, now) = (handle.get_job().clone(), worker.context.now());
    (attempt.ended, attempt.code) = (Some(now), error.code.clone());
    let Some(route) = find_route(worker, &job, call) else {
        attempt.outcome = Outcome::Disconnected;
        return handle.commit_job(|job, _| job.end_background_attempt(&attempt)).await.map(drop);
    };
    let (metadata, attribution) = (job.submission.metadata, background::attribute_failure(error, now));
    if matches!(attribution, FailureAttribution::Throttled { .. }) {
        worker.dispatcher.update_state(|scheduler, now, _| {
            scheduler.on_background_result(&route, false, attempt.started, now)
        });
        if !(may_have_run || metadata.has_side_effects) {
            (attempt.usage, attempt.usage_estimated) = (None, false);
        }
    }
    let failed_call = FailedCall {
        route: &route,
        output_limit: attempt.output_limit,
        request_options: call.request_options,
        prompt_tokens: metadata.prompt_tokens,
    };
    let decision = retry::decide_retry(
        &job,
        failed_call,
        error,
        (attribution, None),
        now,
        &mut *worker.context.lock_rng(),
    );
    let outcome = RunOutcome::from_decision(decision, &route, &mut attempt, error);
    if handle
        .commit_job(|job, now| job.end_background_attempt(&attempt) && outcome.clone().apply_to(job, now))
        .await?
    {
        report_attempt(worker, &job, &route, &attempt, None, Some(&error.summary));
    }
    Ok(())
}

pub(super) fn find_route(worker: &Worker, job: &Job, call: &BackgroundCall) -> Option<Arc<Route>> {
    let attempt = job.attempts.iter().rfind(|attempt| attempt.number == call.attempt_number)?;
    let routes = worker.catalog.list_routes(&job.submission.model, job.submission.api);
    routes.into_iter().find(|route| *route.key == attempt.deployment)
}

pub(super) async fn send_request(
    worker: &Worker,
    job: &Job,
    route: &Route,
    call: &BackgroundCall,
    operation: Operation<'_>,
) -> UpstreamResponse {
    let mut params = build_call_params(&worker.settings, job, route, operation, call.request_options);
    params.options.is_background = true;
    worker.upstream.call(CallParams { total_timeout: REQUEST_TIMEOUT, ..params }, &()).await
}
