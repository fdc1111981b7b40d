//! The properties of a model response and its stream events that the worker uses.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[derive(Debug)]
pub struct ModelResponse {
    /// In the unstreamed format.
    pub body: Box<RawValue>,
    pub usage: Option<Usage>,
    /// The response's `model` field, which includes the version.
    pub model: Option<String>,
    /// Some choice ended with `finish_reason: length`.
    pub hit_output_limit: bool,
    /// Outlast closed the stream at `CallOptions::max_output_tokens`.
    pub is_truncated: bool,
    /// Outlast added `stream`, and the server ignored `include_usage`. An unstreamed call returns `usage`.
    pub stream_omitted_usage: bool,
    /// No choice has text, a refusal, audio or a tool call.
    pub is_empty: bool,
    /// The number of results, for an API that returns one per input.
    pub item_count: Option<usize>,
    pub status: ResponseStatus,
    /// The service's id of a background response.
    pub upstream_id: Option<String>,
}

/// Only a background call returns an unfinished response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseStatus {
    Queued,
    InProgress,
    Finished,
}

impl ModelResponse {
    /// A response that is complete and has output.
    pub fn new(body: Box<RawValue>, usage: Option<Usage>, model: Option<&str>) -> ModelResponse {
        ModelResponse {
            body,
            usage,
            model: model.and_then(super::sanitize_for_log),
            hit_output_limit: false,
            is_truncated: false,
            stream_omitted_usage: false,
            is_empty: false,
            item_count: None,
            status: ResponseStatus::Finished,
            upstream_id: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub reasoning_tokens: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkKind {
    /// The byte count (at least 1) of text, reasoning, refusal or tool call output.
    Output(usize),
    /// The model has started or finished an item, and may now reason or call a tool without any output.
    Progress,
    /// Usage and no choices.
    Usage,
    /// A role, a finish reason or content filter results.
    Other,
}

impl ChunkKind {
    /// Whether the chunk shows that the model is working on the request.
    pub fn is_from_model(self) -> bool {
        matches!(self, ChunkKind::Output(_) | ChunkKind::Progress)
    }
}

/// The `event` field of a server-sent event.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum EventName {
    #[default]
    Message,
    Error,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamPhase {
    Generating,
    /// No output is due, so the between-tokens timeout does not apply.
    Paused,
    /// The output is complete. Usage and content filter results may follow.
    Complete,
    /// The server has sent its last event.
    Done,
    /// The response is complete but the server is still sending, so the connection must be closed.
    MustClose,
}
