//! The model APIs, each behind the [`Protocol`] trait. No I/O.
#![expect(clippy::result_large_err, reason = "a call creates at most one `CallError`")]

mod affinity;
mod call_options;
mod chat;
mod embeddings;
mod error;
mod error_body;
pub mod raw_json;
mod redact;
mod request;
mod response;
pub mod responses;
mod token_estimate;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use self::call_options::{CallOptions, OutputLimitField, RequestOptions, UpstreamRequest};
pub use self::chat::DONE_EVENT;
pub use self::error::{CallError, Classification, ErrorKind, QuotaDimension, RateHints, ReadError};
pub use self::error_body::{ErrorBody, MAX_ERROR_BODY_BYTES, is_unsupported_operation};
pub use self::redact::{Redactor, sanitize_for_log, to_single_line};
pub use self::request::{ParsedRequest, RequestError, RequestMetadata, Segment};
pub use self::response::{ChunkKind, EventName, ModelResponse, ResponseStatus, StreamPhase, Usage};
pub use self::token_estimate::CHARACTERS_PER_TOKEN;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    utoipa::ToSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
    strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum ApiKind {
    #[default]
    #[strum(to_string = "chat_completions", serialize = "chat")]
    ChatCompletions,
    Embeddings,
    Responses,
    ResponsesCompact,
}

impl ApiKind {
    pub fn get_protocol(self) -> &'static dyn Protocol {
        match self {
            ApiKind::ChatCompletions => &chat::ChatCompletions,
            ApiKind::Embeddings => &embeddings::Embeddings,
            ApiKind::Responses => &responses::Responses::Create,
            ApiKind::ResponsesCompact => &responses::Responses::Compact,
        }
    }

    /// Stored data and hash inputs omit the default API, which is the only API of record format 1.
    pub fn is_default(&self) -> bool {
        *self == ApiKind::default()
    }
}

/// Everything that differs between model APIs.
pub trait Protocol: Sync {
    /// The operation's path below an endpoint's base URL.
    fn get_path(&self) -> &'static str;

    /// Whether a classic Azure endpoint serves the path below `deployments/{name}`.
    fn is_deployment_scoped(&self) -> bool {
        true
    }

    /// Whether a 2xx status shows that the rate limiter has admitted the call. Otherwise only output does.
    fn is_accepted_with_headers(&self) -> bool {
        true
    }

    /// The value of `gen_ai.operation.name` in telemetry.
    fn get_operation_name(&self) -> &'static str;

    /// Whether a response of another model can substitute for one of the requested model.
    fn allows_fallback_model(&self) -> bool;

    /// Limits the assembled response. Its stream may be many times larger.
    fn get_max_response_bytes(&self) -> usize;

    /// Validates only the fields that Outlast depends on. A null field counts as absent.
    fn parse_request(&self, body: Vec<u8>, max_output_tokens: u32) -> Result<ParsedRequest, RequestError>;

    /// Builds the body to send from a body that `parse_request` or `build_probe` returned.
    fn build_request(
        &self,
        body: &RawValue,
        options: &CallOptions<'_>,
    ) -> serde_json::Result<(Bytes, UpstreamRequest)>;

    /// A minimal request, to test a deployment.
    fn build_probe(&self) -> serde_json::Result<Box<RawValue>>;

    /// Parses the unstreamed body of a 2xx response.
    fn parse_response(&self, json: String, options: &CallOptions<'_>) -> Result<ModelResponse, ReadError>;

    /// Classifies a 4xx rejection. `None`: apply the rules that all APIs share.
    fn classify_error(
        &self,
        _status: u16,
        _body: &ErrorBody,
        _request: UpstreamRequest,
        _options: &CallOptions<'_>,
    ) -> Option<Classification> {
        None
    }

    fn get_streaming(&self) -> Option<&dyn StreamProtocol> {
        None
    }

    fn get_splitting(&self) -> Option<&dyn SplitProtocol> {
        None
    }
}

/// For an API whose inputs are independent, so that a request over the quota can be sent as several calls.
pub trait SplitProtocol: Sync {
    /// Selects the inputs from `start_index` that fit `max_tokens`, and at least one. Also returns the
    /// segment's request body, or `None` if the segment is all of `body`.
    fn select_segment(
        &self,
        body: &RawValue,
        start_index: u32,
        max_tokens: u64,
    ) -> serde_json::Result<(Segment, Option<Box<RawValue>>)>;

    /// Builds the response that one call for all segments would have returned.
    fn merge_responses(&self, responses: &[(Segment, Bytes)]) -> serde_json::Result<Box<RawValue>>;
}

pub trait StreamProtocol: Sync {
    fn create_accumulator(
        &self,
        request: UpstreamRequest,
        options: &CallOptions<'_>,
    ) -> Box<dyn StreamAccumulator>;

    /// Converts a complete response to single-line events, without the done event.
    fn replay_response(&self, response: &RawValue, include_usage: bool) -> Vec<String>;
}

/// Receives each event that a streaming client should get, as single-line JSON.
pub type ChunkSink<'a> = &'a mut dyn FnMut(&str, ChunkKind);

/// Assembles the events of one stream into an unstreamed response.
pub trait StreamAccumulator: Send {
    fn push_event(&mut self, name: EventName, data: &str, sink: ChunkSink<'_>) -> Result<(), ReadError>;

    fn get_phase(&self) -> StreamPhase;

    /// The approximate number of bytes retained.
    fn get_size_bytes(&self) -> usize;

    /// The id by which the service's background call can be polled, once the stream has reported it.
    fn get_upstream_id(&self) -> Option<&str> {
        None
    }

    /// `interruption` is the timeout or connection error that ended the stream, if any.
    fn build_response(self: Box<Self>, interruption: Option<CallError>) -> Result<ModelResponse, ReadError>;
}
