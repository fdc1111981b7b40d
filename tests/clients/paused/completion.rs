//! Completion notification without polling: `Prefer: wait` and webhooks.

use super::*;

const SECONDS_PER_DAY: u64 = 24 * 3600;

#[tokio::test(start_paused = true)]
async fn prefer_wait_returns_the_completed_job_or_202_on_timeout() {
    let app = ProxiedApp::start(&[]);
    for (preference, prompt, status, expected_seconds) in [
        ("wait=10", "[[think:2]]", 200, 3),
        ("respond-async, Wait = \"10\"", "[[think:2]]", 200, 3),
        ("wait=10", "[[think:60]]", 202, 10),
        ("wait=99999", "[[think:400]]", 202, 200),
        ("wait=soon", "[[think:2]]", 202, 0),
    ] {
        let start_time = Instant::now();
        let response = app
            .send(Request::post("/api/chat").header("prefer", preference), &build_chat_request(prompt))
            .await;
        assert_eq!(
            (response.status, start_time.elapsed().as_secs()),
            (status, expected_seconds),
            "{preference}"
        );
        if status == 200 {
            assert_eq!(get_result_text(&response.read_json().await), app.east.generate_text(prompt));
        } else {
            assert!(response.get_header("location").unwrap().contains("/result?token="));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_terminal_state_sends_a_webhook_without_the_result() {
    let app = ProxiedApp::from_builder(TestAppBuilder::default().with_webhook());
    app.frontend.submit_prompt("hello").await;
    app.frontend.submit_prompt("[[filter]]").await;
    let slow_job = app.frontend.submit_prompt("[[think:400]]").await;
    sleep_seconds(12).await;
    app.frontend.cancel_job(&slow_job).await;
    sleep_seconds(3600).await;

    let events = app.frontend.cluster.webhook_receiver.events.lock();
    let event_types: Vec<_> = events.iter().map(|event| get_string_field(event, "type")).collect();
    assert_eq!(event_types, ["job.failed", "job.succeeded", "job.canceled"]);
    assert!(events.iter().all(|event| event["data"].get("result").is_none()));
}

#[tokio::test(start_paused = true)]
async fn webhook_is_retried_with_backoff_until_job_expiry_or_410() {
    let cases = [(500, 1, 12..35, 1), (302, 4, 25..60, 0), (410, 1, 0..1, 0)];
    for (error_status, failure_days, expected_retries, expected_event_count) in cases {
        let app = ProxiedApp::from_builder(TestAppBuilder::default().with_webhook());
        let (receiver, storage_calls) =
            (&app.frontend.cluster.webhook_receiver, app.worker.store.record_calls());
        *receiver.rejection_status.lock() = Some(error_status);
        app.frontend.submit_prompt("hello").await;
        sleep_seconds(failure_days * SECONDS_PER_DAY).await;
        let message_count = count_operations(&storage_calls.lock(), StoreOperation::Send);
        assert_in_range(message_count, expected_retries);

        *receiver.rejection_status.lock() = None;
        sleep_seconds(SECONDS_PER_DAY / 2).await;
        assert_eq!(receiver.events.lock().len(), expected_event_count, "after status {error_status}");
    }
}
