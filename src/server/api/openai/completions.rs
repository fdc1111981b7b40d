//! The chat completions routes.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::response::Response;

use super::error::SdkError;
use super::wait::{NonSuccessResponse, submit_and_wait};
use crate::protocol::ApiKind;
use crate::server::api::Api;
use crate::server::api::openapi::{ChatCompletion, ChatRequest, JobHeaders};

/// Create a chat completion
#[utoipa::path(
    post,
    path = "/openai/v1/chat/completions",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(JobHeaders),
    request_body = ChatRequest,
    responses(
        (status = 200, description = "The completion, or its chunks with `stream: true`",
            content((ChatCompletion = "application/json"), (String = "text/event-stream"))),
        NonSuccessResponse,
    )
)]
pub(super) async fn create_completion(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
    body: Body,
) -> Result<Response, SdkError> {
    submit_and_wait(api, request_parts, body, ApiKind::ChatCompletions, None).await
}

/// Create a chat completion with Azure's deployment path
#[utoipa::path(
    post,
    path = "/openai/deployments/{model}/chat/completions",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(("model" = String, Path), JobHeaders),
    request_body = ChatRequest,
    responses(
        (status = 200, description = "The completion, or its chunks with `stream: true`",
            content((ChatCompletion = "application/json"), (String = "text/event-stream"))),
        NonSuccessResponse,
    )
)]
pub(super) async fn create_completion_at_deployment(
    State(api): State<Arc<Api>>,
    Path(model): Path<String>,
    request_parts: Parts,
    body: Body,
) -> Result<Response, SdkError> {
    submit_and_wait(api, request_parts, body, ApiKind::ChatCompletions, Some(&model)).await
}
