use serde_json::{Value, json};

use crate::protocol::{ParsedRequest, RequestError, RequestMetadata};

const MESSAGES_FIELD: &str = r#""messages":[{"role":"user","content":"a secret"}]"#;

fn parse_body(body: &str) -> Result<ParsedRequest, RequestError> {
    super::parse::parse_request(body.as_bytes().to_vec(), 1000)
}

fn parse_with_fields(fields: &str) -> Result<ParsedRequest, RequestError> {
    parse_body(&format!("{{{MESSAGES_FIELD},{fields}}}"))
}

fn estimate_tokens(request: Value) -> u64 {
    parse_body(&request.to_string()).unwrap().metadata.prompt_tokens
}

#[test]
fn body_is_unchanged_except_for_bom_and_outer_whitespace() {
    let body = format!("{{\"z\": 1.10,\r\n {MESSAGES_FIELD}, \"a\":\"\\ud83d\"}}");
    assert_eq!(parse_body(&format!("\u{feff} {body}\r\n")).unwrap().body.get(), body);
}

#[test]
fn metadata_is_parsed_and_null_counts_as_absent() {
    let request = parse_with_fields(
        r#""model":" m ","n":2,"max_tokens":400.0,"stream":true,"stream_options":{"include_usage":true}"#,
    )
    .unwrap();
    let expected = RequestMetadata {
        prompt_tokens: 2,
        output_limit: Some(400),
        choices: 2,
        stream: true,
        stream_usage: true,
        reasoning: false,
        ..RequestMetadata::default()
    };
    assert_eq!((request.model.as_deref(), request.metadata), (Some("m"), expected));

    let request =
        parse_with_fields(r#""model":null,"n":null,"max_tokens":null,"stream":null,"stream_options":null"#)
            .unwrap();
    assert_eq!(
        (request.model, request.metadata),
        (None, RequestMetadata { prompt_tokens: 2, choices: 1, ..RequestMetadata::default() })
    );
    for limit_fields in
        [r#""max_tokens":5,"max_completion_tokens":5"#, r#""max_tokens":null,"max_completion_tokens":5"#]
    {
        assert_eq!(parse_with_fields(limit_fields).unwrap().metadata.output_limit, Some(5));
    }
}

#[test]
fn rejection_names_cause_and_omits_prompt() {
    let invalid_bodies = [
        ("", "empty"),
        ("\u{feff} \r\n", "empty"),
        ("a secret", "not valid JSON"),
        (r#"{"messages":[{"content":"a secret"#, "not valid JSON"),
        (r#""a secret""#, "JSON object"),
        ("[]", "JSON object"),
        ("{}", "no `messages`"),
        (r#"{"messages":[ ]}"#, "`messages` is empty"),
        (r#"{"messages":"a secret"}"#, "must be an array"),
        (r#"{"messages":[{},"a secret"]}"#, "`messages[1]`"),
    ];
    let invalid_fields = [
        (r#""model":["a secret"]"#, "`model`"),
        (r#""model":"a secret\nline""#, "`model`"),
        (r#""n":"a secret""#, "`n`"),
        (r#""n":0"#, "`n`"),
        (r#""n":129"#, "`n`"),
        (r#""stream":"a secret""#, "`stream`"),
        (r#""stream_options":true"#, "`stream_options`"),
        (r#""max_tokens":0"#, "`max_tokens`"),
        (r#""max_tokens":-1"#, "`max_tokens`"),
        (r#""max_tokens":1.5"#, "`max_tokens`"),
        (r#""max_completion_tokens":"400""#, "`max_completion_tokens`"),
        (r#""max_tokens":5,"max_completion_tokens":6"#, "disagree"),
        (r#""max_tokens":5,"max\u005ftokens":99999"#, "`max_tokens` appears twice"),
        (r#""Max_Tokens":99999"#, "lower case"),
        (r#""a secret":1,"a secret":2"#, "appears twice"),
    ];
    let rejections = invalid_bodies.map(|(body, cause)| (parse_body(body), cause)).into_iter();
    for (result, cause) in
        rejections.chain(invalid_fields.map(|(fields, cause)| (parse_with_fields(fields), cause)))
    {
        let error_message = result.expect_err(cause).to_string();
        assert!(
            error_message.contains(cause) && !error_message.contains("secret"),
            "{cause}: {error_message}"
        );
    }
    assert!(
        super::parse::parse_request(b"\xff\xfe{\0}\0".to_vec(), 1).unwrap_err().to_string().contains("UTF-8")
    );
    let extra_fields: Vec<_> = (0..300).map(|index| format!("\"f{index}\":0")).collect();
    assert!(parse_with_fields(&extra_fields.join(",")).unwrap_err().to_string().contains("top-level fields"));
}

#[test]
fn output_limit_over_maximum_is_rejected_without_overflow() {
    assert_eq!(parse_with_fields(r#""max_tokens":1000"#).unwrap().metadata.output_limit, Some(1000));
    for (limit, requested) in [("1001", 1001), ("4294967297", 4_294_967_297), ("1e999", u64::MAX)] {
        let error = parse_with_fields(&format!(r#""max_completion_tokens":{limit}"#)).unwrap_err();
        assert_eq!(error, RequestError::OutputLimitTooLarge { requested, maximum: 1000 });
    }
}

#[test]
fn nesting_is_bounded_and_brackets_in_text_do_not_count() {
    let parse_nested =
        |depth| parse_with_fields(&format!(r#""x":{}{}"#, "[".repeat(depth), "]".repeat(depth)));
    let record = format!(r#"{{"job":{{"request":{}}}}}"#, parse_nested(63).unwrap().body);
    assert!(serde_json::from_str::<Value>(&record).is_ok());
    assert_eq!(parse_nested(64).unwrap_err(), RequestError::TooDeep(64));
    assert_eq!(parse_nested(1_000_000).unwrap_err(), RequestError::TooDeep(64));
    assert!(parse_with_fields(&format!(r#""x":"\\\"{}\\""#, "[".repeat(100))).is_ok());
}

#[test]
fn estimate_counts_text_and_schemas_but_not_base64() {
    let build_user_request = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    assert_eq!(estimate_tokens(build_user_request(json!("é\n字😀".repeat(100)))), 100);
    assert_eq!(
        parse_body(r#"{"messages":[{"content":"\u00e9\ud83d\ude00\n\ud83d"}]}"#)
            .unwrap()
            .metadata
            .prompt_tokens,
        1
    );

    let base64_data = "A".repeat(1 << 20);
    let content_parts = json!([
        {"type": "text", "text": "12345678"},
        {"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{base64_data}")}},
        {"type": "input_audio", "input_audio": {"data": base64_data}},
        {"type": "file", "file": {"file_data": base64_data}},
    ]);
    assert_eq!(estimate_tokens(build_user_request(content_parts)), 2 + 765 + 500 + 1500);

    let tool_call_message =
        json!({"role": "assistant", "tool_calls": [{"function": {"arguments": "x".repeat(400)}}]});
    assert_eq!(estimate_tokens(json!({"messages": [tool_call_message]})), 100);
    let tools_request = json!({"messages": [{}], "tools": [{"d": "x".repeat(390)}]});
    assert_eq!(estimate_tokens(tools_request.clone()), 100);
    assert_eq!(parse_body(&format!("{tools_request:#}")).unwrap().metadata.prompt_tokens, 100);
}

#[test]
fn reasoning_is_detected_unless_disabled() {
    for (field, expected) in [
        (r#""reasoning_effort":"low""#, true),
        (r#""reasoning":{"effort":"high"}"#, true),
        (r#""thinking":{"type":"enabled"}"#, true),
        (r#""enable_thinking":true"#, true),
        (r#""reasoning_effort":"none""#, false),
        (r#""reasoning_effort":null"#, false),
        (r#""reasoning":{"enabled":false}"#, false),
        (r#""thinking":{"type":"disabled"}"#, false),
        (r#""enable_thinking":false"#, false),
    ] {
        assert_eq!(parse_with_fields(field).unwrap().metadata.reasoning, expected, "{field}");
    }
}
