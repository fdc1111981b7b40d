//! A mock transport, stream event builders and a call fixture.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use outlast::config::{Deployment, Identity, Settings};
use outlast::protocol::{ApiKind, CallOptions, ChunkKind, ErrorKind, RateHints, RequestOptions};
use outlast::runtime::Transport;
use outlast::upstream::{CallObserver, CallParams, ResponseMetadata, UpstreamClient, UpstreamResponse};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use serde_json::{Value, json};

pub const API_KEY: &str = "0123456789abcdef0123456789abcdef";
pub const TOTAL_TIMEOUT: Duration = Duration::from_secs(500);
pub const BETWEEN_TOKENS_TIMEOUT: Duration = Duration::from_secs(60);
pub const DONE_EVENT: &str = "data: [DONE]\n\n";

#[derive(Clone)]
pub enum BodyStep {
    Send(Bytes),
    Wait(Duration),
    Repeat(Duration, Bytes),
    Disconnect,
    Hang,
}

pub fn build_send_step(text: impl Into<String>) -> BodyStep {
    BodyStep::Send(text.into().into())
}

#[derive(Clone, Default)]
pub struct MockResponse {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub header_delay: Duration,
    pub steps: Vec<BodyStep>,
}

impl MockResponse {
    pub fn from_steps(steps: impl IntoIterator<Item = BodyStep>) -> MockResponse {
        MockResponse { status: 200, steps: steps.into_iter().collect(), ..MockResponse::default() }
    }

    pub fn from_body(status: u16, body: impl ToString) -> MockResponse {
        MockResponse { status, ..MockResponse::from_steps([build_send_step(body.to_string())]) }
    }

    pub fn build_hello() -> MockResponse {
        MockResponse::from_body(200, build_text_event("Hello") + &build_finish_event("stop") + DONE_EVENT)
    }

    pub fn with_headers(mut self, headers: &[(&'static str, &str)]) -> MockResponse {
        self.headers.extend(headers.iter().map(|(name, value)| (*name, value.to_string())));
        self
    }
}

pub fn build_sse_event(chunk: Value) -> String {
    format!("data: {chunk}\n\n")
}

pub fn build_choice_event(choice: Value) -> String {
    build_sse_event(
        json!({"id": "c1", "object": "chat.completion.chunk", "created": 7, "model": "m-1", "choices": [choice]}),
    )
}

pub fn build_delta_event(delta: Value) -> String {
    build_choice_event(json!({"index": 0, "delta": delta, "finish_reason": null}))
}

pub fn build_text_event(content: &str) -> String {
    build_delta_event(json!({"content": content}))
}

pub fn build_finish_event(finish_reason: &str) -> String {
    build_choice_event(json!({"index": 0, "delta": {}, "finish_reason": finish_reason}))
}

#[derive(Default)]
pub struct MockTransport {
    pub mock_response: Mutex<MockResponse>,
    pub requests: Mutex<Vec<reqwest::Request>>,
}

#[async_trait]
impl Transport for MockTransport {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        self.requests.lock().push(request);
        let MockResponse { status, headers, header_delay, steps } = self.mock_response.lock().clone();
        if !header_delay.is_zero() {
            tokio::time::sleep(header_delay).await;
        }
        let body = async_stream::stream! {
            for step in steps {
                match step {
                    BodyStep::Send(bytes) => yield Ok(bytes),
                    BodyStep::Wait(duration) => tokio::time::sleep(duration).await,
                    BodyStep::Repeat(interval, bytes) => loop {
                        tokio::time::sleep(interval).await;
                        yield Ok(bytes.clone());
                    },
                    BodyStep::Disconnect => yield Err(std::io::Error::other("reset")),
                    BodyStep::Hang => std::future::pending().await,
                }
            }
        };
        let builder = http::Response::builder().status(status);
        let builder = headers.into_iter().fold(builder, |builder, (name, value)| builder.header(name, value));
        Ok(builder.body(reqwest::Body::wrap_stream(body)).unwrap().into())
    }
}

#[derive(Default)]
pub struct RecordingObserver {
    pub accepted_responses: Mutex<Vec<(ResponseMetadata, RateHints)>>,
    pub chunks: Mutex<Vec<(String, ChunkKind)>>,
}

impl CallObserver for RecordingObserver {
    fn on_accepted(&self, metadata: &ResponseMetadata, hints: RateHints) {
        self.accepted_responses.lock().push((metadata.clone(), hints));
    }

    fn on_chunk(&self, json: &str, kind: ChunkKind) {
        self.chunks.lock().push((json.to_owned(), kind));
    }
}

pub fn build_deployment(endpoint: &str) -> Deployment {
    let vars = [("AZURE_OPENAI_ENDPOINT", endpoint), ("AZURE_OPENAI_API_KEY", API_KEY)];
    Settings::from_vars(vars.map(|(name, value)| (name.into(), value.into())), None).deployments.remove(0)
}

pub struct UpstreamFixture {
    pub transport: Arc<MockTransport>,
    pub upstream: UpstreamClient,
    pub deployment: Deployment,
    pub request: String,
    pub headers: BTreeMap<String, String>,
    pub output_limit: Option<u32>,
    pub max_output_tokens: u32,
    pub options: RequestOptions,
    pub total_timeout: Duration,
    pub observer: RecordingObserver,
}

impl UpstreamFixture {
    pub fn new() -> UpstreamFixture {
        let transport = Arc::new(MockTransport::default());
        UpstreamFixture {
            upstream: UpstreamClient::new(transport.clone(), Identity::DeveloperTools),
            transport,
            deployment: build_deployment("https://res.example"),
            request: r#"{"messages":[{"role":"user","content":"Hi"}]}"#.into(),
            headers: BTreeMap::new(),
            output_limit: Some(4096),
            max_output_tokens: 131_072,
            options: RequestOptions::default(),
            total_timeout: TOTAL_TIMEOUT,
            observer: RecordingObserver::default(),
        }
    }

    /// A fixture that sends the request unmodified, so that a rejection is not attributed to added fields.
    pub fn create_unmodified() -> UpstreamFixture {
        UpstreamFixture { output_limit: None, options: RequestOptions::UNMODIFIED, ..UpstreamFixture::new() }
    }

    pub async fn call_with(&self, mock_response: MockResponse) -> UpstreamResponse {
        *self.transport.mock_response.lock() = mock_response;
        self.send_request().await
    }

    pub fn send_request(&self) -> impl Future<Output = UpstreamResponse> + Send {
        let request: &RawValue = serde_json::from_str(&self.request).unwrap();
        let params = CallParams {
            deployment: &self.deployment,
            api: ApiKind::ChatCompletions,
            operation: outlast::upstream::Operation::Create(request),
            headers: &self.headers,
            options: CallOptions {
                model: "prod",
                output_limit: self.output_limit,
                max_output_tokens: self.max_output_tokens,
                can_stream: self.deployment.streaming,
                request_options: self.options,
                ..CallOptions::default()
            },
            total_timeout: self.total_timeout,
            between_tokens_timeout: BETWEEN_TOKENS_TIMEOUT,
        };
        self.upstream.call(params, &self.observer)
    }

    pub async fn get_error_kind(&self, mock_response: MockResponse) -> ErrorKind {
        self.call_with(mock_response).await.result.unwrap_err().kind
    }

    pub async fn get_completion(&self, mock_response: MockResponse) -> Value {
        serde_json::from_str(self.call_with(mock_response).await.result.unwrap().body.get()).unwrap()
    }

    pub fn get_last_body(&self) -> String {
        let requests = self.transport.requests.lock();
        String::from_utf8(requests.last().unwrap().body().unwrap().as_bytes().unwrap().into()).unwrap()
    }

    pub fn get_last_header(&self, name: &str) -> Option<String> {
        Some(self.transport.requests.lock().last()?.headers().get(name)?.to_str().unwrap().into())
    }
}
