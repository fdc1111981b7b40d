//! Detects rejections of another resource's state, and of Outlast's own modifications of a request.

use crate::protocol::{CallOptions, Classification, ErrorBody, ErrorKind, RequestOptions, UpstreamRequest};

const STATE_ERROR_CODES: &[&str] = &["invalidencryptedcontent", "previousresponsenotfound"];
const STATE_ERROR_PHRASES: &[&str] = &[
    "different azure openai resource",
    "item with id",
    "without its required",
    "continuation identit",
    "could not be decrypted",
    "could not be verified",
];
const RESOURCE_NAMES: &[&str] = &["file", "vector store", "container", "conversation", "prompt with id"];

pub fn classify_error(
    status: u16,
    body: &ErrorBody,
    request: UpstreamRequest,
    call: &CallOptions<'_>,
) -> Option<Classification> {
    let options = call.request_options;
    let is_item_error = body.has_code(STATE_ERROR_CODES) || body.message_contains(STATE_ERROR_PHRASES);
    let is_missing_resource = body.message_contains(RESOURCE_NAMES) && body.message_contains(&["not found"]);
    let is_modified =
        request.is_limit_modified || (request.is_streaming_added && !body.is_context_exceeded());

    let (next_options, cause) = if is_item_error && !options.portable_input {
        (
            RequestOptions { portable_input: true, ..options },
            "the service rejected an item of an earlier response",
        )
    } else if is_item_error || is_missing_resource {
        return Some((
            ErrorKind::ForeignState,
            "the request refers to state that this resource does not have".into(),
        ));
    } else if !matches!(status, 400 | 422) {
        return None;
    } else if request.include_added
        && (body.mentions_field("include") || body.message_contains(&["encrypted content"]))
    {
        (
            RequestOptions { no_added_include: true, ..options },
            "the model does not return encrypted reasoning",
        )
    } else if call.is_background && ["background", "store"].iter().any(|field| body.mentions_field(field)) {
        (RequestOptions { no_background: true, ..options }, "the service rejected background mode")
    } else if is_modified && !options.unmodified {
        (
            RequestOptions { no_added_streaming: true, unmodified: true, ..options },
            "the service rejected the modified request",
        )
    } else if request.stream && ["stream", "streaming"].iter().any(|field| body.mentions_field(field)) {
        (RequestOptions { no_streaming: true, ..options }, "the service rejected streaming")
    } else {
        return None;
    };
    Some((ErrorKind::UnsupportedOptions(next_options), cause.into()))
}
