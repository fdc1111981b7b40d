//! Builds the upstream request: stateless unless it runs in the service's background mode.

use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use super::{ENCRYPTED_REASONING, Responses, items};
use crate::protocol::call_options::encode_body;
use crate::protocol::raw_json::Fields;
use crate::protocol::{CallOptions, UpstreamRequest};

pub fn build_request(
    operation: Responses,
    body: &RawValue,
    call: &CallOptions<'_>,
) -> serde_json::Result<(Bytes, UpstreamRequest)> {
    let (model, output_limit, options) =
        (to_raw_value(call.model)?, to_raw_value(&call.output_limit)?, call.request_options);
    let portable_input = options
        .portable_input
        .then(|| to_raw_value(&items::to_portable_items(items::list_input_items(body))))
        .transpose()?;
    let mut fields: Fields<'_> = serde_json::from_str(body.get())?;
    fields.set("model", &model);
    fields.remove("previous_response_id");
    if let Some(input) = &portable_input {
        fields.set("input", input);
    }
    if operation == Responses::Compact {
        return Ok((encode_body(&fields, body.get().len())?, UpstreamRequest::default()));
    }

    let client_stream = fields.read("stream") == Some(true);
    let can_stream = call.can_stream && !options.no_streaming;
    // A foreground stream cannot be resumed, so its client waits for the result of a background call.
    let stream = match call.is_background {
        true => can_stream && client_stream && fields.read("background") == Some(true),
        false => can_stream && (client_stream || !options.no_added_streaming),
    };
    let mut include: Vec<String> = fields.read("include").unwrap_or_default();
    let request = UpstreamRequest {
        stream,
        is_client_streaming: client_stream,
        is_limit_modified: call.output_limit
            != fields.read::<f64>("max_output_tokens").map(|limit| limit as u32),
        is_streaming_added: stream && !client_stream,
        // Without storage at the service, only the ciphertext carries reasoning to the next turn.
        include_added: !options.no_added_include
            && fields.read("store") != Some(false)
            && !include.iter().any(|name| name == ENCRYPTED_REASONING),
        ..UpstreamRequest::default()
    };
    include.push(ENCRYPTED_REASONING.into());
    let include = to_raw_value(&include)?;
    if request.include_added {
        fields.set("include", &include);
    }
    if request.is_limit_modified {
        fields.set("max_output_tokens", &output_limit);
    }
    if stream {
        fields.set("stream", RawValue::TRUE);
    } else {
        fields.remove("stream");
        fields.remove("stream_options");
    }
    if call.is_background {
        fields.set("background", RawValue::TRUE);
        fields.set("store", RawValue::TRUE);
    } else {
        fields.remove("background");
        fields.remove("background_options");
        // The service appends only a stored response to its conversation.
        if fields.get("conversation").is_none() {
            fields.set("store", RawValue::FALSE);
        }
    }
    Ok((encode_body(&fields, body.get().len())?, request))
}
