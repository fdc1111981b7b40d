//! Validates parameters and resource-scoped state, and expands references to stored items.

use serde_json::Value;

use super::super::{MockResponse, Profile, ReceivedRequest};
use super::{
    ResponseStore, ResponsesRequest, build_request_error, decode_ciphertext, get_elements, parse_id_region,
    replace_id_prefix,
};

const MAX_ID_LENGTH: usize = 64;

/// Returns the error response if `request` is an invalid Responses request.
pub fn resolve_input(
    request: &mut ReceivedRequest,
    profile: &Profile,
    region: &str,
    store: &ResponseStore,
) -> Option<MockResponse> {
    let call = request.responses.as_mut()?;
    let error = find_parameter_error(call, profile)
        .or_else(|| find_file_error(&call.body["input"], region))
        .or_else(|| find_file_error(&call.body["tools"], region))
        .or_else(|| call.items.iter().find_map(|item| find_item_error(item, call, profile, region, store)))
        .or_else(|| expand_references(call, store))
        .or_else(|| find_pairing_error(&call.items, profile));
    (request.prompt, request.prompt_tokens) = (call.get_prompt(), call.count_tokens());
    error
}

fn reject_parameter(param: &str, code: Option<&str>, message: &str) -> Option<MockResponse> {
    Some(build_request_error(400, Some(param), code, message))
}

fn find_parameter_error(call: &ResponsesRequest, profile: &Profile) -> Option<MockResponse> {
    if call.items.is_empty() && call.body["previous_response_id"].is_null() {
        reject_parameter("input", Some("missing_required_parameter"), "Missing required parameter: 'input'.")
    } else if call.body["max_output_tokens"].as_i64().is_some_and(|limit| limit < 16) {
        let message = "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.";
        reject_parameter("max_output_tokens", Some("integer_below_min_value"), message)
    } else if call.is_background && profile.responses.rejects_background {
        let message = "Unsupported parameter: 'background' is not supported with this model.";
        reject_parameter("background", Some("unsupported_parameter"), message)
    } else if call.is_background && !call.is_stored {
        reject_parameter("store", None, "Background mode requires 'store' to be true.")
    } else if call.includes_encrypted_content && profile.responses.rejects_include && !profile.is_reasoning()
    {
        reject_parameter("include", None, "Encrypted content is not supported with this model.")
    } else {
        None
    }
}

/// A file or vector store exists in the regions whose name its id contains.
fn find_file_error(value: &Value, region: &str) -> Option<MockResponse> {
    let is_missing = |id: &&str| !id.contains(region);
    let find_missing_id = |name| get_elements(&value[name]).iter().filter_map(Value::as_str).find(is_missing);
    if let Some(id) = value["file_id"].as_str().filter(is_missing).or_else(|| find_missing_id("file_ids")) {
        return reject_parameter("input", None, &format!("File with id '{id}' not found."));
    }
    if let Some(id) = find_missing_id("vector_store_ids") {
        return Some(build_request_error(
            404,
            None,
            None,
            &format!("Vector store with id '{id}' not found."),
        ));
    }
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    members.chain(get_elements(value)).find_map(|child| find_file_error(child, region))
}

fn is_reference(item: &Value) -> bool {
    item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null())
}

fn find_item_error(
    item: &Value,
    call: &ResponsesRequest,
    profile: &Profile,
    region: &str,
    store: &ResponseStore,
) -> Option<MockResponse> {
    let id = item["id"].as_str().unwrap_or_default();
    let is_foreign = |id: &str| parse_id_region(id).is_some_and(|issuer| issuer != region);
    let accepts_foreign_state = profile.responses.accepts_foreign_state && item["type"] != "compaction";
    let accepts_foreign_id = accepts_foreign_state && !call.is_stored;
    let is_valid_ciphertext = |ciphertext| {
        decode_ciphertext(ciphertext).is_some_and(|bound_id| {
            (id.is_empty() || id == bound_id) && (accepts_foreign_state || !is_foreign(&bound_id))
        })
    };
    let ciphertext = item["encrypted_content"].as_str();
    if id.len().max(item["call_id"].as_str().map_or(0, str::len)) > MAX_ID_LENGTH {
        let message = "Invalid 'input': id too long. Expected a string with maximum length 64.";
        reject_parameter("input", Some("string_above_max_length"), message)
    } else if is_reference(item) {
        None
    } else if !ciphertext.is_none_or(is_valid_ciphertext) {
        let message = format!("The encrypted content for item {id} could not be verified.");
        Some(build_request_error(400, None, Some("invalid_encrypted_content"), &message))
    } else if is_foreign(id) && !accepts_foreign_id {
        let message = "The requested item was created under a different Azure OpenAI resource. \
                       Use the same resource that created the item to access it.";
        reject_parameter("input", None, message)
    } else if id.starts_with("rs_") && ciphertext.is_none() && store.find_item(id).is_none() {
        let message =
            format!("Item with id '{id}' not found. Items are not persisted when `store` is set to false.");
        Some(build_request_error(404, Some("input"), None, &message))
    } else {
        None
    }
}

fn expand_references(call: &mut ResponsesRequest, store: &ResponseStore) -> Option<MockResponse> {
    for item in call.items.iter_mut().filter(|item| is_reference(item)) {
        let id = item["id"].as_str().unwrap_or_default();
        let Some(stored_item) = store.find_item(id) else {
            return reject_parameter("input", None, &format!("Item with id '{id}' not found."));
        };
        *item = stored_item.clone();
    }
    let id = call.body["previous_response_id"].as_str()?;
    let Some(history) = store.find_history(id) else {
        let message = format!("Previous response with id '{id}' not found.");
        return reject_parameter("previous_response_id", Some("previous_response_not_found"), &message);
    };
    call.items.splice(..0, history.cloned());
    None
}

/// Finds an output without its call, or an item without the reasoning item of its response.
fn find_pairing_error(items: &[Value], profile: &Profile) -> Option<MockResponse> {
    let mut preceding_ids = std::collections::HashSet::new();
    for item in items {
        let [item_type, id, call_id] =
            ["type", "id", "call_id"].map(|name| item[name].as_str().unwrap_or(""));
        if item_type == "function_call_output" && !preceding_ids.contains(call_id) {
            let message = format!("No tool call found for function call output with call_id {call_id}.");
            return reject_parameter("input", None, &message);
        }
        let needs_reasoning = profile.is_reasoning() && (id.starts_with("msg_") || id.starts_with("fc_"));
        let reasoning_id = replace_id_prefix(id, "rs");
        if needs_reasoning && parse_id_region(id).is_some() && !preceding_ids.contains(&reasoning_id) {
            let message = format!(
                "Item '{id}' of type '{item_type}' was provided without its required 'reasoning' item: \
                 '{reasoning_id}'."
            );
            return reject_parameter("input", None, &message);
        }
        preceding_ids.extend([id, call_id].into_iter().filter(|id| !id.is_empty()).map(str::to_owned));
        preceding_ids.extend(item["encrypted_content"].as_str().and_then(decode_ciphertext));
    }
    None
}
