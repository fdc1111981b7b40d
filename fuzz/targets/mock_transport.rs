//! Runs one upstream call against an in-memory transport.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use outlast::config::{Identity, Settings};
use outlast::protocol::{ApiKind, CallOptions, ChunkKind};
use outlast::runtime::Transport;
use outlast::upstream::{CallObserver, CallParams, UpstreamClient, UpstreamResponse};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

pub const API_KEY: &str = "key-0123456789abcdefghij";

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().start_paused(true).build().unwrap());
static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let vars = [("AZURE_OPENAI_ENDPOINT", "https://model.invalid"), ("AZURE_OPENAI_API_KEY", API_KEY)];
    Settings::from_vars(vars.map(|(name, value)| (name.into(), value.into())), None)
});

#[derive(Default)]
pub struct MockTransport {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub chunks: Vec<Bytes>,
}

impl MockTransport {
    /// A 200 response whose `body` arrives `chunk_size` bytes at a time.
    pub fn from_chunks(body: &[u8], chunk_size: usize) -> MockTransport {
        MockTransport {
            chunks: body.chunks(chunk_size).map(Bytes::copy_from_slice).collect(),
            ..MockTransport::default()
        }
    }

    pub fn call_with_choices(self, choice_count: usize) -> UpstreamResponse {
        self.call_with_request(&json!({"messages": [{}], "n": choice_count}))
    }

    pub fn call_with_request(self, request: &Value) -> UpstreamResponse {
        let request = to_raw_value(request).unwrap();
        let call = CallParams {
            deployment: &SETTINGS.deployments[0],
            api: ApiKind::ChatCompletions,
            operation: outlast::upstream::Operation::Create(&request),
            headers: &Default::default(),
            options: CallOptions {
                model: "model",
                output_limit: Some(100),
                max_output_tokens: 100,
                can_stream: true,
                request_options: Default::default(),
                ..CallOptions::default()
            },
            total_timeout: Duration::from_secs(60),
            between_tokens_timeout: Duration::from_secs(10),
        };
        RUNTIME.block_on(
            UpstreamClient::new(Arc::new(self), Identity::DeveloperTools).call(call, &ChunkValidator),
        )
    }
}

#[async_trait]
impl Transport for MockTransport {
    async fn send(&self, _: reqwest::Request) -> Result<reqwest::Response, String> {
        let chunks = futures::stream::iter(self.chunks.clone().into_iter().map(Ok::<_, Infallible>));
        let mut response = http::Response::new(reqwest::Body::wrap_stream(chunks));
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers.clone());
        Ok(response.into())
    }
}

/// Each chunk is forwarded to clients as one SSE event, so it must contain no newline or API key.
struct ChunkValidator;

impl CallObserver for ChunkValidator {
    fn on_chunk(&self, json: &str, _: ChunkKind) {
        assert!(!json.contains(['\n', '\r']) && !json.contains(API_KEY), "{json}");
    }
}
