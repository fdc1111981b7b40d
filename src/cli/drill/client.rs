//! Outlast as a `BenchmarkTarget`: a plain HTTP client of the `chat` and `status` functions.

use std::sync::Arc;

use async_trait::async_trait;
use http::header::LOCATION;
use http::{Request, StatusCode};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::BenchmarkTarget;
use crate::job::PriorityClass;
use crate::runtime::{Transport, net};

const LONG_POLL_SECONDS: u64 = 60;

pub struct OutlastClient {
    pub transport: Arc<dyn Transport>,
    /// Includes the route prefix.
    pub base_url: String,
    pub key: String,
}

impl OutlastClient {
    async fn send(&self, request: http::Result<Request<String>>) -> Option<reqwest::Response> {
        self.transport.send(request.ok()?.try_into().ok()?).await.ok()
    }
}

#[async_trait]
impl BenchmarkTarget for OutlastClient {
    async fn complete_chat(&self, request: Value, class: PriorityClass) -> Option<String> {
        let post_request = Request::post(format!("{}/chat", self.base_url))
            .header("x-functions-key", &self.key)
            .header("outlast-class", class.to_string());
        let mut response = self.send(post_request.body(request.to_string())).await?;
        let mut next_poll_at = Instant::now();
        while response.status() == StatusCode::ACCEPTED {
            let url =
                format!("{}&wait={LONG_POLL_SECONDS}", response.headers().get(LOCATION)?.to_str().ok()?);
            sleep_until(next_poll_at).await;
            let poll_start = Instant::now();
            response = self.send(Request::get(url).body(String::new())).await?;
            // Measured from `poll_start`, so the next poll is delayed only if the app ended this poll early.
            next_poll_at = poll_start + net::parse_retry_after(response.headers()).unwrap_or_default();
        }
        let completion: Value = response.error_for_status().ok()?.json().await.ok()?;
        completion["choices"][0]["message"]["content"].as_str().map(str::to_owned)
    }
}
