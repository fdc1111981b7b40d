//! Error responses: classification, retry delays and error detail.

use std::time::Duration;

use outlast::protocol::ErrorKind::*;
use outlast::protocol::QuotaDimension::{Requests, Tokens};
use outlast::protocol::{RateHints, RequestOptions};
use serde_json::{Value, json};

use crate::harness::*;

fn build_error_body(code: impl Into<Value>, message: &str) -> String {
    json!({"error": {"code": code.into(), "message": message}}).to_string()
}

#[tokio::test(start_paused = true)]
async fn known_errors_are_classified_in_one_call() {
    let build_limit_message =
        |kind| format!("Requests to the Create Operation have exceeded {kind} rate limit of your tier.");
    let too_large_message =
        "max_tokens is too large: 4096. This model supports at most 2048 completion tokens";
    let high_demand_message =
        "The system is experiencing high demand. Consider switching to Provisioned Throughput.";
    let build_policy_error =
        |key: &str| json!({"error": {key: {"code": "ResponsibleAIPolicyViolation"}}}).to_string();
    let cases = [
        (429, build_error_body("429", &build_limit_message("token")), Quota(Some(Tokens))),
        (429, build_error_body(429, &build_limit_message("call")), Quota(Some(Requests))),
        (429, build_error_body("RateLimitReached", "m"), Quota(None)),
        (
            429,
            build_error_body("rate_limit_exceeded", "Rate limit reached on requests per min"),
            Quota(Some(Requests)),
        ),
        (
            429,
            build_error_body("rate_limit_exceeded", "Request too large: Limit 10, Requested 20"),
            LargerThanQuota,
        ),
        (429, build_error_body("429", high_demand_message), Capacity),
        (429, build_error_body("429", "The service is temporarily unable to process your request"), Capacity),
        (429, build_error_body("NoCapacity", "m"), Capacity),
        (
            429,
            build_error_body("429", "Requests have exceeded the Provisioned-Managed throughput"),
            ProvisionedFull,
        ),
        (429, build_error_body("insufficient_quota", "m"), Misconfigured),
        (429, r#"{"statusCode":429,"message":"Token limit is exceeded."}"#.into(), Quota(Some(Tokens))),
        (400, build_error_body("content_filter", "m"), ContentFiltered),
        (400, build_policy_error("innererror"), ContentFiltered),
        (400, build_policy_error("inner_error"), ContentFiltered),
        (403, build_error_body("content_filter", "m"), ContentFiltered),
        (400, json!({"choices": [{"finish_reason": "content_filter"}]}).to_string(), ContentFiltered),
        (400, build_error_body("context_length_exceeded", "m"), ContextExceeded),
        (400, build_error_body(400, "This model's maximum context length is 8192 tokens."), ContextExceeded),
        (400, build_error_body(Value::Null, too_large_message), InvalidParameter),
        (
            400,
            json!({"error": {"param": "top_p", "message": "Invalid: 'status 429'"}}).to_string(),
            InvalidParameter,
        ),
        (400, build_error_body(400, "An error occurred: Server responded with status 429."), Downstream),
        (400, build_error_body(400, "Embedding failed: {'error': {'code': '429'}}"), Downstream),
        (400, build_error_body(400, "The search call failed: Rate limit is exceeded."), Downstream),
        (400, build_error_body(400, "The search call failed with status code: 503"), Downstream),
        (400, build_error_body("unknown_model", "m"), NoSuchDeployment),
        (404, build_error_body("DeploymentNotFound", "m"), NoSuchDeployment),
        (404, build_error_body("model_not_found", "m"), NoSuchDeployment),
        (408, build_error_body("Timeout", "The operation was timeout."), Unavailable),
        (500, build_error_body("content_filter", "context length"), Unavailable),
    ];
    for (status, body, expected) in cases {
        let fixture = UpstreamFixture::create_unmodified();
        assert_eq!(
            fixture.get_error_kind(MockResponse::from_body(status, &body)).await,
            expected,
            "{status} {body}"
        );
        assert_eq!(fixture.transport.requests.lock().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn ambiguous_rejection_is_classified_as_rejected() {
    for (status, body) in [
        (400, build_error_body("OperationNotSupported", "m")),
        (400, json!({"error": {"param": "model", "message": "The model is deprecated"}}).to_string()),
        (404, build_error_body("404", "Resource not found")),
        (405, String::new()),
    ] {
        let error_kind =
            UpstreamFixture::create_unmodified().get_error_kind(MockResponse::from_body(status, &body)).await;
        assert!(matches!(error_kind, Rejected { .. }), "{status} {body}: {error_kind:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn status_determines_error_kind_for_any_body_format() {
    let bodies = [
        r#"{"error":{"code":429,"message":"m"}}"#,
        r#"{"error":{"code":null,"type":null}}"#,
        r#"{"statusCode":429,"message":"m"}"#,
        r#"{"error":"m"}"#,
        r#"{"detail":"m"}"#,
        "[1]",
        "<html>Bad gateway</html>",
        "",
    ];
    let cases: [(&[u16], _); 3] = [
        (&[429], Quota(None)),
        (&[301, 307, 401, 402, 410], Misconfigured),
        (&[408, 409, 424, 499, 500, 502, 503, 504], Unavailable),
    ];
    for (statuses, expected) in cases {
        for (&status, body) in statuses.iter().flat_map(|status| bodies.map(|body| (status, body))) {
            let response = UpstreamFixture::new().call_with(MockResponse::from_body(status, body)).await;
            assert_eq!(
                (response.metadata.http_status, response.result.unwrap_err().kind),
                (Some(status), expected),
                "{body}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn rejection_signature_ignores_request_ids() {
    let get_error_kind = async |status, body: &str| {
        UpstreamFixture::create_unmodified().get_error_kind(MockResponse::from_body(status, body)).await
    };
    for status in [400, 403, 413, 422, 431] {
        for body in [r#"{"error":{"code":null}}"#, r#"{"detail":"m"}"#, "[1]", "<html>Denied</html>", ""] {
            assert!(matches!(get_error_kind(status, body).await, Rejected { .. }), "{status} {body}");
        }
    }
    let tenant_error =
        get_error_kind(400, &build_error_body("Bad", "Wrong tenant. Trace 0b6f3c1e-abcd")).await;
    assert_eq!(
        get_error_kind(400, &build_error_body("Bad", "Wrong tenant. Trace 9e115c2d-fade")).await,
        tenant_error
    );
    assert_ne!(
        get_error_kind(400, &build_error_body("Bad", "Wrong schema. Trace 0b6f3c1e-abcd")).await,
        tenant_error
    );
    assert_ne!(
        get_error_kind(403, &build_error_body("Bad", "Wrong tenant. Trace 0b6f3c1e-abcd")).await,
        tenant_error
    );
}

#[tokio::test(start_paused = true)]
async fn headers_and_settings_distinguish_429_causes() {
    let mut fixture = UpstreamFixture::new();
    for (header, expected) in [
        (("policy-id", "DeploymentRatelimit-Token"), Quota(Some(Tokens))),
        (("policy-id", "DeploymentRatelimit-Call"), Quota(Some(Requests))),
        (("x-ratelimit-remaining-requests", "0"), Quota(Some(Requests))),
        (("x-ratelimit-remaining-tokens", "12"), Quota(Some(Tokens))),
        (("x-ratelimit-remaining-tokens", "-1"), Quota(None)),
        (("azure-openai-deployment-utilization", "100.4%"), ProvisionedFull),
    ] {
        assert_eq!(
            fixture.get_error_kind(MockResponse::from_body(429, "").with_headers(&[header])).await,
            expected,
            "{header:?}"
        );
    }
    fixture.deployment.provisioned = true;
    assert_eq!(fixture.get_error_kind(MockResponse::from_body(429, "")).await, ProvisionedFull);
}

#[tokio::test(start_paused = true)]
async fn retry_delay_uses_first_valid_hint() {
    let (ms_header, retry_header, reset_header) =
        ("retry-after-ms", "retry-after", "x-ratelimit-reset-tokens");
    let date_headers =
        [("date", "Sun, 06 Nov 1994 08:49:37 GMT"), (retry_header, "Sun, 06 Nov 1994 08:50:07 GMT")];
    let cases: [(&[_], _, _); 13] = [
        (&[(ms_header, "1500"), (retry_header, "2")], "retry after 3 seconds", Some(1.5)),
        (&[(ms_header, "0"), (retry_header, "1")], "", Some(1.0)),
        (
            &[(ms_header, "NaN"), (retry_header, "-1"), (reset_header, "9")],
            "Please retry after 3 seconds. Or go to",
            Some(3.0),
        ),
        (&[(retry_header, "86400")], "", Some(86_400.0)),
        (&[(retry_header, "1e300")], "", Some(365.0 * 86_400.0)),
        (&[(retry_header, "inf"), (reset_header, "0")], "", None),
        (&date_headers, "", Some(30.0)),
        (&date_headers[1..], "", None),
        (&[], "Please try again in 1.5s. Visit", Some(1.5)),
        (&[], "Try again in a while", None),
        (&[("x-rate-limit-reset-tokens", "55")], "", Some(55.0)),
        (&[(reset_header, "6m0s")], "", Some(60.0)),
        (&[(reset_header, "40"), ("x-ratelimit-reset-requests", "4")], "call rate limit", Some(4.0)),
    ];
    for (headers, message, expected_seconds) in cases {
        let response = UpstreamFixture::new()
            .call_with(MockResponse::from_body(429, build_error_body("429", message)).with_headers(headers))
            .await;
        assert_eq!(
            response.hints.retry_after,
            expected_seconds.map(Duration::from_secs_f64),
            "{headers:?} {message}"
        );
    }
    assert_eq!(
        UpstreamFixture::new()
            .call_with(MockResponse::from_body(500, "").with_headers(&[(reset_header, "9")]))
            .await
            .hints
            .retry_after,
        None
    );
}

#[tokio::test(start_paused = true)]
async fn non_positive_rate_limits_are_ignored() {
    let headers = [("x-ratelimit-limit-tokens", "-1"), ("x-ratelimit-limit-requests", "0")];
    assert_eq!(
        UpstreamFixture::new().call_with(MockResponse::from_body(429, "").with_headers(&headers)).await.hints,
        RateHints::default()
    );
}

#[tokio::test(start_paused = true)]
async fn error_in_200_response_is_classified_with_its_headers() {
    let prefix = build_sse_event(json!({"choices": []})) + &build_delta_event(json!({"role": "assistant"}));
    let build_stream = |body: String| format!("{prefix}data: {body}\n\n");
    for (body, expected) in [
        (build_stream(build_error_body("no_capacity", "m")), Capacity),
        (build_stream(r#"{"error":{"type":"too_many_requests"}}"#.into()), Quota(None)),
        (build_stream(r#"{"statusCode":429,"message":"m"}"#.into()), Quota(None)),
        (build_stream(build_error_body("content_filter", "m")), ContentFiltered),
        (build_stream(build_error_body("server_error", "m")), Unavailable),
        (format!("{prefix}event: error\ndata: it broke\n\n"), Unavailable),
        (format!("{prefix}error: {{\"code\":400}}"), UnsupportedOptions(RequestOptions::UNMODIFIED)),
        (build_error_body("429", "m"), Quota(None)),
    ] {
        let fixture = UpstreamFixture::new();
        let response = fixture
            .call_with(MockResponse::from_body(200, &body).with_headers(&[("retry-after", "7")]))
            .await;
        assert_eq!(
            (response.result.unwrap_err().kind, response.hints.retry_after),
            (expected, Some(Duration::from_secs(7))),
            "{body}"
        );
        assert!(fixture.observer.chunks.lock().len() <= 2, "the error event was reported as a chunk");
    }
}

#[tokio::test(start_paused = true)]
async fn upstream_message_appears_in_detail_but_not_summary() {
    let body =
        json!({"error": {"code": "content_filter", "message": "my prompt", "innererror": {"hate": true}}});
    let error =
        UpstreamFixture::new().call_with(MockResponse::from_body(400, &body)).await.result.unwrap_err();
    assert_eq!((error.code.as_deref(), error.detail), (Some("content_filter"), Some(body)));
    assert!(!error.summary.contains("my prompt"));
}

#[tokio::test(start_paused = true)]
async fn stored_response_fields_are_truncated_to_one_line() {
    let long_text = format!("a\tb{}", "x".repeat(20_000));
    let headers =
        [("apim-request-id", long_text.as_str()), ("x-request-id", "second"), ("x-ms-region", &long_text)];
    let response = UpstreamFixture::new()
        .call_with(
            MockResponse::from_body(500, build_error_body(format!("\r\n\x1b{long_text}"), "m"))
                .with_headers(&headers),
        )
        .await;
    let error = response.result.unwrap_err();
    for value in [response.metadata.request_id, response.metadata.region, error.code].map(Option::unwrap) {
        assert!(value.starts_with("a b") && value.len() <= 128, "{value}");
    }
    assert!(error.detail.unwrap().to_string().len() < 10_000);

    for endless_step in [BodyStep::Hang, BodyStep::Repeat(Duration::from_millis(1), long_text.into())] {
        let start_time = tokio::time::Instant::now();
        assert_eq!(
            UpstreamFixture::new()
                .get_error_kind(MockResponse { status: 429, ..MockResponse::from_steps([endless_step]) })
                .await,
            Quota(None)
        );
        assert!(start_time.elapsed() < BETWEEN_TOKENS_TIMEOUT);
    }
}
