//! The Responses API. Outlast stores conversations itself, so the service receives each one in full.

mod classify;
pub mod continuation;
pub mod items;
pub mod output;
mod parse;
mod replay;
mod request_builder;
mod stream;

use async_openai::types::responses::CreateResponse;
use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use self::stream::ResponseStream;
use super::{
    CallOptions, Classification, ErrorBody, ModelResponse, ParsedRequest, Protocol, ReadError, RequestError,
    StreamAccumulator, StreamProtocol, UpstreamRequest,
};

/// The `include` value that makes reasoning items replayable without state at the service.
pub const ENCRYPTED_REASONING: &str = "reasoning.encrypted_content";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Responses {
    Create,
    /// Returns a shorter input for later requests. It does not stream and is not stored.
    Compact,
}

impl Protocol for Responses {
    fn get_path(&self) -> &'static str {
        match self {
            Responses::Create => "responses",
            Responses::Compact => "responses/compact",
        }
    }

    fn is_deployment_scoped(&self) -> bool {
        false
    }

    fn get_operation_name(&self) -> &'static str {
        "chat"
    }

    /// A compaction can be read only by the model that wrote it.
    fn allows_fallback_model(&self) -> bool {
        *self == Responses::Create
    }

    fn is_accepted_with_headers(&self) -> bool {
        false
    }

    fn get_max_response_bytes(&self) -> usize {
        64 << 20
    }

    fn parse_request(&self, body: Vec<u8>, max_output_tokens: u32) -> Result<ParsedRequest, RequestError> {
        parse::parse_request(*self, body, max_output_tokens)
    }

    fn build_request(
        &self,
        body: &RawValue,
        options: &CallOptions<'_>,
    ) -> serde_json::Result<(Bytes, UpstreamRequest)> {
        request_builder::build_request(*self, body, options)
    }

    fn build_probe(&self) -> serde_json::Result<Box<RawValue>> {
        to_raw_value(&CreateResponse { input: "Reply with OK.".into(), ..Default::default() })
    }

    fn parse_response(&self, json: String, options: &CallOptions<'_>) -> Result<ModelResponse, ReadError> {
        output::parse_response(&json, options.response_fields, options.is_background)
    }

    fn classify_error(
        &self,
        status: u16,
        body: &ErrorBody,
        request: UpstreamRequest,
        options: &CallOptions<'_>,
    ) -> Option<Classification> {
        classify::classify_error(status, body, request, options)
    }

    fn get_streaming(&self) -> Option<&dyn StreamProtocol> {
        (*self == Responses::Create).then_some(self)
    }
}

impl StreamProtocol for Responses {
    fn create_accumulator(
        &self,
        _request: UpstreamRequest,
        options: &CallOptions<'_>,
    ) -> Box<dyn StreamAccumulator> {
        Box::new(ResponseStream::new(options))
    }

    fn replay_response(&self, response: &RawValue, _include_usage: bool) -> Vec<String> {
        replay::build_events(response).unwrap_or_default()
    }
}
