//! Stored responses. Their status is computed from tokio's clock, so background mode needs no task.

use std::collections::HashMap;

use http::Uri;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::super::MockResponse;
use super::super::region::TokenCharge;
use super::{
    ENCRYPTED_REASONING, StoreOperation, build_request_error, encode_ciphertext, get_elements, merge_objects,
    replace_id_prefix,
};

#[derive(Default)]
pub struct ResponseStore {
    pub(super) responses: HashMap<String, StoredResponse>,
    /// The background calls that are counted in `Stats::open_count`.
    pub(super) background_calls: Vec<BackgroundCall>,
    /// The response id and start time of each hosted tool call that is not yet counted.
    pub(super) scheduled_tools: Vec<(String, Instant)>,
}

pub(super) struct StoredResponse {
    pub input: Vec<Value>,
    pub initial_object: Value,
    pub final_object: Value,
    pub starts_at: Instant,
    pub ends_at: Instant,
}

pub struct BackgroundCall {
    pub id: String,
    pub ends_at: Instant,
    pub is_throttled: bool,
    pub is_cancelled: bool,
    pub charge: TokenCharge,
}

impl ResponseStore {
    pub fn count_responses(&self) -> usize {
        self.responses.len()
    }

    pub fn has_background_call(&self, id: &str) -> bool {
        self.background_calls.iter().any(|call| call.id == id)
    }

    pub fn take_ended_calls(&mut self, now: Instant) -> Vec<BackgroundCall> {
        self.background_calls.extract_if(.., |call| call.ends_at <= now).collect()
    }

    pub fn take_started_tool_count(&mut self, now: Instant) -> u64 {
        self.scheduled_tools.extract_if(.., |(_, starts_at)| *starts_at <= now).count() as u64
    }

    /// Stops the call if it is running. Returns whether the response was stored.
    pub fn remove_response(&mut self, id: &str) -> bool {
        self.stop_call(id, Instant::now());
        self.responses.remove(id).is_some()
    }

    fn stop_call(&mut self, id: &str, now: Instant) {
        self.scheduled_tools.retain(|(response_id, starts_at)| response_id != id || *starts_at <= now);
        if let Some(call) = self.background_calls.iter_mut().find(|call| call.id == id && call.ends_at > now)
        {
            (call.ends_at, call.is_cancelled) = (now, true);
        }
    }

    /// The input and output items of the response `id`, if it has ended.
    pub(super) fn find_history(&self, id: &str) -> Option<impl DoubleEndedIterator<Item = &Value> + use<'_>> {
        let response = self.responses.get(id).filter(|response| response.ends_at <= Instant::now())?;
        Some(response.input.iter().chain(get_elements(&response.final_object["output"])))
    }

    pub(super) fn find_item(&self, id: &str) -> Option<&Value> {
        self.find_history(&replace_id_prefix(id, "resp"))?.rfind(|item| item["id"] == id)
    }

    pub fn apply_operation(&mut self, operation: StoreOperation, id: &str, uri: &Uri) -> MockResponse {
        let now = Instant::now();
        if operation == StoreOperation::Delete && self.remove_response(id) {
            return MockResponse::from_json(200, &json!({"id": id, "object": "response", "deleted": true}));
        }
        let Some(response) = self.responses.get_mut(id) else {
            return build_request_error(404, None, None, &format!("Response with id '{id}' not found."));
        };
        let is_running = now < response.ends_at;
        if operation == StoreOperation::Cancel {
            if response.initial_object["background"] != true {
                return build_request_error(400, None, None, "Only background responses can be cancelled.");
            } else if is_running {
                response.final_object =
                    merge_objects(&response.initial_object, json!({"status": "cancelled"}));
                response.ends_at = now;
            } else if response.final_object["status"] != "cancelled" {
                return build_request_error(400, None, None, "Cannot cancel a completed response.");
            }
            let reply = MockResponse::from_json(200, &response.final_object);
            self.stop_call(id, now);
            return reply;
        }
        if is_running {
            let status = if now < response.starts_at { "queued" } else { "in_progress" };
            let object = merge_objects(&response.initial_object, json!({"status": status}));
            return MockResponse::from_json(200, &object);
        }
        let includes_encrypted_content = url::form_urlencoded::parse(uri.query().unwrap_or("").as_bytes())
            .any(|(name, value)| name == "include[]" && value == ENCRYPTED_REASONING);
        let mut object = response.final_object.clone();
        if let Some(Value::Object(item)) = object["output"].get_mut(0)
            && item["type"] == "reasoning"
        {
            item.shift_remove("encrypted_content");
            if includes_encrypted_content {
                item.insert(
                    "encrypted_content".into(),
                    encode_ciphertext(&replace_id_prefix(id, "rs")).into(),
                );
            }
        }
        MockResponse::from_json(200, &object)
    }
}
