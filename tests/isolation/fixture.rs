//! A model service whose response streams the test generates.

use std::convert::Infallible;

use futures::StreamExt;
use futures::stream::BoxStream;

use crate::support::prelude::*;

pub type EventStream = BoxStream<'static, String>;

struct MockModel<F>(F);

#[async_trait]
impl<F: Fn(&str) -> EventStream + Send + Sync + 'static> Transport for MockModel<F> {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        let body: Value = serde_json::from_slice(request.body().unwrap().as_bytes().unwrap()).unwrap();
        let events = self.0(body["messages"][0]["content"].as_str().unwrap());
        let body = reqwest::Body::wrap_stream(events.map(Ok::<_, Infallible>));
        Ok(http::Response::builder().header("apim-request-id", "request-1").body(body).unwrap().into())
    }
}

/// `respond` maps a prompt to the response's events.
pub fn create_cluster(
    builder: TestAppBuilder,
    respond: impl Fn(&str) -> EventStream + Send + Sync + 'static,
) -> TestCluster {
    TestCluster { model_transport: Arc::new(MockModel(respond)), ..builder.build_cluster() }
}

pub fn build_delta_event(content: &str) -> String {
    format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"content": content}}]}))
}

pub fn build_final_events() -> String {
    format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [{"index": 0, "finish_reason": "stop"}]}))
}

/// Sends `events` immediately, and the final events after `delay_seconds`.
pub fn respond_with_delay(delay_seconds: u64, events: String) -> EventStream {
    Box::pin(async_stream::stream! {
        yield events;
        sleep_seconds(delay_seconds).await;
        yield build_final_events();
    })
}
