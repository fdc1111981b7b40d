//! The Responses routes. A response is a job, and its id is derived from the job's.

mod events;
mod history;
mod input_items;

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use utoipa_axum::routes;

pub(super) use self::events::ResponseEvents;
use super::client_lease::ClientLeaseGuard;
use super::error::{SdkError, SdkErrorResponse};
use super::relay::Relay;
use super::wait::{NonSuccessResponse, acquire_waiting_slot, add_request_id, run_foreground_job};
use crate::job::{Code, Job, JobId, format_owner};
use crate::protocol::ApiKind;
use crate::runtime::{Time, to_millis};
use crate::server::api::openapi::{JobHeaders, ResponsesRequest};
use crate::server::api::request_url::get_query_parameter;
use crate::server::api::status::build_completion_response;
use crate::server::api::{Api, ApiError, ApiRouter};
use crate::storage::{Cursor, JobWatcher, ReadError, StreamReader, VersionedJob};

/// How long a response with `store: false` is kept, for a client that follows a redirect or retries.
const UNSTORED_RETENTION: Duration = Duration::from_mins(5);

pub(super) fn build_routes() -> ApiRouter {
    ApiRouter::default()
        .routes(routes!(create_response))
        .routes(routes!(compact_input))
        .routes(routes!(get_response, delete_response))
        .routes(routes!(cancel_response))
        .routes(routes!(input_items::list_input_items))
        // The paths that `AzureOpenAI` clients use.
        .route("/openai/responses", post(create_response))
        .route("/openai/responses/compact", post(compact_input))
        .route("/openai/responses/{id}", get(get_response).delete(delete_response))
        .route("/openai/responses/{id}/cancel", post(cancel_response))
        .route("/openai/responses/{id}/input_items", get(input_items::list_input_items))
}

impl Api {
    /// Resolves every response id. Another owner's response is indistinguishable from a missing one.
    async fn find_owned_job(&self, owner: &str, response_id: &str) -> Result<Option<JobWatcher>, ReadError> {
        let Some(id) = JobId::from_response_id(response_id) else { return Ok(None) };
        let is_owned = |job: &Job| job.submission.metadata.is_stored && job.submission.get_owner() == owner;
        Ok(self.repository.watch_job(id).await?.filter(|watcher| is_owned(watcher.get_job())))
    }

    async fn find_response(&self, owner: &str, response_id: &str) -> Result<Option<JobWatcher>, ReadError> {
        Ok(self.find_owned_job(owner, response_id).await?.filter(|watcher| self.is_visible(watcher)))
    }

    fn is_visible(&self, watcher: &JobWatcher) -> bool {
        !watcher.get_job().is_deleted_or_expired(self.context.now())
    }

    /// The client's job that the request's path names, even if it is deleted or expired.
    async fn get_requested_job(&self, request_parts: &Parts) -> Result<JobWatcher, ApiError> {
        let client = self.authenticate_client(request_parts)?;
        let owner = format_owner(client.client_name.as_deref(), &client.key_hash);
        let id = request_parts.uri.path().split('/').skip_while(|segment| *segment != "responses").nth(1);
        self.find_owned_job(&owner, id.unwrap_or_default()).await?.ok_or_else(build_not_found_error)
    }

    async fn get_requested_response(&self, request_parts: &Parts) -> Result<JobWatcher, ApiError> {
        let watcher = self.get_requested_job(request_parts).await?;
        self.is_visible(&watcher).then_some(watcher).ok_or_else(build_not_found_error)
    }
}

fn build_not_found_error() -> ApiError {
    ApiError::new(Code::NotFound, "response not found: it has expired, was deleted, or was not stored")
}

/// Create a response
#[utoipa::path(
    post,
    path = "/openai/v1/responses",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(JobHeaders),
    request_body = ResponsesRequest,
    responses(
        (status = 200, description = "The response, or its events with `stream`",
            content((Object = "application/json"), (String = "text/event-stream"))),
        NonSuccessResponse,
    )
)]
async fn create_response(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
    body: Body,
) -> Result<Response, SdkError> {
    submit_request(api, request_parts, body, ApiKind::Responses).await
}

/// Compact a conversation
#[utoipa::path(
    post,
    path = "/openai/v1/responses/compact",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(JobHeaders),
    request_body = ResponsesRequest,
    responses(
        (status = 200, description = "The model service's response", body = Object),
        NonSuccessResponse,
    )
)]
async fn compact_input(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
    body: Body,
) -> Result<Response, SdkError> {
    submit_request(api, request_parts, body, ApiKind::ResponsesCompact).await
}

async fn submit_request(
    api: Arc<Api>,
    request_parts: Parts,
    body: Body,
    api_kind: ApiKind,
) -> Result<Response, SdkError> {
    let (start_time, client) = (api.context.now(), api.authenticate_client(&request_parts)?);
    let mut pending_job = api.validate_submission(&request_parts, body, client, api_kind, None).await?;
    let submission = Arc::make_mut(&mut pending_job.job.submission);
    let metadata = submission.metadata;
    if let Some(context) = submission.response.as_mut().filter(|_| !metadata.is_stored) {
        (context.is_ephemeral, submission.retention_ms) =
            (true, submission.retention_ms.min(to_millis(UNSTORED_RETENTION)));
    }
    if !metadata.is_background {
        return run_foreground_job(api, request_parts, pending_job, start_time).await;
    }
    let slot = metadata.stream.then(|| acquire_waiting_slot(&api, &pending_job.job)).transpose()?;
    let watcher = api.create_job(pending_job).await?;
    Ok(match slot {
        Some(slot) => stream_response(api, &request_parts, watcher, slot, (None, start_time)),
        None => build_json_response(&watcher.record),
    })
}

/// Get a response, or resume its stream
#[utoipa::path(
    get,
    path = "/openai/v1/responses/{id}",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(("id" = String, Path),
        ("stream" = Option<bool>, Query, nullable = false),
        ("starting_after" = Option<u64>, Query, nullable = false, description = "The last `sequence_number` received"),
    ),
    responses(
        (status = 200, description = "The response, or its events with `stream`",
            content((Object = "application/json"), (String = "text/event-stream"))),
        (status = "default", response = SdkErrorResponse),
    )
)]
async fn get_response(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<Response, SdkError> {
    let start_time = api.context.now();
    let mut watcher = api.get_requested_response(&request_parts).await?;
    watcher.recover_job().await;
    if !get_query_parameter(&request_parts, "stream").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    {
        return Ok(build_json_response(&watcher.record));
    }
    let starting_after =
        get_query_parameter(&request_parts, "starting_after").map(|text| text.parse()).transpose();
    let starting_after = starting_after.map_err(|_| {
        ApiError::for_invalid_request("`starting_after` must be an event's `sequence_number`")
    })?;
    let slot = acquire_waiting_slot(&api, watcher.get_job())?;
    Ok(stream_response(api, &request_parts, watcher, slot, (starting_after, start_time)))
}

/// Cancel a background response
#[utoipa::path(
    post,
    path = "/openai/v1/responses/{id}/cancel",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(("id" = String, Path)),
    responses(
        (status = 200, description = "The response, unchanged if it had already ended", body = Object),
        (status = "default", response = SdkErrorResponse),
    )
)]
async fn cancel_response(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<Response, SdkError> {
    let mut watcher = api.get_requested_response(&request_parts).await?;
    if !watcher.get_job().submission.metadata.is_background {
        let message = "only a response with `background: true` can be canceled: close the connection instead";
        return Err(ApiError::for_invalid_request(message).into());
    }
    let cancel_job = |job: &mut Job, now| job.cancel("the response was canceled by the client", now);
    api.repository.terminate_job(&mut watcher.record, cancel_job).await?;
    Ok(build_json_response(&watcher.record))
}

/// Cancel a response, and erase its input and output
#[utoipa::path(
    delete,
    path = "/openai/v1/responses/{id}",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(("id" = String, Path)),
    responses(
        (status = 200, description = "The response is erased", body = Object),
        (status = "default", response = SdkErrorResponse),
    )
)]
async fn delete_response(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<Json<Value>, SdkError> {
    let record = api.get_requested_job(&request_parts).await?.record;
    let id = record.job.id.to_response_id();
    if !api.erase_job(record).await? {
        return Err(build_not_found_error().into());
    }
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn build_json_response(record: &VersionedJob) -> Response {
    let build_placeholder = |_| Json(record.job.build_response_placeholder()).into_response();
    add_request_id(&record.job, build_completion_response(record).unwrap_or_else(build_placeholder))
}

/// The job does not depend on this stream: it continues if the client disconnects.
fn stream_response(
    api: Arc<Api>,
    request_parts: &Parts,
    watcher: JobWatcher,
    slot: OwnedSemaphorePermit,
    (starting_after, start_time): (Option<u64>, Time),
) -> Response {
    let job = watcher.get_job().clone();
    let relay = Relay {
        api: api.clone(),
        reader: StreamReader::new(watcher, Cursor::default()),
        encoder: Box::new(ResponseEvents::new(starting_after)),
        lease_guard: ClientLeaseGuard::new(api.clone(), slot, &job, 0, start_time),
        start_time,
    };
    add_request_id(&job, api.build_sse_response(relay.into_events(Vec::new(), &request_parts.headers)))
}
