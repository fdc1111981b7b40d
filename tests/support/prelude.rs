//! The imports and small helpers that most tests use.
#![allow(unused_imports, reason = "each test binary uses a subset")]

use std::fmt::Debug;
use std::ops::RangeBounds;
pub use std::sync::Arc;
pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
pub use std::time::Duration;

pub use async_trait::async_trait;
pub use axum::body::Body;
pub use axum::{Json, Router};
pub use bytes::Bytes;
pub use futures::future::join_all;
pub use outlast::job::{Job, JobId};
pub use outlast::runtime::{Clock, Time, Transport};
pub use outlast::server::Access;
pub use outlast::storage::{Precondition, Queue, ReadResult, Store, keys};
pub use outlast::upstream::simulator::{Condition, MockResponse, Profile, Quota, RateHeaders, Region};
pub use parking_lot::Mutex;
pub use serde_json::{Value, json};
pub use tempfile::TempDir;
pub use tokio::task::JoinSet;
pub use tokio::time::{Instant, sleep, timeout};

pub use super::app::*;
pub use super::fault_injection::*;
pub use super::in_process::*;
pub use super::jobs::*;
pub use super::serve::*;
pub use super::sse::*;

pub const BULK_HEADERS: Headers<'static> = &[("outlast-class", "bulk")];

pub async fn sleep_seconds(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

pub fn build_throttle_response(retry_after_seconds: u32) -> MockResponse {
    MockResponse::from_error(429, "429", "Rate limit exceeded")
        .with_header("retry-after", retry_after_seconds)
}

/// Makes `region` return `response` for every call whose prompt is `prompt`.
pub fn reject_prompt(region: &Region, prompt: &'static str, response: MockResponse) {
    region.set_hook(move |call| (call.prompt == prompt).then(|| response.clone()));
}

/// Makes the next call to `region` fail.
pub fn enqueue_error(region: &Region, status: u16, code: &str, message: &str) {
    region.enqueue_responses([MockResponse::from_error(status, code, message)]);
}

#[track_caller]
pub fn assert_contains(text: &str, fragment: &str) {
    assert!(text.contains(fragment), "{text:?} does not contain {fragment:?}");
}

#[track_caller]
pub fn assert_in_range<T: PartialOrd + Debug>(value: T, range: impl RangeBounds<T> + Debug) {
    assert!(range.contains(&value), "{value:?} is not in {range:?}");
}
