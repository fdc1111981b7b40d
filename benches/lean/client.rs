//! Benchmark requests and the API modes that send them. Every response is verified.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use outlast::upstream::simulator::{Marker, Profile, ResponseLength, generate_text};
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Value, json};

use crate::support::app::{MODEL, REGION_KEY, create_client};
use crate::support::jobs::{get_job_url, submit_job};
use crate::support::sse::Event;

pub const CLIENT_KEY: &str = "bench-client-key-5b1e77c2d0a94f36";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(130);
/// Includes JSON escapes and multi-byte characters, as real prompts do.
const PADDING_TEXT: &str =
    "The harbour master wrote: \"No ship leaves before dawn.\"\nHis clerk, Zoë, took it down. ";

/// Zero latency, and one token per chunk as in Azure.
pub fn build_instant_profile() -> Profile {
    Profile { tokens_per_chunk: 1, api_key: Some(REGION_KEY.into()), ..Profile::instant() }
}

/// The request size in bytes and the response length in tokens.
#[derive(Clone, Copy)]
pub struct PayloadSize {
    pub bytes: usize,
    pub tokens: u32,
}

impl PayloadSize {
    pub const DEFAULT: PayloadSize = PayloadSize { bytes: 2048, tokens: 100 };
}

/// Each request is unique, so that no response can come from a cache.
pub struct TestRequest {
    pub body: Value,
    expected_text: String,
}

impl TestRequest {
    pub fn new(PayloadSize { bytes, tokens }: PayloadSize, stream: bool) -> TestRequest {
        static REQUEST_COUNT: AtomicU64 = AtomicU64::new(0);
        let prompt = format!("{} {}", REQUEST_COUNT.fetch_add(1, Ordering::Relaxed), Marker::Tokens(tokens));
        let messages = json!([{"role": "system", "content": ""}, {"role": "user", "content": prompt}]);
        let output_limit = tokens.max(400);
        let mut body =
            json!({"model": MODEL, "messages": messages, "max_tokens": output_limit, "stream": stream});
        let (padding_bytes, escaped_text_bytes) =
            (bytes.saturating_sub(body.to_string().len()), json!(PADDING_TEXT).to_string().len() - 2);
        body["messages"][0]["content"] = (PADDING_TEXT.repeat(padding_bytes / escaped_text_bytes)
            + &".".repeat(padding_bytes % escaped_text_bytes))
            .into();
        TestRequest { body, expected_text: generate_text(&prompt, ResponseLength::Fixed(tokens)) }
    }

    pub fn assert_completion(&self, completion: &Value) {
        assert!(
            completion["choices"][0]["message"]["content"] == self.expected_text,
            "unexpected completion: {completion}"
        );
    }

    /// Sends a non-streamed chat completion request and verifies the response.
    pub async fn send_completion(&self, request: RequestBuilder) {
        self.assert_completion(&send_expecting_success(request.json(&self.body)).await.json().await.unwrap());
    }

    /// Verifies the whole stream and returns the arrival time of its first text.
    async fn assert_stream(&self, mut response: Response) -> Instant {
        let (mut buffer, mut text, mut first_text_at) = (Vec::new(), String::new(), None);
        while let Some(bytes) = response.chunk().await.unwrap() {
            buffer.extend_from_slice(&bytes);
            let complete_line_bytes = buffer.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            for line in str::from_utf8(&buffer[..complete_line_bytes]).unwrap().lines() {
                text += &Event::new(line).get_text();
                first_text_at = first_text_at.or_else(|| (!text.is_empty()).then(Instant::now));
            }
            buffer.drain(..complete_line_bytes);
        }
        assert!(text == self.expected_text, "unexpected stream text: {text}");
        first_text_at.unwrap()
    }
}

#[derive(Clone, Copy)]
pub enum ApiMode {
    /// `POST /chat`, then `GET status_url&wait=N`.
    LongPoll,
    /// `POST /chat` with `Prefer: wait=N`, and an idempotency key.
    PreferWait,
    /// `POST /chat`, then `GET stream_url`.
    Stream,
    OpenAi,
    OpenAiStream,
}

impl ApiMode {
    pub fn build_request(self, size: PayloadSize) -> TestRequest {
        TestRequest::new(size, matches!(self, ApiMode::Stream | ApiMode::OpenAiStream))
    }
}

#[derive(Clone)]
pub struct BenchClient {
    pub http_client: Client,
    /// Includes the route prefix.
    pub base_url: String,
    pub function_key: Option<String>,
}

impl BenchClient {
    pub fn new(base_url: String, function_key: Option<&str>) -> BenchClient {
        BenchClient { http_client: create_client(), base_url, function_key: function_key.map(str::to_owned) }
    }

    /// Builds a request for a route that requires a function key.
    pub fn build_keyed_request(&self, method: http::Method, path: &str) -> RequestBuilder {
        let request = self.http_client.request(method, format!("{}{path}", self.base_url));
        self.function_key.iter().fold(request, |request, key| request.header("x-functions-key", key))
    }

    pub async fn submit_job(&self, test_request: &TestRequest) -> Value {
        submit_job(self.build_keyed_request(http::Method::POST, "/chat").json(&test_request.body)).await
    }

    pub async fn poll_job(&self, job: &Value, wait_seconds: u32) -> Value {
        let request = self.http_client.get(format!("{}&wait={wait_seconds}", get_job_url(job, "status_url")));
        send_expecting_success(request).await.json().await.unwrap()
    }

    pub async fn cancel_job(&self, job: &Value) {
        send_expecting_success(
            self.http_client.post(get_job_url(job, "status_url").replace("?token", "/cancel?token")),
        )
        .await;
    }

    /// Waits for the full response and returns the arrival time of its first text.
    pub async fn run_request(&self, mode: ApiMode, test_request: &TestRequest) -> Instant {
        let build_openai_request = || {
            self.http_client
                .post(format!("{}/openai/v1/chat/completions", self.base_url))
                .bearer_auth(CLIENT_KEY)
        };
        match mode {
            ApiMode::LongPoll => test_request
                .assert_completion(&self.poll_job(&self.submit_job(test_request).await, 120).await["result"]),
            ApiMode::PreferWait => {
                let request =
                    self.build_keyed_request(http::Method::POST, "/chat").header("prefer", "wait=120");
                let request =
                    request.header("idempotency-key", rand::random::<u64>()).json(&test_request.body);
                test_request.assert_completion(
                    &send_expecting_success(request).await.json::<Value>().await.unwrap()["result"],
                );
            }
            ApiMode::Stream => {
                let job = self.submit_job(test_request).await;
                return test_request
                    .assert_stream(
                        send_expecting_success(self.http_client.get(get_job_url(&job, "stream_url"))).await,
                    )
                    .await;
            }
            ApiMode::OpenAi => test_request.send_completion(build_openai_request()).await,
            ApiMode::OpenAiStream => {
                return test_request
                    .assert_stream(
                        send_expecting_success(build_openai_request().json(&test_request.body)).await,
                    )
                    .await;
            }
        }
        Instant::now()
    }
}

pub async fn send_expecting_success(request: RequestBuilder) -> Response {
    let response = request.timeout(REQUEST_TIMEOUT).send().await.unwrap();
    assert!(response.status().is_success(), "{}: {}", response.status(), response.text().await.unwrap());
    response
}

/// Runs `operation` for each index in `0..count`, at most `concurrency` at a time.
pub async fn run_concurrently<F: Future<Output: Sized>>(
    count: usize,
    concurrency: usize,
    operation: impl FnMut(usize) -> F,
) {
    stream::iter(0..count).map(operation).buffer_unordered(concurrency).for_each(async |_| ()).await;
}
