//! Cancels and deletes a background call at the service once its attempt has ended.

use std::collections::HashMap;
use std::time::Duration;

use super::Worker;
use super::background::{find_route, send_request};
use super::job_handle::JobHandle;
use crate::job::{BackgroundCall, Job, Status};
use crate::runtime::Time;
use crate::storage::StoreError;
use crate::upstream::Operation;

/// The retry delay is half of the time since the attempt ended, within these bounds.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_hours(1);
const RETRY_PERIOD: Duration = Duration::from_hours(24);

/// Tries once, so that a failover is not delayed. After a failure, `call` moves to `Job::undeleted_calls`.
pub(super) async fn clean_up_call(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
    call: BackgroundCall,
) -> Result<(), StoreError> {
    let is_deleted = delete_call(worker, handle.get_job(), &call).await;
    let record_result = |job: &mut Job, _: Time| {
        let is_current =
            job.background_call.take_if(|stored| stored.upstream_id == call.upstream_id).is_some();
        let is_added =
            !is_deleted && !job.undeleted_calls.iter().any(|stored| stored.upstream_id == call.upstream_id);
        job.undeleted_calls.extend(is_added.then(|| call.clone()));
        is_current || is_added
    };
    if !handle.commit_job(record_result).await? {
        // If the record is missing, only this copy can change.
        handle.record.job.background_call.take_if(|stored| stored.upstream_id == call.upstream_id);
    }
    Ok(())
}

/// Retries the undeleted calls that are due. Returns when the next retry is due.
pub(super) async fn retry_deletions(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
) -> Result<Option<Time>, StoreError> {
    let (job, mut retry_times) = (handle.get_job(), HashMap::new());
    for call in job.undeleted_calls.iter().filter(|call| call.delete_at <= worker.context.now()) {
        let is_deleted = delete_call(worker, job, call).await;
        let (now, attempt) =
            (worker.context.now(), job.attempts.iter().find(|attempt| attempt.number == call.attempt_number));
        let elapsed = now.duration_since(attempt.and_then(|attempt| attempt.ended).unwrap_or_default());
        if !is_deleted && elapsed >= RETRY_PERIOD {
            tracing::warn!(job = %job.id, attempt = call.attempt_number, "background response not deleted");
        }
        let retry_at = now + (elapsed / 2).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        retry_times
            .insert(call.upstream_id.clone(), (!is_deleted && elapsed < RETRY_PERIOD).then_some(retry_at));
    }
    let get_next_time = |job: &Job| job.undeleted_calls.iter().map(|call| call.delete_at).min();
    if retry_times.is_empty() {
        return Ok(get_next_time(job));
    }
    let record_results = |job: &mut Job, _| {
        job.undeleted_calls.retain_mut(|call| match retry_times.get(&call.upstream_id) {
            Some(retry_at) => retry_at.map(|retry_at| call.delete_at = retry_at).is_some(),
            None => true,
        });
        // Otherwise `due` is the time of the next poll or webhook delivery.
        if job.status.is_terminal() && job.webhook.is_none() {
            job.due = get_next_time(job).unwrap_or(job.due);
        }
        true
    };
    // If the record is missing, there is nothing left to retry from.
    let is_current = handle.commit_job(record_results).await?;
    Ok(get_next_time(handle.get_job()).filter(|_| is_current))
}

/// Returns whether the service no longer has the response.
async fn delete_call(worker: &Worker, job: &Job, call: &BackgroundCall) -> bool {
    let Some(route) = find_route(worker, job, call) else { return false };
    let get_status =
        async |operation| send_request(worker, job, &route, call, operation).await.metadata.http_status;
    let has_finished = job.status == Status::Succeeded
        && job.get_final_attempt().is_some_and(|attempt| attempt.number == call.attempt_number);
    // The service answers 400 or 409 if the call has already ended.
    let is_stopped = has_finished
        || matches!(get_status(Operation::Cancel(&call.upstream_id)).await, Some(200..300 | 400 | 404 | 409));
    is_stopped && matches!(get_status(Operation::Delete(&call.upstream_id)).await, Some(200..300 | 404))
}
