//! The Responses API: routes, request parsing and resource-scoped ids.

mod events;
mod generation;
mod store;
#[cfg(test)]
mod tests;
mod validation;

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE, Engine};
use http::{Method, Uri};
use serde_json::{Value, json};

pub use events::StreamFailure;
pub(super) use events::convert_to_stream_rejection;
pub(super) use generation::generate_response;
pub(super) use store::ResponseStore;
pub(super) use validation::resolve_input;

use super::MockResponse;

const MIN_API_VERSION: &str = "2025-03-01";
const ENCRYPTED_REASONING: &str = "reasoning.encrypted_content";
const CIPHERTEXT_PREFIX: &str = "gAAAAA";
const ID_NONCE_LENGTH: usize = 24;

/// Behavior that applies only to the Responses API.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResponsesProfile {
    /// Starts the output with a `reasoning` item even if `first_token` is `Fixed`.
    pub emits_reasoning: bool,
    /// A non-reasoning model rejects `include: ["reasoning.encrypted_content"]` with 400.
    pub rejects_include: bool,
    /// Accepts another region's encrypted reasoning and, with `store: false`, its item ids.
    pub accepts_foreign_state: bool,
    /// The time that a background response stays `queued`.
    pub queue_time: Duration,
    /// A background response fails with `rate_limit_exceeded` when its first token is due.
    pub fails_late: bool,
    pub rejects_background: bool,
    /// A poll that requests encrypted reasoning gets 400, as reported for stored responses.
    pub rejects_polled_include: bool,
    /// Sends the 429 of a streamed call as events after HTTP 200.
    pub throttles_in_stream: bool,
}

/// A create or compact request.
#[derive(Clone, Debug)]
pub struct ResponsesRequest {
    pub body: Value,
    /// `input` as items. Validation expands `previous_response_id` and item references into it.
    pub items: Vec<Value>,
    pub is_compaction: bool,
    pub is_background: bool,
    pub is_stored: bool,
    pub includes_encrypted_content: bool,
}

impl ResponsesRequest {
    pub(super) fn parse(bytes: &[u8], is_compaction: bool) -> Result<ResponsesRequest, String> {
        let body =
            serde_json::from_slice(bytes).map_err(|error| format!("Invalid request body: {error}."))?;
        let body = Value::Object(body);
        let items = match &body["input"] {
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            Value::Array(items) if items.iter().all(Value::is_object) => items.clone(),
            Value::Null => Vec::new(),
            _ => return Err("Invalid type for 'input': expected a string or an array of objects.".into()),
        };
        Ok(ResponsesRequest {
            items,
            is_compaction,
            is_background: body["background"] == true && !is_compaction,
            is_stored: body["store"] != false && !is_compaction,
            includes_encrypted_content: get_elements(&body["include"]).contains(&ENCRYPTED_REASONING.into()),
            body,
        })
    }

    pub(super) fn get_prompt(&self) -> String {
        self.items.iter().rfind(|item| item["role"] == "user").into_iter().flat_map(iter_texts).collect()
    }

    pub(super) fn count_tokens(&self) -> u64 {
        self.items.iter().chain([&self.body["instructions"]]).map(count_characters).sum::<u64>() / 4
    }

    fn find_tool(&self, type_prefix: &str) -> Option<&Value> {
        let has_type =
            |tool: &&Value| tool["type"].as_str().is_some_and(|name| name.starts_with(type_prefix));
        get_elements(&self.body["tools"]).iter().find(has_type)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StoreOperation {
    Retrieve,
    Cancel,
    Delete,
}

/// Returns the path after `/responses`, if `uri` is a Responses route.
pub(super) fn strip_route_prefix(uri: &Uri) -> Option<&str> {
    let strip_prefix = |prefix| uri.path().strip_prefix(prefix);
    strip_prefix("/openai/v1/responses").or_else(|| strip_prefix("/v1/responses")).or_else(|| {
        let version = uri.query()?.split('&').find_map(|pair| pair.strip_prefix("api-version="))?;
        strip_prefix("/openai/responses").filter(|_| version >= MIN_API_VERSION)
    })
}

/// Returns the operation and the response id.
pub(super) fn parse_store_route<'a>(method: &Method, uri: &'a Uri) -> Option<(StoreOperation, &'a str)> {
    let path = strip_route_prefix(uri)?.strip_prefix('/')?;
    match (method, path.split_once('/')) {
        (&Method::GET, None) => Some((StoreOperation::Retrieve, path)),
        (&Method::DELETE, None) => Some((StoreOperation::Delete, path)),
        (&Method::POST, Some((id, "cancel"))) => Some((StoreOperation::Cancel, id)),
        _ => None,
    }
}

/// `-pro` must be a whole segment of `name`, so that `gpt-prod` still serves chat completions.
pub(super) fn is_responses_only_deployment(name: &str) -> bool {
    name.contains("codex") || name.split('-').skip(1).any(|segment| segment == "pro")
}

/// The id is `resp_sim{nonce}_{region}`. The response's items have the same id with another prefix.
pub(super) fn build_response_id(region: &str, request_id: &str) -> String {
    format!("resp_sim{}_{region}", &request_id.replace('-', "")[..ID_NONCE_LENGTH])
}

fn replace_id_prefix(id: &str, prefix: &str) -> String {
    format!("{prefix}_{}", id.split_once('_').unwrap_or_default().1)
}

/// Returns `None` for an id that no simulated region issued, such as a client-generated one.
fn parse_id_region(id: &str) -> Option<&str> {
    let (nonce, region) = id.split_once("_sim")?.1.split_once('_')?;
    (nonce.len() == ID_NONCE_LENGTH).then_some(region)
}

fn encode_ciphertext(item_id: &str) -> String {
    format!("{CIPHERTEXT_PREFIX}{}", BASE64_URL_SAFE.encode(item_id))
}

/// Returns the id of the item that `ciphertext` was issued for.
fn decode_ciphertext(ciphertext: &str) -> Option<String> {
    String::from_utf8(BASE64_URL_SAFE.decode(ciphertext.strip_prefix(CIPHERTEXT_PREFIX)?).ok()?).ok()
}

pub(super) fn get_elements(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The texts of a string, a chat message or an item.
fn iter_texts(item: &Value) -> impl Iterator<Item = &str> {
    [item, &item["content"], &item["arguments"], &item["output"]].into_iter().flat_map(|value| {
        value.as_str().into_iter().chain(get_elements(value).iter().filter_map(|part| part["text"].as_str()))
    })
}

pub(super) fn count_characters(item: &Value) -> u64 {
    iter_texts(item).map(|text| text.chars().count() as u64).sum()
}

/// Returns a copy of the object `base` in which the members of `overrides` are set.
fn merge_objects(base: &Value, overrides: Value) -> Value {
    let mut merged = base.clone();
    if let (Value::Object(members), Value::Object(overrides)) = (&mut merged, overrides) {
        members.extend(overrides);
    }
    merged
}

fn build_request_error(status: u16, param: Option<&str>, code: Option<&str>, message: &str) -> MockResponse {
    let error = json!({"message": message, "type": "invalid_request_error", "param": param, "code": code});
    MockResponse::from_json(status, &json!({"error": error}))
}
