//! The chat completions API.

mod accumulator;
mod arguments;
mod classify;
mod merge;
mod model_response;
mod output_limit;
mod parse;
mod replay;
mod request_builder;
mod runaway;
mod stream;
#[cfg(test)]
mod tests;
mod text;
mod tool_calls;

use async_openai::types::chat::{ChatCompletionRequestUserMessage, CreateChatCompletionRequest};
use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use self::accumulator::Chunk;
use self::stream::ChatStream;
use super::{
    CallOptions, Classification, ErrorBody, ModelResponse, ParsedRequest, Protocol, ReadError, RequestError,
    StreamAccumulator, StreamProtocol, UpstreamRequest,
};

/// The data of the event that ends a successful chat completions stream.
pub const DONE_EVENT: &str = "[DONE]";

pub struct ChatCompletions;

impl Protocol for ChatCompletions {
    fn get_path(&self) -> &'static str {
        "chat/completions"
    }

    fn get_operation_name(&self) -> &'static str {
        "chat"
    }

    fn allows_fallback_model(&self) -> bool {
        true
    }

    fn get_max_response_bytes(&self) -> usize {
        64 << 20
    }

    fn parse_request(&self, body: Vec<u8>, max_output_tokens: u32) -> Result<ParsedRequest, RequestError> {
        parse::parse_request(body, max_output_tokens)
    }

    fn build_request(
        &self,
        body: &RawValue,
        options: &CallOptions<'_>,
    ) -> serde_json::Result<(Bytes, UpstreamRequest)> {
        request_builder::build_request(body, options)
    }

    fn build_probe(&self) -> serde_json::Result<Box<RawValue>> {
        let messages = vec![ChatCompletionRequestUserMessage::from("Reply with OK.").into()];
        to_raw_value(&CreateChatCompletionRequest { messages, ..Default::default() })
    }

    fn parse_response(&self, json: String, _options: &CallOptions<'_>) -> Result<ModelResponse, ReadError> {
        if Chunk::parse(&json).is_some_and(|chunk| chunk.is_error()) {
            return Err(ReadError::ErrorResponse(json.into()));
        }
        model_response::parse_response(json).ok_or_else(ReadError::for_invalid_body)
    }

    fn classify_error(
        &self,
        status: u16,
        body: &ErrorBody,
        request: UpstreamRequest,
        options: &CallOptions<'_>,
    ) -> Option<Classification> {
        classify::classify_error(status, body, request, options.request_options)
    }

    fn get_streaming(&self) -> Option<&dyn StreamProtocol> {
        Some(self)
    }
}

impl StreamProtocol for ChatCompletions {
    fn create_accumulator(
        &self,
        request: UpstreamRequest,
        options: &CallOptions<'_>,
    ) -> Box<dyn StreamAccumulator> {
        Box::new(ChatStream::new(request, options))
    }

    fn replay_response(&self, response: &RawValue, include_usage: bool) -> Vec<String> {
        replay::convert_to_chunks(response, include_usage)
    }
}
