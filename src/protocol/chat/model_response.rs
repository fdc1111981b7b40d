//! Extracts the usage, model and finish state from a complete chat completion.

use serde_json::value::RawValue;

use crate::protocol::ModelResponse;
use crate::protocol::Usage;
use crate::protocol::raw_json::{self, Fields};

/// Returns `None` unless `json` has at least one choice, and each has a `message` or a `finish_reason`.
pub fn parse_response(json: String) -> Option<ModelResponse> {
    let completion = RawValue::from_string(json).ok()?;
    let fields = Fields::from_raw(&completion);
    let (mut has_choices, mut is_valid, mut hit_output_limit, mut is_empty) = (false, true, false, true);
    raw_json::for_each_item(fields.get("choices")?, |choice| {
        let choice = Fields::from_raw(choice);
        let (message, finish_reason) = (choice.get("message"), choice.get("finish_reason"));
        let message_fields = message.map(Fields::from_raw).unwrap_or_default();
        has_choices = true;
        is_valid &= message.or(finish_reason).is_some();
        hit_output_limit |= finish_reason.is_some_and(|finish_reason| finish_reason.get() == r#""length""#);
        is_empty &= ["content", "refusal", "audio", "tool_calls", "function_call"]
            .into_iter()
            .all(|name| message_fields.get(name).is_none_or(raw_json::is_blank));
    });
    let usage = fields.get("usage").and_then(parse_usage);
    let model = fields.read::<String>("model");
    (has_choices && is_valid).then(|| ModelResponse {
        hit_output_limit,
        is_empty,
        ..ModelResponse::new(completion, usage, model.as_deref())
    })
}

fn parse_usage(json: &RawValue) -> Option<Usage> {
    let usage = Fields::from_raw(json);
    let token_details = usage.get("completion_tokens_details").map(Fields::from_raw).unwrap_or_default();
    Some(Usage {
        prompt_tokens: usage.read("prompt_tokens")?,
        completion_tokens: usage.read("completion_tokens")?,
        reasoning_tokens: token_details
            .read("reasoning_tokens")
            .or_else(|| usage.read("reasoning_tokens"))
            .unwrap_or(0),
    })
}
