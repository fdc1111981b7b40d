//! Waits for a call permit: in memory if the wait is short, and in the storage queue if it is long.

use std::time::Duration;

use super::Worker;
use super::dispatcher::CallPermit;
use super::job_handle::JobHandle;
use crate::job::{JobError, Status, WaitReason, Waiting};
use crate::policy::{CallRequest, retry};
use crate::runtime::Time;
use crate::storage::StoreError;

const FIRST_POLL_DELAY: Duration = Duration::from_millis(200);
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A waiting job's record is updated at this interval, so that recovery does not treat its message as lost.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

pub(super) enum AdmissionResult {
    Granted(Box<Admission>),
    Rejected(JobError),
    JobChanged,
    Deferred,
}

pub(super) struct Admission {
    pub permit: CallPermit,
    /// The wait's reason and start time. Stored with the claim, which saves a write.
    pub wait_record: Option<(Waiting, Time)>,
}

pub(super) async fn acquire_call_permit(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
    call_request: &CallRequest,
) -> Result<AdmissionResult, StoreError> {
    let Worker { settings, context, dispatcher, .. } = worker;
    let (enqueued_at, run_count) = (context.now(), handle.record.job.runs);
    // The start deadline is stored with the next write. `call_request` depends on it and must be rebuilt.
    if handle.record.job.set_start_deadline_if_unset(enqueued_at) {
        return Ok(AdmissionResult::JobChanged);
    }
    let scheduled_at =
        handle.record.job.waiting.filter(|waiting| waiting.reason.is_quota()).map(|waiting| waiting.until);
    let max_jobs_ahead = (settings.limits.max_concurrent_jobs as u64 * 3).div_ceil(4);
    let mut queue_guard = dispatcher.enqueue(call_request.clone());
    let (mut poll_at, mut waiting_since, mut wait_record) =
        (enqueued_at + FIRST_POLL_DELAY, enqueued_at, None);
    loop {
        match context.run_with_deadline(poll_at, queue_guard.wait_for_permit()).await {
            Some(Ok(permit)) => {
                return Ok(AdmissionResult::Granted(Box::new(Admission { permit, wait_record })));
            }
            Some(Err(cause)) => {
                return Ok(AdmissionResult::Rejected(retry::build_all_disabled_error(&cause)));
            }
            None => {}
        }
        let (job, now) = (handle.get_job(), context.now());
        if job.status != Status::Queued || job.runs != run_count || now >= job.get_timeout_at() {
            return Ok(AdmissionResult::JobChanged);
        }
        let poll_interval =
            (now.duration_since(enqueued_at) / 3).clamp(MIN_POLL_INTERVAL, MIN_POLL_INTERVAL * 3);
        poll_at = (now + poll_interval)
            .min(job.get_timeout_at())
            .min(handle.budget.start_deadline.max(now + FIRST_POLL_DELAY));
        let fallback_at = retry::get_fallback_time(job, settings.timeouts.fallback_after);
        let accepts_cached_response = job.submission.stale_within_ms.is_some();
        if accepts_cached_response && now < fallback_at {
            poll_at = poll_at.min(fallback_at);
        }
        let Some(estimate) =
            queue_guard.estimate_wait(scheduled_at, handle.budget.start_deadline, max_jobs_ahead)
        else {
            continue;
        };
        let waiting = estimate.waiting;
        wait_record = Some((waiting, waiting_since));

        let is_route_failing =
            matches!(waiting.reason, WaitReason::Outage | WaitReason::Capacity | WaitReason::Misconfigured);
        if (is_route_failing || now >= fallback_at) && worker.response_cache.serve_response(handle).await? {
            return Ok(AdmissionResult::JobChanged);
        }

        // A deferred job must be redelivered when its next fallback becomes available.
        let fallback_candidates =
            call_request.candidates.iter().filter(|candidate| candidate.route.is_fallback);
        let fallback_times = fallback_candidates
            .map(|candidate| candidate.not_before)
            .chain(accepts_cached_response.then_some(fallback_at));
        let next_fallback_at = fallback_times.filter(|&time| time > now).min().unwrap_or(Time::NEVER);
        let has_near_deadline = handle.record.job.get_start_deadline() < handle.budget.start_deadline;
        if !estimate.should_wait_in_memory && !has_near_deadline {
            drop(queue_guard);
            let deferral = dispatcher.defer(call_request, estimate, scheduled_at);
            handle.defer_job(deferral.waiting, waiting_since, deferral.due_at.min(next_fallback_at)).await?;
            return Ok(AdmissionResult::Deferred);
        }

        let job = handle.get_job();
        let has_new_reason = job.waiting.is_none_or(|recorded_wait| recorded_wait.reason != waiting.reason);
        if now >= job.due + HEARTBEAT_INTERVAL || (has_new_reason && now >= enqueued_at + MIN_POLL_INTERVAL) {
            handle.update_job(|job, now| job.record_wait(waiting, waiting_since, now)).await?;
            waiting_since = now;
        }
    }
}
