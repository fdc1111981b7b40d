//! Validates a Responses request, and derives what scheduling needs from its input and tools.

use serde_json::value::RawValue;

use super::{Responses, items};
use crate::protocol::raw_json::{self, Fields};
use crate::protocol::request::{
    build_invalid_error, parse_flag, parse_json_body, parse_model, parse_positive_integer,
    parse_top_level_fields,
};
use crate::protocol::token_estimate::estimate_prompt_tokens;
use crate::protocol::{ParsedRequest, RequestError, RequestMetadata, affinity};

/// Fields that Outlast reads or sets.
const RESERVED_FIELDS: [&str; 10] = [
    "model",
    "input",
    "stream",
    "store",
    "background",
    "include",
    "max_output_tokens",
    "previous_response_id",
    "conversation",
    "tools",
];
/// Tools that the client executes, or whose repetition only costs money. Any other may have side effects.
const REPEATABLE_TOOLS: [&str; 11] = [
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "computer",
    "computer_use_preview",
    "file_search",
    "tool_search",
    "image_generation",
    "web_search",
];

pub fn parse_request(
    operation: Responses,
    body: Vec<u8>,
    max_output_tokens: u32,
) -> Result<ParsedRequest, RequestError> {
    let json = parse_json_body(body)?;
    let fields = parse_top_level_fields(&json, &RESERVED_FIELDS)?;
    let is_present = |name| fields.get(name).is_some();
    if fields.get("input").is_some_and(|input| !input.get().starts_with(['"', '['])) {
        return Err(build_invalid_error("`input` must be a string or an array of items"));
    }
    if !["input", "previous_response_id", "conversation", "prompt"].into_iter().any(is_present) {
        return Err(build_invalid_error("the request has no `input`: send a string or an array of items"));
    }
    if is_present("previous_response_id") && fields.read::<String>("previous_response_id").is_none() {
        return Err(build_invalid_error("`previous_response_id` must be a string"));
    }
    if is_present("previous_response_id") && is_present("conversation") {
        return Err(build_invalid_error(
            "`previous_response_id` and `conversation` exclude each other: send one",
        ));
    }
    let is_create = operation == Responses::Create;
    let is_stored = is_create && (!is_present("store") || parse_flag(&fields, "store")?);
    let is_background = parse_flag(&fields, "background")?;
    if is_background && !is_stored {
        return Err(build_invalid_error("`background` requires `store` to be true"));
    }
    let requested_limit = parse_positive_integer(&fields, "max_output_tokens")?;
    if let Some(requested) = requested_limit.filter(|&limit| limit > max_output_tokens.into()) {
        return Err(RequestError::OutputLimitTooLarge { requested, maximum: max_output_tokens });
    }

    let prompt_tokens = estimate_prompt_tokens(&fields, &["instructions", "input"], &["tools", "text"]);
    let mut has_side_effects = is_present("conversation");
    raw_json::for_each_item(fields.get("tools").unwrap_or(RawValue::NULL), |tool| {
        has_side_effects |= !is_repeatable(tool)
    });
    let reasoning = fields.get("reasoning").map(Fields::from_raw);
    let metadata = RequestMetadata {
        prompt_tokens,
        output_limit: requested_limit.map(|limit| limit as u32),
        choices: 1,
        stream: is_create && parse_flag(&fields, "stream")?,
        reasoning: reasoning.is_some_and(|options| options.read::<&str>("effort") != Some("none")),
        affinity: affinity::compute_affinity(&fields, "input", prompt_tokens),
        has_side_effects,
        has_resource_state: items::has_resource_state(&fields),
        is_stored,
        is_background,
        ..RequestMetadata::default()
    };
    let model = parse_model(&fields)?;
    Ok(ParsedRequest { body: json, model, metadata })
}

fn is_repeatable(tool: &RawValue) -> bool {
    let tool = Fields::from_raw(tool);
    let get_type = |object: Option<&RawValue>| Fields::from_raw(object?).read::<String>("type");
    match tool.read::<&str>("type").unwrap_or_default() {
        // A new container without network access.
        "code_interpreter" => {
            let network_policy =
                tool.get("container").and_then(|container| Fields::from_raw(container).get("network_policy"));
            get_type(tool.get("container")).as_deref() == Some("auto")
                && get_type(network_policy).is_none_or(|policy| policy == "disabled")
        }
        "shell" => get_type(tool.get("environment")).as_deref() == Some("local"),
        name => REPEATABLE_TOOLS.contains(&name) || name.starts_with("web_search_"),
    }
}
