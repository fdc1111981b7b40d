//! The scope of an upstream `retry-after`, and `MAX_CONCURRENCY`.

use crate::cluster::*;
use crate::support::prelude::*;

fn build_rejection(status: u16, retry_after: u32) -> MockResponse {
    MockResponse::from_error(status, "m", "m").with_header("retry-after", retry_after)
}

fn sum_wait_ms(job: &Value) -> u64 {
    ["quota_wait_ms", "backoff_ms"].iter().map(|field| job["timing"][field].as_u64().unwrap()).sum()
}

#[tokio::test(start_paused = true)]
async fn single_long_retry_after_delays_only_its_job() {
    for status in [429, 503] {
        let mut cluster = start_regions(["east"]);
        cluster.regions[0].enqueue_responses([build_rejection(status, 86_400)]);
        let (first_job, other_jobs) = tokio::join!(cluster.run_prompt("first"), async {
            sleep_seconds(1).await;
            cluster.run_jobs_at_rate(2, 5).await
        });
        assert_eq!(first_job["status"], "succeeded", "{first_job}");
        assert!(cluster.get_elapsed_seconds() < 30, "{status}");
        assert!(other_jobs.iter().all(|job| sum_wait_ms(job) == 0), "{status}");
        cluster.restart(1);
        assert_eq!(sum_wait_ms(&cluster.run_concurrent_jobs(1).await[0]), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn long_retry_after_is_not_confirmed_by_earlier_short_ones() {
    let cluster = start_regions(["east"]);
    cluster.regions[0].enqueue_responses([build_rejection(429, 1), build_rejection(429, 1)]);
    cluster.run_concurrent_jobs(5).await;
    cluster.regions[0].set_hook(|call| (call.prompt == "bad").then(|| build_rejection(429, 60)));
    cluster.submit_prompt("bad").await;
    assert!(cluster.run_jobs_at_rate(1, 100).await.iter().all(|job| sum_wait_ms(job) <= 2000));
}

#[tokio::test(start_paused = true)]
async fn understated_counters_do_not_delay_a_burst() {
    let profile = Profile { rate_headers: RateHeaders::Understated, ..Profile::default() };
    let cluster = start_one_region(1, profile.with_quota(Quota::bucket(45_000, None)), "");
    cluster.run_concurrent_jobs(100).await;
    cluster.assert_elapsed_seconds(..4);
    assert_eq!(cluster.count_rejections(), 0);
}

#[tokio::test(start_paused = true)]
async fn always_rejected_prompt_delays_no_other_job() {
    for (status, retry_after) in [(429, 1), (429, 20), (429, 86_400), (503, 20), (503, 86_400)] {
        let cluster = start_cluster(2, ["east", "west"].map(|label| (label, Profile::default(), "")));
        for region in &cluster.regions {
            region.set_hook(move |call| (call.prompt == "bad").then(|| build_rejection(status, retry_after)));
        }
        cluster.submit_prompt("bad").await;
        let jobs = cluster.run_jobs_at_rate(1, 110).await;
        assert!(
            jobs.iter().all(|job| sum_wait_ms(job) == 0 && list_attempts(job) == ["east:succeeded"]),
            "{status} {retry_after}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn deployment_recovers_within_30_seconds_despite_a_24_hour_retry_after() {
    for status in [429, 503] {
        let cluster = start_regions(["east"]);
        cluster.run_concurrent_jobs(1).await;
        cluster.regions[0].set_hook(move |_| Some(build_rejection(status, 86_400)));
        let end_outage = async {
            sleep_seconds(5).await;
            cluster.regions[0].set_hook(|_| None);
        };
        tokio::join!(cluster.run_jobs_at_rate(2, 5), end_outage);
        assert!(cluster.get_elapsed_seconds() < 37, "{status}: {} s", cluster.get_elapsed_seconds());
    }
}

#[tokio::test(start_paused = true)]
async fn request_above_bucket_capacity_fails_immediately() {
    let cluster = start_one_region(1, Profile::default().with_quota(Quota::bucket(4000, None)), "");
    let job = cluster.run_prompt("word ".repeat(6000)).await;
    assert_eq!(job["error"]["code"].as_str(), Some("request_exceeds_quota"));
    assert_eq!(cluster.get_call_counts(), vec![1]);
}

#[tokio::test(start_paused = true)]
async fn spillover_response_does_not_set_limits() {
    let cluster = start_regions(["east"]);
    let body = json!({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]});
    let response = MockResponse::from_json(200, &body).with_header("x-ratelimit-limit-requests", 1);
    cluster.regions[0].enqueue_responses([response
        .with_header("x-ratelimit-remaining-requests", 0)
        .with_header("x-ms-is-spilled-over", "True")]);
    cluster.run_concurrent_jobs(1).await;
    assert!(cluster.run_concurrent_jobs(5).await.iter().all(|job| sum_wait_ms(job) == 0));
}

#[tokio::test(start_paused = true)]
async fn max_concurrency_bounds_calls_across_instances() {
    for (worker_count, max_concurrency, max_seconds) in [(1, 4, 23), (4, 8, 15), (3, 1, 110)] {
        let cluster =
            start_one_region(worker_count, Profile::default(), &format!("MAX_CONCURRENCY={max_concurrency}"));
        let (region, peak_concurrency) = (cluster.regions[0].clone(), Arc::new(AtomicU64::new(0)));
        let hook_peak = peak_concurrency.clone();
        cluster.regions[0].set_hook(move |_| {
            hook_peak.fetch_max(region.get_stats().open_count + 1, Ordering::Relaxed);
            None
        });
        cluster.run_concurrent_jobs(60).await;
        assert_eq!(peak_concurrency.load(Ordering::Relaxed), max_concurrency);
        cluster.assert_elapsed_seconds(..=max_seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn bulk_backlog_on_token_bucket_does_not_delay_interactive_jobs() {
    for worker_count in [1, 3] {
        let cluster =
            start_one_region(worker_count, Profile::default().with_quota(Quota::bucket(81_000, None)), "");
        cluster.submit_jobs(400, BULK_HEADERS).await;
        let jobs = cluster.run_jobs_at_rate(1, 40).await;
        assert!(jobs.iter().all(|job| sum_wait_ms(job) == 0));
        // The full bucket admits 160 calls, and the refill admits 3.3 calls per second.
        assert_in_range(cluster.get_stats().success_count, 271..);
        assert_eq!(cluster.count_rejections(), 0);
        assert!(cluster.start_time.elapsed() < Duration::from_secs(42));
    }
}
