//! Accumulating a stream produces the completion that an unstreamed call would return.

use outlast::protocol::ApiKind;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::harness::*;

async fn get_first_choice(body: String) -> Value {
    UpstreamFixture::new().get_completion(MockResponse::from_body(200, body)).await["choices"][0].take()
}

fn build_tool_event(index: Option<u32>, id: Option<&str>, arguments: &str) -> String {
    let name = id.map(|id| format!("f_{id}"));
    build_delta_event(
        json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}),
    )
}

#[tokio::test(start_paused = true)]
async fn azure_filter_chunks_preserve_content_id_and_finish_reason() {
    let build_blank_event = |choices| {
        build_sse_event(json!({"id": "", "object": "", "created": 0, "model": "", "choices": choices}))
    };
    let build_filter_result =
        |is_filtered, severity| json!({"hate": {"filtered": is_filtered, "severity": severity}});
    let build_filter_event = |filter_result, finish_reason: Option<&str>| {
        let offsets = json!({"check_offset": 2});
        build_blank_event(
            json!([{"index": 0, "finish_reason": finish_reason, "content_filter_results": filter_result, "content_filter_offsets": offsets}]),
        )
    };
    let prefix = build_blank_event(json!([])) + &build_text_event("Hi") + &build_finish_event("stop");
    let safe_event = build_filter_event(build_filter_result(false, "safe"), None);

    let body = format!(
        "{prefix}{}{safe_event}{DONE_EVENT}",
        build_filter_event(build_filter_result(false, "low"), None)
    );
    let message = json!({"role": "assistant", "content": "Hi"});
    assert_eq!(
        UpstreamFixture::new().get_completion(MockResponse::from_body(200, body)).await,
        json!({"id": "c1", "object": "chat.completion", "created": 7, "model": "m-1", "choices": [
            {"index": 0, "message": message, "finish_reason": "stop", "content_filter_results": build_filter_result(false, "low")}
        ]})
    );

    let blocked_choice = get_first_choice(
        prefix
            + &safe_event
            + &build_filter_event(build_filter_result(true, "high"), Some("content_filter"))
            + &safe_event,
    )
    .await;
    assert_eq!(blocked_choice["finish_reason"], "content_filter");
    assert_eq!(blocked_choice["content_filter_results"], build_filter_result(true, "high"));
}

#[tokio::test(start_paused = true)]
async fn tool_calls_are_separated_under_any_indexing() {
    let (index_0, index_1, id_a, id_b) = (Some(0), Some(1), Some("a"), Some("b"));
    for fragments in [
        [(index_0, id_a, "[1"), (index_1, id_b, "[2"), (index_0, None, "]"), (index_1, None, "]")],
        [(index_1, id_b, "[2"), (index_0, id_a, "[1"), (index_1, id_b, "]"), (index_0, id_a, "]")],
        [(index_0, id_a, "[1"), (index_0, None, "]"), (index_0, id_b, "[2"), (index_0, None, "]")],
        [(None, id_a, "[1"), (None, None, "]"), (None, id_b, "[2"), (None, None, "]")],
    ] {
        let body = fragments.map(|(index, id, arguments)| build_tool_event(index, id, arguments)).concat();
        assert_eq!(
            get_first_choice(body + &build_finish_event("tool_calls")).await["message"],
            json!({"role": "assistant", "content": null, "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "f_a", "arguments": "[1]"}},
                {"id": "b", "type": "function", "function": {"name": "f_b", "arguments": "[2]"}},
            ]})
        );
    }
}

#[tokio::test(start_paused = true)]
async fn surrogate_pair_split_between_chunks_is_joined() {
    let body = build_text_event("A").replace('A', r"\ud83d")
        + &build_text_event("A").replace('A', r"\ude00")
        + &build_finish_event("stop");
    assert_eq!(get_first_choice(body).await["message"]["content"], "😀");
}

#[tokio::test(start_paused = true)]
async fn mixed_string_and_array_content_is_preserved() {
    let array_content_event = build_delta_event(json!({"content": [{"type": "thinking"}]}));
    assert_eq!(
        get_first_choice(
            build_text_event("a")
                + &array_content_event
                + &build_text_event("b")
                + &build_finish_event("stop")
        )
        .await["message"]["content"],
        json!([{"type": "text", "text": "a"}, {"type": "thinking"}, {"type": "text", "text": "b"}])
    );
}

#[tokio::test(start_paused = true)]
async fn deeply_nested_unknown_field_is_preserved() {
    let nested_json = format!("{}1{}", r#"{"a":"#.repeat(50_000), "}".repeat(50_000));
    let body =
        build_delta_event(json!({"x": "A"})).replace(r#""A""#, &nested_json) + &build_finish_event("stop");
    assert!(
        UpstreamFixture::new()
            .call_with(MockResponse::from_body(200, body))
            .await
            .result
            .unwrap()
            .body
            .get()
            .contains(&nested_json)
    );
}

fn generate_fragments(rng: &mut StdRng) -> Vec<String> {
    let alphabet = ["a", " ", "\n", "\r", "\"", "\\", "é", "字", "😀", "data: ", "[DONE]", "\u{2028}"];
    let generate_fragment =
        |rng: &mut StdRng| (0..rng.random_range(1..4)).map(|_| *alphabet.choose(rng).unwrap()).collect();
    let fragments: Vec<String> = (0..rng.random_range(1..6)).map(|_| generate_fragment(rng)).collect();
    // A fragment that begins with all earlier text is ambiguous; reassembly.rs tests that case.
    let is_cumulative =
        (1..fragments.len()).any(|index| fragments[index].starts_with(&fragments[..index].concat()));
    if is_cumulative { generate_fragments(rng) } else { fragments }
}

/// Returns random fragments that concatenate to a JSON object.
fn generate_argument_fragments(rng: &mut StdRng) -> Vec<String> {
    let escape_fragment = |fragment: String| {
        let json_string = Value::from(fragment).to_string();
        json_string[1..json_string.len() - 1].to_owned()
    };
    [r#"{"k":""#.to_owned()]
        .into_iter()
        .chain(generate_fragments(rng).into_iter().map(escape_fragment))
        .chain([r#""}"#.to_owned()])
        .collect()
}

/// Merges `lists` randomly, preserving the order within each list.
fn interleave_randomly(rng: &mut StdRng, mut lists: Vec<Vec<Value>>) -> Vec<Value> {
    let mut interleaved = Vec::new();
    while !lists.is_empty() {
        let index = rng.random_range(0..lists.len());
        interleaved.push(lists[index].remove(0));
        lists.retain(|list| !list.is_empty());
    }
    interleaved
}

/// Returns an unstreamed choice and a random sequence of its deltas.
fn generate_choice(rng: &mut StdRng, index: usize) -> (Value, Vec<Value>) {
    let mut message = json!({"role": "assistant", "content": null, "refusal": null});
    let mut sequences = vec![vec![json!({"delta": message})]];
    let mut logprobs = Value::Null;
    for field in ["content", "refusal", "reasoning_content", "x_text"] {
        if rng.random() {
            let fragments = generate_fragments(rng);
            message[field] = fragments.concat().into();
            let mut sequence: Vec<_> =
                fragments.iter().map(|fragment| json!({"delta": {field: fragment}})).collect();
            if field == "content" {
                let logprob_entries: Vec<_> =
                    fragments.iter().map(|fragment| json!({"token": fragment, "logprob": -0.5})).collect();
                for (chunk_choice, entry) in sequence.iter_mut().zip(&logprob_entries) {
                    chunk_choice["logprobs"] = json!({"content": [entry], "refusal": null});
                }
                logprobs = json!({"content": logprob_entries, "refusal": null});
            }
            sequences.push(sequence);
        }
    }
    let mut tool_calls = Vec::new();
    for index in 0..rng.random_range(0..3) {
        let (fragments, id) = (generate_argument_fragments(rng), format!("call_{index}"));
        let build_call = |arguments| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}, "x": {"y": 1}});
        tool_calls.push(build_call(fragments.concat()));
        let argument_deltas = fragments.iter().map(|fragment| json!({"function": {"arguments": fragment}}));
        let sequence = [build_call(String::new())].into_iter().chain(argument_deltas).map(|mut entry| {
            entry["index"] = index.into();
            json!({"delta": {"tool_calls": [entry]}})
        });
        sequences.push(sequence.collect());
        message["tool_calls"] = json!(tool_calls);
    }
    if rng.random() {
        let fragments = generate_argument_fragments(rng);
        message["function_call"] = json!({"name": "g", "arguments": fragments.concat()});
        message["annotations"] = fragments.iter().map(|fragment| json!({"title": fragment})).collect();
        let build_delta = |fragment| json!({"delta": {"function_call": {"arguments": fragment}, "annotations": [{"title": fragment}]}});
        sequences.push(fragments.iter().map(build_delta).collect());
        sequences.push(vec![json!({"delta": {"function_call": {"name": "g"}}})]);
    }

    let filter_result = json!({"hate": {"filtered": false, "severity": "safe"}});
    let mut chunk_choices = interleave_randomly(rng, sequences);
    chunk_choices.push(json!({"delta": {}, "finish_reason": "stop", "x_choice": [1]}));
    chunk_choices.push(json!({"content_filter_results": filter_result}));
    for chunk_choice in &mut chunk_choices {
        let defaults = [("index", json!(index)), ("logprobs", Value::Null), ("finish_reason", Value::Null)];
        for (key, value) in defaults {
            chunk_choice.as_object_mut().unwrap().entry(key).or_insert(value);
        }
    }
    let expected = json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": "stop",
        "x_choice": [1], "content_filter_results": filter_result});
    (expected, chunk_choices)
}

/// Returns a completion and a random SSE body that accumulates to it.
fn generate_completion(rng: &mut StdRng, choice_count: usize) -> (Value, String) {
    let (choices, chunk_choices): (Vec<_>, Vec<_>) =
        (0..choice_count).map(|index| generate_choice(rng, index)).unzip();
    let (prompt_results, usage) =
        (json!([{"prompt_index": 0}]), json!({"prompt_tokens": 1, "completion_tokens": 2}));
    let build_chunk = |choices: &[Value], usage: &Value| {
        build_sse_event(
            json!({"id": "c", "object": "chat.completion.chunk", "created": 7, "model": "m", "choices": choices,
            "usage": usage, "obfuscation": "pad", "x_top": {"same": ["always"]}}),
        )
    };
    let mut body = build_sse_event(
        json!({"id": "", "created": 0, "choices": [], "prompt_filter_results": prompt_results}),
    );
    for group in interleave_randomly(rng, chunk_choices).chunks(rng.random_range(1..4)) {
        body += &build_chunk(group, &Value::Null);
        body += if rng.random_ratio(1, 5) { ": ping\n\n" } else { "" };
    }
    body += &(build_chunk(&[], &usage) + DONE_EVENT);
    let expected = json!({"id": "c", "object": "chat.completion", "created": 7, "model": "m", "choices": choices,
        "usage": usage, "prompt_filter_results": prompt_results, "x_top": {"same": ["always"]}});
    (expected, body.replace('\n', ["\n", "\r\n", "\r"].choose(rng).unwrap()))
}

fn split_randomly(rng: &mut StdRng, mut remaining_bytes: &[u8]) -> MockResponse {
    let max_read_size = *[3, 50, 5000].choose(rng).unwrap();
    MockResponse::from_steps(std::iter::from_fn(|| {
        let bytes =
            remaining_bytes.split_off(..rng.random_range(1..=max_read_size).min(remaining_bytes.len()))?;
        (!bytes.is_empty()).then(|| BodyStep::Send(bytes.to_vec().into()))
    }))
}

#[tokio::test(start_paused = true)]
async fn completion_is_independent_of_chunk_and_read_boundaries() {
    for seed in 0..120 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let choice_count = rng.random_range(1..4);
        let (expected, body) = generate_completion(rng, choice_count);
        let fixture =
            UpstreamFixture { request: json!({"n": choice_count}).to_string(), ..UpstreamFixture::new() };
        assert_eq!(
            fixture.get_completion(split_randomly(rng, body.as_bytes())).await,
            expected,
            "seed {seed}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn completion_round_trips_through_chunks() {
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (mut expected, _) = generate_completion(rng, 2);
        let (pretty_json, include_usage) =
            (RawValue::from_string(format!("{expected:#}")).unwrap(), rng.random());
        let chunks = ApiKind::ChatCompletions
            .get_protocol()
            .get_streaming()
            .unwrap()
            .replay_response(&pretty_json, include_usage);
        assert!(chunks.iter().all(|chunk| !chunk.contains('\n') && chunk.contains("chat.completion.chunk")));
        if !include_usage {
            expected.as_object_mut().unwrap().remove("usage");
        }
        let body: String = chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect();
        assert_eq!(
            UpstreamFixture::new().get_completion(MockResponse::from_body(200, body)).await,
            expected,
            "seed {seed}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn corrupt_stream_returns_error_or_valid_json() {
    let mut success_count = 0;
    for seed in 0..400 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut body = generate_completion(rng, 1).1.into_bytes();
        let index = rng.random_range(0..body.len());
        body[index] = *b"\"\\{}[],:\n0 \xff".choose(rng).unwrap();
        if let Ok(response) = UpstreamFixture::new()
            .call_with(MockResponse::from_steps([BodyStep::Send(body.into())]))
            .await
            .result
        {
            assert!(serde_json::from_str::<Value>(response.body.get()).unwrap()["choices"][0].is_object());
            success_count += 1;
        }
    }
    assert!((1..400).contains(&success_count));
}
