//! A region's call statistics and call log.

use std::time::Duration;

use super::request::ReceivedRequest;

/// `call_count` is the sum of the next five `_count` fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::Add, derive_more::Sum)]
pub struct Stats {
    pub call_count: u64,
    /// 2xx responses that were sent completely.
    pub success_count: u64,
    /// 429 responses, and the results of `throttles_in_stream` and `fails_late`.
    pub throttled_count: u64,
    /// Any other status, or a truncated response.
    pub failure_count: u64,
    /// Calls whose client disconnected first, and background calls that were cancelled or deleted.
    pub dropped_count: u64,
    pub open_count: u64,
    /// The total charged on arrival for admitted calls, with or without a quota.
    pub tokens_charged: u64,
    /// `GET /responses/{id}` requests, with any status.
    pub poll_count: u64,
    pub cancel_count: u64,
    pub delete_count: u64,
    /// Hosted tool calls that started.
    pub hosted_tool_count: u64,
    /// The prompt tokens of generated responses, including `cached_tokens`. Needs `Profile::caches_prompts`.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
}

#[derive(Clone, Debug)]
pub struct CallRecord {
    /// The time from the region's creation to the call's arrival.
    pub arrival_offset: Duration,
    pub request: ReceivedRequest,
    pub request_id: String,
    /// `None` if the call never gets a response.
    pub status: Option<u16>,
}
