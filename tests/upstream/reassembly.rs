//! Nonstandard streams: merged where their meaning is clear, and otherwise reported as ambiguous.

use outlast::protocol::{ErrorKind, RequestOptions};
use serde_json::{Value, json};

use crate::harness::*;

/// `index`, `id`, `name` and `arguments`. A negative index or an empty string stands for an absent field.
type ToolCallFragment<'a> = (i32, &'a str, &'a str, &'a str);

fn build_tool_stream(fragments: &[ToolCallFragment<'_>], finish_reason: &str) -> String {
    let build_event = |&(index, id, name, arguments): &ToolCallFragment<'_>| {
        let [id, name] = [id, name].map(|value| Some(value).filter(|value| !value.is_empty()));
        let function = json!({"name": name, "arguments": arguments});
        build_delta_event(
            json!({"tool_calls": [{"index": u32::try_from(index).ok(), "id": id, "function": function}]}),
        )
    };
    fragments.iter().map(build_event).collect::<String>() + &build_finish_event(finish_reason) + DONE_EVENT
}

fn build_text_stream(fragments: &[&str]) -> String {
    fragments.iter().copied().map(build_text_event).collect::<String>()
        + &build_finish_event("stop")
        + DONE_EVENT
}

fn build_tool_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

async fn assemble_message(body: &str) -> Value {
    let response =
        UpstreamFixture::new().call_with(MockResponse::from_body(200, body)).await.result.expect(body);
    serde_json::from_str::<Value>(response.body.get()).unwrap()["choices"][0]["message"].take()
}

/// The stream is ambiguous only if Outlast added `stream`, since only then can a retry omit it.
async fn assert_ambiguous(choice_count: u32, body: &str) {
    let request = json!({"n": choice_count}).to_string();
    let mock_response = MockResponse::from_body(200, body);
    let result = UpstreamFixture { request: request.clone(), ..UpstreamFixture::new() }
        .call_with(mock_response.clone())
        .await
        .result;
    assert_eq!(result.expect_err(body).kind, ErrorKind::AmbiguousStream, "{body}");

    let streaming_fixture = UpstreamFixture {
        request: json!({"n": choice_count, "stream": true}).to_string(),
        ..UpstreamFixture::new()
    };
    let retry_fixture = UpstreamFixture {
        request,
        options: RequestOptions { no_added_streaming: true, ..RequestOptions::default() },
        ..UpstreamFixture::new()
    };
    for fixture in [streaming_fixture, retry_fixture] {
        fixture.call_with(mock_response.clone()).await.result.expect(body);
    }
}

const ARGUMENTS_A: &str = r#"{"a":1}"#;
const ARGUMENTS_B: &str = r#"{"b":2}"#;
const A_PREFIX: &str = r#"{"a":"#;

#[tokio::test(start_paused = true)]
async fn fragments_of_one_tool_call_are_merged() {
    let cases: &[&[ToolCallFragment<'_>]] = &[
        // The id changes.
        &[(0, "x", "fn", ""), (0, "y", "", ARGUMENTS_A)],
        &[(0, "x", "fn", ""), (0, "y", "", A_PREFIX), (0, "z", "", "1}")],
        &[(0, "x", "fn", A_PREFIX), (0, "y", "fn", "1}")],
        // The index changes or is absent.
        &[(0, "x", "fn", ""), (1, "x", "", A_PREFIX), (2, "x", "", "1}")],
        &[(1, "x", "fn", ""), (-1, "", "", ARGUMENTS_A)],
        // The id or the name comes late, repeats or is split.
        &[(0, "", "", A_PREFIX), (0, "x", "fn", "1}")],
        &[(0, "x", "fn", A_PREFIX), (0, "x", "fn", "1}")],
        &[(0, "x", "f", ""), (0, "", "n", ARGUMENTS_A)],
        // Placeholders.
        &[(0, "x", "fn", "{}"), (0, "", "", ARGUMENTS_A)],
        &[(0, "x", "fn", "{}"), (0, "", "", A_PREFIX), (0, "", "", "1}")],
        &[(0, "x", "fn", ARGUMENTS_A), (0, "", "", "{}")],
        &[(0, "x", "fn", ARGUMENTS_A), (1, "", "", "")],
        // The arguments are resent or cumulative.
        &[(0, "x", "fn", A_PREFIX), (0, "", "", "1}"), (0, "x", "fn", ARGUMENTS_A)],
        &[(0, "x", "fn", ARGUMENTS_A), (0, "", "", r#"{"a": 1}"#)],
        &[(0, "x", "fn", "{"), (0, "", "", A_PREFIX), (0, "", "", ARGUMENTS_A)],
    ];
    for fragments in cases {
        let message = assemble_message(&build_tool_stream(fragments, "tool_calls")).await;
        assert_eq!(message["tool_calls"], json!([build_tool_call("x", "fn", ARGUMENTS_A)]), "{fragments:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn separate_tool_calls_are_not_merged() {
    let cases: &[(&[ToolCallFragment<'_>], [&str; 2])] = &[
        (&[(0, "x", "f", ARGUMENTS_A), (0, "y", "f", ARGUMENTS_A)], [ARGUMENTS_A, ARGUMENTS_A]),
        (
            &[(-1, "x", "f", A_PREFIX), (-1, "", "", "1}"), (-1, "y", "f", ARGUMENTS_B)],
            [ARGUMENTS_A, ARGUMENTS_B],
        ),
        (
            &[(0, "x", "f", ""), (1, "y", "f", ""), (0, "y", "", ARGUMENTS_B), (0, "x", "", ARGUMENTS_A)],
            [ARGUMENTS_A, ARGUMENTS_B],
        ),
        (&[(0, "x", "f", ""), (1, "y", "f", ARGUMENTS_B)], ["{}", ARGUMENTS_B]),
    ];
    for (fragments, [first_arguments, second_arguments]) in cases {
        let message = assemble_message(&build_tool_stream(fragments, "tool_calls")).await;
        let expected =
            json!([build_tool_call("x", "f", first_arguments), build_tool_call("y", "f", second_arguments)]);
        assert_eq!(message["tool_calls"], expected, "{fragments:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn arguments_that_an_unstreamed_call_would_return_are_unchanged() {
    let cases: &[(&[&str], &str)] = &[
        (&[A_PREFIX, ARGUMENTS_A, "}"], "tool_calls"),
        (&[A_PREFIX, "1,}"], "tool_calls"),
        (&["not JSON"], "tool_calls"),
        (&[A_PREFIX, "[1,"], "length"),
        (&[""], "length"),
    ];
    for (arguments, finish_reason) in cases {
        let fragments: Vec<_> = arguments.iter().map(|fragment| (0, "x", "f", *fragment)).collect();
        let message = assemble_message(&build_tool_stream(&fragments, finish_reason)).await;
        assert_eq!(message["tool_calls"], json!([build_tool_call("x", "f", &arguments.concat())]));
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_tool_calls_are_ambiguous() {
    let cases: &[&[ToolCallFragment<'_>]] = &[
        &[],
        &[(0, "", "f", ARGUMENTS_A)],
        &[(0, "x", "", ARGUMENTS_A)],
        &[(0, "x", "f", ARGUMENTS_A), (1, "x", "f", ARGUMENTS_A)],
        &[(0, "x", "f", ARGUMENTS_A), (0, "", "g", ARGUMENTS_B)],
        &[(0, "x", "f", ARGUMENTS_A), (0, "", "", ARGUMENTS_B)],
        &[(0, "x", "f", ""), (0, "y", "f", ARGUMENTS_A)],
        &[(0, "x", "f", ""), (1, "", "", ARGUMENTS_A)],
        &[(0, "x", "f", A_PREFIX), (0, "", "", "1")],
        &[(0, "x", "f", "a\":"), (0, "", "", "1}")],
    ];
    for fragments in cases {
        assert_ambiguous(1, &build_tool_stream(fragments, "tool_calls")).await;
    }
}

#[tokio::test(start_paused = true)]
async fn legacy_function_call_arguments_are_resolved() {
    let events = ["{}", ARGUMENTS_A]
        .map(|arguments| build_delta_event(json!({"function_call": {"name": "f", "arguments": arguments}})));
    let message = assemble_message(&(events.concat() + &build_finish_event("function_call"))).await;
    assert_eq!(message["function_call"], json!({"name": "f", "arguments": ARGUMENTS_A}));
}

#[tokio::test(start_paused = true)]
async fn normal_end_without_finish_reason_is_ambiguous() {
    let usage_event =
        build_sse_event(json!({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}));
    for suffix in [DONE_EVENT.to_owned(), build_finish_event("") + DONE_EVENT, usage_event] {
        assert_ambiguous(1, &(build_text_event("Hi") + &suffix)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn server_that_ignores_n_returns_its_one_choice() {
    let fixture = UpstreamFixture { request: r#"{"n":3}"#.into(), ..UpstreamFixture::new() };
    let message = json!({"role": "assistant", "content": "Hello"});
    let expected = json!([{"index": 0, "message": message, "finish_reason": "stop"}]);
    assert_eq!(fixture.get_completion(MockResponse::build_hello()).await["choices"], expected);

    let one_choice_stream = build_text_event("Hi") + &build_finish_event("stop");
    assert_ambiguous(3, &(one_choice_stream.repeat(3) + DONE_EVENT)).await;
    assert_eq!(
        fixture.get_error_kind(MockResponse::from_body(200, one_choice_stream)).await,
        ErrorKind::AmbiguousStream
    );
}

#[tokio::test(start_paused = true)]
async fn restated_text_is_ambiguous_and_repetitive_text_is_not() {
    let restated_cases: &[&[&str]] = &[
        &["Hi", "Hi there"],
        &["He", "Hello", "Hello world", "Hello world"],
        &["Hel", "lo", "Hello"],
        &["Hello world", "Hello world"],
    ];
    for fragments in restated_cases {
        assert_ambiguous(1, &build_text_stream(fragments)).await;
    }
    let repetitive_cases: &[&[&str]] = &[
        &["1", "10"],
        &["ha", "haha"],
        &["--", "----"],
        &["bye", "bye"],
        &["a sentence "; 5],
        &["the", "theme", "."],
    ];
    for fragments in repetitive_cases {
        assert_eq!(assemble_message(&build_text_stream(fragments)).await["content"], fragments.concat());
    }
}

#[tokio::test(start_paused = true)]
async fn adjacent_content_blocks_of_one_type_are_merged() {
    let build_block = |text| json!({"type": "thinking", "thinking": [{"type": "text", "text": text}]});
    let thinking_events =
        ["a", "b"].map(|text| build_delta_event(json!({"content": [build_block(text)]}))).concat();
    let message = assemble_message(&(thinking_events + &build_text_stream(&["c", "d"]))).await;
    assert_eq!(message["content"], json!([build_block("ab"), {"type": "text", "text": "cd"}]));

    let build_block = |text, signature| json!({"type": "thinking", "thinking": text, "signature": signature});
    let events = [("a", ""), ("b", ""), ("", "s1"), ("c", "s2")].map(|(text, signature)| {
        build_delta_event(json!({"thinking_blocks": [build_block(text, signature)]}))
    });
    let message = assemble_message(&(events.concat() + &build_finish_event("stop"))).await;
    assert_eq!(message["thinking_blocks"], json!([build_block("ab", "s1"), build_block("c", "s2")]));
}

#[tokio::test(start_paused = true)]
async fn filtered_output_is_removed() {
    let body = build_text_event("blocked") + &build_tool_stream(&[(0, "x", "f", A_PREFIX)], "content_filter");
    assert_eq!(assemble_message(&body).await, json!({"role": "assistant", "content": null}));
}

#[tokio::test(start_paused = true)]
async fn most_specific_finish_reason_is_returned() {
    for reasons in [["stop", "length"], ["length", "stop"]] {
        let completion = UpstreamFixture::new()
            .get_completion(MockResponse::from_body(
                200,
                build_text_event("Hi") + &reasons.map(build_finish_event).concat(),
            ))
            .await;
        assert_eq!(completion["choices"][0]["finish_reason"], "length");
    }
}

#[tokio::test(start_paused = true)]
async fn usage_is_collected_from_any_chunk() {
    let build_usage = |prompt_tokens: u32, completion_tokens: u32| json!({"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": prompt_tokens + completion_tokens});
    let build_event = |prompt_tokens, completion_tokens| {
        build_sse_event(json!({"choices": [], "usage": build_usage(prompt_tokens, completion_tokens)}))
    };
    let output_events = build_text_event("Hi") + &build_finish_event("stop");
    for body in [
        format!("{output_events}{}{}", build_event(9, 2), build_event(0, 0)),
        format!("{}{output_events}{}", build_event(9, 0), build_event(0, 2)),
        build_text_event("Hi")
            + &build_choice_event(json!({"index": 0, "finish_reason": "stop", "usage": build_usage(9, 2)})),
    ] {
        assert_eq!(
            UpstreamFixture::new().get_completion(MockResponse::from_body(200, &body)).await["usage"],
            build_usage(9, 2),
            "{body}"
        );
    }
}
