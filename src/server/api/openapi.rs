//! The OpenAPI document, generated from the handlers' annotations, and their shared types.
#![expect(dead_code, reason = "these types are only used in the OpenAPI document")]

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use serde_json::Value;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Server};
use utoipa::{IntoParams, Modify, OpenApi, ToResponse, ToSchema};

use super::{Api, ApiError};
use crate::job::PriorityClass;
use crate::protocol::ApiKind;

#[derive(OpenApi)]
#[openapi(
    info(title = "Outlast", description = "Model calls as durable jobs."),
    components(schemas(ApiError, ApiKind, PriorityClass), responses(ErrorResponse, InvalidKeyResponse)),
    tags((name = "jobs"), (name = "ops"), (name = "openai", description = "OpenAI-compatible routes for SDKs")),
    modifiers(&SecuritySchemes)
)]
struct BaseDocument;

/// Get this OpenAPI document
#[utoipa::path(
    get,
    path = "/status/openapi.json",
    tag = "jobs",
    responses((status = 200, description = "OpenAPI 3.1", body = Object))
)]
pub(super) async fn get_openapi(State(api): State<Arc<Api>>, headers: HeaderMap) -> Json<openapi::OpenApi> {
    // Built on request, so that an instance does not retain the document in memory.
    let routes = api.build_key_routes().merge(api.build_token_routes());
    let mut document = BaseDocument::openapi().merge_from(routes.into_openapi());
    document.info.license = None;
    document.servers = Some(vec![Server::new(api.get_base_url(&headers))]);
    Json(document)
}

struct SecuritySchemes;

impl Modify for SecuritySchemes {
    fn modify(&self, document: &mut openapi::OpenApi) {
        let build_header_scheme = |name| SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new(name)));
        document.components.get_or_insert_default().add_security_schemes_from_iter([
            ("function_key", build_header_scheme("x-functions-key")),
            ("client_key", build_header_scheme("api-key")),
            ("client_bearer", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer))),
        ]);
    }
}

/// An error. The message states the cause and the fix.
#[derive(ToResponse)]
#[response(headers(("x-ms-error-code" = String, description = "The error's code")))]
pub(super) struct ErrorResponse(ApiError);

/// Invalid key. The Functions host sends an empty body.
#[derive(ToResponse)]
pub(super) struct InvalidKeyResponse;

/// OpenAI's chat completions request. Other fields are forwarded unchanged.
#[derive(ToSchema)]
pub(super) struct ChatRequest {
    #[schema(value_type = Vec<Object>, min_items = 1)]
    messages: Vec<Value>,
    /// Optional if only one model is configured.
    model: Option<String>,
    stream: Option<bool>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
}

/// OpenAI's chat completion, with every field that the model service sent.
#[derive(ToSchema)]
pub(super) struct ChatCompletion {
    #[schema(value_type = Vec<Object>)]
    choices: Vec<Value>,
}

/// OpenAI's embeddings request. Other fields are forwarded unchanged.
#[derive(ToSchema)]
pub(super) struct EmbeddingsRequest {
    /// A string, or an array of strings, tokens or token arrays.
    input: Value,
    /// Optional if only one model is configured.
    model: Option<String>,
}

/// OpenAI's Responses request. Other fields are forwarded unchanged.
#[derive(ToSchema)]
pub(super) struct ResponsesRequest {
    /// A string, or an array of items.
    input: Option<Value>,
    /// Optional if only one model is configured.
    model: Option<String>,
    previous_response_id: Option<String>,
    stream: Option<bool>,
    background: Option<bool>,
    store: Option<bool>,
}

#[derive(ToSchema)]
#[serde(untagged)]
pub(super) enum JobRequest {
    Chat(ChatRequest),
    Embeddings(EmbeddingsRequest),
    Responses(ResponsesRequest),
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct JobPath {
    #[param(format = "uuid")]
    id: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct TokenQuery {
    /// The job's access token, included in the URLs returned at submission.
    token: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct WaitQuery {
    /// The maximum number of seconds to wait for the job to reach a terminal state.
    wait: Option<u32>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header, rename_all = "kebab-case")]
pub(super) struct JobHeaders {
    /// A duplicate request with the same key returns the same job.
    #[param(nullable = false, max_length = 512)]
    idempotency_key: Option<String>,
    /// Seconds from now after which an unfinished job fails.
    #[param(nullable = false)]
    outlast_deadline: Option<u32>,
    #[param(nullable = false)]
    outlast_class: Option<PriorityClass>,
    /// `stale-if-error[=SECONDS]`: during an outage, accept a cached response to an identical request.
    #[param(nullable = false)]
    cache_control: Option<String>,
    /// Forwarded: the content filter configuration for this request.
    #[param(nullable = false, max_length = 512)]
    x_policy_id: Option<String>,
    /// Forwarded: how the model service treats unknown request fields.
    #[param(nullable = false, max_length = 512)]
    extra_parameters: Option<String>,
    /// Forwarded: the client's id for the call.
    #[param(nullable = false, max_length = 512)]
    x_ms_client_request_id: Option<String>,
}
