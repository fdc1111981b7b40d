//! The Responses API through the real handlers and worker, in process and on a paused clock.

#[path = "../support/mod.rs"]
mod support;

mod affinity;
mod background;
mod conversations;
mod failures;
mod routes;
mod streams;

use outlast::upstream::simulator::{ResponsesProfile, ResponsesRequest};

use crate::support::prelude::*;

const BASE_URL: &str = "/api/openai/v1/responses";
const OTHER_CLIENT_KEY: &str = "client-key-of-another-team";

fn build_profile(responses: ResponsesProfile) -> Profile {
    Profile { responses: ResponsesProfile { emits_reasoning: true, ..responses }, ..Profile::default() }
}

/// Two regions of a reasoning model. `east` has the higher priority.
fn build_app(responses: ResponsesProfile) -> TestAppBuilder {
    TestAppBuilder::default()
        .with_regions([
            ("east", build_profile(responses)),
            (
                "west",
                build_profile(ResponsesProfile {
                    accepts_foreign_state: responses.accepts_foreign_state,
                    ..Default::default()
                }),
            ),
        ])
        .with_client_key()
        .with_setting("OUTLAST__CLIENTS__OTHER__KEY", OTHER_CLIENT_KEY)
}

fn start_app() -> TestInstance {
    build_app(ResponsesProfile::default()).start()
}

/// Follows redirects, as an SDK does. `path` is relative to [`BASE_URL`].
async fn start_request(instance: &TestInstance, method: &str, path: &str, body: &Value) -> StreamingResponse {
    let headers = &[("api-key", CLIENT_KEY)];
    let mut request = build_request(method, &format!("{BASE_URL}{path}"), headers, body.to_string());
    loop {
        let response = StreamingResponse::new(instance.start_request(request).await);
        match response.get_header("location") {
            Some(url) => request = build_request("GET", url, headers, ()),
            None => return response,
        }
    }
}

async fn send_request(instance: &TestInstance, method: &str, path: &str, body: &Value) -> (u16, Value) {
    let response = start_request(instance, method, path, body).await;
    (response.status, response.read_json().await)
}

async fn create_response(instance: &TestInstance, body: Value) -> Value {
    let (status, response) = send_request(instance, "POST", "", &body).await;
    assert_eq!(status, 200, "{response}");
    response
}

async fn continue_conversation(instance: &TestInstance, previous: &Value, input: &str) -> Value {
    create_response(instance, json!({"input": input, "previous_response_id": previous["id"]})).await
}

/// Sends a request without a body to `suffix` below the URL of `response`.
async fn call_route(instance: &TestInstance, method: &str, response: &Value, suffix: &str) -> (u16, Value) {
    send_request(instance, method, &format!("/{}{suffix}", get_string_field(response, "id")), &Value::Null)
        .await
}

async fn wait_for_response(instance: &TestInstance, response: &Value) -> Value {
    for _ in 0..10_000 {
        let (status, response) = call_route(instance, "GET", response, "").await;
        assert_eq!(status, 200, "{response}");
        if !matches!(response["status"].as_str(), Some("queued" | "in_progress")) {
            return response;
        }
        sleep_seconds(2).await;
    }
    panic!("the response is unfinished after 20,000 s");
}

/// The data of each event, without keep-alive comments.
async fn read_events(response: StreamingResponse) -> Vec<Value> {
    response.read_events().await.iter().map(Event::parse_data).filter(|data| !data.is_null()).collect()
}

async fn create_stream(instance: &TestInstance, body: Value) -> Vec<Value> {
    read_events(start_request(instance, "POST", "", &with_field(body, "stream", true)).await).await
}

fn get_output_text(response: &Value) -> &str {
    let message = response["output"].as_array().and_then(|items| items.last());
    message
        .and_then(|item| item["content"][0]["text"].as_str())
        .unwrap_or_else(|| panic!("no text: {response}"))
}

fn concat_deltas(events: &[Value]) -> String {
    let deltas = events.iter().filter(|event| event["type"] == "response.output_text.delta");
    deltas.map(|event| get_string_field(event, "delta")).collect()
}

fn get_last_request(region: &Region) -> ResponsesRequest {
    region.get_call_log().pop().unwrap().request.responses.unwrap()
}

async fn list_blobs(instance: &TestInstance, prefix: &str) -> Vec<Bytes> {
    let mut blobs = Vec::new();
    for key in instance.cluster.list_keys(prefix).await {
        let store = &instance.cluster.memory_store;
        blobs.push(match keys::is_stream_key(&key) {
            true => store.read_log(&key, 0, u32::MAX).await.unwrap(),
            false => store.get(&key, None).await.unwrap().try_as_found().unwrap().0,
        });
    }
    blobs
}

async fn is_in_storage(instance: &TestInstance, text: &str) -> bool {
    list_blobs(instance, "").await.iter().any(|blob| String::from_utf8_lossy(blob).contains(text))
}
