//! API keys and Entra tokens.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use azure_core::credentials::{AccessToken, TokenCredential, TokenRequestOptions};
use azure_core::error::ErrorKind::Credential;
use outlast::protocol::ErrorKind;
use outlast::upstream::UpstreamClient;
use serde_json::json;
use tokio::time::sleep;

use crate::harness::*;

/// Issues `token-1`, `token-2` and so on, each valid for an hour.
#[derive(Debug, Default)]
struct MockTokenSource {
    request_count: AtomicU32,
    should_fail: AtomicBool,
    should_hang: AtomicBool,
}

#[async_trait]
impl TokenCredential for MockTokenSource {
    async fn get_token(
        &self,
        _: &[&str],
        _: Option<TokenRequestOptions<'_>>,
    ) -> azure_core::Result<AccessToken> {
        let token_number = self.request_count.fetch_add(1, SeqCst) + 1;
        sleep(Duration::from_secs(if self.should_hang.load(SeqCst) { 9999 } else { 1 })).await;
        if self.should_fail.load(SeqCst) {
            return Err(azure_core::Error::with_message(Credential, "unavailable"));
        }
        Ok(AccessToken::new(
            format!("token-{token_number}"),
            (SystemTime::now() + Duration::from_secs(3600)).into(),
        ))
    }
}

fn create_token_fixture() -> (UpstreamFixture, Arc<MockTokenSource>) {
    let (mut fixture, token_source) = (UpstreamFixture::new(), Arc::new(MockTokenSource::default()));
    fixture.upstream = UpstreamClient::with_token_source(fixture.transport.clone(), token_source.clone());
    fixture.deployment.api_key = None;
    (fixture, token_source)
}

async fn call_and_get_token(fixture: &UpstreamFixture) -> String {
    fixture.call_with(MockResponse::build_hello()).await.result.unwrap();
    assert_eq!(fixture.get_last_header("api-key"), None);
    fixture.get_last_header("authorization").unwrap()
}

#[tokio::test(start_paused = true)]
async fn call_sends_only_its_deployments_credential() {
    let mut fixture = UpstreamFixture::new();
    for (endpoint, key, name, value) in [
        ("https://a.example", "key-a\n", "api-key", "key-a"),
        ("https://b.example/v1", "key-b", "authorization", "Bearer key-b"),
    ] {
        fixture.deployment = build_deployment(endpoint);
        fixture.deployment.api_key = Some(key.into());
        fixture.call_with(MockResponse::from_body(429, "")).await;
        let headers = fixture.transport.requests.lock().pop().unwrap().headers().clone();
        assert!(headers[name] == value && headers[name].is_sensitive());
        assert_eq!(headers.len(), 2, "expected only the credential and content-type: {headers:?}");
    }
    fixture.deployment.api_key = Some("two\nlines".into());
    assert_eq!(fixture.get_error_kind(MockResponse::build_hello()).await, ErrorKind::Misconfigured);
}

/// Reruns three request tests in a child process that has `OPENAI_*` variables.
#[test]
fn openai_variables_do_not_affect_requests() {
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args([
            "call_sends_only_its_deployments_credential",
            "token_is_shared_and_renewed",
            "endpoint_resolves_to_chat_url",
        ])
        .envs(
            ["OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]
                .map(|name| (name, "stray")),
        )
        .env("OPENAI_BASE_URL", "https://stray.example/v1")
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.contains("3 passed"), "{stdout}");
}

#[tokio::test(start_paused = true)]
async fn echoed_key_is_redacted_everywhere() {
    let escaped_body = format!(r#"{{"error":{{"message":"\u0030{}"}}}}"#, &API_KEY[1..]);
    let (key_prefix, key_suffix) = API_KEY.split_at(9);
    for mock_response in [
        MockResponse::from_body(
            401,
            json!({"error": {"code": API_KEY, "message": API_KEY, API_KEY: [API_KEY]}}),
        ),
        MockResponse::from_body(401, escaped_body),
        MockResponse::from_body(502, format!("{}{API_KEY}", "x".repeat(8192 - 30))),
        MockResponse::from_body(200, build_sse_event(json!({"error": API_KEY}))),
        MockResponse::from_body(
            200,
            build_text_event(API_KEY)
                + &build_text_event(key_prefix)
                + &build_text_event(key_suffix)
                + &build_finish_event("stop"),
        ),
        MockResponse::from_body(200, json!({"choices": [{"message": {"content": API_KEY}}]})),
    ] {
        let fixture = UpstreamFixture::new();
        let response = fixture.call_with(mock_response.with_headers(&[("x-request-id", API_KEY)])).await;
        let debug_output = format!("{response:?} {:?}", fixture.observer.chunks.lock());
        assert!(
            !debug_output.contains(&API_KEY[..24]) && debug_output.contains("[redacted]"),
            "{debug_output}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn short_key_is_not_redacted_from_output() {
    let mut fixture = UpstreamFixture::new();
    fixture.deployment.api_key = Some("Hello".into());
    assert_eq!(
        fixture.get_completion(MockResponse::build_hello()).await["choices"][0]["message"]["content"],
        "Hello"
    );
}

#[tokio::test(start_paused = true)]
async fn token_is_shared_and_renewed_before_expiry() {
    let (fixture, token_source) = create_token_fixture();
    futures::future::join_all((0..20).map(|_| call_and_get_token(&fixture))).await;
    sleep(Duration::from_secs(3000)).await;
    assert_eq!(
        (call_and_get_token(&fixture).await.as_str(), token_source.request_count.load(SeqCst)),
        ("Bearer token-1", 1)
    );
    sleep(Duration::from_secs(400)).await;
    assert_eq!(call_and_get_token(&fixture).await, "Bearer token-2");
}

#[tokio::test(start_paused = true)]
async fn failed_renewal_keeps_token_until_expiry() {
    let (fixture, token_source) = create_token_fixture();
    call_and_get_token(&fixture).await;
    token_source.should_fail.store(true, SeqCst);
    sleep(Duration::from_secs(3400)).await;
    assert_eq!(
        [call_and_get_token(&fixture).await, call_and_get_token(&fixture).await],
        ["Bearer token-1"; 2]
    );
    assert_eq!(token_source.request_count.load(SeqCst), 2);

    sleep(Duration::from_secs(300)).await;
    assert_eq!(fixture.get_error_kind(MockResponse::build_hello()).await, ErrorKind::Unavailable);
    assert_eq!(fixture.transport.requests.lock().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn concurrent_calls_share_one_token_fetch_timeout() {
    let (fixture, token_source) = create_token_fixture();
    token_source.should_hang.store(true, SeqCst);
    let start_time = tokio::time::Instant::now();
    let error_kinds =
        futures::future::join_all((0..5).map(|_| fixture.get_error_kind(MockResponse::build_hello()))).await;
    assert_eq!((error_kinds, token_source.request_count.load(SeqCst)), (vec![ErrorKind::Unavailable; 5], 1));
    assert!(start_time.elapsed() < BETWEEN_TOKENS_TIMEOUT);
}

#[tokio::test(start_paused = true)]
async fn rejected_token_is_replaced_once() {
    let (mut fixture, _) = create_token_fixture();
    let build_rejection = || MockResponse::from_body(401, "");
    assert_eq!(fixture.get_error_kind(build_rejection()).await, ErrorKind::StaleToken);
    assert_eq!(call_and_get_token(&fixture).await, "Bearer token-2");
    assert_eq!(fixture.get_error_kind(build_rejection()).await, ErrorKind::StaleToken);

    // A success with the new token on deployment `other` must not reset the first deployment's token retry.
    let label = std::mem::replace(&mut fixture.deployment.label, "other".into());
    assert_eq!(call_and_get_token(&fixture).await, "Bearer token-3");
    fixture.deployment.label = label;
    assert_eq!(fixture.get_error_kind(build_rejection()).await, ErrorKind::Misconfigured);
}
