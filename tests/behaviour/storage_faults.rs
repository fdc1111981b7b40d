//! Storage faults: rejected calls, lost responses and long outages.

use crate::prelude::*;

#[tokio::test(start_paused = true)]
async fn write_with_a_lost_response_is_detected_as_applied() {
    for fault in [StoreFault::RESPONSE_LOST, StoreFault::Duplicated(Duration::ZERO)] {
        let (frontend, worker) = TestAppBuilder::default().start_frontend_and_worker();
        let mut last_body = None;
        worker.store.set_fault_rule(move |call| {
            let is_record = call.operation == StoreOperation::Put && call.key.starts_with(keys::JOBS_PREFIX);
            // The first attempt of each write gets `fault` but is applied, so the retry conflicts.
            if is_record && last_body.take().is_none() {
                last_body = Some(call.body.clone());
                return fault;
            }
            StoreFault::NONE
        });
        let job = frontend.run_prompt("[[think:12]]").await;
        assert_eq!((list_outcomes(&job), frontend.get_call_count()), (vec!["succeeded"], 1));
        assert!(job["timing"]["queue_ms"].as_u64().unwrap() < 1000, "{job}");
    }
}

#[tokio::test(start_paused = true)]
async fn duplicated_storage_calls_create_one_job() {
    for headers in [&[][..], &[("idempotency-key", "k")]] {
        let (frontend, _worker) = TestAppBuilder::default().start_frontend_and_worker();
        frontend.store.set_fault_rule(|_| StoreFault::Duplicated(Duration::ZERO));
        let job = frontend.run_job_with(&build_large_request("q"), headers).await;
        assert_eq!((list_outcomes(&job), frontend.get_call_count()), (vec!["succeeded"], 1));
    }
}

#[tokio::test(start_paused = true)]
async fn model_response_is_buffered_until_storage_recovers() {
    let (frontend, worker) = TestAppBuilder::default().start_frontend_and_worker();
    let job = frontend.submit_prompt("[[think:10]]").await;
    sleep_seconds(1).await;
    [&frontend, &worker].iter().for_each(|instance| instance.store.set_fault_rule(|_| StoreFault::REJECTED));
    sleep_seconds(500).await;
    frontend.get(get_status_url(&job)).await.expect_error(503, "storage_unavailable");

    // The poll precedes the worker's write and reads an expired lease.
    [&frontend, &worker].iter().for_each(|instance| instance.store.clear_faults());
    let job = frontend.wait_for_completion(&job).await;
    sleep_seconds(60).await;
    assert_eq!((list_outcomes(&job), frontend.get_call_count()), (vec!["succeeded"], 1));
}

#[tokio::test(start_paused = true)]
async fn long_outage_fails_the_delivery_before_the_function_timeout_and_the_job_reruns() {
    let instance = TestAppBuilder::default().start_frontend();
    let job = instance.submit_prompt("[[think:10]]").await;
    let (delivery, start_time) = (deliver_message(&instance, &job), Instant::now());
    sleep_seconds(1).await;
    instance.store.set_fault_rule(|_| StoreFault::TIMEOUT);
    assert_eq!(delivery.await.unwrap(), Some(false));
    assert!((540..600).contains(&start_time.elapsed().as_secs()));

    instance.store.clear_faults();
    assert_outcomes(&instance.with_triggers().wait_for_completion(&job).await, &["interrupted", "succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn failed_job_creation_returns_503_and_is_rolled_back() {
    // Calls 0, 1 and 2 write the request blob, the job record and the queue message.
    for (failing_index, fault) in [0, 1, 2].into_iter().flat_map(|failing_index| {
        [(failing_index, StoreFault::REJECTED), (failing_index, StoreFault::RESPONSE_LOST)]
    }) {
        let frontend = TestAppBuilder::default().start_frontend();
        let mut call_indices = 0..;
        frontend.store.inject_fault_if(fault, move |_| call_indices.next() == Some(failing_index));
        let response = frontend.post_chat(&build_large_request("q"), &[]).await;
        response.expect_error(503, "storage_unavailable");
        assert!(response.get_header("retry-after").is_some());

        sleep_seconds(1).await;
        let frontend = frontend.with_triggers();
        sleep_seconds(3600).await;
        let job_keys = frontend.cluster.list_keys(keys::JOBS_PREFIX).await;
        assert_eq!((job_keys, frontend.get_call_count()), (vec![], 0), "{failing_index} {fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn rollback_call_rate_is_bounded_during_an_outage() {
    let frontend = TestAppBuilder::default().start_frontend();
    let call_count = Arc::new(Mutex::new(0));
    let shared_count = call_count.clone();
    frontend.store.set_fault_rule(move |_| {
        *shared_count.lock() += 1;
        StoreFault::REJECTED
    });
    for _ in 0..300 {
        frontend.post_prompt("q", &[]).await.expect_status(503);
    }
    *call_count.lock() = 0;
    sleep_seconds(60).await;
    assert!(*call_count.lock() < 60 * 10, "{} calls in a minute", call_count.lock());
}

#[tokio::test(start_paused = true)]
async fn request_ends_within_the_function_timeout_on_slow_storage() {
    let frontend = TestAppBuilder::default().with_function_timeout("00:00:30").start_frontend();
    frontend.store.set_fault_rule(|_| StoreFault::Latency(Duration::from_secs(9)));
    let start_time = Instant::now();
    let response = frontend.post_chat(&build_large_request("q"), &[("idempotency-key", "k")]).await;
    response.expect_error(503, "storage_unavailable");
    assert!(start_time.elapsed() < Duration::from_secs(30));
}

#[tokio::test(start_paused = true)]
async fn long_poll_returns_the_result_after_a_short_outage() {
    let (frontend, _worker) = TestAppBuilder::default().start_frontend_and_worker();
    let job = frontend.submit_prompt("[[think:10]]").await;
    let outage = async {
        sleep_seconds(1).await;
        frontend.store.set_fault_rule(|_| StoreFault::REJECTED);
        sleep_seconds(30).await;
        frontend.store.clear_faults();
    };
    let (job, ()) = tokio::join!(frontend.wait_for_completion(&job), outage);
    assert_eq!(job["status"], "succeeded");
}

#[tokio::test(start_paused = true)]
async fn update_of_a_deleted_record_returns_false() {
    let instance = TestAppBuilder::default().start_frontend();
    let (job_id, repository) = (get_job_id(&instance.submit_prompt("q").await), &instance.app.repository);
    let mut versioned_job = repository.read_job(job_id).await.unwrap().unwrap();
    instance.cluster.memory_store.delete(&keys::build_job_key(job_id)).await.unwrap();
    instance.store.set_latency_ms(10);
    let update = timeout(Duration::from_secs(5), repository.update_job(&mut versioned_job, |_, _| true));
    assert!(!update.await.unwrap().unwrap() && versioned_job.job.erased);
}

#[tokio::test(start_paused = true)]
async fn missing_request_blob_fails_the_job_with_request_lost() {
    let instance = TestAppBuilder::default().start_frontend();
    let job = instance.submit_job(&build_large_request("q")).await;
    instance.cluster.memory_store.delete(&keys::build_request_key(get_job_id(&job))).await.unwrap();
    assert_failed(&instance.with_triggers().wait_for_completion(&job).await, "request_lost");
}

#[tokio::test(start_paused = true)]
async fn health_is_down_while_storage_rejects_writes() {
    let instance = TestAppBuilder::default().start();
    instance.store.inject_fault_if(StoreFault::REJECTED, |call| call.operation == StoreOperation::Put);
    let health = instance.get("/api/ops/health").await.expect_status(200);
    let expected = "new jobs cannot be stored: storage is unavailable: injected storage fault";
    assert_eq!((&health["status"], &health["problems"]), (&json!("down"), &json!([expected])));

    instance.store.clear_faults();
    assert_eq!(instance.get("/api/ops/health").await.expect_status(200)["status"], "ok");
    assert_eq!(instance.cluster.list_keys(keys::HEALTH_CHECK).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn panic_stops_the_instance_only_in_a_background_task() {
    for (panicking_operation, key_prefix, should_keep_running) in [
        (StoreOperation::Get, keys::JOBS_PREFIX, true),
        (StoreOperation::Get, keys::SHARED_STATE, false),
        (StoreOperation::Receive, Queue::Interactive.get_name(), false),
    ] {
        let (frontend, worker) = TestAppBuilder::default().start_frontend_and_worker();
        sleep_seconds(1).await;
        worker.store.set_fault_rule(move |call| {
            assert!(
                call.operation != panicking_operation || !call.key.starts_with(key_prefix),
                "injected panic"
            );
            StoreFault::NONE
        });
        frontend.submit_prompt("q").await;
        sleep_seconds(5).await;
        let is_running = worker.app.context.spawn(sleep_seconds(1)).await.unwrap().is_some();
        assert_eq!(is_running, should_keep_running, "{panicking_operation:?} {key_prefix}");
    }
}
