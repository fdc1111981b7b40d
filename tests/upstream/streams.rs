//! Reading a response: framing, timeouts and size limits.

use std::time::Duration;

use outlast::protocol::ChunkKind;
use outlast::protocol::{ErrorKind, Usage};
use serde_json::json;
use tokio::time::Instant;

use crate::harness::*;

const SECOND: Duration = Duration::from_secs(1);

async fn measure_failure(mock_response: MockResponse) -> (ErrorKind, Duration) {
    let start_time = Instant::now();
    (UpstreamFixture::new().get_error_kind(mock_response).await, start_time.elapsed())
}

async fn get_content(mock_response: MockResponse) -> serde_json::Value {
    UpstreamFixture::new().get_completion(mock_response).await["choices"][0]["message"]["content"].take()
}

#[tokio::test(start_paused = true)]
async fn observer_receives_acceptance_and_each_chunk() {
    let usage_event =
        build_sse_event(json!({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}));
    let body = build_delta_event(json!({"role": "assistant", "content": ""}))
        + &build_text_event("é\n")
        + &build_finish_event("stop")
        + &usage_event
        + DONE_EVENT;
    let headers = [("x-request-id", "r1"), ("x-ms-region", "East US"), ("x-ratelimit-limit-tokens", "5000")];
    let fixture = UpstreamFixture::new();
    let response =
        fixture.call_with(MockResponse::from_body(200, &body).with_headers(&headers)).await.result.unwrap();
    assert_eq!(
        (response.model.as_deref(), response.hit_output_limit, response.is_empty),
        (Some("m-1"), false, false)
    );

    let (metadata, hints) = fixture.observer.accepted_responses.lock().remove(0);
    assert_eq!((metadata.request_id.unwrap(), metadata.region.unwrap()), ("r1".into(), "East US".into()));
    assert_eq!(hints.tokens_per_minute, Some(5000));
    let (chunks, kinds): (Vec<_>, Vec<_>) = fixture.observer.chunks.lock().drain(..).unzip();
    assert_eq!(kinds, [ChunkKind::Other, ChunkKind::Output(3), ChunkKind::Other, ChunkKind::Usage]);
    assert_eq!(chunks.iter().map(|line| format!("data: {line}\n\n")).collect::<String>() + DONE_EVENT, body);
}

#[tokio::test(start_paused = true)]
async fn framing_is_detected_from_body_regardless_of_content_type() {
    let events = build_text_event("Hi") + &build_finish_event("stop");
    for body in [
        events.replace('\n', "\r\n"),
        events.replace('\n', "\r"),
        events.replace("data: ", "data:"),
        events.replace(",\"model\"", "\ndata: ,\"model\""),
        events.trim_end().into(),
        format!("\u{feff}{events}"),
        format!("\n: hello\nretry: 5\n\ndata:\n\nevent: ping\ndata: 1\n\n{events}{DONE_EVENT}data: junk\n\n"),
    ] {
        assert_eq!(get_content(MockResponse::from_body(200, &body)).await, "Hi", "{body}");
        assert_eq!(
            get_content(
                MockResponse::from_body(200, &body).with_headers(&[("content-type", "application/json")])
            )
            .await,
            "Hi"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn json_response_to_stream_request_is_unmodified() {
    let body =
        r#"{"z":1.10, "choices":[{"message":{"content":"Hi"},"finish_reason":"length"}],"error":null}"#;
    let fixture = UpstreamFixture::new();
    let response =
        fixture.call_with(MockResponse::from_body(200, format!("\u{feff}\n{body}\n"))).await.result.unwrap();
    assert_eq!((response.body.get(), response.hit_output_limit), (body, true));
    assert!(fixture.observer.chunks.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn invalid_200_body_is_classified_as_unavailable() {
    for body in
        ["", "<html>Sign in</html>", "{}", r#"{"choices":[]}"#, r#"{"choices":[{"mess"#, "[1]", DONE_EVENT]
    {
        assert_eq!(
            UpstreamFixture::new().get_error_kind(MockResponse::from_body(200, body)).await,
            ErrorKind::Unavailable,
            "{body}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn stream_with_missing_finish_reason_fails() {
    let prefix = build_text_event("one") + &build_text_event("two");
    for end_step in [
        build_send_step(""),
        BodyStep::Disconnect,
        build_send_step(&build_finish_event("stop")[..60]),
        build_send_step(build_finish_event("")),
        build_send_step(build_finish_event("error")),
        build_send_step(build_finish_event("error") + DONE_EVENT),
        build_send_step(format!("data: {{\"choices\":[{{\"del\n\n{}", build_finish_event("stop"))),
    ] {
        assert_eq!(
            UpstreamFixture::new()
                .get_error_kind(MockResponse::from_steps([build_send_step(&prefix), end_step]))
                .await,
            ErrorKind::Disconnected
        );
    }
    let two_choice_fixture = UpstreamFixture { request: r#"{"n":2}"#.into(), ..UpstreamFixture::new() };
    let second_choice = build_choice_event(json!({"index": 1, "delta": {"content": "three"}}));
    assert_eq!(
        two_choice_fixture
            .get_error_kind(MockResponse::from_body(
                200,
                prefix + &second_choice + &build_finish_event("stop")
            ))
            .await,
        ErrorKind::Disconnected
    );
}

#[tokio::test(start_paused = true)]
async fn complete_response_succeeds_regardless_of_stream_end() {
    for end_step in [
        build_send_step(""),
        build_send_step("data: {\"usa"),
        build_send_step(DONE_EVENT),
        BodyStep::Disconnect,
    ] {
        for next_step in [build_send_step(""), BodyStep::Hang] {
            let start_time = Instant::now();
            let mock_response = MockResponse::from_steps([
                build_send_step(build_text_event("Hi") + &build_finish_event("stop")),
                end_step.clone(),
                next_step,
            ]);
            assert_eq!(get_content(mock_response).await, "Hi");
            assert!(start_time.elapsed() < BETWEEN_TOKENS_TIMEOUT);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_content_filter_error_invalidates_complete_response() {
    let build_response = |last_event: String| {
        MockResponse::from_body(200, &(build_text_event("whole") + &build_finish_event("stop") + &last_event))
    };
    let build_error_event = |code| build_sse_event(json!({"error": {"code": code, "message": "m"}}));
    assert_eq!(get_content(build_response(build_error_event("server_error"))).await, "whole");
    assert_eq!(get_content(build_response("data: upstream closed\n\n".into())).await, "whole");
    assert_eq!(
        measure_failure(build_response(
            build_error_event("server_error") + &build_error_event("content_filter")
        ))
        .await
        .0,
        ErrorKind::ContentFiltered
    );
}

#[tokio::test(start_paused = true)]
async fn only_total_timeout_applies_before_first_token() {
    let role_step = build_send_step(build_delta_event(json!({"role": "assistant", "content": ""})));
    let delayed_response = MockResponse::from_steps([
        role_step.clone(),
        BodyStep::Wait(300 * SECOND),
        build_send_step(build_text_event("Hi") + &build_finish_event("stop")),
    ]);
    assert_eq!(get_content(MockResponse { header_delay: 90 * SECOND, ..delayed_response }).await, "Hi");

    for mock_response in [
        MockResponse { header_delay: 2 * TOTAL_TIMEOUT, ..MockResponse::build_hello() },
        MockResponse::from_steps([role_step, BodyStep::Hang]),
        MockResponse::from_steps([BodyStep::Repeat(SECOND, ": keep-alive\n\n".into())]),
        MockResponse::from_steps([BodyStep::Repeat(SECOND, build_text_event("slow").into())]),
    ] {
        assert_eq!(measure_failure(mock_response).await, (ErrorKind::TimedOut, TOTAL_TIMEOUT));
    }
}

#[tokio::test(start_paused = true)]
async fn only_output_resets_between_tokens_timeout() {
    for idle_step in [
        BodyStep::Hang,
        BodyStep::Repeat(SECOND, ": keep-alive\n\n".into()),
        BodyStep::Repeat(SECOND, build_text_event("").into()),
    ] {
        let mock_response = MockResponse::from_steps([
            build_send_step(build_text_event("a")),
            BodyStep::Wait(50 * SECOND),
            build_send_step(build_text_event("b")),
            idle_step,
        ]);
        assert_eq!(
            measure_failure(mock_response).await,
            (ErrorKind::Stalled, 50 * SECOND + BETWEEN_TOKENS_TIMEOUT)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn only_consecutive_whitespace_triggers_runaway_error() {
    let build_arguments_event =
        |text| build_delta_event(json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}));
    for (prefix, whitespace_event) in [
        (build_text_event("{"), build_text_event("\n")),
        (build_arguments_event("{"), build_arguments_event(" \t")),
    ] {
        let mock_response = MockResponse::from_steps([
            build_send_step(prefix),
            BodyStep::Repeat(Duration::from_millis(10), whitespace_event.into()),
        ]);
        let (error_kind, elapsed) = measure_failure(mock_response).await;
        assert!(error_kind == ErrorKind::Runaway && elapsed < BETWEEN_TOKENS_TIMEOUT);
    }
    let table_events = (build_text_event(&" ".repeat(500)) + &build_text_event("|")).repeat(20)
        + &build_finish_event("stop");
    assert_eq!(
        get_content(MockResponse::from_body(200, table_events)).await.as_str().unwrap().len(),
        501 * 20
    );
}

#[tokio::test(start_paused = true)]
async fn oversized_response_triggers_runaway_error() {
    let one_mib_text = "x".repeat(1 << 20);
    for (prefix, fragment) in
        [("data: ", one_mib_text.clone()), ("{", one_mib_text.clone()), ("", build_text_event(&one_mib_text))]
    {
        let mock_response = MockResponse::from_steps([
            build_send_step(prefix),
            BodyStep::Repeat(SECOND / 2, fragment.into()),
        ]);
        assert_eq!(UpstreamFixture::new().get_error_kind(mock_response).await, ErrorKind::Runaway);
    }
}

#[tokio::test(start_paused = true)]
async fn long_line_and_many_events_per_read_are_parsed_completely() {
    let line = build_text_event(&"x".repeat(8 << 20)) + &build_finish_event("stop");
    let read_steps = line.as_bytes().chunks(512).map(|bytes| BodyStep::Send(bytes.to_vec().into()));
    assert_eq!(get_content(MockResponse::from_steps(read_steps)).await.as_str().unwrap().len(), 8 << 20);
    let many_events = build_text_event("x").repeat(20_000) + &build_finish_event("stop");
    assert_eq!(get_content(MockResponse::from_body(200, many_events)).await.as_str().unwrap().len(), 20_000);
}

#[tokio::test(start_paused = true)]
async fn reasoning_up_to_output_limit_returns_empty_response() {
    let usage = json!({"prompt_tokens": 3, "completion_tokens": 9, "completion_tokens_details": {"reasoning_tokens": 9}});
    let reasoning_events = build_delta_event(json!({"reasoning_content": "hm"})).repeat(2);
    let body = reasoning_events
        + &build_finish_event("length")
        + &build_sse_event(json!({"choices": [], "usage": usage}));
    let response = UpstreamFixture::new().call_with(MockResponse::from_body(200, body)).await.result.unwrap();
    assert!(
        response.is_empty
            && response.hit_output_limit
            && response.body.get().contains(r#""reasoning_content":"hmhm""#)
    );
    assert_eq!(response.usage, Some(Usage { prompt_tokens: 3, completion_tokens: 9, reasoning_tokens: 9 }));
}
