//! Limits on the number and duration of long polls and streams.

use crate::prelude::*;

#[tokio::test(start_paused = true)]
async fn excess_long_polls_return_immediately_and_the_read_rate_is_bounded() {
    let frontend = TestAppBuilder::default().start_frontend();
    let job = frontend.submit_prompt("q").await;
    let build_poll = |_| {
        let (frontend, url) = (frontend.clone(), format!("{}&wait=10", get_status_url(&job)));
        async move { (frontend.get(&url).await, Instant::now()) }
    };
    let (start_time, polls) = (Instant::now(), (0..3000).map(build_poll).collect::<JoinSet<_>>());
    sleep_seconds(1).await;
    let storage_calls = frontend.store.record_calls();
    frontend.submit_prompt("another").await;

    let responses = polls.join_all().await;
    for (response, _) in &responses {
        assert!(response.status == 200 && response.get_header("retry-after").is_some());
    }
    // Long polls may use three quarters of the 500 `maxConcurrentRequests` in host.json.
    assert_eq!(responses.iter().filter(|(_, end_time)| *end_time > start_time).count(), 375);
    assert!(storage_calls.lock().len() <= 9 * 400 + 10, "{} reads", storage_calls.lock().len());
}

#[tokio::test(start_paused = true)]
async fn bulk_polls_read_less_often_and_use_at_most_two_thirds_of_the_slots() {
    let frontend = TestAppBuilder::default().start_frontend();
    let bulk_job = frontend.submit_prompt_with("q", BULK_HEADERS).await;
    let interactive_job = frontend.submit_prompt("q").await;
    let spawn_polls = |job: &Value| {
        let build_poll = |_| {
            let (frontend, url) = (frontend.clone(), format!("{}&wait=20", get_status_url(job)));
            async move {
                let start_time = Instant::now();
                frontend.get(&url).await.expect_status(200);
                !start_time.elapsed().is_zero()
            }
        };
        (0..500).map(build_poll).collect::<JoinSet<_>>()
    };
    let bulk_polls = spawn_polls(&bulk_job);
    sleep_seconds(1).await;
    let storage_calls = frontend.store.record_calls();
    sleep_seconds(10).await;
    assert!((900..=1001).contains(&storage_calls.lock().len()), "{} reads", storage_calls.lock().len());

    let (interactive_results, bulk_results) =
        tokio::join!(spawn_polls(&interactive_job).join_all(), bulk_polls.join_all());
    let blocked_counts = [bulk_results, interactive_results]
        .map(|results| results.into_iter().filter(|&was_blocked| was_blocked).count());
    assert_eq!(blocked_counts, [250, 125]);
}

#[tokio::test(start_paused = true)]
async fn wait_is_clamped_below_the_platform_timeout() {
    let frontend = TestAppBuilder::default().start_frontend();
    let start_time = Instant::now();
    let job = frontend.submit_prompt_with("q", &[("prefer", "wait=9999")]).await;
    frontend.get(&format!("{}&wait=9999", get_job_url(&job, "result_url"))).await.expect_status(202);
    assert_eq!(start_time.elapsed().as_secs(), 2 * 200);
}

#[tokio::test(start_paused = true)]
async fn stream_ends_within_the_function_timeout_on_slow_storage() {
    let cluster = TestAppBuilder::default().with_function_timeout("00:00:20").build_cluster();
    let (frontend, worker) = (cluster.start_instance(), cluster.start_instance());
    let stream_request = build_stream_request("q");
    let (queued_job, completed_job) =
        (frontend.submit_job(&stream_request).await, frontend.submit_job(&stream_request).await);
    deliver_message(&worker, &completed_job).await.unwrap();

    frontend.store.set_fault_rule(|call| match call.operation {
        StoreOperation::ReadLog => StoreFault::TIMEOUT,
        _ => StoreFault::Latency(Duration::from_secs(12)),
    });
    for job in [queued_job, completed_job] {
        let start_time = Instant::now();
        frontend.get(get_job_url(&job, "stream_url")).await.expect_status(200);
        assert!(start_time.elapsed() < Duration::from_secs(20), "{:?}", start_time.elapsed());
    }
}
