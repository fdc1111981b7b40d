//! The embeddings routes.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::response::Response;

use super::error::SdkError;
use super::wait::{NonSuccessResponse, submit_and_wait};
use crate::protocol::ApiKind;
use crate::server::api::Api;
use crate::server::api::openapi::{EmbeddingsRequest, JobHeaders};

/// Create embeddings
#[utoipa::path(
    post,
    path = "/openai/v1/embeddings",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(JobHeaders),
    request_body = EmbeddingsRequest,
    responses(
        (status = 200, description = "The model service's response", body = Object),
        NonSuccessResponse,
    )
)]
pub(super) async fn create_embeddings(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
    body: Body,
) -> Result<Response, SdkError> {
    submit_and_wait(api, request_parts, body, ApiKind::Embeddings, None).await
}

/// Create embeddings with Azure's deployment path
#[utoipa::path(
    post,
    path = "/openai/deployments/{model}/embeddings",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(("model" = String, Path), JobHeaders),
    request_body = EmbeddingsRequest,
    responses(
        (status = 200, description = "The model service's response", body = Object),
        NonSuccessResponse,
    )
)]
pub(super) async fn create_embeddings_at_deployment(
    State(api): State<Arc<Api>>,
    Path(model): Path<String>,
    request_parts: Parts,
    body: Body,
) -> Result<Response, SdkError> {
    submit_and_wait(api, request_parts, body, ApiKind::Embeddings, Some(&model)).await
}
