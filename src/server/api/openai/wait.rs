//! Holds an SDK's request open until its job ends, and redirects it whenever `OUTLAST__HTTP_WAIT` elapses.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Redirect, Response};
use tokio::sync::OwnedSemaphorePermit;
use utoipa::IntoResponses;

use super::client_lease::{ClientLeaseGuard, LEASE_GRACE_PERIOD};
use super::error::{SdkError, SdkErrorResponse};
use super::relay::{CompletionEvents, EventEncoder, Relay};
use super::responses::ResponseEvents;
use crate::job::{Attempt, Code, Job, PriorityClass};
use crate::protocol::ApiKind;
use crate::runtime::{Time, to_millis};
use crate::server::api::access::list_presented_keys;
use crate::server::api::openapi::{ChatCompletion, JobPath, TokenQuery};
use crate::server::api::request_url::get_header;
use crate::server::api::status::{
    AuthorizedJob, FALLBACK_MODEL_HEADER, build_completion_response, build_degraded_header,
    build_upstream_headers,
};
use crate::server::api::submission::PendingJob;
use crate::server::api::{Api, ApiError};
use crate::storage::{Cursor, DedupMode, JobWatcher, ReadError, StreamEvent, StreamReader, VersionedJob};

/// Must be shorter than `LEASE_GRACE_PERIOD`.
const WAITING_SLOT_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum delay of a stream's first chunk, to read the upstream headers from the job record.
const RECORD_REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(IntoResponses)]
#[expect(dead_code, reason = "only used in the OpenAPI document")]
pub(super) enum NonSuccessResponse {
    /// The job is unfinished. Follow the redirect to continue waiting.
    #[response(status = 303, headers(("location" = String)))]
    Redirect,
    #[response(status = "default")]
    Rejected(#[ref_response] SdkErrorResponse),
}

/// `model` comes from the URL path.
pub(super) async fn submit_and_wait(
    api: Arc<Api>,
    request_parts: Parts,
    body: Body,
    api_kind: ApiKind,
    model: Option<&str>,
) -> Result<Response, SdkError> {
    let start_time = api.context.now();
    let client = api.authenticate_client(&request_parts)?;
    let pending_job = api.validate_submission(&request_parts, body, client, api_kind, model).await?;
    run_foreground_job(api, request_parts, pending_job, start_time).await
}

/// Creates the job, or rejoins that of an earlier try, and waits for it.
pub(super) async fn run_foreground_job(
    api: Arc<Api>,
    request_parts: Parts,
    mut pending_job: PendingJob,
    start_time: Time,
) -> Result<Response, SdkError> {
    let slot = acquire_waiting_slot(&api, &pending_job.job)?;
    let retry_header = get_header(&request_parts.headers, "x-stainless-retry-count");
    let retry_count = retry_header.and_then(|count| count.parse().ok()).unwrap_or(0);
    let mut lease_guard = ClientLeaseGuard::new(api.clone(), slot, &pending_job.job, retry_count, start_time);
    let watcher = match rejoin_job(&api, &request_parts, &pending_job, &mut lease_guard).await? {
        Some(watcher) => watcher,
        None => {
            let PendingJob { job, dedup_mode, .. } = &mut pending_job;
            if job.submission.class == PriorityClass::Interactive {
                Arc::make_mut(&mut job.submission).start_within_ms =
                    Some(to_millis(api.settings.timeouts.start_within));
            }
            if matches!(dedup_mode, DedupMode::Never) {
                *dedup_mode = DedupMode::ByContent;
            }
            job.client_lease = Some(lease_guard.lease);
            lease_guard.bind_job(job.id);
            let mut watcher = api.create_job(pending_job).await?;
            // The idempotency key may have matched an existing job.
            lease_guard.try_acquire(&mut watcher.record, |_, _| true).await?;
            watcher
        }
    };
    wait_and_respond(api, &request_parts, watcher, lease_guard, start_time).await
}

pub(super) fn acquire_waiting_slot(api: &Api, job: &Job) -> Result<OwnedSemaphorePermit, ApiError> {
    let message =
        "this instance has too many waiting requests: retry, or raise OUTLAST__MAX_WAITING_REQUESTS";
    api.try_acquire_waiting_slot(job).ok_or_else(|| ApiError::new(Code::Overloaded, message))
}

/// Finds the job of a request that the SDK retried after its own timeout. A request with an idempotency key
/// is deduplicated by that key instead.
async fn rejoin_job(
    api: &Api,
    request_parts: &Parts,
    pending_job: &PendingJob,
    lease_guard: &mut ClientLeaseGuard,
) -> Result<Option<JobWatcher>, ApiError> {
    let retry_count = lease_guard.lease.retries;
    // A forwarding host does not report client disconnects.
    let disconnect_margin =
        if api.is_response_buffered(&request_parts.headers) { LEASE_GRACE_PERIOD } else { Duration::ZERO };
    let can_rejoin = |job: &Job, now| !job.erased && job.can_reattach(retry_count, disconnect_margin, now);
    if retry_count > 0
        && matches!(pending_job.dedup_mode, DedupMode::Never)
        && let Some(id) = api.repository.find_by_fingerprint(&pending_job.job.submission.fingerprint).await?
        && let Some(mut watcher) = ReadError::ignore_corrupt(api.repository.watch_job(id).await)?
        && lease_guard.try_acquire(&mut watcher.record, can_rejoin).await?
    {
        return Ok(Some(watcher));
    }
    Ok(None)
}

/// Continue waiting for a model response
///
/// Requires only the token, because SDKs drop their API key on a cross-origin redirect.
#[utoipa::path(
    get,
    path = "/openai/v1/jobs/{id}",
    tag = "openai",
    params(JobPath, TokenQuery),
    responses(
        (status = 200, description = "The completion, or its chunks with `stream: true`",
            content((ChatCompletion = "application/json"), (String = "text/event-stream"))),
        NonSuccessResponse,
    )
)]
pub(super) async fn await_completion(
    State(api): State<Arc<Api>>,
    mut request_parts: Parts,
) -> Result<Response, SdkError> {
    let (start_time, response_deadline) = (api.context.now(), api.get_response_deadline());
    let has_key = list_presented_keys(&request_parts).next().is_some();
    let client_name = if has_key || api.settings.clients.is_empty() {
        api.authenticate_client(&request_parts)?.client_name
    } else {
        None
    };
    let AuthorizedJob(mut watcher) = match AuthorizedJob::from_request_parts(&mut request_parts, &api).await {
        // The response has been billed, so the SDK must poll again instead of resubmitting the request.
        Err(ApiError { error }) if error.code == Code::Overloaded => {
            let same_url = format!("?{}", request_parts.uri.query().unwrap_or_default());
            return Ok(Redirect::to(&same_url).into_response());
        }
        authorization_result => authorization_result?,
    };
    let job = watcher.get_job();
    if client_name.is_some() && client_name != job.submission.client {
        return Err(ApiError::for_missing_job().into());
    }
    // A complete response needs no waiting slot.
    if job.status.is_terminal() && !job.submission.metadata.stream {
        return Ok(build_final_response(job, build_completion_response(&watcher.record)));
    }
    let slot_deadline = response_deadline.min(start_time + WAITING_SLOT_TIMEOUT);
    let slot_future = api.waiting_slots.clone().acquire_owned();
    let Some(Ok(slot)) = api.context.run_until_shutdown(slot_deadline, slot_future).await else {
        // On a storage error the next redirect renews the lease.
        let renew_lease = |job: &mut Job, now| job.renew_client_lease(now + LEASE_GRACE_PERIOD);
        let renewal = api.repository.update_job(&mut watcher.record, renew_lease);
        api.context.run_with_deadline(response_deadline, renewal).await;
        return Ok(redirect_to_job(&api, &request_parts, watcher.get_job()));
    };
    let retry_count = job.client_lease.map_or(0, |lease| lease.retries);
    let mut lease_guard = ClientLeaseGuard::new(api.clone(), slot, job, retry_count, start_time);
    lease_guard.try_acquire(&mut watcher.record, |_, _| true).await?;
    wait_and_respond(api, &request_parts, watcher, lease_guard, start_time).await
}

/// Sends nothing before the first chunk, so that the response can still be an error status or a redirect.
async fn wait_and_respond(
    api: Arc<Api>,
    request_parts: &Parts,
    mut watcher: JobWatcher,
    mut lease_guard: ClientLeaseGuard,
    start_time: Time,
) -> Result<Response, SdkError> {
    let (is_streaming, response_deadline) =
        (watcher.get_job().submission.metadata.stream, start_time + api.settings.timeouts.http_wait);
    if !is_streaming || api.is_response_buffered(&request_parts.headers) {
        watcher.wait_for_completion(response_deadline).await;
        if !watcher.get_job().status.is_terminal() {
            lease_guard.release(&mut watcher.record).await;
            return Ok(redirect_to_job(&api, request_parts, watcher.get_job()));
        }
        if !is_streaming {
            lease_guard.disarm();
            return Ok(build_final_response(watcher.get_job(), build_completion_response(&watcher.record)));
        }
    }
    let mut reader = StreamReader::new(watcher, Cursor::default());
    let first_event = reader.read_event_until(response_deadline).await;
    let job = reader.watcher.get_job().clone();
    let Some(StreamEvent::Chunks(first_chunks)) = first_event else {
        if !job.status.is_terminal() {
            lease_guard.release(&mut reader.watcher.record).await;
            return Ok(redirect_to_job(&api, request_parts, &job));
        }
        lease_guard.disarm();
        return Ok(build_final_response(&job, Err(ApiError::from_job(&job))));
    };
    let attempt = read_streaming_attempt(&api, reader.watcher.record.clone()).await;
    let encoder: Box<dyn EventEncoder> = match job.submission.response {
        Some(_) => Box::new(ResponseEvents::new(None)),
        None => Box::new(CompletionEvents),
    };
    let relay = Relay { api: api.clone(), reader, encoder, lease_guard, start_time };
    let events = relay.into_events(first_chunks, &request_parts.headers);
    let degraded_header = build_degraded_header(&job)
        .or(is_on_fallback(&api, &job, attempt.as_ref()).then_some([FALLBACK_MODEL_HEADER]));
    let upstream_headers = build_upstream_headers(attempt.as_ref());
    Ok(add_request_id(&job, (degraded_header, upstream_headers, api.build_sse_response(events))))
}

fn build_final_response(job: &Job, result: Result<Response, ApiError>) -> Response {
    let result =
        result.map(|response| add_request_id(job, response)).map_err(|error| SdkError::from_job(job, error));
    (build_upstream_headers(job.get_final_attempt()), result).into_response()
}

/// The attempt that produced the chunks just read. `record` may predate that attempt's response.
async fn read_streaming_attempt(api: &Api, mut record: VersionedJob) -> Option<Attempt> {
    if record.job.status.is_terminal() {
        return record.job.get_final_attempt().cloned();
    }
    let primary_attempt_number = record.job.get_primary_attempt_number()?;
    if record.job.get_streaming_attempt(primary_attempt_number)?.first_token.is_none() {
        // On a storage error the stream starts without the upstream headers.
        let _ = tokio::time::timeout(RECORD_REFRESH_TIMEOUT, api.repository.refresh_job(&mut record)).await;
    }
    record.job.get_streaming_attempt(primary_attempt_number).cloned()
}

/// A stream's headers are sent before the job completes and sets `degraded`.
fn is_on_fallback(api: &Api, job: &Job, attempt: Option<&Attempt>) -> bool {
    let routes = api.catalog.list_routes(&job.submission.model, job.submission.api);
    attempt.is_some_and(|attempt| {
        routes.iter().any(|route| route.is_fallback && *route.key == attempt.deployment)
    })
}

fn redirect_to_job(api: &Api, request_parts: &Parts, job: &Job) -> Response {
    // The listener has closed, so following a redirect may fail. The SDK's retry rejoins the job.
    if api.context.get_shutdown().is_requested() {
        return add_request_id(job, SdkError::from(ApiError::for_shutdown()));
    }
    let base_url = api.get_base_url(&request_parts.headers);
    let url = format!("{base_url}/openai/v1/jobs/{}?token={}", job.id, job.submission.token);
    // The Node SDK's `AzureOpenAI` client ignores redirects. These headers make it retry and rejoin the job.
    let retry_headers = [("x-should-retry", "true"), ("retry-after-ms", "1")];
    add_request_id(job, (retry_headers, Redirect::to(&url)))
}

/// SDKs expose `x-request-id` as the request id.
pub(super) fn add_request_id(job: &Job, response: impl IntoResponse) -> Response {
    ([("x-request-id", job.id.to_string())], response).into_response()
}
