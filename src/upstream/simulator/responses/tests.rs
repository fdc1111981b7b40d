use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::super::*;
use super::{ENCRYPTED_REASONING, get_elements, merge_objects};

fn create_region(name: &str, responses: ResponsesProfile) -> Region {
    let responses = ResponsesProfile { emits_reasoning: true, ..responses };
    Region::new(name, Profile { responses, ..Profile::default() }, 7)
}

/// Returns the status and the JSON body. The body of a stream is the array of its events.
async fn send_request(region: &Region, method: Method, path: &str, body: Value) -> (u16, Value) {
    let url = format!("{}/openai/v1/{path}", region.get_endpoint());
    let mut request = reqwest::Request::new(method, url.parse().unwrap());
    *request.body_mut() = Some(merge_objects(&json!({"model": "gpt"}), body).to_string().into());
    let response = Simulator::new([region.clone()]).send(request).await.unwrap();
    let (status, text) = (response.status().as_u16(), response.text().await.unwrap());
    let events =
        text.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    (status, serde_json::from_str(&text).unwrap_or_else(|_| events.collect()))
}

async fn create_response(region: &Region, body: Value) -> Value {
    send_request(region, Method::POST, "responses", body).await.1
}

fn list_event_types(events: &Value) -> String {
    let types = get_elements(events).iter().map(|event| event["type"].as_str().unwrap());
    types.collect::<Vec<_>>().join(" ").replace("response.", "")
}

#[tokio::test(start_paused = true)]
async fn stream_has_ordered_events_and_counts_started_tools() {
    let (region, start) = (create_region("east", ResponsesProfile::default()), Instant::now());
    let prompt = "[[think:40]] [[hosted:90]] [[tokens:5]]";
    let body = json!({"input": prompt, "stream": true, "tools": [{"type": "web_search"}]});
    let events = create_response(&region, body.clone()).await;
    assert_eq!(start.elapsed(), Duration::from_millis(130_050));
    assert_eq!(
        list_event_types(&events),
        "created in_progress output_item.added keepalive output_item.done output_item.added \
         web_search_call.in_progress web_search_call.completed output_item.done output_item.added \
         content_part.added output_text.delta output_text.done content_part.done output_item.done completed"
    );
    assert_eq!(events[15]["sequence_number"], 15);
    assert_eq!(events[15]["response"]["output"][2]["content"][0]["text"], region.generate_text(prompt));

    timeout(Duration::from_secs(10), create_response(&region, body)).await.unwrap_err();
    sleep(Duration::from_secs(200)).await;
    let Stats { hosted_tool_count, dropped_count, .. } = region.get_stats();
    assert_eq!((hosted_tool_count, dropped_count, region.count_stored_responses()), (1, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn tool_loop_state_is_scoped_to_its_region() {
    let [east, west] = ["east", "west"].map(|name| create_region(name, ResponsesProfile::default()));
    let north =
        create_region("north", ResponsesProfile { accepts_foreign_state: true, ..Default::default() });
    let user = json!({"role": "user", "content": r#"[[tool:add {"rows":[[1]]}]]"#});
    let body = json!({"input": [user], "tools": [{"type": "function"}], "include": [ENCRYPTED_REASONING]});
    let first = create_response(&east, body.clone()).await;
    let (reasoning, call) = (&first["output"][0], &first["output"][1]);
    assert_eq!(call["arguments"], r#"{"rows":[[1]]}"#);
    let output = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "1"});
    let compaction = send_request(&east, Method::POST, "responses/compact", body.clone()).await.1;

    let replay = json!({"input": [user, reasoning, call, output]});
    let chain = json!({"input": [output], "previous_response_id": first["id"]});
    let reference = json!({"input": [user, {"type": "item_reference", "id": reasoning["id"]}, call, output]});
    let compacted = json!({"input": compaction["output"], "store": false, "tools": []});
    for (region, fields, expected) in [
        (&east, &replay, "Simulated answer"),
        (&east, &chain, "Simulated answer"),
        (&east, &reference, "Simulated answer"),
        (&east, &compacted, "Simulated answer"),
        (&east, &json!({"input": [user, call, output]}), "without its required 'reasoning' item"),
        (&east, &json!({"input": [user, output]}), "No tool call found"),
        (&east, &json!({"max_output_tokens": 15}), "integer_below_min_value"),
        (&east, &json!({"max_output_tokens": 16, "tools": []}), r#""reason":"max_output_tokens""#),
        (&west, &replay, "invalid_encrypted_content"),
        (&west, &chain, "previous_response_not_found"),
        (&west, &json!({"tools": [{"vector_store_ids": ["vs_east"]}]}), "not found"),
        (&north, &replay, "different Azure OpenAI resource"),
        (&north, &merge_objects(&replay, json!({"store": false})), "Simulated answer"),
        (&north, &compacted, "invalid_encrypted_content"),
    ] {
        let response = create_response(region, merge_objects(&body, fields.clone())).await.to_string();
        assert!(response.contains(expected), "{fields} returned {response}");
    }
}

#[tokio::test(start_paused = true)]
async fn background_response_follows_the_clock_and_is_counted_once() {
    let queue_time = Duration::from_secs(60);
    let region = create_region("east", ResponsesProfile { queue_time, ..Default::default() });
    let body = json!({"input": "[[think:90]]", "background": true});
    let get_path = |response: Value| format!("responses/{}", response["id"].as_str().unwrap());
    let path = get_path(create_response(&region, body.clone()).await);
    let cancel_path = get_path(create_response(&region, body).await) + "/cancel";
    assert_eq!(send_request(&region, Method::POST, &cancel_path, Value::Null).await.1["status"], "cancelled");
    for expected in ["queued", "in_progress", "in_progress", "completed"] {
        assert_eq!(send_request(&region, Method::GET, &path, Value::Null).await.1["status"], expected);
        sleep(queue_time).await;
    }
    let include_path = format!("{path}?include%5B%5D={ENCRYPTED_REASONING}");
    let (_, response) = send_request(&region, Method::GET, &include_path, Value::Null).await;
    assert!(response["output"][0]["encrypted_content"].is_string());
    for expected in [200, 404] {
        assert_eq!(send_request(&region, Method::DELETE, &path, Value::Null).await.0, expected);
    }
    let Stats { call_count, success_count, dropped_count, open_count, poll_count, .. } = region.get_stats();
    assert_eq!([call_count, success_count, dropped_count, open_count, poll_count], [2, 1, 1, 0, 5]);
}

#[tokio::test(start_paused = true)]
async fn throttling_is_sent_in_the_stream() {
    let region = create_region("east", ResponsesProfile { throttles_in_stream: true, ..Default::default() });
    region.set_condition(Condition::NoCapacity);
    let events = create_response(&region, json!({"input": "hi", "stream": true})).await;
    assert_eq!(list_event_types(&events), "created failed error");
    assert_eq!(events[2]["error"]["code"], "no_capacity");
    assert_eq!(region.get_stats().throttled_count, 1);
}

#[tokio::test(start_paused = true)]
async fn prompt_cache_is_reported_until_it_expires() {
    let region = Region::new("east", Profile { caches_prompts: true, ..Profile::instant() }, 7);
    for (idle_seconds, expected) in [(0, 0), (599, 1024), (600, 0)] {
        sleep(Duration::from_secs(idle_seconds)).await;
        let prompt = idle_seconds.to_string();
        let messages =
            json!([{"role": "system", "content": "a".repeat(4096)}, {"role": "user", "content": prompt}]);
        let (_, chat) =
            send_request(&region, Method::POST, "chat/completions", json!({"messages": messages})).await;
        assert_eq!(chat["usage"]["prompt_tokens_details"]["cached_tokens"], expected);
        let response = create_response(&region, json!({"model": "o3-pro", "input": messages})).await;
        assert_eq!(response["usage"]["input_tokens_details"]["cached_tokens"], expected);
    }
    assert_eq!(region.get_stats().cached_tokens, 2048);
}
