//! The embeddings API. Vectors are passed through as JSON text, whatever their encoding.

mod input;
mod output;
#[cfg(test)]
mod tests;

use async_openai::types::embeddings::CreateEmbeddingRequest;
use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use super::call_options::encode_body;
use super::raw_json::Fields;
use super::{
    CallOptions, ModelResponse, ParsedRequest, Protocol, ReadError, RequestError, Segment, SplitProtocol,
    UpstreamRequest,
};

pub struct Embeddings;

impl Protocol for Embeddings {
    fn get_path(&self) -> &'static str {
        "embeddings"
    }

    fn get_operation_name(&self) -> &'static str {
        "embeddings"
    }

    /// Vectors of different models are not comparable, and would corrupt an index without any error.
    fn allows_fallback_model(&self) -> bool {
        false
    }

    /// 2,048 vectors of 3,072 dimensions take about 140 MB as indented JSON numbers.
    fn get_max_response_bytes(&self) -> usize {
        256 << 20
    }

    fn parse_request(&self, body: Vec<u8>, _max_output_tokens: u32) -> Result<ParsedRequest, RequestError> {
        input::parse_request(body)
    }

    fn build_request(
        &self,
        body: &RawValue,
        options: &CallOptions<'_>,
    ) -> serde_json::Result<(Bytes, UpstreamRequest)> {
        let model = to_raw_value(options.model)?;
        let mut fields: Fields<'_> = serde_json::from_str(body.get())?;
        fields.set("model", &model);
        Ok((encode_body(&fields, body.get().len())?, UpstreamRequest::default()))
    }

    /// An array, because some models on Azure reject a single string.
    fn build_probe(&self) -> serde_json::Result<Box<RawValue>> {
        to_raw_value(&CreateEmbeddingRequest { input: vec!["OK"].into(), ..Default::default() })
    }

    fn parse_response(&self, json: String, _options: &CallOptions<'_>) -> Result<ModelResponse, ReadError> {
        output::parse_response(json)
    }

    fn get_splitting(&self) -> Option<&dyn SplitProtocol> {
        Some(self)
    }
}

impl SplitProtocol for Embeddings {
    fn select_segment(
        &self,
        body: &RawValue,
        start_index: u32,
        max_tokens: u64,
    ) -> serde_json::Result<(Segment, Option<Box<RawValue>>)> {
        input::select_segment(body, start_index, max_tokens)
    }

    fn merge_responses(&self, responses: &[(Segment, Bytes)]) -> serde_json::Result<Box<RawValue>> {
        output::merge_responses(responses)
    }
}
