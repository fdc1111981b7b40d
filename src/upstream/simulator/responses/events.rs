//! Server-sent events, and streams that fail after HTTP 200.

use std::time::Duration;

use serde_json::{Value, json};

use super::super::{BodyEnd, MockResponse, ReceivedRequest};
use super::merge_objects;

pub(super) const CREATED_TIMESTAMP: u64 = 1_798_761_600;
pub(super) const RATE_LIMIT_MESSAGE: &str = "Your requests to this model have exceeded the rate limit.";
const NO_CAPACITY_MESSAGE: &str = "The system is currently experiencing high demand and cannot process your \
                                   request. Your request exceeds the maximum usage size allowed during peak load.";

/// How a stream fails after `response.created`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum StreamFailure {
    /// `response.failed` with `error: null`, then a nested `rate_limit_exceeded` error. Has `retry-after: 1`.
    FailedThenRateLimitError,
    /// `response.failed` with `error.code: "rate_limit_exceeded"`.
    FailedWithRateLimit,
    /// A nested `no_capacity` error, without `response.failed`.
    NoCapacityError,
    /// `response.failed` without an error or usage.
    FailedWithoutError,
    /// `response.in_progress`, then the body ends without a terminal event.
    MissingTerminalEvent,
}

impl MockResponse {
    /// A 200 Responses stream that has no output and counts as failed.
    pub fn from_stream_failure(failure: StreamFailure) -> MockResponse {
        let object = build_initial_object("resp_mock", &json!({"model": "mock"}));
        let mut events = EventWriter::new(true);
        events.write_object("created", &object);
        match failure {
            StreamFailure::FailedThenRateLimitError => {
                events.write_failure(&object, Value::Null);
                events.write_error("rate_limit_exceeded", RATE_LIMIT_MESSAGE);
                events.response = events.response.with_header("retry-after", 1);
            }
            StreamFailure::FailedWithRateLimit => events.write_failure(&object, build_rate_limit_error()),
            StreamFailure::NoCapacityError => events.write_error("no_capacity", NO_CAPACITY_MESSAGE),
            StreamFailure::FailedWithoutError => events.write_failure(&object, Value::Null),
            StreamFailure::MissingTerminalEvent => events.write_object("in_progress", &object),
        }
        events.response.with_body_end(BodyEnd::Truncated)
    }
}

/// Converts a 429 to a 200 stream that has the same retry and rate limit headers.
pub fn convert_to_stream_rejection(
    mut rejection: MockResponse,
    request: &ReceivedRequest,
    id: &str,
) -> MockResponse {
    let object = build_initial_object(id, request.responses.as_ref().map_or(&Value::Null, |call| &call.body));
    let mut events = EventWriter::new(true);
    events.write_object("created", &object);
    events.write_failure(&object, Value::Null);
    // Only the rate limiter sets `retry-after`.
    if rejection.headers.contains_key("retry-after") {
        events.write_error("rate_limit_exceeded", RATE_LIMIT_MESSAGE);
    } else {
        events.write_error("no_capacity", NO_CAPACITY_MESSAGE);
    }
    rejection.headers.extend(events.response.headers);
    MockResponse { headers: rejection.headers, body_end: BodyEnd::Truncated, ..events.response }
}

pub(super) fn build_rate_limit_error() -> Value {
    json!({"code": "rate_limit_exceeded", "message": RATE_LIMIT_MESSAGE})
}

/// An `in_progress` response object that echoes the parameters in `body`.
pub(super) fn build_initial_object(id: &str, body: &Value) -> Value {
    let mut parameters = json!({
        "model": "", "background": false, "store": true, "instructions": null, "metadata": {},
        "max_output_tokens": null, "parallel_tool_calls": true, "previous_response_id": null,
        "prompt_cache_key": null, "reasoning": {"effort": null, "summary": null}, "service_tier": "default",
        "temperature": 1.0, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [],
        "top_p": 1.0, "truncation": "disabled", "user": null,
    });
    for (name, value) in parameters.as_object_mut().into_iter().flatten() {
        if !body[name].is_null() {
            *value = body[name].clone();
        }
    }
    let object = json!({
        "id": id, "object": "response", "created_at": CREATED_TIMESTAMP, "status": "in_progress",
        "completed_at": null, "error": null, "incomplete_details": null, "output": [], "usage": null,
    });
    merge_objects(&object, parameters)
}

/// Builds a stream with one event per chunk, and collects its output items.
pub(super) struct EventWriter {
    pub response: MockResponse,
    pub output: Vec<Value>,
    /// The time from the call's arrival to the next event.
    pub elapsed: Duration,
    last_event_offset: Duration,
    /// If false, events are discarded.
    is_streamed: bool,
}

impl EventWriter {
    pub fn new(is_streamed: bool) -> EventWriter {
        let (response, elapsed) = (MockResponse::new_stream(), Duration::ZERO);
        EventWriter { response, output: Vec::new(), elapsed, last_event_offset: elapsed, is_streamed }
    }

    pub fn write_event(&mut self, event_type: &str, fields: Value) {
        if self.is_streamed {
            let header = json!({"type": event_type, "sequence_number": self.response.chunks.len()});
            let frame = format!("event: {event_type}\ndata: {}\n\n", merge_objects(&header, fields));
            self.response.chunks.push((self.elapsed - self.last_event_offset, frame.into()));
            self.last_event_offset = self.elapsed;
        }
    }

    pub fn write_object(&mut self, name: &str, object: &Value) {
        self.write_event(&format!("response.{name}"), json!({"response": object}));
    }

    pub fn start_item(&mut self, item: &Value, initial_fields: Value) {
        let fields = json!({"output_index": self.output.len(), "item": merge_objects(item, initial_fields)});
        self.write_event("response.output_item.added", fields);
    }

    pub fn write_item_event(&mut self, item_id: &str, name: &str, fields: Value) {
        let position = json!({"item_id": item_id, "output_index": self.output.len()});
        self.write_event(&format!("response.{name}"), merge_objects(&position, fields));
    }

    pub fn finish_item(&mut self, item: Value) {
        self.write_event(
            "response.output_item.done",
            json!({"output_index": self.output.len(), "item": item}),
        );
        self.output.push(item);
    }

    fn write_failure(&mut self, object: &Value, error: Value) {
        self.write_object("failed", &merge_objects(object, json!({"status": "failed", "error": error})));
    }

    fn write_error(&mut self, code: &str, message: &str) {
        let error = json!({"type": "too_many_requests", "code": code, "message": message, "param": null});
        self.write_event("error", json!({"error": error}));
    }
}
