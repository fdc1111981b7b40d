//! Mock responses with timing, and Azure's error responses.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::{Value, json};

/// A response that is fully built before any of it is sent.
#[derive(Clone, Debug)]
pub struct MockResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// The delay before the headers. `None`: the headers are never sent.
    pub delay: Option<Duration>,
    /// The body chunks, each with its delay after the previous chunk.
    pub chunks: Vec<(Duration, Bytes)>,
    pub body_end: BodyEnd,
}

/// What happens after the last chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyEnd {
    Complete,
    /// The HTTP body ends normally, but the call counts as failed.
    Truncated,
    /// The connection is reset.
    Reset,
    /// The connection stays open with no further data.
    Hang,
}

impl MockResponse {
    /// A response with an empty body. An invalid `code` becomes 500.
    pub fn from_status(code: u16) -> MockResponse {
        MockResponse {
            status: StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            headers: HeaderMap::new(),
            delay: Some(Duration::ZERO),
            chunks: Vec::new(),
            body_end: BodyEnd::Complete,
        }
    }

    pub fn from_json(status: u16, body: &Value) -> MockResponse {
        MockResponse::from_status(status)
            .with_header("content-type", "application/json")
            .with_chunk(Duration::ZERO, body.to_string())
    }

    pub fn from_error(status: u16, code: &str, message: &str) -> MockResponse {
        MockResponse::from_json(status, &json!({"error": {"code": code, "message": message}}))
    }

    /// An empty 200 SSE response. Add events with [`MockResponse::with_event`].
    pub fn new_stream() -> MockResponse {
        MockResponse::from_status(200).with_header("content-type", "text/event-stream; charset=utf-8")
    }

    pub fn new_hanging() -> MockResponse {
        MockResponse { delay: None, ..MockResponse::from_status(200) }
    }

    /// Ignores an invalid `name` or `value`.
    pub fn with_header(mut self, name: &str, value: impl ToString) -> MockResponse {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value.to_string()))
        {
            self.headers.insert(name, value);
        }
        self
    }

    pub fn with_delay(self, delay: Duration) -> MockResponse {
        MockResponse { delay: Some(delay), ..self }
    }

    pub fn with_chunk(mut self, delay: Duration, bytes: impl Into<Bytes>) -> MockResponse {
        self.chunks.push((delay, bytes.into()));
        self
    }

    pub fn with_event(self, delay: Duration, data: impl std::fmt::Display) -> MockResponse {
        self.with_chunk(delay, format!("data: {data}\n\n"))
    }

    pub fn with_body_end(self, end: BodyEnd) -> MockResponse {
        MockResponse { body_end: end, ..self }
    }
}

pub(super) fn build_invalid_key_error() -> MockResponse {
    let message = "Access denied: the subscription key is invalid, or the API endpoint is wrong.";
    MockResponse::from_error(401, "401", message)
}

pub(super) fn build_no_deployment_error() -> MockResponse {
    let message = "The API deployment for this resource does not exist.";
    MockResponse::from_error(404, "DeploymentNotFound", message)
}

pub(super) fn build_unavailable_error(retry_after: Option<u64>) -> MockResponse {
    let response =
        MockResponse::from_error(503, "ServiceUnavailable", "The service is temporarily unavailable.");
    match retry_after {
        Some(seconds) => response.with_header("retry-after", seconds),
        None => response,
    }
}

pub(super) fn build_no_capacity_error() -> MockResponse {
    let message = "The system is currently experiencing high demand and cannot process your request.";
    MockResponse::from_error(429, "NoCapacity", message)
}

pub(super) fn build_server_error() -> MockResponse {
    let message = "The server had an error while processing your request.";
    MockResponse::from_error(500, "InternalServerError", message)
}

pub(super) fn build_max_tokens_error() -> MockResponse {
    let error = json!({
        "message": "Unsupported parameter: 'max_tokens' is not supported with this model. \
                    Use 'max_completion_tokens' instead.",
        "type": "invalid_request_error",
        "param": "max_tokens",
        "code": "unsupported_parameter",
    });
    MockResponse::from_json(400, &json!({"error": error}))
}

pub(super) fn build_content_filter_error() -> MockResponse {
    let error = json!({
        "message": "The response was filtered due to the prompt triggering the content management policy.",
        "type": null,
        "param": "prompt",
        "code": "content_filter",
        "status": 400,
        "innererror": {
            "code": "ResponsibleAIPolicyViolation",
            "content_filter_result": {"violence": {"filtered": true, "severity": "high"}},
        },
    });
    MockResponse::from_json(400, &json!({"error": error}))
}
