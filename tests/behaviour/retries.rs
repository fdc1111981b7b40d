//! Retry conditions, retry delays and deferral to the queue.

use crate::prelude::*;

#[tokio::test(start_paused = true)]
async fn client_error_is_not_retried() {
    let instance = TestAppBuilder::default().with_two_regions().start();
    let job = instance.run_prompt("[[filter]]").await;
    assert_failed(&job, "content_filter");
    assert!(job["error"]["detail"].to_string().contains("violence"));
    instance.get(get_job_url(&job, "result_url")).await.expect_error(400, "content_filter");
    assert_eq!((instance.get_call_count(), instance.get_region("west").get_stats().call_count), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn job_fails_after_five_attempts_and_records_each_request_id() {
    let instance = TestAppBuilder::default().start();
    let job = instance.run_prompt("[[fail]]").await;
    assert_failed(&job, "attempts_exhausted");
    instance.get(get_job_url(&job, "result_url")).await.expect_error(424, "attempts_exhausted");

    let mut call_log = instance.get_east_region().get_call_log();
    call_log.retain(|call| call.request.prompt == "[[fail]]");
    let request_ids: Vec<_> =
        job["attempts"].as_array().unwrap().iter().map(|attempt| attempt["request_id"].clone()).collect();
    assert_eq!(request_ids, call_log.iter().map(|call| json!(call.request_id)).collect::<Vec<_>>());
    assert_eq!(call_log.len(), 5);
    for pair in call_log.windows(2) {
        assert_in_range(pair[1].arrival_offset - pair[0].arrival_offset, Duration::from_millis(250)..);
    }
}

#[tokio::test(start_paused = true)]
async fn upstream_retry_after_is_honored() {
    let outage_response = MockResponse::from_status(503).with_header("retry-after", 7);
    for (response, expected_ms) in [
        (MockResponse::from_error(429, "429", "rate limit").with_header("retry-after-ms", 2500), 2500),
        (build_throttle_response(45), 45_000),
        (outage_response, 7000),
    ] {
        let instance = TestAppBuilder::default().start();
        instance.get_east_region().enqueue_responses([response]);
        assert_eq!(instance.run_prompt("q").await["status"], "succeeded");
        let call_log = instance.get_east_region().get_call_log();
        let delay_ms = (call_log[1].arrival_offset - call_log[0].arrival_offset).as_millis();
        assert_in_range(delay_ms, expected_ms..expected_ms * 5 / 4 + 1000);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_delay_beyond_the_invocation_budget_requeues_the_job() {
    let instance = TestAppBuilder::default().start_frontend();
    instance
        .get_east_region()
        .enqueue_responses([MockResponse::from_status(503).with_header("retry-after", 61)]);
    let (job, start_time) = (instance.submit_prompt("q").await, Instant::now());
    drain_queue(&instance.cluster, Queue::Interactive).await;
    assert_eq!(deliver_message(&instance, &job).await.unwrap(), Some(true));
    assert!(start_time.elapsed() < Duration::from_secs(5));
    assert_eq!(drain_queue(&instance.cluster, Queue::Interactive).await, 0);
    assert_eq!(get_queue_depth(&instance.cluster).await, 1);

    let response = instance.get(get_status_url(&job)).await;
    assert_eq!(response.parse_json()["waiting"]["reason"], "backoff");
    assert_eq!(response.get_header("retry-after"), Some("60"));
    let instance = instance.with_triggers();
    sleep_seconds(130).await;
    assert_outcomes(&instance.poll_job(&job).await, &["outage", "succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn each_call_gets_the_full_attempt_timeout_within_the_function_timeout() {
    let instance = TestAppBuilder::default().start_frontend();
    instance.get_east_region().enqueue_responses([build_throttle_response(40)]);
    let (job, mut polled_job) = (instance.submit_prompt("[[think:900]]").await, Value::Null);
    while polled_job["status"] != "failed" {
        let start_time = Instant::now();
        assert_eq!(deliver_message(&instance, &job).await.unwrap(), Some(true));
        assert!(start_time.elapsed() < Duration::from_secs(570));
        sleep_seconds(10).await;
        polled_job = instance.poll_job(&job).await;
    }
    assert!(assert_failed(&polled_job, "attempt_timeout").contains("OUTLAST__ATTEMPT_TIMEOUT"));
    assert_outcomes(&polled_job, &["quota", "timed_out", "timed_out"]);
    assert!(
        [1, 2].iter().all(|&index| polled_job["attempts"][index]["duration_ms"].as_u64().unwrap() >= 480_000)
    );
}

#[tokio::test(start_paused = true)]
async fn single_job_succeeds_after_a_long_outage_with_any_function_timeout() {
    for function_timeout in ["00:10:00", "00:00:10"] {
        let instance = TestAppBuilder::default().with_function_timeout(function_timeout).start();
        instance
            .get_east_region()
            .set_profile(Profile { tokens_per_second: Some(10.0), ..Profile::default() });
        instance.get_east_region().set_condition(Condition::DOWN);
        let job = instance.submit_prompt("[[tokens:5]]").await;
        sleep_seconds(1800).await;
        instance.get_east_region().set_condition(Condition::Healthy);
        sleep_seconds(120).await;
        assert_eq!(
            instance.poll_job(&job).await["status"],
            "succeeded",
            "functionTimeout={function_timeout}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn queue_wait_and_model_times_are_reported_separately() {
    let instance = TestAppBuilder::default().start_frontend();
    instance.get_east_region().enqueue_responses([build_throttle_response(20)]);
    let job = instance.submit_prompt("[[think:7]] [[tokens:300]]").await;
    sleep_seconds(40).await;
    let timing = &instance.with_triggers().wait_for_completion(&job).await["timing"];
    let expected_seconds = [
        ("queue_ms", 40),
        ("quota_wait_ms", 20),
        ("backoff_ms", 0),
        ("first_token_ms", 7),
        ("generation_ms", 3),
    ];
    for (field, seconds) in expected_seconds {
        assert!(timing[field].as_u64().unwrap().abs_diff(seconds * 1000) <= 100 + seconds * 100, "{timing}");
    }
}
