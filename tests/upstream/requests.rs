//! The upstream request's body and URL.

use outlast::protocol::{ErrorKind, OutputLimitField, RequestOptions};
use serde_json::json;

use crate::harness::*;

const STREAM_FIELDS: &str = r#""stream":true,"stream_options":{"include_usage":true}"#;

const RESEND_UNMODIFIED: ErrorKind = ErrorKind::UnsupportedOptions(RequestOptions::UNMODIFIED);

async fn get_sent_body(fixture: &mut UpstreamFixture, request: &str) -> String {
    fixture.request = request.into();
    fixture.call_with(MockResponse::build_hello()).await.result.unwrap();
    fixture.get_last_body()
}

fn build_rejection(code: &str, param: Option<&str>, message: &str) -> MockResponse {
    MockResponse::from_body(400, json!({"error": {"code": code, "param": param, "message": message}}))
}

#[tokio::test(start_paused = true)]
async fn client_fields_are_forwarded_verbatim_and_in_order() {
    let request =
        r#"{"z":{"b":1.10, "a":"\ud83d"},"max_tokens":9,"model":"x","stream_options":{"o":1},"a":null}"#;
    assert_eq!(
        get_sent_body(&mut UpstreamFixture::new(), request).await,
        r#"{"z":{"b":1.10, "a":"\ud83d"},"max_tokens":4096,"model":"prod","stream_options":{"o":1,"include_usage":true},"a":null,"stream":true}"#
    );
}

#[tokio::test(start_paused = true)]
async fn exactly_one_output_limit_field_is_sent() {
    let mut fixture = UpstreamFixture::new();
    for (learned_field, request, expected_field) in [
        (None, r#"{"max_completion_tokens":null}"#, "max_tokens"),
        (None, r#"{"max_completion_tokens":5,"max_tokens":null}"#, "max_completion_tokens"),
        (None, r#"{"reasoning_effort":"low"}"#, "max_completion_tokens"),
        (Some(OutputLimitField::MaxCompletionTokens), r#"{"max_tokens":5}"#, "max_completion_tokens"),
        (Some(OutputLimitField::MaxTokens), r#"{"max_completion_tokens":5}"#, "max_tokens"),
    ] {
        fixture.options.limit_field = learned_field;
        let body = get_sent_body(&mut fixture, request).await;
        assert!(
            body.contains(&format!(r#""{expected_field}":4096"#)) && body.matches("max_").count() == 1,
            "{body}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn stream_fields_are_removed_when_streaming_is_unsupported() {
    let (mut fixture, request) = (UpstreamFixture::new(), format!("{{{STREAM_FIELDS}}}"));
    for audio_field in [r#""modalities":["text","audio"]"#, r#""audio":{"voice":"alloy"}"#] {
        assert!(
            !get_sent_body(&mut fixture, &format!("{{{STREAM_FIELDS},{audio_field}}}"))
                .await
                .contains("stream")
        );
    }
    fixture.options = RequestOptions { no_streaming: true, ..RequestOptions::default() };
    assert!(!get_sent_body(&mut fixture, &request).await.contains("stream"));
    (fixture.options, fixture.deployment.streaming) = (RequestOptions::default(), false);
    assert!(!get_sent_body(&mut fixture, &request).await.contains("stream"));
}

#[tokio::test(start_paused = true)]
async fn unmodified_request_differs_only_in_model() {
    for fields in [r#""max_tokens":null"#, r#""stream":true"#, STREAM_FIELDS] {
        let body = get_sent_body(&mut UpstreamFixture::create_unmodified(), &format!("{{{fields}}}")).await;
        assert_eq!(body, format!(r#"{{{fields},"model":"prod"}}"#));
    }
}

#[tokio::test(start_paused = true)]
async fn endpoint_resolves_to_chat_url_and_404_error_includes_it() {
    let target_uri =
        "https://h.example/openai/deployments/prod/chat/completions?api-version=2025-01-01-preview";
    for (endpoint, expected_url) in
        [(target_uri, target_uri), ("https://h.example/", "https://h.example/openai/v1/chat/completions")]
    {
        let fixture = UpstreamFixture { deployment: build_deployment(endpoint), ..UpstreamFixture::new() };
        for body in ["", r#"{"error":{"code":"DeploymentNotFound"}}"#] {
            let summary =
                fixture.call_with(MockResponse::from_body(404, body)).await.result.unwrap_err().summary;
            assert!(summary.contains(expected_url), "{summary}");
        }
        assert_eq!(fixture.transport.requests.lock()[0].url().as_str(), expected_url);
    }
}

#[tokio::test(start_paused = true)]
async fn rejected_output_limit_field_is_renamed_at_most_twice() {
    let message =
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'.";
    let max_tokens_error = build_rejection("unsupported_parameter", Some("max_tokens"), message);
    let max_completion_tokens_error =
        build_rejection("", None, "Unrecognized request argument supplied: max_completion_tokens");
    let mut fixture =
        UpstreamFixture { request: r#"{"max_completion_tokens":5}"#.into(), ..UpstreamFixture::new() };
    assert_eq!(
        fixture.get_error_kind(max_tokens_error.clone()).await,
        RESEND_UNMODIFIED,
        "max_tokens was not in the request"
    );

    for (mock_response, next_field) in [
        (&max_completion_tokens_error, OutputLimitField::MaxTokens),
        (&max_tokens_error, OutputLimitField::MaxCompletionTokens),
    ] {
        let options = RequestOptions { limit_field: Some(next_field), ..RequestOptions::default() };
        assert_eq!(
            fixture.get_error_kind(mock_response.clone()).await,
            ErrorKind::UnsupportedOptions(options)
        );
        fixture.options = options;
    }
    assert_eq!(fixture.get_error_kind(max_completion_tokens_error).await, RESEND_UNMODIFIED);
}

#[tokio::test(start_paused = true)]
async fn output_limit_field_in_validation_details_is_renamed() {
    let details =
        json!([{"loc": ["body", "max_completion_tokens"], "msg": "Extra inputs are not permitted"}]);
    let body =
        json!({"error": {"code": "Invalid input", "message": "invalid input error", "details": details}});
    let fixture =
        UpstreamFixture { request: r#"{"max_completion_tokens":4096}"#.into(), ..UpstreamFixture::new() };
    let expected_options =
        RequestOptions { limit_field: Some(OutputLimitField::MaxTokens), ..RequestOptions::default() };
    assert_eq!(
        fixture.get_error_kind(MockResponse::from_body(422, body)).await,
        ErrorKind::UnsupportedOptions(expected_options)
    );
}

#[tokio::test(start_paused = true)]
async fn rejection_of_modified_request_is_attributed_only_after_unmodified_resend() {
    for mock_response in [
        build_rejection("unsupported_value", Some("temperature"), "Unsupported with max_tokens and stream"),
        build_rejection("unknown_parameter", Some("stream_options"), "Unknown parameter"),
        build_rejection("integer_below_min_value", Some("max_tokens"), "Expected a value >= 16"),
    ] {
        assert_eq!(UpstreamFixture::new().get_error_kind(mock_response.clone()).await, RESEND_UNMODIFIED);
        assert_eq!(
            UpstreamFixture::create_unmodified().get_error_kind(mock_response).await,
            ErrorKind::InvalidParameter
        );
    }
    assert_eq!(
        UpstreamFixture::new().get_error_kind(MockResponse::from_body(422, "no reason")).await,
        RESEND_UNMODIFIED
    );
}

#[tokio::test(start_paused = true)]
async fn context_length_error_is_resent_only_if_output_limit_was_added() {
    let build_response = || build_rejection("context_length_exceeded", None, "m");
    assert_eq!(UpstreamFixture::new().get_error_kind(build_response()).await, RESEND_UNMODIFIED);
    assert_eq!(
        UpstreamFixture { output_limit: None, ..UpstreamFixture::new() }
            .get_error_kind(build_response())
            .await,
        ErrorKind::ContextExceeded
    );
}

#[tokio::test(start_paused = true)]
async fn client_stream_fields_are_removed_if_the_error_mentions_streaming() {
    let pydantic_error = json!({"detail": [{"loc": ["body", "stream_options"], "msg": "Extra inputs"}]});
    for mock_response in [
        MockResponse::from_body(422, pydantic_error),
        build_rejection("unsupported_value", Some("stream"), "Must be verified"),
        MockResponse::from_body(403, "Streaming is forbidden"),
    ] {
        let mut fixture = UpstreamFixture {
            request: format!("{{{STREAM_FIELDS}}}"),
            output_limit: None,
            ..UpstreamFixture::new()
        };
        let unstreamed_options = RequestOptions { no_streaming: true, ..RequestOptions::default() };
        assert_eq!(
            fixture.get_error_kind(mock_response.clone()).await,
            ErrorKind::UnsupportedOptions(unstreamed_options)
        );
        fixture.options = unstreamed_options;
        assert!(matches!(
            fixture.get_error_kind(mock_response).await,
            ErrorKind::InvalidParameter | ErrorKind::Rejected { .. }
        ));
    }
}
