//! One run of a job: acquires the lease, makes the model call, and stores the outcome.

use std::convert::Infallible;

use futures::FutureExt;
use serde_json::value::RawValue;
use tokio::sync::SetOnce;

use super::admission::Admission;
use super::call_outcome::RunOutcome;
use super::hedged_call::HedgedCall;
use super::job_handle::{JobHandle, TimeBudget};
use super::lease::LeaseRenewer;
use super::memory::MemoryReservation;
use super::stream_buffer::StreamBuffer;
use super::upstream_call::{RunContext, get_request_bytes};
use super::{Worker, background_cleanup, segments, turns};
use crate::job::{Code, JobError, Outcome};
use crate::policy::CallRequest;
use crate::storage::{StoreError, StreamWriter};

pub(super) async fn run_attempt(
    worker: &Worker,
    handle: &mut JobHandle<'_>,
    call_request: &CallRequest,
    Admission { permit, wait_record }: Admission,
) -> Result<(), StoreError> {
    let Worker { repository, context, memory, .. } = worker;
    let (job_snapshot, TimeBudget { start_deadline, .. }) = (handle.get_job().clone(), handle.budget);
    // Two copies: the stored request and the outgoing body.
    let reserve_future = memory.reserve(call_request.class, 2 * get_request_bytes(&job_snapshot));
    let Some(memory) = context.run_until_shutdown(start_deadline, reserve_future).await else {
        return Ok(());
    };
    let request_blob =
        repository.retry_until(start_deadline, || repository.read_request_blob(&job_snapshot)).await?;
    let Some(request) = job_snapshot.select_request(request_blob.as_deref()) else {
        let error =
            JobError::new(Code::RequestLost, "the job's request is missing from storage: resubmit it");
        return handle.update_job(|job, now| job.fail(error.clone(), now)).await.map(drop);
    };

    let (segment, segment_request) =
        segments::select_segment(&job_snapshot, request, permit.reservation.metadata.prompt_tokens);
    let request = segment_request.as_deref().unwrap_or(request);
    let metadata = call_request.metadata;
    let stream_buffer = metadata.stream.then(|| StreamBuffer::new(metadata.stream_usage));
    let stream_buffer = stream_buffer.as_ref();
    let run =
        RunContext { worker, job: &job_snapshot, call_request, segment, stream_buffer, memory: &memory };
    let hedged_call = &HedgedCall::new(run, permit);
    let (lease_holder, attempts) = (repository.create_lease_holder(), hedged_call.list_attempts());
    handle
        .update_job(|job, now| {
            if let Some((waiting, waiting_since)) = wait_record {
                job.record_wait(waiting, waiting_since, now);
            }
            now < job.get_timeout_at().min(start_deadline)
                && job.claim(lease_holder, job_snapshot.runs, &attempts[0], now)
        })
        .await?;
    if !handle.get_job().is_leased_by(lease_holder) {
        return Ok(());
    }
    if hedged_call.is_revoked() {
        return handle.commit_job(|job, now| job.revoke_claim(lease_holder, now)).await.map(drop);
    }

    let headers_recorded = SetOnce::new_with(handle.get_job().client_lease.is_none().then_some(()));
    let renewer = LeaseRenewer { context, lease_holder, hedged_call, stream_buffer, headers_recorded };
    let mut outcome = execute_call(handle, &renewer, request, &memory).await;
    if metadata.is_stored
        && let Some(RunOutcome::Succeeded(output)) = &mut outcome
        && let Some(attempt) =
            hedged_call.list_attempts().iter().find(|attempt| attempt.outcome == Outcome::Succeeded)
    {
        let store_future =
            turns::store_turn(worker, (&job_snapshot, handle.budget), request, attempt, output);
        // The write continues if the lease is lost, so that `save_outcome` can erase all of it.
        let renewal_future = renewer.run_renewal_loop(handle).then(|()| std::future::pending::<Infallible>());
        tokio::select! {
            biased;
            result = store_future => result?,
            never = renewal_future => match never {},
        }
    }
    drop(segment_request);
    drop(request_blob);
    let background_call = hedged_call.get_background_call().get();
    match outcome {
        Some(outcome) => save_outcome(handle, &renewer, outcome).await?,
        None if !handle.get_job().is_leased_by(lease_holder) => hedged_call.abort(Outcome::Canceled),
        None if background_call.is_some() => save_outcome(handle, &renewer, RunOutcome::Detached).await?,
        None => {
            hedged_call.abort(Outcome::Interrupted);
            save_outcome(handle, &renewer, RunOutcome::Retry(None)).await?;
        }
    }
    // The job ended, or passed to another worker, before the call's id could be stored.
    let stored_id = handle.get_job().background_call.as_ref().map(|call| &call.upstream_id);
    match background_call.filter(|call| Some(&call.upstream_id) != stored_id) {
        Some(call) => background_cleanup::clean_up_call(worker, handle, call.clone()).await,
        None => Ok(()),
    }
}

/// Makes the call while renewing the lease and publishing the stream. `None` if the call was dropped.
async fn execute_call(
    handle: &mut JobHandle<'_>,
    renewer: &LeaseRenewer<'_>,
    request: &RawValue,
    memory: &MemoryReservation<'_>,
) -> Option<RunOutcome> {
    let (context, budget) = (renewer.context, handle.budget);
    let mut writer = StreamWriter::new(handle.repository, handle.get_job());
    let publish_future = async {
        renewer.headers_recorded.wait().await;
        match renewer.stream_buffer {
            Some(stream_buffer) => stream_buffer.run_publish_loop(&mut writer).await,
            None => std::future::pending().await,
        }
    };
    // A wait for memory extends a call's timeout, but not beyond `call_deadline`.
    let extension_timeout = async {
        context.sleep_until(budget.call_deadline).await;
        if !memory.has_waited_to_grow() {
            std::future::pending::<()>().await;
        }
    };
    let (mut outcome, is_streamed) = tokio::select! {
        biased;
        call_result = renewer.hedged_call.run(request, budget.call_deadline) => call_result,
        () = extension_timeout => return None,
        () = renewer.run_renewal_loop(handle) => return None,
        () = context.get_shutdown().wait_until_expired() => return None,
        never = publish_future => match never {},
    };

    if let (RunOutcome::Succeeded(output), Some(stream_buffer), true) =
        (&mut outcome, renewer.stream_buffer, is_streamed)
    {
        // Readers of an incomplete stream log must restart, which an SDK cannot do. Saving the result has
        // priority, so the flush gets half of the remaining time.
        let now = context.now();
        let lease_expiry = handle.get_job().lease.map_or(now, |lease| lease.until);
        let timeout = lease_expiry.min(budget.invocation_deadline).duration_since(now) / 2;
        let flush_future = async {
            if !renewer.headers_recorded.initialized() {
                renewer.record_headers(handle).await;
            }
            stream_buffer.flush(&mut writer).await
        };
        output.streamed_bytes = context.run_with_deadline(now + timeout, flush_future).await;
    }
    Some(outcome)
}

async fn save_outcome(
    handle: &mut JobHandle<'_>,
    renewer: &LeaseRenewer<'_>,
    outcome: RunOutcome,
) -> Result<(), StoreError> {
    let attempts = renewer.hedged_call.list_attempts();
    if let RunOutcome::SegmentSucceeded(response) = &outcome {
        segments::store_response(handle, attempts[0].number, response).await?;
    }
    let commit_future = handle.commit_job(|job, now| {
        let is_released = job.release_lease(renewer.lease_holder, &attempts, now);
        job.background_call = renewer.hedged_call.get_background_call().get().cloned();
        is_released && outcome.clone().apply_to(job, now)
    });
    commit_future.await?;
    match &outcome {
        RunOutcome::Succeeded(output) => turns::discard_unused_turn(handle, output).await,
        _ => Ok(()),
    }
}
