//! Streams a known completion with fuzzed chunk order and framing, and checks the accumulated result.

use arbitrary::{Result, Unstructured};
use serde_json::{Value, json};

use super::mock_transport::{API_KEY, MockTransport};

#[derive(Clone, Default)]
struct Choice {
    content: String,
    arguments: Vec<String>,
}

pub fn check_accumulation(input: &[u8]) {
    run_case(&mut Unstructured::new(input)).expect("exhausted input yields default values");
}

fn run_case(input: &mut Unstructured<'_>) -> Result<()> {
    let mut choices = vec![Choice::default(); input.int_in_range(1..=3)?];
    let (newline, read_size) = (*input.choose(&["\n", "\r\n", "\r"])?, input.int_in_range(16..=400)?);
    let truncation_offset: u16 = input.arbitrary()?;
    let mut body = String::new();
    let mut append_event = |choice: Value, has_comment: bool| {
        let comment = if has_comment { format!(": ping{newline}") } else { String::new() };
        body += &format!("{comment}data: {}{newline}{newline}", json!({"id": "c", "choices": [choice]}));
    };

    for _ in 0..input.int_in_range(0..=24)? {
        let index = input.choose_index(choices.len())?;
        let (Choice { content, arguments }, fragment_length) =
            (&mut choices[index], input.int_in_range(0..=12)?);
        let fragment = String::from_utf8_lossy(input.bytes(fragment_length.min(input.len()))?).into_owned();
        let delta = match input.int_in_range(0..=arguments.len() + 1)?.checked_sub(1) {
            None => {
                *content += &fragment;
                json!({"content": fragment})
            }
            Some(call_index) if call_index < arguments.len() => {
                let fragment = escape_json(&fragment);
                arguments[call_index] += &fragment;
                json!({"tool_calls": [{"index": call_index, "function": {"arguments": fragment}}]})
            }
            Some(call_index) => {
                let fragment = format!(r#"{{"k":"{}"#, escape_json(&fragment));
                arguments.push(fragment.clone());
                json!({"tool_calls": [with_index(build_tool_call(call_index, &fragment), call_index)]})
            }
        };
        append_event(json!({"index": index, "delta": delta, "finish_reason": null}), input.arbitrary()?);
    }
    for (index, choice) in choices.iter_mut().enumerate() {
        for (call_index, arguments) in choice.arguments.iter_mut().enumerate() {
            *arguments += r#""}"#;
            let delta = json!({"tool_calls": [{"index": call_index, "function": {"arguments": r#""}"#}}]});
            append_event(json!({"index": index, "delta": delta, "finish_reason": null}), false);
        }
        append_event(json!({"index": index, "delta": {}, "finish_reason": "stop"}), false);
    }

    // Set `stream`: otherwise arbitrary deltas could be mistaken for cumulative text.
    let request = json!({"messages": [{}], "n": choices.len(), "stream": true});
    let model_response =
        MockTransport::from_chunks(body.as_bytes(), read_size).call_with_request(&request).result.unwrap();
    let completion: Value = serde_json::from_str(model_response.body.get()).unwrap();
    assert_eq!(completion["choices"].as_array().unwrap().len(), choices.len());
    let redact_key = |text: &str| text.replace(API_KEY, "[redacted]");
    for (index, Choice { content, arguments }) in choices.iter().enumerate() {
        let message = &completion["choices"][index]["message"];
        assert_eq!(message["content"].as_str().unwrap_or_default(), redact_key(content));
        let expected_calls: Vec<_> = arguments
            .iter()
            .enumerate()
            .map(|(call_index, call_arguments)| build_tool_call(call_index, &redact_key(call_arguments)))
            .collect();
        assert_eq!(message["tool_calls"].as_array().cloned().unwrap_or_default(), expected_calls);
    }

    // A stream truncated anywhere before the end of its last chunk must fail.
    let truncation_offset = usize::from(truncation_offset) % body.trim_end().len();
    let response = MockTransport::from_chunks(&body.as_bytes()[..truncation_offset], usize::MAX)
        .call_with_choices(choices.len());
    assert!(response.result.is_err(), "accepted a stream truncated to {truncation_offset} bytes: {body}");
    Ok(())
}

fn escape_json(text: &str) -> String {
    let quoted_text = Value::from(text).to_string();
    quoted_text[1..quoted_text.len() - 1].to_owned()
}

fn build_tool_call(call_index: usize, arguments: &str) -> Value {
    json!({"id": format!("call_{call_index}"), "type": "function", "function": {"name": "f", "arguments": arguments}})
}

fn with_index(mut call: Value, index: usize) -> Value {
    call["index"] = index.into();
    call
}
