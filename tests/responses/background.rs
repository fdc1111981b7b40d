//! Calls in the service's background mode.

use super::*;

async fn start_background_call(instance: &TestInstance, input: &str) -> Value {
    let response = create_response(instance, json!({"input": input, "background": true})).await;
    assert_eq!(response["status"], "queued");
    response
}

#[tokio::test(start_paused = true)]
async fn hour_long_call_outlives_the_function_timeout_and_killed_workers() {
    for is_streamed in [false, true] {
        let cluster =
            build_app(ResponsesProfile::default()).with_function_timeout("00:10:00").build_cluster();
        let (frontend, start_time, prompt) = (cluster.start_instance(), Instant::now(), "[[think:3600]]");
        let body = json!({"input": prompt, "background": true, "stream": is_streamed});
        let mut reply = start_request(&frontend, "POST", "", &body).await;
        let response = match is_streamed {
            true => reply.read_event().await.unwrap().parse_data()["response"].take(),
            false => reply.read_json().await,
        };
        for seconds in [1, 700, 1300, 900] {
            let worker = cluster.start_worker();
            sleep_seconds(seconds).await;
            worker.kill();
            assert_eq!(call_route(&frontend, "GET", &response, "").await.1["status"], "in_progress");
        }
        let _worker = cluster.start_worker();
        let response = wait_for_response(&frontend, &response).await;
        assert_eq!(get_output_text(&response), frontend.get_east_region().generate_text(prompt));
        assert_in_range(start_time.elapsed().as_secs(), 3600..3620);
        sleep_seconds(5).await;
        let stats = cluster.get_stats();
        assert_eq!((stats.call_count, stats.cancel_count, stats.delete_count), (1, 0, 1));
        assert_eq!(cluster.get_region("east").count_stored_responses(), 0);
        assert_eq!(cluster.get_region("west").get_stats().call_count, 0);

        // The polled response has the ciphertext that carries its reasoning to the next turn.
        continue_conversation(&frontend, &response, "next").await;
        assert_eq!(cluster.get_stats().call_count, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn stored_call_that_times_out_is_repeated_in_background_mode() {
    let instance = TestAppBuilder::default().with_client_key().start();
    let response = create_response(&instance, json!({"input": "[[think:1200]]"})).await;
    assert_eq!((&response["status"], &response["background"]), (&json!("completed"), &json!(false)));
    let calls = instance
        .get_east_region()
        .get_call_log()
        .into_iter()
        .filter(|call| call.request.prompt.contains("think"));
    assert_eq!(
        calls.map(|call| call.request.responses.unwrap().is_background).collect::<Vec<_>>(),
        [false, true]
    );

    let (status, error) =
        send_request(&instance, "POST", "", &json!({"input": "[[think:1200]]", "store": false})).await;
    assert_eq!((status, &error["error"]["code"]), (504, &json!("attempt_timeout")));
    assert_eq!(instance.get_stats().delete_count, 1);
}

#[tokio::test(start_paused = true)]
async fn background_deployment_bills_a_long_foreground_request_once() {
    let instance = build_app(ResponsesProfile::default()).with_east_setting("BACKGROUND", true).start();
    let events = create_stream(&instance, json!({"input": "[[think:1200]]"})).await;
    assert_eq!(concat_deltas(&events), instance.get_east_region().generate_text("[[think:1200]]"));
    assert_eq!(instance.get_call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn cancel_and_delete_stop_the_upstream_call_and_remove_its_copy() {
    for (method, suffix) in [("POST", "/cancel"), ("DELETE", "")] {
        let instance = build_app(ResponsesProfile::default()).with_webhook().start();
        let response = start_background_call(&instance, "[[think:3600]]").await;
        sleep_seconds(300).await;
        let (status, body) = call_route(&instance, method, &response, suffix).await;
        assert_eq!(status, 200);
        sleep_seconds(2).await;
        let stats = instance.get_stats();
        assert_eq!((stats.cancel_count, stats.dropped_count, stats.open_count), (1, 1, 0));
        assert_eq!(instance.get_east_region().count_stored_responses(), 0);
        let events = instance.cluster.webhook_receiver.events.lock().clone();
        if method == "POST" {
            assert_eq!(
                (&body["status"], &events[0]["type"]),
                (&json!("cancelled"), &json!("response.cancelled"))
            );
            assert_eq!(events[0]["data"], json!({"id": response["id"]}));
            assert_eq!(call_route(&instance, method, &response, suffix).await, (200, body));
        } else {
            assert_eq!(events, [] as [Value; 0]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn stalled_or_throttled_background_call_fails_over_and_is_deleted() {
    for (profile, expected_seconds) in [
        (ResponsesProfile { queue_time: Duration::MAX, ..Default::default() }, 300..320),
        (ResponsesProfile { fails_late: true, ..Default::default() }, 0..10),
    ] {
        let (instance, start_time) = (build_app(profile).start(), Instant::now());
        let response = wait_for_response(&instance, &start_background_call(&instance, "hello").await).await;
        assert_eq!(get_output_text(&response), instance.get_region("west").generate_text("hello"));
        assert_in_range(start_time.elapsed().as_secs(), expected_seconds);
        assert_eq!((instance.get_call_count(), instance.get_east_region().count_stored_responses()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn call_is_repeated_elsewhere_only_after_a_long_outage() {
    for (outage_seconds, west_call_count) in [(200, 0), (900, 1)] {
        let instance = start_app();
        let response = start_background_call(&instance, "[[think:600]]").await;
        sleep_seconds(60).await;
        instance.get_east_region().set_condition(Condition::DOWN);
        sleep_seconds(outage_seconds).await;
        instance.get_east_region().set_condition(Condition::Healthy);
        assert_eq!(wait_for_response(&instance, &response).await["status"], "completed");
        assert_eq!(instance.get_region("west").get_stats().call_count, west_call_count);
    }
}

#[tokio::test(start_paused = true)]
async fn deployment_that_rejects_background_mode_is_called_normally() {
    let instance = build_app(ResponsesProfile { rejects_background: true, ..Default::default() }).start();
    let response = wait_for_response(&instance, &start_background_call(&instance, "hello").await).await;
    assert_eq!((&response["status"], &response["background"]), (&json!("completed"), &json!(true)));
    assert_eq!((instance.get_stats().success_count, instance.get_stats().poll_count), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn rejected_background_request_is_a_failed_response() {
    let instance = start_app();
    let response = wait_for_response(&instance, &start_background_call(&instance, "[[filter]]").await).await;
    assert_eq!(
        (&response["status"], &response["error"]["code"]),
        (&json!("failed"), &json!("invalid_prompt"))
    );
    assert_contains(get_string_field(&response["error"], "message"), "content_filter");
}

#[tokio::test(start_paused = true)]
async fn poll_is_repeated_without_encrypted_reasoning_if_the_service_rejects_that() {
    let instance = build_app(ResponsesProfile { rejects_polled_include: true, ..Default::default() }).start();
    let response =
        wait_for_response(&instance, &start_background_call(&instance, "[[think:600]]").await).await;
    assert_eq!((&response["status"], instance.get_call_count()), (&json!("completed"), 1));
    continue_conversation(&instance, &response, "next").await;
    assert!(get_last_request(instance.get_east_region()).includes_encrypted_content);
}

#[tokio::test(start_paused = true)]
async fn failed_poll_after_worker_downtime_does_not_abandon_the_call() {
    let (frontend, worker) = build_app(ResponsesProfile::default()).start_frontend_and_worker();
    let response = start_background_call(&frontend, "[[think:600]]").await;
    sleep_seconds(60).await;
    worker.kill();
    sleep_seconds(1800).await;
    frontend.get_east_region().set_condition(Condition::DOWN);
    let _worker = frontend.cluster.start_worker();
    sleep_seconds(30).await;
    frontend.get_east_region().set_condition(Condition::Healthy);
    assert_eq!(wait_for_response(&frontend, &response).await["status"], "completed");
    assert_eq!((frontend.get_call_count(), frontend.get_region("west").get_stats().call_count), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn cancellation_during_an_outage_reaches_the_service_afterwards() {
    let instance = build_app(ResponsesProfile::default()).with_webhook().start();
    *instance.cluster.webhook_receiver.rejection_status.lock() = Some(500);
    let response = start_background_call(&instance, "[[think:7200]]").await;
    sleep_seconds(60).await;
    instance.get_east_region().set_condition(Condition::DOWN);
    assert_eq!(call_route(&instance, "POST", &response, "/cancel").await.0, 200);
    sleep_seconds(600).await;
    instance.get_east_region().set_condition(Condition::Healthy);
    sleep_seconds(1800).await;
    assert_eq!(
        (instance.get_stats().dropped_count, instance.get_east_region().count_stored_responses()),
        (1, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_throttled_after_long_work_count_against_the_billed_call_limit() {
    let profile = build_profile(ResponsesProfile { fails_late: true, ..Default::default() });
    let instance = TestAppBuilder::default()
        .with_profile(profile)
        .with_client_key()
        .with_setting("OUTLAST__MAX_ATTEMPTS", 2)
        .start();
    let response =
        wait_for_response(&instance, &start_background_call(&instance, "[[think:1200]]").await).await;
    assert_contains(get_string_field(&response["error"], "message"), "attempts_exhausted");
    assert_eq!(instance.get_call_count(), 4);
}

#[tokio::test(start_paused = true)]
async fn later_jobs_avoid_a_deployment_that_leaves_calls_queued() {
    let instance = build_app(ResponsesProfile { queue_time: Duration::MAX, ..Default::default() }).start();
    for _ in 0..2 {
        wait_for_response(&instance, &start_background_call(&instance, "hello").await).await;
    }
    assert_eq!(instance.get_call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn abandoned_call_is_canceled_while_its_replacement_runs() {
    let instance = start_app();
    let response = start_background_call(&instance, "[[think:7200]]").await;
    sleep_seconds(60).await;
    instance.get_east_region().set_condition(Condition::DOWN);
    sleep_seconds(400).await;
    instance.get_east_region().set_condition(Condition::Healthy);
    sleep_seconds(100).await;
    assert_eq!(
        (instance.get_stats().dropped_count, instance.get_region("west").get_stats().open_count),
        (1, 1)
    );
    assert_eq!(call_route(&instance, "GET", &response, "").await.1["status"], "in_progress");
}
