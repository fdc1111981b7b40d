//! End-to-end regression tests for bugs reported against other clients and gateways.

use outlast::protocol::OutputLimitField;
use outlast::upstream::simulator::BodyEnd;

use crate::prelude::*;

const NO_DELAY: Duration = Duration::ZERO;

fn build_chunk(delta: Value, finish_reason: Option<&str>) -> Value {
    json!({"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})
}

fn build_partial_stream(content: &str) -> MockResponse {
    MockResponse::new_stream()
        .with_event(NO_DELAY, build_chunk(json!({"role": "assistant", "content": content}), None))
}

async fn assert_next_job_is_not_delayed(instance: &TestInstance) {
    let start_time = Instant::now();
    assert_outcomes(&instance.run_prompt("harmless").await, &["succeeded"]);
    assert!(start_time.elapsed() < Duration::from_millis(2100), "{:?}", start_time.elapsed());
}

/// Runs a job against a region that returns `rejection` for the first `duration_seconds`.
async fn run_with_rejections(rejection: MockResponse, duration_seconds: u64) -> (TestInstance, Value) {
    let (instance, recovery_time) =
        (TestAppBuilder::default().start(), Instant::now() + Duration::from_secs(duration_seconds));
    instance.get_east_region().set_hook(move |_| (Instant::now() < recovery_time).then(|| rejection.clone()));
    let job = instance.run_prompt("q").await;
    instance.assert_result(&job, "q");
    (instance, job)
}

#[tokio::test(start_paused = true)]
async fn rate_headers_of_minus_one_and_zero_cause_no_hot_loop() {
    let rejection = MockResponse::from_error(429, "429", "m")
        .with_header("x-ratelimit-limit-tokens", -1)
        .with_header("x-ratelimit-remaining-tokens", -1)
        .with_header("x-ratelimit-reset-tokens", 0);
    let (instance, _) = run_with_rejections(rejection, 60).await;
    assert!(instance.get_call_count() < 40, "{} calls", instance.get_call_count());
}

#[tokio::test(start_paused = true)]
async fn retry_after_429_uses_the_reset_header_as_a_fallback() {
    let rejection = MockResponse::from_error(429, "429", "m").with_header("x-rate-limit-reset-tokens", 55);
    let (_, job) = run_with_rejections(rejection, 55).await;
    assert_outcomes(&job, &["quota", "succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn nonstandard_error_body_is_classified_by_status() {
    let instance = TestAppBuilder::default().start();
    instance.get_east_region().enqueue_responses([
        MockResponse::from_json(429, &json!({"error": {"code": 429, "message": "m"}})),
        MockResponse::from_json(429, &json!({"statusCode": 429, "message": "m"})),
        MockResponse::from_status(429),
        MockResponse::from_status(502).with_chunk(NO_DELAY, "<html>Bad Gateway</html>"),
    ]);
    assert_outcomes(&instance.run_prompt("q").await, &["quota", "quota", "quota", "outage", "succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn insufficient_quota_fails_after_one_call_per_deployment() {
    let instance = TestAppBuilder::default().with_two_regions().start();
    let regions = instance.cluster.simulator.list_regions();
    regions.iter().for_each(|region| {
        region.set_hook(|_| Some(MockResponse::from_error(429, "insufficient_quota", "m")))
    });
    assert_failed(&instance.run_prompt("q").await, "insufficient_quota");
    assert!(regions.iter().all(|region| region.get_stats().call_count == 1));
}

#[tokio::test(start_paused = true)]
async fn each_retry_sends_only_the_credential_of_its_deployment() {
    let instance = TestAppBuilder::default().with_two_regions().start();

    instance.get_east_region().enqueue_responses([build_throttle_response(5)]);
    instance.get_region("west").enqueue_responses([build_throttle_response(50)]);
    assert_outcomes(&instance.run_prompt("q").await, &["quota", "quota", "succeeded"]);
    for region in instance.cluster.simulator.list_regions() {
        for headers in region.get_call_log().iter().map(|call| &call.request.headers) {
            assert_eq!(Vec::from_iter(headers.get_all("api-key")), [&format!("key-{}", region.get_name())]);
            assert!(!headers.contains_key("authorization"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn status_408_has_bounded_retries_and_one_job_opens_no_breaker() {
    let (instance, build_408) = (TestAppBuilder::default().start(), || {
        MockResponse::from_error(408, "Timeout", "The operation was timeout.")
    });
    instance.get_east_region().enqueue_responses([build_408()]);
    assert_outcomes(&instance.run_prompt("once").await, &["outage", "succeeded"]);

    sleep_seconds(60).await;
    instance.get_east_region().set_hook(move |call| (call.prompt == "hard").then(build_408));
    let job = instance.run_prompt("hard").await;
    assert_failed(&job, "attempts_exhausted");
    assert_outcomes(&job, &["outage"; 5]);
    assert_next_job_is_not_delayed(&instance).await;
}

#[tokio::test(start_paused = true)]
async fn rejected_max_tokens_is_retried_as_max_completion_tokens_and_cached() {
    let instance = TestAppBuilder::default()
        .with_profile(Profile { rejects_max_tokens: true, ..Profile::default() })
        .start();
    let body = with_field(build_chat_request("q"), "max_tokens", 500);
    assert_outcomes(&instance.run_job(&body).await, &["adjusted", "succeeded"]);
    assert_outcomes(&instance.run_job(&body).await, &["succeeded"]);
    let last_request = instance.get_east_region().get_call_log().remove(2).request;
    assert_eq!(last_request.output_limit_field, Some(OutputLimitField::MaxCompletionTokens));
    assert_eq!(last_request.output_limit, Some(500));
}

#[tokio::test(start_paused = true)]
async fn rejected_stream_options_are_dropped_and_usage_is_preserved() {
    let instance = TestAppBuilder::default().start();
    let build_rejection = || {
        MockResponse::from_error(400, "BadRequest", "Unrecognized request argument supplied: stream_options")
    };
    instance.get_east_region().set_hook(move |call| call.include_usage.then(build_rejection));
    let job = instance.run_prompt("q").await;
    assert_outcomes(&job, &["adjusted", "succeeded"]);
    assert!(job["result"]["usage"].is_object() && job["attempts"][1]["usage_estimated"] == false, "{job}");
    sleep_seconds(5).await;
    assert_next_job_is_not_delayed(&instance).await;
}

#[tokio::test(start_paused = true)]
async fn streaming_rejection_of_one_request_does_not_affect_others() {
    let instance = TestAppBuilder::default().start();
    let build_rejection =
        || MockResponse::from_error(400, "BadRequest", "Unrecognized request argument supplied: streaming");
    instance.get_east_region().set_hook(move |call| (call.prompt == "typo").then(build_rejection));
    let job = instance.run_job(&with_field(build_chat_request("typo"), "streaming", true)).await;
    assert_outcomes(&job, &["adjusted", "bad_request"]);
    assert_eq!(job["error"]["code"], "request_rejected");

    instance.run_prompt("q").await;
    assert!(instance.get_east_region().get_call_log().pop().unwrap().request.include_usage);
}

#[tokio::test(start_paused = true)]
async fn output_of_a_failed_truncated_or_stalled_stream_is_discarded_and_counted() {
    let capacity_error = json!({"error": {"code": "no_capacity", "message": "m"}});
    let keep_alive_stream = (0..100).fold(build_partial_stream("stray words"), |response, _| {
        response.with_chunk(Duration::from_secs(5), ": ping\n\n")
    });
    let cases = [
        (build_partial_stream("stray words").with_event(NO_DELAY, capacity_error), "capacity"),
        (build_partial_stream("stray words"), "cut"),
        (keep_alive_stream, "stalled"),
    ];
    for (response, expected_outcome) in cases {
        let instance = TestAppBuilder::default().start();
        instance.get_east_region().enqueue_responses([response]);
        let job = instance.run_prompt("q").await;
        assert_eq!(get_result_text(&job), instance.get_east_region().generate_text("q"));
        assert_outcomes(&job, &[expected_outcome, "succeeded"]);
        assert_eq!(job["discarded_usage"]["completion_tokens"], 3);
    }
}

#[tokio::test(start_paused = true)]
async fn unbounded_whitespace_fails_only_its_job() {
    let instance = TestAppBuilder::default().start();
    let newline_chunk = build_chunk(json!({"content": "\n"}), None);
    let endless_stream = (0..2500).fold(build_partial_stream("{"), |response, _| {
        response.with_event(Duration::from_millis(10), &newline_chunk)
    });
    for _ in 0..3 {
        instance.get_east_region().enqueue_responses([endless_stream.clone().with_body_end(BodyEnd::Hang)]);
        let body = with_field(build_chat_request("q"), "response_format", json!({"type": "json_object"}));
        let job = instance.run_job(&body).await;
        assert_failed(&job, "runaway_output");
    }
    assert_eq!((instance.get_call_count(), instance.get_stats().dropped_count), (3, 3));
    assert_next_job_is_not_delayed(&instance).await;
}

#[tokio::test(start_paused = true)]
async fn call_succeeds_when_headers_are_delayed_by_90_seconds() {
    let instance = TestAppBuilder::default().start();
    let response = build_partial_stream("at last").with_event(NO_DELAY, build_chunk(json!({}), Some("stop")));
    instance.get_east_region().enqueue_responses([response.with_delay(Duration::from_secs(90))]);
    assert_eq!((get_result_text(&instance.run_prompt("q").await), instance.get_call_count()), ("at last", 1));
}

#[tokio::test(start_paused = true)]
async fn reasoning_that_exhausts_the_output_limit_is_returned_with_warnings() {
    let instance = TestAppBuilder::default().start();
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 50, "total_tokens": 59});
    instance.get_east_region().enqueue_responses([MockResponse::new_stream()
        .with_event(NO_DELAY, build_chunk(json!({"role": "assistant", "reasoning_content": "hmm"}), None))
        .with_event(NO_DELAY, build_chunk(json!({}), Some("length")))
        .with_event(NO_DELAY, json!({"choices": [], "usage": usage}))]);
    let job = instance.run_job(&with_field(build_chat_request("q"), "max_tokens", 50)).await;
    let choice = &job["result"]["choices"][0];
    assert_eq!(choice["message"]["reasoning_content"], "hmm");
    assert_eq!(choice["finish_reason"], "length");
    assert_eq!((&job["result"]["usage"], instance.get_call_count()), (&usage, 1));
    assert_eq!(job["warnings"], json!(["cut_by_caller_cap", "empty_answer"]));
}

#[tokio::test(start_paused = true)]
async fn duplicate_requests_and_deliveries_make_one_call() {
    let (instance, body, idempotency_headers) =
        (TestAppBuilder::default().start(), build_chat_request("[[think:400]]"), [("idempotency-key", "k")]);
    let job = instance.submit_job_with(&body, &idempotency_headers).await;
    sleep_seconds(150).await;
    assert_eq!(instance.submit_job_with(&body, &idempotency_headers).await["id"], job["id"]);
    deliver_message(&instance, &job);
    let job = instance.wait_for_completion(&job).await;
    deliver_message(&instance, &job).await.unwrap();
    assert_eq!(
        (instance.submit_job_with(&body, &idempotency_headers).await, instance.get_call_count()),
        (job, 1)
    );
}
