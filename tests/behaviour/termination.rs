//! Deadlines, cancellation, deletion and expiry.

use outlast::job::LEASE_RENEWAL_INTERVAL;

use crate::prelude::*;

const DEADLINE_60S: (&str, &str) = ("outlast-deadline", "60");

/// Concatenates the contents of all blobs and append logs.
async fn read_all_blobs(cluster: &TestCluster) -> String {
    let mut bytes = Vec::new();
    for key in cluster.list_keys("").await {
        match cluster.memory_store.get(&key, None).await.unwrap() {
            ReadResult::Found(body, _) => bytes.extend(body),
            _ => bytes.extend(cluster.memory_store.read_log(&key, 0, u32::MAX).await.unwrap()),
        }
    }
    String::from_utf8(bytes).unwrap()
}

async fn assert_erased(instance: &TestInstance, job: &Value) {
    for link_name in ["status_url", "result_url", "stream_url"] {
        instance.get(get_job_url(job, link_name)).await.expect_error(404, "not_found");
    }
    instance.cancel_job(job).await.expect_error(404, "not_found");
    let stored_text = read_all_blobs(&instance.cluster).await;
    assert!(!stored_text.contains("secret") && !stored_text.contains("Simulated"), "{stored_text}");
}

#[tokio::test(start_paused = true)]
async fn deadline_error_reports_that_no_worker_dequeued_the_job() {
    let frontend = TestAppBuilder::default().start_frontend();
    let (job, start_time) = (frontend.submit_prompt_with("q", &[DEADLINE_60S]).await, Instant::now());
    let job = frontend.wait_for_completion(&job).await;
    let message = assert_failed(&job, "deadline_exceeded");
    assert!(message.contains("waiting for a worker"), "{message}");
    assert!(message.contains("never reached a model"), "{message}");
    assert_eq!(start_time.elapsed().as_secs(), 60);
    frontend.get(get_job_url(&job, "result_url")).await.expect_error(424, "deadline_exceeded");

    deliver_message(&frontend, &job).await.unwrap();
    assert_eq!(frontend.get_call_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn deadline_error_of_a_throttled_job_reports_the_quota_wait() {
    let instance = TestAppBuilder::default().start();
    instance.get_east_region().set_hook(|_| Some(build_throttle_response(25)));
    let job = instance.run_prompt_with("q", &[DEADLINE_60S]).await;
    let message = assert_failed(&job, "deadline_exceeded");
    assert!(message.contains("waiting for quota") && message.contains("never reached a model"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn deadline_aborts_a_running_call_without_polling() {
    let instance = TestAppBuilder::default().start();
    let job = instance.submit_prompt_with("[[think:300]]", &[DEADLINE_60S]).await;
    sleep_seconds(61).await;
    assert_eq!(instance.get_stats().dropped_count, 1);
    let job = instance.poll_job(&job).await;
    let message = assert_failed(&job, "deadline_exceeded");
    assert!(message.contains("in a model call") && message.contains("reached a model 1 time"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn default_deadline_is_6_hours_for_interactive_and_48_for_bulk() {
    let frontend = TestAppBuilder::default().start_frontend();
    for (class, hours) in [("interactive", 6), ("Bulk", 48)] {
        let job = frontend.submit_prompt_with("q", &[("outlast-class", class)]).await;
        sleep_seconds(hours * 3600 - 1).await;
        assert_eq!(frontend.poll_job(&job).await["status"], "queued");
        sleep_seconds(1).await;
        assert_failed(&frontend.poll_job(&job).await, "deadline_exceeded");
    }
}

#[tokio::test(start_paused = true)]
async fn cancel_aborts_the_call_within_one_lease_renewal_and_counts_its_tokens() {
    let (frontend, _worker) = TestAppBuilder::default().start_frontend_and_worker();
    let job = frontend.submit_prompt("[[tokens:4000]]").await;
    sleep_seconds(11).await;
    let canceled_job = frontend.cancel_job(&job).await.expect_status(200);
    assert_eq!(canceled_job["status"], "canceled");
    assert_outcomes(&canceled_job, &["canceled"]);
    assert!(canceled_job["discarded_usage"]["completion_tokens"].as_u64().unwrap() > 500);

    sleep(LEASE_RENEWAL_INTERVAL).await;
    assert_eq!(frontend.get_stats().dropped_count, 1);
    sleep_seconds(3600).await;
    assert_eq!((frontend.poll_job(&job).await, frontend.get_call_count()), (canceled_job, 1));
    frontend.get(get_job_url(&job, "result_url")).await.expect_error(424, "canceled");
}

#[tokio::test(start_paused = true)]
async fn cancel_on_an_exclusive_store_immediately_ends_the_call_and_long_polls() {
    let instance = TestAppBuilder::default().start();
    instance.store.set_exclusive();
    let (job, start_time) = (instance.submit_prompt("[[think:60]]").await, Instant::now());
    let cancel_after_delay = async {
        sleep_seconds(1).await;
        instance.cancel_job(&job).await.expect_status(200)
    };
    let (canceled_job, first_poll, second_poll) = tokio::join!(
        cancel_after_delay,
        instance.wait_for_completion(&job),
        instance.wait_for_completion(&job)
    );
    assert_eq!(&first_poll, &canceled_job);
    assert_eq!(&second_poll, &canceled_job);
    assert_eq!(start_time.elapsed().as_millis(), 1000);
    sleep(Duration::from_millis(1)).await;
    assert_eq!(instance.get_stats().dropped_count, 1);
}

#[tokio::test(start_paused = true)]
async fn job_canceled_during_backoff_is_not_retried() {
    let instance = TestAppBuilder::default().start();
    instance.get_east_region().enqueue_responses([build_throttle_response(20)]);
    let job = instance.submit_prompt("q").await;
    sleep_seconds(5).await;
    instance.cancel_job(&job).await.expect_status(200);
    sleep_seconds(120).await;
    assert_eq!((instance.get_call_count(), get_queue_depth(&instance.cluster).await), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn cancel_does_not_modify_a_completed_job() {
    let instance = TestAppBuilder::default().start();
    let job = instance.run_prompt("q").await;
    assert_eq!(instance.cancel_job(&job).await.expect_status(200), job);
}

#[tokio::test(start_paused = true)]
async fn delete_permanently_erases_prompt_and_response_in_any_state() {
    for body in [
        build_chat_request("secret"),
        build_large_request("secret"),
        with_field(build_large_request("secret"), "stream", true),
    ] {
        for delay_ms in [0, 100, 500, 1200, 5000] {
            let (frontend, _worker) = TestAppBuilder::default().start_frontend_and_worker();
            let job = frontend.submit_job(&body).await;
            sleep(Duration::from_millis(delay_ms)).await;
            frontend.delete_job(&job).await.expect_status(204);
            sleep_seconds(10).await;
            assert_erased(&frontend, &job).await;
            frontend.delete_job(&job).await.expect_error(404, "not_found");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn output_written_after_delete_is_erased_despite_a_worker_crash() {
    let cluster = TestAppBuilder::default().build_cluster();
    let (frontend, killed_worker) = (cluster.start_instance(), cluster.start_instance());
    let job = frontend.submit_job(&build_stream_request("[[think:2]] [[tokens:900]]")).await;
    deliver_message(&killed_worker, &job);
    sleep_seconds(1).await;
    frontend.delete_job(&job).await.expect_status(204);
    sleep_seconds(2).await;
    killed_worker.kill();
    assert!(read_all_blobs(&cluster).await.contains("Simulated"));

    deliver_message(&cluster.start_instance(), &job).await.unwrap();
    assert_erased(&frontend, &job).await;
}

#[tokio::test(start_paused = true)]
async fn retry_completes_a_partially_failed_delete() {
    let frontend = TestAppBuilder::default().start_frontend();
    let job = frontend.submit_job(&build_large_request("secret")).await;
    frontend.store.inject_fault_if(StoreFault::REJECTED, |call| call.operation == StoreOperation::Delete);
    frontend.delete_job(&job).await.expect_error(503, "storage_unavailable");
    frontend.store.clear_faults();
    frontend.delete_job(&job).await.expect_error(404, "not_found");
    assert_erased(&frontend, &job).await;
}

#[tokio::test(start_paused = true)]
async fn delete_erases_an_error_that_quotes_the_prompt() {
    let instance = TestAppBuilder::default().start();
    let rejection = MockResponse::from_error(400, "invalid_prompt", "cannot parse 'secret'");
    reject_prompt(instance.get_east_region(), "secret", rejection);
    let job = instance.run_prompt("secret").await;
    assert!(job["error"]["detail"].to_string().contains("secret"));
    instance.delete_job(&job).await.expect_status(204);
    assert_erased(&instance, &job).await;
}

#[tokio::test(start_paused = true)]
async fn result_expires_after_72_hours_without_a_sweep() {
    let frontend = TestAppBuilder::default().start_frontend();
    let job = frontend.submit_prompt("q").await;
    deliver_message(&frontend, &job).await.unwrap();
    sleep_seconds(72 * 3600 - 1).await;
    frontend.get(get_job_url(&job, "result_url")).await.expect_status(200);
    sleep_seconds(1).await;
    frontend.get(get_job_url(&job, "result_url")).await.expect_error(404, "not_found");
}
