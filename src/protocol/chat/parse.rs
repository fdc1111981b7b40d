//! Validates only the fields that Outlast depends on. The model service validates the rest.

use crate::protocol::raw_json::{self, Fields};
use crate::protocol::request::{
    build_invalid_error, is_object, parse_flag, parse_json_body, parse_model, parse_positive_integer,
    parse_top_level_fields,
};
use crate::protocol::token_estimate::estimate_prompt_tokens;
use crate::protocol::{ParsedRequest, RequestError, RequestMetadata, affinity};

const MAX_CHOICES: u64 = 128;

/// Fields that Outlast reads or sets. The model service could interpret a duplicate or a case variant
/// differently, which would bypass the output token limit check.
const RESERVED_FIELDS: [&str; 7] =
    ["model", "messages", "n", "stream", "stream_options", "max_tokens", "max_completion_tokens"];

pub fn parse_request(body: Vec<u8>, max_output_tokens: u32) -> Result<ParsedRequest, RequestError> {
    let json = parse_json_body(body)?;
    let fields = parse_top_level_fields(&json, &RESERVED_FIELDS)?;
    check_messages(&fields)?;
    let stream_options = fields.get("stream_options");
    if stream_options.is_some_and(|stream_options| !is_object(stream_options)) {
        return Err(build_invalid_error("`stream_options` must be an object"));
    }
    let model = parse_model(&fields)?;
    let prompt_tokens =
        estimate_prompt_tokens(&fields, &["messages"], &["tools", "functions", "response_format"]);
    let metadata = RequestMetadata {
        output_limit: parse_output_limit(&fields, max_output_tokens)?,
        choices: parse_choice_count(&fields)?,
        stream: parse_flag(&fields, "stream")?,
        stream_usage: parse_flag(&stream_options.map(Fields::from_raw).unwrap_or_default(), "include_usage")?,
        reasoning: is_reasoning_enabled(&fields),
        prompt_tokens,
        affinity: affinity::compute_affinity(&fields, "messages", prompt_tokens),
        ..RequestMetadata::default()
    };
    Ok(ParsedRequest { body: json, model, metadata })
}

fn check_messages(fields: &Fields<'_>) -> Result<(), RequestError> {
    const EXAMPLE_MESSAGE: &str = r#"{"role": "user", "content": "Hello"}"#;
    if fields.get("messages").is_none() && fields.get("input").is_some() {
        return Err(build_invalid_error(
            "the request has `input` and no `messages`: use `?api=embeddings` or `--api embeddings`, or likewise `responses`",
        ));
    }
    let Some(messages) = fields.get("messages") else {
        return Err(build_invalid_error(format!(
            "the request has no `messages`: send an array such as [{EXAMPLE_MESSAGE}]"
        )));
    };
    if !messages.get().starts_with('[') {
        return Err(build_invalid_error(format!("`messages` must be an array, such as [{EXAMPLE_MESSAGE}]")));
    }
    let (mut message_count, mut first_invalid_index) = (0_usize, None);
    raw_json::for_each_item(messages, |message| {
        if !is_object(message) {
            first_invalid_index.get_or_insert(message_count);
        }
        message_count += 1;
    });
    match first_invalid_index {
        Some(index) => Err(build_invalid_error(format!(
            "`messages[{index}]` must be an object, such as {EXAMPLE_MESSAGE}"
        ))),
        None if message_count == 0 => {
            Err(build_invalid_error("`messages` is empty: send at least one message"))
        }
        None => Ok(()),
    }
}

fn parse_output_limit(fields: &Fields<'_>, maximum: u32) -> Result<Option<u32>, RequestError> {
    let limits = (
        parse_positive_integer(fields, "max_tokens")?,
        parse_positive_integer(fields, "max_completion_tokens")?,
    );
    let Some(requested) = limits.0.max(limits.1) else { return Ok(None) };
    let limit = u32::try_from(requested).ok().filter(|limit| *limit <= maximum);
    match (limit, limits) {
        (None, _) => Err(RequestError::OutputLimitTooLarge { requested, maximum }),
        (_, (Some(max_tokens), Some(max_completion_tokens))) if max_tokens != max_completion_tokens => Err(
            build_invalid_error("`max_tokens` and `max_completion_tokens` disagree: send only one of them"),
        ),
        _ => Ok(limit),
    }
}

pub fn parse_choice_count(fields: &Fields<'_>) -> Result<u32, RequestError> {
    match parse_positive_integer(fields, "n")?.unwrap_or(1) {
        n @ ..=MAX_CHOICES => Ok(n as u32),
        _ => Err(build_invalid_error(format!("`n` must be at most {MAX_CHOICES}"))),
    }
}

/// Checks OpenAI's `reasoning_effort` and the equivalent fields of compatible servers.
pub fn is_reasoning_enabled(fields: &Fields<'_>) -> bool {
    let field_equals = |fields: &Fields<'_>, name, expected: &str| {
        fields.read::<String>(name).is_some_and(|value| value.trim().eq_ignore_ascii_case(expected))
    };
    let is_enabled = |name| {
        fields.get(name).is_some_and(|value| {
            let options = Fields::from_raw(value);
            let is_disabled = field_equals(&options, "effort", "none")
                || field_equals(&options, "type", "disabled")
                || options.read("enabled") == Some(false);
            value.get() == "true" || !(options.0.is_empty() || is_disabled)
        })
    };
    let has_effort = fields.get("reasoning_effort").is_some_and(|value| !raw_json::is_blank(value));
    (has_effort && !field_equals(fields, "reasoning_effort", "none"))
        || ["reasoning", "thinking", "enable_thinking"].into_iter().any(is_enabled)
}
