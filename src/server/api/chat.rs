//! `POST /chat`: validate, store, enqueue.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use strum::VariantNames;

use super::openapi::{ErrorResponse, InvalidKeyResponse, JobHeaders, JobRequest};
use super::request_url::get_query_parameter;
use super::submission::find_directive;
use super::{Api, ApiError};
use crate::config::parse_duration;
use crate::job::JobView;
use crate::protocol::ApiKind;

/// Submit a job
#[utoipa::path(
    post,
    path = "/chat",
    operation_id = "submit",
    tag = "jobs",
    security(("function_key" = [])),
    params(
        JobHeaders,
        ("prefer" = Option<String>, Header, nullable = false, description = "`wait=SECONDS`"),
        ("api" = Option<ApiKind>, Query, nullable = false, description = "The API of the request body"),
    ),
    request_body = JobRequest,
    responses(
        (status = 200, description = "The job reached a terminal state within `Prefer: wait`", body = JobView),
        (status = 202, description = "The job is stored and will reach a terminal state", body = JobView, headers(
            ("operation-location" = String, description = "`status_url`"),
            ("location" = String, description = "`result_url`"),
            ("retry-after" = u32),
        )),
        (status = 401, response = InvalidKeyResponse),
        (status = "4XX", response = ErrorResponse),
        (status = 503, response = ErrorResponse),
    )
)]
pub(super) async fn submit_job(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
    body: Body,
) -> Result<Response, ApiError> {
    let response_deadline = api.get_response_deadline();
    let (client, api_kind) = (api.identify_client(&request_parts), parse_api_kind(&request_parts)?);
    let pending_job = api.validate_submission(&request_parts, body, client, api_kind, None).await?;
    let mut watcher = api.create_job(pending_job).await?;

    // RFC 7240 requires ignoring an invalid preference.
    let wait_timeout = find_directive(&request_parts.headers, "prefer", "wait")
        .and_then(|seconds| parse_duration(seconds).ok());
    api.wait_for_completion(&mut watcher, wait_timeout.unwrap_or_default(), response_deadline).await;

    let (job, base_url) = (watcher.get_job(), api.get_base_url(&request_parts.headers));
    let response = api.build_job_response(&watcher.record, &base_url);
    if wait_timeout.is_some() && job.status.is_terminal() {
        return Ok(response);
    }
    let links = job.build_links(&base_url);
    let location_headers = [("operation-location", links.status_url), ("location", links.result_url)];
    Ok((StatusCode::ACCEPTED, location_headers, api.build_retry_after_header(job), response).into_response())
}

fn parse_api_kind(request_parts: &Parts) -> Result<ApiKind, ApiError> {
    let Some(name) = get_query_parameter(request_parts, "api") else { return Ok(ApiKind::default()) };
    name.trim().parse().map_err(|_| {
        let message = format!("the `api` parameter must be one of: {}", ApiKind::VARIANTS.join(", "));
        ApiError::for_invalid_request(message)
    })
}
