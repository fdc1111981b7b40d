//! OpenAI-compatible routes, which run as jobs without exposing them to the SDK.

mod client_lease;
mod completions;
mod embeddings;
mod error;
mod relay;
mod responses;
mod wait;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::request::Parts;
use axum::routing::{any, get};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::routes;

pub(super) use self::error::SdkError;
use self::error::{OpenAiError, SdkErrorResponse};
use super::access::ClientIdentity;
use super::{Api, ApiError, ApiRouter};
use crate::job::Code;

/// Lists `get_model`, whose route is a wildcard because a model name may contain slashes.
#[derive(OpenApi)]
#[openapi(paths(get_model), components(schemas(OpenAiError), responses(SdkErrorResponse)))]
struct BaseDocument;

pub(super) fn build_routes() -> ApiRouter {
    ApiRouter::with_openapi(BaseDocument::openapi())
        .routes(routes!(completions::create_completion))
        .routes(routes!(completions::create_completion_at_deployment))
        .routes(routes!(embeddings::create_embeddings))
        .routes(routes!(embeddings::create_embeddings_at_deployment))
        .routes(routes!(wait::await_completion))
        .merge(responses::build_routes())
        .routes(routes!(list_models))
        .route("/openai/v1/models/{*model}", get(get_model))
        .route("/openai/models", get(list_models))
        .route("/openai/models/{*model}", get(get_model))
        .route("/openai/{*rest}", any(reject_unsupported_route))
}

impl Api {
    fn authenticate_client(&self, request_parts: &Parts) -> Result<ClientIdentity, ApiError> {
        let message = if self.settings.clients.is_empty() {
            "the OpenAI routes are disabled: set OUTLAST__CLIENTS__<NAME>__KEY to enable them"
        } else {
            "the API key is not one of this app's client keys (OUTLAST__CLIENTS__<NAME>__KEY)"
        };
        Some(self.identify_client(request_parts))
            .filter(|client| client.client_name.is_some())
            .ok_or_else(|| ApiError::new(Code::Unauthorized, message))
    }
}

#[derive(Serialize, ToSchema)]
struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
}

#[derive(Serialize, ToSchema)]
struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

fn build_model(id: String) -> Model {
    Model { id, object: "model", created: 0, owned_by: "outlast" }
}

/// List models
#[utoipa::path(
    get,
    path = "/openai/v1/models",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    responses(
        (status = 200, description = "The configured models", body = ModelList),
        (status = "default", response = SdkErrorResponse),
    )
)]
async fn list_models(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<Json<ModelList>, SdkError> {
    api.authenticate_client(&request_parts)?;
    let data = api.catalog.list_models().into_iter().map(build_model).collect();
    Ok(Json(ModelList { object: "list", data }))
}

/// Get a model
#[utoipa::path(
    get,
    path = "/openai/v1/models/{model}",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(("model" = String, Path)),
    responses(
        (status = 200, description = "The model is available", body = Model),
        (status = "default", response = SdkErrorResponse),
    )
)]
async fn get_model(
    State(api): State<Arc<Api>>,
    Path(model): Path<String>,
    request_parts: Parts,
) -> Result<Json<Model>, SdkError> {
    api.authenticate_client(&request_parts)?;
    let model = api.catalog.resolve_model(Some(&model));
    Ok(Json(build_model(model.map_err(|error| ApiError::new(Code::NotFound, error.to_string()))?)))
}

async fn reject_unsupported_route(State(api): State<Arc<Api>>, request_parts: Parts) -> Result<(), SdkError> {
    api.authenticate_client(&request_parts)?;
    let has_segment =
        |names: &[&str]| request_parts.uri.path().split('/').any(|segment| names.contains(&segment));
    let message = if has_segment(&["conversations"]) {
        "Outlast does not serve the Conversations API: use `previous_response_id`"
    } else if has_segment(&["batches", "files"]) {
        "Outlast does not serve the Batch API: `outlast submit` accepts the same files"
    } else {
        "Outlast serves chat completions, responses, embeddings and the model list: the base URL ends in /openai/v1"
    };
    Err(ApiError::new(Code::NotSupported, message).into())
}
