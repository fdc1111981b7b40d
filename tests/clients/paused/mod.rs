//! In-process tests on a paused clock, with an HTTP instance and a worker that share only the store.

mod completion;
mod openai;
mod start_deadline;
mod streams;

use http::Request;
use http::request::Builder;

use crate::support::prelude::*;

const OTHER_CLIENT_KEY: &str = "client-key-of-the-desk-90ab";

/// Clears injected faults and sets the latency of a storage account.
fn set_normal_latency(store: &FaultInjectingStore) {
    store.set_latency_ms(10);
}

/// A frontend and a worker behind the Functions host.
struct ProxiedApp {
    frontend: TestInstance,
    worker: TestInstance,
    /// Time to first token is 0.3 s, and throughput is 100 tokens per second.
    east: Region,
}

impl ProxiedApp {
    fn start(settings: &[(&str, &str)]) -> ProxiedApp {
        let mut builder = TestAppBuilder::default().with_client_key();
        for (name, value) in [("OUTLAST__CLIENTS__DESK__KEY", OTHER_CLIENT_KEY)].iter().chain(settings) {
            builder = builder.with_setting(name, value);
        }
        ProxiedApp::from_builder(builder)
    }

    fn from_builder(builder: TestAppBuilder) -> ProxiedApp {
        let (frontend, worker) = builder.with_access(Access::Host).start_frontend_and_worker();
        assert_eq!(frontend.cluster.settings.validation_errors, [""; 0]);
        set_normal_latency(&frontend.store);
        set_normal_latency(&worker.store);
        ProxiedApp { east: frontend.get_east_region().clone(), frontend, worker }
    }

    /// Sends `request` as proxied by the Functions host. A `body` of `Value::Null` sends an empty body.
    async fn send(&self, request: Builder, body: &Value) -> StreamingResponse {
        let body = if body.is_null() { Body::empty() } else { body.to_string().into() };
        let request = request.header("x-ms-invocation-id", "1").body(body).unwrap();
        StreamingResponse::new(self.frontend.start_request(request).await)
    }

    async fn get(&self, url: &str) -> StreamingResponse {
        self.send(Request::get(url), &Value::Null).await
    }

    /// Sends the first attempt of an SDK call.
    async fn post_sdk(&self, body: &Value) -> StreamingResponse {
        self.send(build_sdk_post(0), body).await
    }

    /// Follows 303 redirects like the SDKs. Returns the final response and the redirect count.
    async fn follow_redirects(&self, request: Builder, body: &Value) -> (StreamingResponse, u32) {
        let (mut response, mut redirect_count) = (self.send(request, body).await, 0);
        while response.status == 303 {
            response = self.get(response.get_header("location").unwrap()).await;
            redirect_count += 1;
        }
        (response, redirect_count)
    }

    async fn disconnect_after(&self, timeout_seconds: u64, request: Builder, body: &Value) {
        let response = self.follow_redirects(request, body);
        assert!(timeout(Duration::from_secs(timeout_seconds), response).await.is_err());
    }

    /// Asserts that `response` is the completion of `prompt` by the region `east`.
    async fn assert_completion(&self, response: StreamingResponse, prompt: &str) {
        assert_eq!(read_content(response).await, self.east.generate_text(prompt));
    }
}

fn with_bearer_key(request: Builder, key: &str) -> Builder {
    request.header("authorization", format!("Bearer {key}"))
}

fn build_sdk_post(retry_count: u32) -> Builder {
    build_sdk_post_with_key(CLIENT_KEY, retry_count)
}

fn build_sdk_post_with_key(key: &str, retry_count: u32) -> Builder {
    let request = Request::post(SDK_PATH);
    with_bearer_key(request, key).header("x-stainless-retry-count", retry_count)
}

async fn read_content(response: StreamingResponse) -> Value {
    response.read_json().await["choices"][0]["message"]["content"].take()
}
