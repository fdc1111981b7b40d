//! Detects rejections that Outlast's own modifications of a chat request may have caused.

use crate::protocol::{
    Classification, ErrorBody, ErrorKind, OutputLimitField, RequestOptions, UpstreamRequest,
};

pub fn classify_error(
    status: u16,
    body: &ErrorBody,
    request: UpstreamRequest,
    options: RequestOptions,
) -> Option<Classification> {
    let is_context_exceeded = body.is_context_exceeded();
    // Added stream fields do not affect the context length. An added output token limit does.
    let is_modified = request.is_limit_modified || (request.is_streaming_added && !is_context_exceeded);
    // `max_completion_tokens` is the last name tried, which prevents a loop if both names are rejected.
    let can_rename = options.limit_field != Some(OutputLimitField::MaxCompletionTokens);
    let mentions_streaming =
        ["stream", "streaming", "stream_options"].iter().any(|field| body.mentions_field(field));

    let (next_options, cause) = if let Some(field) = request.output_limit_field
        && can_rename
        && body.mentions_field(field.as_str())
        && is_unsupported_error(body)
    {
        let alternate_field = field.get_alternate();
        let cause =
            format!("the deployment requires `{}` instead of `{}`", alternate_field.as_str(), field.as_str());
        (RequestOptions { limit_field: Some(alternate_field), ..options }, cause)
    } else if is_modified && !options.unmodified && matches!(status, 400 | 422) {
        (RequestOptions::UNMODIFIED, "the service rejected the modified request".into())
    } else if request.stream && mentions_streaming && !is_context_exceeded {
        (RequestOptions { no_streaming: true, ..options }, "the service rejected streaming".into())
    } else {
        return None;
    };
    Some((ErrorKind::UnsupportedOptions(next_options), cause))
}

/// Whether a field's name, as opposed to its value, was rejected.
fn is_unsupported_error(body: &ErrorBody) -> bool {
    body.has_code(&["unsupportedparameter", "unknownparameter", "unsupportedvalue"])
        || body.message_contains(&[
            "unsupported",
            "not support",
            "unrecognized",
            "unknown",
            "unexpected",
            "not permitted",
            "not allowed",
            "not enabled",
            "not available",
            "disabled",
            "extra parameters",
        ])
}
