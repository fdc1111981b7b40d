use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::Embeddings;
use crate::protocol::{ParsedRequest, Protocol, ReadError, RequestError, SplitProtocol};

fn parse_input(input: &Value) -> Result<ParsedRequest, RequestError> {
    Embeddings.parse_request(json!({"input": input, "dimensions": 8}).to_string().into(), 1)
}

#[test]
fn token_estimate_covers_each_form_of_input() {
    for (input, expected_total, expected_max) in [
        (json!("字".repeat(10)), 3, 3),
        (json!(["12345678", ""]), 3, 2),
        (json!([1, 2, 3, 4, 5]), 5, 5),
        (json!([[1, 2, 3], [4]]), 4, 3),
    ] {
        let metadata = parse_input(&input).unwrap().metadata;
        assert_eq!(
            (metadata.prompt_tokens, metadata.min_segment_tokens),
            (expected_total, Some(expected_max)),
            "{input}"
        );
    }
}

#[test]
fn request_over_the_input_limit_is_not_split() {
    let is_splittable =
        |input_count| parse_input(&json!(vec!["a"; input_count])).unwrap().metadata.is_splittable();
    assert_eq!([2048, 2049].map(is_splittable), [true, false]);
}

#[test]
fn invalid_input_error_names_field_and_omits_value() {
    for input in [json!(null), json!([]), json!(7), json!({"text": "a secret"})] {
        let message = parse_input(&input).unwrap_err().to_string();
        assert!(message.starts_with("`input` must be") && !message.contains("secret"), "{message}");
    }
}

#[test]
fn body_without_vectors_is_not_a_response() {
    for body in
        [r#"{"data": []}"#, r#"{"data": [{"index": 0}]}"#, r#"{"data": [{"embedding": [0.1"#, "<html>"]
    {
        assert!(
            matches!(Embeddings.parse_response(body.into(), &Default::default()), Err(ReadError::Failed(_))),
            "{body}"
        );
    }
    assert!(matches!(
        Embeddings.parse_response(r#"{"error": {}}"#.into(), &Default::default()),
        Err(ReadError::ErrorResponse(_))
    ));
}

#[test]
fn merge_preserves_number_text_and_unknown_fields() {
    let body = parse_input(&json!(["a", "b"])).unwrap().body;
    let response = r#"{"id":"x","data":[{"embedding":[1.10,-1e-07],"index":0,"extra":1}],"usage":{"prompt_tokens":2,"details":null}}"#;
    let responses =
        [0, 1].map(|index| (Embeddings.select_segment(&body, index, 1).unwrap().0, response.into()));
    let format_item = |index| format!(r#"{{"embedding":[1.10,-1e-07],"index":{index},"extra":1}}"#);
    let expected = format!(
        r#"{{"id":"x","data":[{},{}],"usage":{{"prompt_tokens":4,"details":null}}}}"#,
        format_item(0),
        format_item(1)
    );
    assert_eq!(Embeddings.merge_responses(&responses).unwrap().get(), expected);
}

/// Uses each input as its vector, and lists the items in reverse order.
fn build_echo_response(request: &str) -> Value {
    let request: Value = serde_json::from_str(request).unwrap();
    assert_eq!(request["dimensions"], 8);
    let inputs = request["input"].as_array().unwrap();
    let data =
        inputs.iter().enumerate().rev().map(|(index, input)| json!({"index": index, "embedding": input}));
    json!({"data": data.collect::<Value>(), "usage": {"total_tokens": inputs.len()}})
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn merged_segments_equal_the_unsplit_response(
        inputs in prop::collection::vec(prop::collection::vec(0..9_u8, 0..12), 1..30),
        max_tokens in 1..40_u64,
    ) {
        let body = parse_input(&json!(inputs)).unwrap().body;
        let (mut responses, mut start_index) = (Vec::new(), 0);
        while (start_index as usize) < inputs.len() {
            let (segment, request) = Embeddings.select_segment(&body, start_index, max_tokens).unwrap();
            start_index += segment.input_count;
            prop_assert!(segment.tokens <= max_tokens || segment.input_count == 1);
            prop_assert_eq!(segment.remaining_tokens == 0, start_index as usize == inputs.len());
            responses.push((segment, build_echo_response(request.as_ref().unwrap_or(&body).get()).to_string().into()));
        }
        let mut expected = build_echo_response(body.get());
        expected["data"].as_array_mut().unwrap().reverse();
        let actual: Value = serde_json::from_str(Embeddings.merge_responses(&responses).unwrap().get()).unwrap();
        prop_assert_eq!(actual, expected);
    }
}
