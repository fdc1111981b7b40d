//! How Outlast modifies a client's request for one call.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::raw_json::Fields;

/// Capacity for the fields that Outlast adds to a request.
const ADDED_FIELD_BYTES: usize = 512;

#[derive(Clone, Copy, Default)]
pub struct CallOptions<'a> {
    /// The deployment's name at the service.
    pub model: &'a str,
    /// Replaces the request's output token limit. `None`: the request has none, and none is added.
    pub output_limit: Option<u32>,
    /// `OUTLAST__MAX_OUTPUT_TOKENS`: the stream of a call without `output_limit` is closed at this length.
    pub max_output_tokens: u32,
    /// The deployment's `STREAMING` setting.
    pub can_stream: bool,
    pub request_options: RequestOptions,
    /// Use the service's background mode.
    pub is_background: bool,
    /// An object whose fields replace those of the service's response objects.
    pub response_fields: Option<&'a RawValue>,
}

/// Which modifications Outlast makes to a request for one deployment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestOptions {
    /// `None`: the client's field, or else `max_completion_tokens` for reasoning and `max_tokens` otherwise.
    #[serde(rename = "cap_field")]
    pub limit_field: Option<OutputLimitField>,
    /// Add neither `stream` nor `stream_options`.
    #[serde(rename = "no_stream_options")]
    pub no_added_streaming: bool,
    /// Remove the client's own `stream` and `stream_options` too.
    pub no_streaming: bool,
    /// Resend the client's request: add no stream field, and use the client's output token limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unmodified: bool,
    /// Remove the reasoning items and item ids, which only the resource that issued them accepts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub portable_input: bool,
    /// Do not request encrypted reasoning.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_added_include: bool,
    /// Do not use the service's background mode.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_background: bool,
}

impl RequestOptions {
    pub const UNMODIFIED: RequestOptions = RequestOptions {
        limit_field: None,
        no_added_streaming: true,
        no_streaming: false,
        unmodified: true,
        portable_input: false,
        no_added_include: false,
        no_background: false,
    };

    /// Combines a job's options with those learned for the deployment.
    pub fn merge_learned(self, learned_options: RequestOptions) -> RequestOptions {
        if self.unmodified {
            return self;
        }
        RequestOptions {
            limit_field: self.limit_field.or(learned_options.limit_field),
            no_added_streaming: self.no_added_streaming || learned_options.no_added_streaming,
            no_streaming: self.no_streaming || learned_options.no_streaming,
            no_added_include: self.no_added_include || learned_options.no_added_include,
            ..self
        }
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OutputLimitField {
    MaxTokens,
    MaxCompletionTokens,
}

impl OutputLimitField {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    pub fn get_alternate(self) -> OutputLimitField {
        match self {
            OutputLimitField::MaxTokens => OutputLimitField::MaxCompletionTokens,
            OutputLimitField::MaxCompletionTokens => OutputLimitField::MaxTokens,
        }
    }
}

/// The properties of the sent request that determine how its response is interpreted.
#[derive(Clone, Copy, Default)]
pub struct UpstreamRequest {
    /// `None`: the request was sent without an output token limit.
    pub output_limit_field: Option<OutputLimitField>,
    pub stream: bool,
    /// The client itself set `stream: true`, and receives the chunks as they arrive.
    pub is_client_streaming: bool,
    pub choice_count: u32,
    /// The output token limit was added, lowered or renamed.
    pub is_limit_modified: bool,
    /// `stream` or `stream_options.include_usage` was added.
    pub is_streaming_added: bool,
    /// Encrypted reasoning was added to `include`.
    pub include_added: bool,
}

/// Serializes `fields`. `request_bytes` is the size of the request that they were parsed from.
pub(super) fn encode_body(fields: &Fields<'_>, request_bytes: usize) -> serde_json::Result<Bytes> {
    // A buffer that grew by doubling would take up to twice the request's size.
    let mut body = Vec::with_capacity(request_bytes + ADDED_FIELD_BYTES);
    serde_json::to_writer(&mut body, fields)?;
    Ok(body.into())
}
