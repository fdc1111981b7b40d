//! Response objects: those that the service returns, and placeholders for jobs without a result.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::items::list_output_items;
use crate::protocol::raw_json::Fields;
use crate::protocol::{ErrorKind, ModelResponse, ReadError, ResponseStatus, Usage};

/// Small request fields that a response object repeats. `tools` may hold secrets, and `instructions` a prompt.
const ECHOED_FIELDS: [&str; 8] = [
    "metadata",
    "tool_choice",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "max_output_tokens",
    "reasoning",
    "truncation",
];
const MAX_ECHOED_FIELD_BYTES: usize = 16 << 10;

/// `overrides` replace the object's fields. An unfinished response is valid only if `is_background`.
pub(super) fn parse_response(
    json: &str,
    overrides: Option<&RawValue>,
    is_background: bool,
) -> Result<ModelResponse, ReadError> {
    let fields: Fields<'_> = serde_json::from_str(json).map_err(|_| ReadError::for_invalid_body())?;
    let status_name = fields.read::<&str>("status");
    let status = match (status_name, fields.get("error")) {
        (_, Some(error)) => return Err(ReadError::ErrorResponse(format!(r#"{{"error":{error}}}"#).into())),
        (Some("failed" | "cancelled"), _) if is_background => {
            let error =
                json!({"error": {"code": "server_error", "message": "the response ended without a result"}});
            return Err(ReadError::ErrorResponse(error.to_string().into()));
        }
        (Some("failed" | "cancelled"), _) => {
            return Err(ReadError::new(
                ErrorKind::Unavailable,
                "the response ended without a result or an error",
            ));
        }
        (Some("queued"), _) if is_background => ResponseStatus::Queued,
        (Some("in_progress"), _) if is_background => ResponseStatus::InProgress,
        (Some("completed" | "incomplete") | None, _) if fields.get("output").is_some() => {
            ResponseStatus::Finished
        }
        _ => return Err(ReadError::for_invalid_body()),
    };
    let upstream_id = get_upstream_id(&fields).filter(|_| is_background);
    if upstream_id.is_none() && status != ResponseStatus::Finished {
        return Err(ReadError::for_invalid_body());
    }
    let reason =
        fields.get("incomplete_details").and_then(|details| Fields::from_raw(details).read::<&str>("reason"));
    let (usage, model) = (fields.get("usage").and_then(parse_usage), fields.read::<String>("model"));
    let body = apply_overrides(fields, overrides).map_err(|_| ReadError::for_invalid_body())?;
    let is_reasoning = |item: &&RawValue| Fields::from_raw(item).read("type") == Some("reasoning");
    Ok(ModelResponse {
        status,
        upstream_id,
        hit_output_limit: reason == Some("max_output_tokens"),
        is_empty: list_output_items(&body).iter().all(is_reasoning),
        ..ModelResponse::new(body, usage, model.as_deref())
    })
}

/// `None` unless the id is safe to use as a URL path segment.
pub(super) fn get_upstream_id(response: &Fields<'_>) -> Option<String> {
    let is_safe = |id: &String| {
        (1..=512).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-=".contains(&byte))
    };
    response.read("id").filter(is_safe)
}

pub(super) fn apply_overrides<'a>(
    mut response: Fields<'a>,
    overrides: Option<&'a RawValue>,
) -> serde_json::Result<Box<RawValue>> {
    for (name, value) in overrides.map(Fields::from_raw).unwrap_or_default().0 {
        match response.0.iter_mut().find(|(key, _)| *key == name) {
            Some(field) => field.1 = value,
            None => response.0.push((name, value)),
        }
    }
    to_raw_value(&response)
}

fn parse_usage(json: &RawValue) -> Option<Usage> {
    let usage = Fields::from_raw(json);
    let details = usage.get("output_tokens_details").map(Fields::from_raw).unwrap_or_default();
    Some(Usage {
        prompt_tokens: usage.read("input_tokens")?,
        completion_tokens: usage.read("output_tokens")?,
        reasoning_tokens: details.read("reasoning_tokens").unwrap_or(0),
    })
}

pub fn select_echoed_fields(request: &Fields<'_>) -> Map<String, Value> {
    let fields = request
        .iter()
        .filter(|(name, value)| ECHOED_FIELDS.contains(name) && value.get().len() <= MAX_ECHOED_FIELD_BYTES);
    fields.filter_map(|(name, _)| Some((name.to_owned(), request.read(name)?))).collect()
}

/// A response object without output, with the API's defaults for the required fields.
pub fn build_placeholder(model: &str, created_at: u64, status: &str) -> Value {
    json!({
        "id": null, "object": "response", "created_at": created_at, "status": status, "model": model, "output": [],
        "error": null, "incomplete_details": null, "instructions": null, "metadata": {}, "tools": [],
        "tool_choice": "auto", "parallel_tool_calls": true, "temperature": 1.0, "top_p": 1.0, "usage": null,
    })
}
