//! The routes that read, cancel and delete a job.

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, LOCATION, RETRY_AFTER};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde_json::value::RawValue;

use super::access::is_same_secret;
use super::openapi::{ChatCompletion, ErrorResponse, JobPath, TokenQuery, WaitQuery};
use super::request_url::get_query_parameter;
use super::{Api, ApiError};
use crate::config::parse_duration;
use crate::job::{Attempt, Degraded, Job, JobId, JobView};
use crate::storage::{JobWatcher, VersionedJob, encode_json};

pub(super) const FALLBACK_MODEL_HEADER: (&str, &str) = ("outlast-degraded", "fallback_model");

/// Extracts the job in the URL path, after checking the `token` query parameter.
pub(super) struct AuthorizedJob(pub JobWatcher);

impl FromRequestParts<Arc<Api>> for AuthorizedJob {
    type Rejection = ApiError;

    async fn from_request_parts(
        request_parts: &mut Parts,
        api: &Arc<Api>,
    ) -> Result<AuthorizedJob, ApiError> {
        let (id, is_token_valid) = parse_job_url(request_parts)?;
        let is_available = |job: &Job| is_token_valid(job) && !job.is_deleted_or_expired(api.context.now());
        let watcher = api.repository.watch_job(id).await?.filter(|watcher| is_available(watcher.get_job()));
        watcher.map(AuthorizedJob).ok_or_else(ApiError::for_missing_job)
    }
}

/// Get a job
#[utoipa::path(
    get,
    path = "/status/{id}",
    tag = "jobs",
    params(JobPath, TokenQuery, WaitQuery),
    responses(
        (status = 200, description = "The job, with `Retry-After` if it is unfinished", body = JobView),
        (status = "4XX", response = ErrorResponse),
        (status = 503, response = ErrorResponse),
    )
)]
pub(super) async fn get_job(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<Response, ApiError> {
    let base_url = api.get_base_url(&request_parts.headers);
    Ok(api.build_job_response(&api.poll_job(request_parts).await?.record, &base_url))
}

/// Get a job's model response or error
#[utoipa::path(
    get,
    path = "/status/{id}/result",
    tag = "jobs",
    params(JobPath, TokenQuery, WaitQuery),
    responses(
        (status = 200, description = "The job succeeded", body = ChatCompletion),
        (status = 202, description = "The job is unfinished", body = JobView, headers(
            ("location" = String, description = "`result_url`"),
            ("retry-after" = u32),
        )),
        (status = "4XX", response = ErrorResponse),
        (status = 503, response = ErrorResponse),
    )
)]
pub(super) async fn get_result(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
) -> Result<Response, ApiError> {
    let base_url = api.get_base_url(&request_parts.headers);
    let watcher = api.poll_job(request_parts).await?;
    let job = watcher.get_job();
    if job.status.is_terminal() {
        let upstream_headers = build_upstream_headers(job.get_final_attempt());
        return Ok((upstream_headers, build_completion_response(&watcher.record)).into_response());
    }
    let location = [(LOCATION, job.build_links(&base_url).result_url)];
    Ok((StatusCode::ACCEPTED, location, api.build_job_response(&watcher.record, &base_url)).into_response())
}

/// Cancel a job
#[utoipa::path(
    post,
    path = "/status/{id}/cancel",
    tag = "jobs",
    params(JobPath, TokenQuery),
    responses(
        (status = 200, description = "The job, unchanged if it was already in a terminal state", body = JobView),
        (status = "4XX", response = ErrorResponse),
        (status = 503, response = ErrorResponse),
    )
)]
pub(super) async fn cancel_job(
    State(api): State<Arc<Api>>,
    headers: HeaderMap,
    AuthorizedJob(mut watcher): AuthorizedJob,
) -> Result<Response, ApiError> {
    api.repository
        .terminate_job(&mut watcher.record, |job, now| job.cancel("the job was canceled by the client", now))
        .await?;
    Ok(api.build_job_response(&watcher.record, &api.get_base_url(&headers)))
}

/// Cancel a job, and erase its prompt and model response
#[utoipa::path(
    delete,
    path = "/status/{id}",
    tag = "jobs",
    params(JobPath, TokenQuery),
    responses(
        (status = 204, description = "The job was deleted"),
        (status = "4XX", response = ErrorResponse),
        (status = 503, response = ErrorResponse),
    )
)]
pub(super) async fn delete_job(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
) -> Result<StatusCode, ApiError> {
    let (id, is_token_valid) = parse_job_url(&request_parts)?;
    let record = api.repository.read_job_checked(id).await?.filter(|record| is_token_valid(&record.job));
    let was_available = api.erase_job(record.ok_or_else(ApiError::for_missing_job)?).await?;
    if was_available { Ok(StatusCode::NO_CONTENT) } else { Err(ApiError::for_missing_job()) }
}

/// The unwrapped model response of a terminal job, or its error.
pub(super) fn build_completion_response(record: &VersionedJob) -> Result<Response, ApiError> {
    let job = &record.job;
    let result = job.result.clone().ok_or_else(|| ApiError::from_job(job))?;
    Ok((build_degraded_header(job), build_json_response(record, Bytes::from_owner(SharedJson(result))))
        .into_response())
}

struct SharedJson(Arc<RawValue>);

impl AsRef<[u8]> for SharedJson {
    fn as_ref(&self) -> &[u8] {
        self.0.get().as_bytes()
    }
}

/// The memory of `record` stays reserved until `json` has been written to the connection.
fn build_json_response(record: &VersionedJob, json: Bytes) -> Response {
    ([(CONTENT_TYPE, "application/json")], record.attach_permit(json)).into_response()
}

/// The headers by which the model service identified `attempt`.
pub(super) fn build_upstream_headers(attempt: Option<&Attempt>) -> HeaderMap {
    let Some(Attempt { request_id, region, served_model, .. }) = attempt else { return HeaderMap::new() };
    [("apim-request-id", request_id), ("x-ms-region", region), ("x-ms-served-model", served_model)]
        .into_iter()
        .filter_map(|(name, value)| Some((HeaderName::from_static(name), value.as_ref()?.parse().ok()?)))
        .collect()
}

pub(super) fn build_degraded_header(job: &Job) -> Option<[(&'static str, &'static str); 1]> {
    let header = match job.degraded.as_ref()? {
        Degraded::FallbackModel { .. } => FALLBACK_MODEL_HEADER,
        Degraded::CachedResponse { .. } => (FALLBACK_MODEL_HEADER.0, "stored_answer"),
    };
    Some([header])
}

/// Returns the job's id, and a predicate that checks the `token` query parameter against a job's token.
fn parse_job_url(request_parts: &Parts) -> Result<(JobId, impl Fn(&Job) -> bool), ApiError> {
    let id = request_parts.uri.path().split('/').find_map(|segment| segment.parse().ok());
    let token = get_query_parameter(request_parts, "token");
    let (id, token) = id.zip(token).ok_or_else(ApiError::for_missing_job)?;
    Ok((id, move |job: &Job| is_same_secret(&token, &job.submission.token)))
}

impl Api {
    /// Returns whether the job was available. A deleted or expired job is erased again, because an earlier
    /// request may have failed after it marked the job as erased.
    pub(super) async fn erase_job(&self, mut record: VersionedJob) -> Result<bool, ApiError> {
        let (was_available, repository) =
            (!record.job.is_deleted_or_expired(self.context.now()), self.repository.clone());
        // The task continues if the client disconnects.
        let erase_task = self.context.spawn(async move { repository.erase_job(&mut record).await });
        erase_task.await.ok().flatten().ok_or_else(ApiError::for_shutdown)??;
        Ok(was_available)
    }

    async fn poll_job(self: &Arc<Self>, mut request_parts: Parts) -> Result<JobWatcher, ApiError> {
        let response_deadline = self.get_response_deadline();
        let wait_timeout =
            get_query_parameter(&request_parts, "wait").map(|text| parse_duration(&text)).transpose();
        let wait_timeout =
            wait_timeout.map_err(|_| ApiError::for_invalid_request("wait must be a number of seconds"))?;
        let AuthorizedJob(mut watcher) = AuthorizedJob::from_request_parts(&mut request_parts, self).await?;
        // `request_parts` would retain one of the connection's read buffers for the whole wait.
        drop(request_parts);
        watcher.recover_job().await;
        self.wait_for_completion(&mut watcher, wait_timeout.unwrap_or_default(), response_deadline).await;
        if watcher.get_job().erased { Err(ApiError::for_missing_job()) } else { Ok(watcher) }
    }

    pub(super) fn build_job_response(&self, record: &VersionedJob, base_url: &str) -> Response {
        let job = &record.job;
        let response = build_json_response(record, encode_json(&job.to_view(base_url)));
        ((!job.status.is_terminal()).then(|| self.build_retry_after_header(job)), response).into_response()
    }

    pub(super) fn build_retry_after_header(&self, job: &Job) -> [(HeaderName, String); 1] {
        [(RETRY_AFTER, job.get_retry_after(self.context.now()).as_secs_f64().ceil().to_string())]
    }
}
