//! Builds the upstream request: the client's body with `model`, the output limit and stream fields set.

use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use crate::protocol::call_options::encode_body;
use crate::protocol::raw_json::Fields;
use crate::protocol::{CallOptions, OutputLimitField, UpstreamRequest};

pub fn build_request(
    request: &RawValue,
    call_options: &CallOptions<'_>,
) -> serde_json::Result<(Bytes, UpstreamRequest)> {
    let mut fields: Fields<'_> = serde_json::from_str(request.get())?;
    let request_options = call_options.request_options;

    let client_limit = [OutputLimitField::MaxCompletionTokens, OutputLimitField::MaxTokens]
        .into_iter()
        .find_map(|field| Some((field, fields.read::<f64>(field.as_str())? as u32)));
    let default_field = if super::parse::is_reasoning_enabled(&fields) {
        OutputLimitField::MaxCompletionTokens
    } else {
        OutputLimitField::MaxTokens
    };
    let output_limit_field =
        request_options.limit_field.or(client_limit.map(|(field, _)| field)).unwrap_or(default_field);
    let output_limit = call_options.output_limit.map(|output_limit| (output_limit_field, output_limit));

    let is_client_streaming = fields.read("stream") == Some(true);
    let mut stream_options = fields.get("stream_options").map(Fields::from_raw).unwrap_or_default();
    let client_requests_usage = is_client_streaming && stream_options.read("include_usage") == Some(true);
    let can_stream = call_options.can_stream && !request_options.no_streaming && !requests_audio(&fields);
    let is_streaming_added = can_stream && !request_options.no_added_streaming && !client_requests_usage;
    let upstream_request = UpstreamRequest {
        output_limit_field: output_limit.map(|(field, _)| field),
        stream: is_streaming_added || (can_stream && is_client_streaming),
        is_client_streaming,
        choice_count: super::parse::parse_choice_count(&fields).unwrap_or(1),
        is_limit_modified: output_limit != client_limit,
        is_streaming_added,
        include_added: false,
    };

    stream_options.remove("include_usage");
    stream_options.set("include_usage", RawValue::TRUE);
    let (model, output_limit, stream_options) = (
        to_raw_value(call_options.model)?,
        to_raw_value(&call_options.output_limit)?,
        to_raw_value(&stream_options)?,
    );
    fields.set("model", &model);
    if let Some(field) = upstream_request.output_limit_field.filter(|_| upstream_request.is_limit_modified) {
        fields.remove(field.get_alternate().as_str());
        fields.set(field.as_str(), &output_limit);
    }
    if is_streaming_added {
        fields.set("stream", RawValue::TRUE);
        fields.set("stream_options", &stream_options);
    } else if !upstream_request.stream {
        fields.remove("stream");
        fields.remove("stream_options");
    }
    Ok((encode_body(&fields, request.get().len())?, upstream_request))
}

/// Streamed audio has separately encoded fragments and supports only one format.
fn requests_audio(fields: &Fields<'_>) -> bool {
    fields.get("audio").is_some()
        || fields.get("modalities").is_some_and(|modalities| modalities.get().contains("\"audio\""))
}
