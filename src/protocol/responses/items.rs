//! Input items: their references to stored state, their expansion, and their portable form.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::protocol::raw_json::{self, Fields};

/// Borrowed unless it had to be rewritten.
pub type Item<'a> = Cow<'a, RawValue>;

/// Calls that the client executes. Their `call_id` links them to their output, so they need no `id`.
const CLIENT_CALL_TYPES: [&str; 7] = [
    "function_call",
    "custom_tool_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "computer_call",
    "tool_search_call",
];
/// Items that work only with their `id`, on the resource that issued it, and cannot be dropped.
const RESOURCE_ITEM_TYPES: [&str; 3] = ["compaction", "mcp_approval_request", "mcp_approval_response"];

/// An input item that names a stored item instead of containing it.
pub struct ItemReference {
    pub id: String,
    /// False for a reasoning item without ciphertext, which can be dropped if it is not found.
    pub is_required: bool,
}

/// The request's `input` as items. A string is one user message.
pub fn list_input_items(request: &RawValue) -> Vec<Item<'_>> {
    let Some(input) = Fields::from_raw(request).get("input") else { return Vec::new() };
    if input.get().starts_with('"') {
        let message = RawValue::from_string(format!(r#"{{"role":"user","content":{input}}}"#));
        return message.into_iter().map(Cow::Owned).collect();
    }
    list_items(input).into_iter().map(Cow::Borrowed).collect()
}

pub fn list_output_items(response: &RawValue) -> Vec<&RawValue> {
    Fields::from_raw(response).get("output").map(list_items).unwrap_or_default()
}

fn list_items(array: &RawValue) -> Vec<&RawValue> {
    serde_json::from_str(array.get()).unwrap_or_default()
}

pub fn get_item_id(item: &RawValue) -> Option<String> {
    Fields::from_raw(item).read("id")
}

/// `None` for an item that the client wrote.
pub fn get_output_item_id(item: &RawValue) -> Option<String> {
    let fields = Fields::from_raw(item);
    let is_from_client = fields.read::<&str>("role").is_some_and(|role| role != "assistant")
        || fields.read::<&str>("type").is_some_and(|kind| kind.ends_with("_output"));
    fields.read("id").filter(|_| !is_from_client)
}

pub fn parse_reference(item: &RawValue) -> Option<ItemReference> {
    let fields = Fields::from_raw(item);
    let is_required = match fields.read::<&str>("type") {
        Some("item_reference") => true,
        None if fields.get("role").is_none() => true,
        Some("reasoning") if fields.get("encrypted_content").is_none() => false,
        _ => return None,
    };
    Some(ItemReference { id: fields.read("id")?, is_required })
}

/// Returns `request` with `history` before its input, and with each reference replaced from `stored_items`.
pub fn expand_request(
    request: &RawValue,
    history: &[Item<'_>],
    stored_items: &HashMap<String, &RawValue>,
) -> serde_json::Result<Vec<u8>> {
    let input_items = list_input_items(request);
    let resolve_reference = |item: &RawValue| stored_items.get(&parse_reference(item)?.id).copied();
    let resolved_items = input_items.iter().map(|item| resolve_reference(item).unwrap_or(item));
    let input = to_raw_value(&history.iter().map(AsRef::as_ref).chain(resolved_items).collect::<Vec<_>>())?;
    let mut fields = Fields::from_raw(request);
    fields.set("input", &input);
    serde_json::to_vec(&fields)
}

/// Removes what only the issuing resource can resolve: reasoning, hosted tool calls, and item ids.
pub fn to_portable_items<'a>(items: impl IntoIterator<Item = Item<'a>>) -> Vec<Item<'a>> {
    let convert_item = |item: Item<'a>| {
        let mut fields = Fields::from_raw(&item);
        let kind = fields.read::<&str>("type").unwrap_or("message");
        let is_hosted_call =
            kind == "mcp_list_tools" || (kind.ends_with("_call") && !CLIENT_CALL_TYPES.contains(&kind));
        if kind == "reasoning" || is_hosted_call {
            return None;
        }
        if fields.get("id").is_none() || RESOURCE_ITEM_TYPES.contains(&kind) {
            return Some(item);
        }
        fields.remove("id");
        to_raw_value(&fields).ok().map(Cow::Owned)
    };
    items.into_iter().filter_map(convert_item).collect()
}

/// Whether the request depends on state that cannot move to another resource.
pub(super) fn has_resource_state(request: &Fields<'_>) -> bool {
    let has_file = |part: &RawValue| Fields::from_raw(part).get("file_id").is_some();
    let is_scoped_item = |item: &RawValue| {
        let item = Fields::from_raw(item);
        item.read::<&str>("type").is_some_and(|kind| RESOURCE_ITEM_TYPES.contains(&kind))
            || has_item(item.get("content").or(item.get("output")), has_file)
    };
    let is_scoped_tool = |tool: &RawValue| {
        let tool = Fields::from_raw(tool);
        let is_scoped_container = |container: &RawValue| {
            container.get().starts_with('"')
                || Fields::from_raw(container).get("file_ids").is_some_and(|ids| !raw_json::is_blank(ids))
        };
        tool.get("vector_store_ids").is_some() || tool.get("container").is_some_and(is_scoped_container)
    };
    request.get("conversation").or(request.get("prompt")).is_some()
        || has_item(request.get("input"), is_scoped_item)
        || has_item(request.get("tools"), is_scoped_tool)
}

fn has_item(array: Option<&RawValue>, predicate: impl Fn(&RawValue) -> bool) -> bool {
    let mut is_found = false;
    raw_json::for_each_item(array.unwrap_or(RawValue::NULL), |item| is_found = is_found || predicate(item));
    is_found
}

/// The form in which `input_items` lists an item: with an id, a type, and message content as parts.
pub fn normalize_item(item: &RawValue, default_id: String) -> Value {
    let Ok(Value::Object(mut fields)) = serde_json::from_str(item.get()) else {
        return json!({"id": default_id});
    };
    if !fields.get("id").is_some_and(Value::is_string) {
        fields.insert("id".into(), default_id.into());
    }
    if *fields.entry("type").or_insert("message".into()) == "message" {
        fields.entry("status").or_insert("completed".into());
        let is_output = fields.get("role").is_some_and(|role| role == "assistant");
        if let Some(content) = fields.get_mut("content").filter(|content| content.is_string()) {
            *content = match is_output {
                true => json!([{"type": "output_text", "text": content, "annotations": []}]),
                false => json!([{"type": "input_text", "text": content}]),
            };
        }
    }
    fields.into()
}
