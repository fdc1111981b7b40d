//! Runs a request that exceeds a deployment's quota as several calls, and merges their stored responses.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::value::RawValue;

use super::Worker;
use super::job_handle::JobHandle;
use crate::job::{Attempt, Code, Job, JobError, JobOutput, Outcome, Status};
use crate::protocol::{ModelResponse, Segment};
use crate::runtime::Time;
use crate::storage::{Precondition, ReadResult, StoreError, keys};

const READ_CONCURRENCY: usize = 4;

/// The segment for a call with a reservation of `max_tokens`, and its body (`None` for all of `request`).
pub(super) fn select_segment(
    job: &Job,
    request: &RawValue,
    max_tokens: u64,
) -> (Option<Segment>, Option<Box<RawValue>>) {
    let start_index = job.get_last_segment().map_or(0, |segment| segment.start_index + segment.input_count);
    let split_protocol = job.submission.api.get_protocol().get_splitting();
    let selection = split_protocol
        .and_then(|split_protocol| split_protocol.select_segment(request, start_index, max_tokens).ok());
    selection.map_or((None, None), |(segment, body)| (Some(segment), body))
}

/// Rejects a response that cannot be merged with the earlier segments', and excludes its deployment.
pub(super) fn check_response(
    job: &Job,
    attempt: &mut Attempt,
    response: &ModelResponse,
) -> Result<(), JobError> {
    attempt.response_model.clone_from(&response.model);
    let expected_model =
        job.iter_completed_segments().find_map(|(attempt, _)| attempt.response_model.as_ref());
    let input_count = attempt.segment.map_or(0, |segment| segment.input_count as usize);
    let mismatch = match (expected_model, &response.model, response.item_count) {
        (Some(expected), Some(actual), _) if expected != actual => format!(
            "model {actual}, but earlier inputs went to {expected}: deployments with the same MODEL setting \
             must serve the same model and version"
        ),
        (_, _, Some(item_count)) if item_count != input_count => {
            format!("{item_count} results for {input_count} inputs")
        }
        _ => return Ok(()),
    };
    (attempt.outcome, attempt.retry_at) = (Outcome::Misconfigured, Time::NEVER);
    Err(JobError::new(
        Code::DeploymentMisconfigured,
        format!("deployment {} returned {mismatch}", attempt.deployment),
    ))
}

/// Must precede the record's update, which makes the segment count as completed.
pub(super) async fn store_response(
    handle: &JobHandle<'_>,
    attempt_number: u32,
    response: &RawValue,
) -> Result<(), StoreError> {
    let key = keys::build_segment_key(handle.get_job().id, attempt_number);
    let (store, body) =
        (handle.repository.get_store(), bytes::Bytes::copy_from_slice(response.get().as_bytes()));
    handle.retry_storage(|| store.put(&key, body.clone(), "", Precondition::Unconditional)).await.map(drop)
}

/// Completes a job whose last segment has succeeded. Idempotent, so it needs no lease.
pub(super) async fn merge_responses(worker: &Worker, handle: &mut JobHandle<'_>) -> Result<(), StoreError> {
    let (job, store) = (handle.get_job(), handle.repository.get_store());
    let memory = worker.memory.reserve(job.submission.class, 0).await;
    let segments: Vec<_> =
        job.iter_completed_segments().map(|(attempt, segment)| (attempt.number, segment)).collect();
    let read_response = async |(attempt_number, segment)| {
        let key = keys::build_segment_key(job.id, attempt_number);
        let ReadResult::Found(body, _) = handle.retry_storage(|| store.get(&key, None)).await? else {
            return Ok(None);
        };
        Ok::<_, StoreError>(Some((segment, body)))
    };
    let mut response_stream = stream::iter(segments).map(read_response).buffered(READ_CONCURRENCY).boxed();
    let mut responses = Vec::new();
    while let Some(response) = response_stream.try_next().await? {
        // Two copies: first the segments and the merged response, then that response and the encoded record.
        memory.grow(2 * response.as_ref().map_or(0, |(_, body)| body.len())).await;
        responses.push(response);
    }
    drop(response_stream);

    let split_protocol = job.submission.api.get_protocol().get_splitting();
    let responses: Option<Vec<_>> = responses.into_iter().collect();
    let result = split_protocol
        .zip(responses)
        .and_then(|(split_protocol, responses)| split_protocol.merge_responses(&responses).ok());
    let output = result.map(|result| JobOutput {
        result: result.into(),
        degraded: None,
        warnings: Vec::new(),
        streamed_bytes: None,
        turn: None,
    });
    let error = JobError::new(
        Code::RequestLost,
        "a segment's response is missing from storage: resubmit the request",
    );
    let commit_future = handle.commit_job(|job, now| match &output {
        _ if job.status != Status::Queued => false,
        Some(output) => job.succeed(output.clone(), now),
        None => job.fail(error.clone(), now),
    });
    commit_future.await.map(drop)
}
