//! Closing the stream of a call that was sent without an output token limit.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;

fn create_fixture(request: Value) -> UpstreamFixture {
    UpstreamFixture {
        output_limit: None,
        max_output_tokens: 3,
        request: request.to_string(),
        ..UpstreamFixture::new()
    }
}

fn build_endless_stream(events: String) -> MockResponse {
    MockResponse::from_steps([BodyStep::Repeat(Duration::from_millis(10), events.into())])
}

#[tokio::test(start_paused = true)]
async fn stream_is_closed_at_max_output_tokens() {
    let fixture = create_fixture(json!({"stream": true}));
    let response =
        fixture.call_with(build_endless_stream(build_text_event("word ").repeat(2))).await.result.unwrap();
    assert!(response.is_truncated && response.hit_output_limit);
    let completion: Value = serde_json::from_str(response.body.get()).unwrap();
    assert_eq!(completion["choices"][0]["message"]["content"], "word word word ");
    assert_eq!(completion["choices"][0]["finish_reason"], "length");

    let events: String =
        fixture.observer.chunks.lock().iter().map(|(json, _)| format!("data: {json}\n\n")).collect();
    assert_eq!(events, build_text_event("word ").repeat(3) + &build_finish_event("length"));
}

#[tokio::test(start_paused = true)]
async fn limit_applies_to_each_choice() {
    let build_event =
        |index, content| build_choice_event(json!({"index": index, "delta": {"content": content}}));
    let body = build_event(1, "b") + &build_event(0, "a").repeat(5) + &build_event(1, "b");
    let finish_event = build_choice_event(json!({"index": 1, "delta": {}, "finish_reason": "stop"}));
    let mock_response = MockResponse::from_steps([build_send_step(body + &finish_event), BodyStep::Hang]);
    let completion = create_fixture(json!({"n": 2})).get_completion(mock_response).await;
    let choices = [0, 1].map(|index| &completion["choices"][index]);
    let actual = choices.map(|choice| json!([choice["message"]["content"], choice["finish_reason"]]));
    assert_eq!(actual, [json!(["aaa", "length"]), json!(["bb", "stop"])]);
}

#[tokio::test(start_paused = true)]
async fn response_within_the_limit_is_not_truncated() {
    let mirrored_event = build_delta_event(json!({"reasoning": "hm", "reasoning_content": "hm"}));
    for output_events in [
        build_text_event(" internationalization").repeat(3),
        mirrored_event.repeat(2) + &build_text_event("a"),
    ] {
        let mock_response =
            MockResponse::from_body(200, output_events + &build_text_event("") + &build_finish_event("stop"));
        let response = create_fixture(json!({})).call_with(mock_response).await.result.unwrap();
        assert!(!response.is_truncated && !response.hit_output_limit);
    }
}

#[tokio::test(start_paused = true)]
async fn words_of_a_buffered_delta_are_counted() {
    let completion = create_fixture(json!({}))
        .get_completion(build_endless_stream(build_text_event("one two three ")))
        .await;
    assert_eq!(completion["choices"][0]["message"]["content"], "one two three ");
}

#[tokio::test(start_paused = true)]
async fn call_with_its_own_limit_is_not_truncated() {
    let fixture = UpstreamFixture { output_limit: Some(3), ..create_fixture(json!({})) };
    let response = fixture
        .call_with(MockResponse::from_body(
            200,
            build_text_event("a").repeat(9) + &build_finish_event("stop"),
        ))
        .await
        .result
        .unwrap();
    assert!(!response.is_truncated && response.body.get().contains("aaaaaaaaa"));
}
