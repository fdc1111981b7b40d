//! The two timeouts of a job on the OpenAI routes: the start deadline and the client lease.

use super::*;

fn build_idempotent_request(retry_count: u32) -> Builder {
    build_sdk_post(retry_count).header("idempotency-key", "order-17")
}

#[tokio::test(start_paused = true)]
async fn call_that_fails_after_the_start_timeout_fails_over() {
    let app = ProxiedApp::from_builder(TestAppBuilder::default().with_client_key().with_two_regions());
    // West rejects the hedge, so only a failover can succeed.
    app.frontend.get_region("west").set_condition(Condition::Down { retry_after: Some(34) });
    app.east.enqueue_responses([
        MockResponse::from_error(504, "Timeout", "Gateway timeout").with_delay(Duration::from_secs(35))
    ]);
    let recover_west = async {
        sleep_seconds(34).await;
        app.frontend.get_region("west").set_condition(Condition::Healthy);
        app.east.set_condition(Condition::DOWN);
    };
    let request = build_chat_request("hello");
    let ((response, _), ()) = tokio::join!(app.follow_redirects(build_sdk_post(0), &request), recover_west);
    assert_eq!(read_content(response).await, app.frontend.get_region("west").generate_text("hello"));
    assert_eq!(app.frontend.get_region("west").get_stats().success_count, 1);
}

#[tokio::test(start_paused = true)]
async fn interrupted_job_succeeds_after_an_outage_longer_than_the_start_timeout() {
    let (app, prompt) = (ProxiedApp::start(&[]), "[[tokens:400]]");
    app.east.set_condition(Condition::Truncating(1.0));
    let response = app.post_sdk(&build_stream_request(prompt)).await;
    app.east.set_condition(Condition::DOWN);
    let error = response.read_events().await.pop().unwrap().parse_data()["error"].take();
    assert_eq!(error["code"], "stream_interrupted");

    sleep_seconds(45).await;
    app.east.set_condition(Condition::Healthy);
    let result_response = app.get(&format!("{}&wait=120", get_job_url(&error, "result_url"))).await;
    app.assert_completion(result_response, prompt).await;
}

#[tokio::test(start_paused = true)]
async fn late_retry_succeeds_if_only_the_dedup_entry_was_stored() {
    let (app, request) = (ProxiedApp::start(&[]), build_chat_request("hello"));
    app.frontend.store.inject_fault_if(StoreFault::REJECTED, |call| !call.key.starts_with("keys/"));
    assert_eq!(app.send(build_idempotent_request(0), &request).await.status, 503);
    app.frontend.store.clear_faults();
    sleep_seconds(40).await;
    let response = app.send(build_idempotent_request(1), &request).await;
    app.assert_completion(response, "hello").await;
}

#[tokio::test(start_paused = true)]
async fn retry_with_the_key_of_a_not_started_job_succeeds() {
    let (app, request) = (ProxiedApp::start(&[]), build_chat_request("hello"));
    app.east.set_condition(Condition::DOWN);
    let response = app.send(build_idempotent_request(0), &request).await;
    assert_eq!(response.get_header("x-ms-error-code"), Some("not_started"));
    assert_eq!(response.get_header("x-should-retry"), Some("true"));
    assert_eq!(app.send(build_idempotent_request(0), &build_chat_request("other")).await.status, 422);

    app.east.set_condition(Condition::Healthy);
    let response = app.send(build_idempotent_request(1), &request).await;
    app.assert_completion(response, "hello").await;
}

#[tokio::test(start_paused = true)]
async fn not_started_after_a_billed_call_is_not_retryable() {
    let app = ProxiedApp::start(&[]);
    app.east.set_condition(Condition::Truncating(1.0));
    let start_outage = async {
        sleep_seconds(1).await;
        app.east.set_condition(Condition::DOWN);
    };
    let request = build_chat_request("[[tokens:400]]");
    let (response, ()) = tokio::join!(app.post_sdk(&request), start_outage);
    assert_eq!(response.get_header("x-ms-error-code"), Some("not_started"));
    assert_eq!(response.get_header("x-should-retry"), Some("false"));
}

#[tokio::test(start_paused = true)]
async fn chat_request_with_the_key_of_a_timed_out_call_succeeds() {
    // Before the client lease expires, the request reuses the job. Afterwards, it replaces the canceled job.
    for (delay_seconds, expected_call_count) in [(1, 1), (60, 2)] {
        let (app, prompt) = (ProxiedApp::start(&[]), "[[think:100]]");
        app.disconnect_after(10, build_idempotent_request(0), &build_chat_request(prompt)).await;
        sleep_seconds(delay_seconds).await;
        let headers = [("api-key", CLIENT_KEY), ("idempotency-key", "order-17")];
        let job = app.frontend.submit_prompt_with(prompt, &headers).await;
        sleep_seconds(120).await;
        assert_eq!(get_result_text(&app.frontend.poll_job(&job).await), app.east.generate_text(prompt));
        assert_eq!(app.east.get_stats().call_count, expected_call_count);
    }
}

#[tokio::test(start_paused = true)]
async fn start_deadline_begins_at_the_first_delivery() {
    for (condition, expected) in [(Condition::Healthy, (200, 91)), (Condition::DOWN, (503, 123))] {
        let app = ProxiedApp::start(&[]);
        app.worker.kill();
        app.east.set_condition(condition);
        let start_worker = async {
            sleep_seconds(90).await;
            app.frontend.cluster.start_worker();
        };
        let (start_time, request) = (Instant::now(), build_chat_request("[[think:1]] [[tokens:1]]"));
        let (response, ()) = tokio::join!(app.post_sdk(&request), start_worker);
        assert_eq!((response.status, start_time.elapsed().as_secs()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn redirect_without_a_waiting_slot_renews_the_client_lease() {
    let (app, prompt) = (ProxiedApp::start(&[("OUTLAST__MAX_WAITING_REQUESTS", "1")]), "[[think:260]]");
    let mut response = app.post_sdk(&build_chat_request(prompt)).await;
    let _open_stream = app.post_sdk(&build_stream_request("[[tokens:16000]]")).await;
    let start_time = Instant::now();
    while response.status == 303 {
        assert!(start_time.elapsed() < Duration::from_secs(80), "the result was not served without a slot");
        response = app.get(response.get_header("location").unwrap()).await;
    }
    app.assert_completion(response, prompt).await;
}

#[tokio::test(start_paused = true)]
async fn stale_if_error_call_that_waits_on_quota_gets_the_cached_response() {
    let quota = Quota::sliding(100_000, 1, Duration::from_secs(60));
    let app = ProxiedApp::from_builder(
        TestAppBuilder::default().with_client_key().with_profile(Profile::default().with_quota(quota)),
    );
    let mut request = build_chat_request("hello");
    request["model"] = MODEL.into();
    assert_eq!(app.post_sdk(&request).await.status, 200);

    let start_time = Instant::now();
    let response = app.send(build_sdk_post(0).header("cache-control", "stale-if-error"), &request).await;
    response.assert_status_and_header(200, "outlast-degraded", "stored_answer");
    assert_eq!((start_time.elapsed().as_secs(), response.get_header("apim-request-id")), (30, None));
    app.assert_completion(response, "hello").await;
}

#[tokio::test(start_paused = true)]
async fn rollback_of_a_failed_creation_skips_a_job_reused_by_a_retry() {
    let (app, request, start_time) =
        (ProxiedApp::start(&[]), build_chat_request("[[think:20]]"), Instant::now());
    // The message is sent but reported as failed, and storage delays the rollback until after the retry.
    app.frontend.store.set_fault_rule(move |call| match call.operation {
        StoreOperation::Send if start_time.elapsed() < Duration::from_secs(1) => StoreFault::RESPONSE_LOST,
        StoreOperation::Get if start_time.elapsed() < Duration::from_secs(1) => StoreFault::REJECTED,
        StoreOperation::Delete if start_time.elapsed() < Duration::from_secs(5) => StoreFault::REJECTED,
        _ => StoreFault::NONE,
    });
    let response = app.post_sdk(&request).await;
    response.assert_status_and_header(503, "x-should-retry", "true");
    tokio::time::sleep_until(start_time + Duration::from_secs(1)).await;
    let response = app.send(build_sdk_post(1), &request).await;
    app.assert_completion(response, "[[think:20]]").await;
    assert_eq!(app.east.get_stats().call_count, 1);
}
