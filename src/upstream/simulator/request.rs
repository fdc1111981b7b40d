//! Request parsing and validation.

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Method, Uri};
use serde::Deserialize;
use serde_json::Value;

use super::embeddings::{EmbeddingsRequest, is_embeddings_deployment};
use super::mock_response::MockResponse;
use super::profile::{Limiter, Quota};
use super::responses::{self, ResponsesRequest, is_responses_only_deployment};
use crate::protocol::OutputLimitField;

/// The output tokens charged when a call has no output token limit. The token bucket charges none.
const DEFAULT_OUTPUT_CHARGE: u32 = 640;
const MAX_CHOICES: u32 = 128;

/// For a malformed request, missing fields are empty.
#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// From `/openai/deployments/{name}/...`, or else the body's `model`.
    pub deployment: String,
    /// The text of the last user message.
    pub prompt: String,
    pub prompt_tokens: u64,
    pub output_limit: Option<u32>,
    pub output_limit_field: Option<OutputLimitField>,
    pub choice_count: u32,
    pub stream: bool,
    pub include_usage: bool,
    pub embeddings: Option<EmbeddingsRequest>,
    pub responses: Option<ResponsesRequest>,
}

#[derive(Default, Deserialize)]
struct Body {
    model: Option<String>,
    messages: Vec<Message>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    n: Option<u32>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    #[serde(default)]
    content: Value,
}

impl Message {
    fn iter_texts(&self) -> impl Iterator<Item = &str> {
        let parts = self.content.as_array().into_iter().flatten();
        self.content.as_str().into_iter().chain(parts.filter_map(|part| part["text"].as_str()))
    }
}

impl Body {
    fn from_responses_request(ResponsesRequest { body, is_compaction, .. }: &ResponsesRequest) -> Body {
        Body {
            model: body["model"].as_str().map(str::to_owned),
            max_completion_tokens: body["max_output_tokens"]
                .as_u64()
                .map(|limit| limit.try_into().unwrap_or(u32::MAX)),
            stream: body["stream"].as_bool().filter(|_| !is_compaction),
            ..Body::default()
        }
    }

    fn parse(bytes: &[u8]) -> Result<Body, String> {
        let body: Body =
            serde_json::from_slice(bytes).map_err(|error| format!("Invalid request body: {error}."))?;
        let error_message = if body.messages.is_empty() {
            "Invalid 'messages': it must hold at least one message."
        } else if body.max_tokens.is_some() && body.max_completion_tokens.is_some() {
            "Setting 'max_tokens' and 'max_completion_tokens' together is not supported."
        } else if body.max_tokens.or(body.max_completion_tokens) == Some(0) {
            "Invalid output token limit: it must be at least 1."
        } else if body.n.is_some_and(|n| !(1..=MAX_CHOICES).contains(&n)) {
            "Invalid 'n': it must be between 1 and 128."
        } else if body.stream_options.is_some() && body.stream != Some(true) {
            "The 'stream_options' parameter is only allowed when 'stream' is enabled."
        } else {
            return Ok(body);
        };
        Err(error_message.to_owned())
    }
}

impl ReceivedRequest {
    /// Also returns the error response if the request is malformed or its route is unknown.
    pub(super) fn parse(request_parts: Parts, bytes: Bytes) -> (ReceivedRequest, Option<MockResponse>) {
        let route = parse_route(&request_parts.uri).filter(|_| request_parts.method == Method::POST);
        let (path_deployment, operation) = route.unwrap_or_default();
        let mut responses = None;
        let parse_result = match operation {
            "responses" | "responses/compact" => ResponsesRequest::parse(&bytes, operation != "responses")
                .map(|request| (Body::from_responses_request(responses.insert(request)), None)),
            "embeddings" => EmbeddingsRequest::parse(&bytes)
                .map(|request| (Body { model: request.model.clone(), ..Body::default() }, Some(request))),
            _ => Body::parse(&bytes).map(|body| (body, None)),
        };
        let parse_error = parse_result.as_ref().err().cloned();
        let (body, embeddings) = parse_result.unwrap_or_default();
        let deployment = path_deployment.map(str::to_owned).or(body.model).unwrap_or_default();
        let is_supported = embeddings.is_some() == is_embeddings_deployment(&deployment)
            && (responses.is_some() || !is_responses_only_deployment(&deployment));
        let rejection = match parse_error {
            _ if route.is_none() => Some(MockResponse::from_error(404, "404", "Resource not found")),
            Some(message) => Some(MockResponse::from_error(400, "invalid_request_error", &message)),
            None => (!is_supported).then(|| {
                let message = format!("The {operation} operation does not work with the specified model.");
                MockResponse::from_error(400, "OperationNotSupported", &message)
            }),
        };
        let character_count: usize =
            body.messages.iter().flat_map(Message::iter_texts).map(|text| text.chars().count()).sum();
        let last_user_message = body.messages.iter().rfind(|message| message.role == "user");
        let mut request = ReceivedRequest {
            deployment,
            prompt: last_user_message.into_iter().flat_map(Message::iter_texts).collect(),
            prompt_tokens: embeddings
                .as_ref()
                .map_or(character_count as u64 / 4, EmbeddingsRequest::count_tokens),
            output_limit: body.max_tokens.or(body.max_completion_tokens),
            output_limit_field: (body.max_tokens.and(Some(OutputLimitField::MaxTokens)))
                .or(body.max_completion_tokens.and(Some(OutputLimitField::MaxCompletionTokens))),
            choice_count: body.n.unwrap_or(1),
            stream: body.stream.unwrap_or(false),
            include_usage: body.stream_options.and_then(|options| options.include_usage).unwrap_or(false),
            embeddings,
            responses,
            uri: request_parts.uri,
            headers: request_parts.headers,
            body: bytes,
        };
        if let Some(call) = &request.responses {
            (request.prompt, request.prompt_tokens) = (call.get_prompt(), call.count_tokens());
            request.output_limit_field = None;
        }
        (request, rejection)
    }

    /// The tokens that the call is charged against `quota`.
    pub fn get_charge(&self, quota: Option<Quota>) -> u64 {
        let charges_default = self.embeddings.is_none()
            && quota.is_some_and(|quota| !matches!(quota.limiter, Limiter::Bucket { .. }));
        let output_tokens =
            self.output_limit.unwrap_or(if charges_default { DEFAULT_OUTPUT_CHARGE } else { 0 });
        self.prompt_tokens + u64::from(output_tokens) * u64::from(self.choice_count)
    }
}

pub(super) fn get_api_key(headers: &HeaderMap) -> Option<&str> {
    let get_header = |name| headers.get(name)?.to_str().ok();
    get_header("api-key").or_else(|| get_header("authorization")?.strip_prefix("Bearer "))
}

/// Returns the deployment that the path names, if any, and the operation.
fn parse_route(uri: &Uri) -> Option<(Option<&str>, &str)> {
    match responses::strip_route_prefix(uri) {
        Some("") => return Some((None, "responses")),
        Some("/compact") => return Some((None, "responses/compact")),
        _ => {}
    }
    let (deployment, operation) = match uri.path().strip_prefix("/openai/deployments/") {
        // Azure recognizes this path only if the query has `api-version`.
        Some(_) if !uri.query()?.split('&').any(|pair| pair.starts_with("api-version=")) => return None,
        Some(path) => path.split_once('/').map(|(name, operation)| (Some(name), operation))?,
        None => (None, uri.path().trim_start_matches("/openai").strip_prefix("/v1/")?),
    };
    matches!(operation, "chat/completions" | "embeddings").then_some((deployment, operation))
}
