use crate::cluster::*;
use crate::support::prelude::*;

fn build_limited_profile(tpm: u64, rpm: u64, window_seconds: u64) -> Profile {
    Profile::default().with_quota(Quota::sliding(tpm, rpm, Duration::from_secs(window_seconds)))
}

#[tokio::test(start_paused = true)]
async fn field_report_1_request_above_quota_fails_fast_or_fails_over_without_blocking() {
    let large_prompt = "word ".repeat(16_000);
    for (header_mode, deployment_settings) in
        [(RateHeaders::On, "TPM=5000"), (RateHeaders::On, ""), (RateHeaders::Off, "")]
    {
        let profile = Profile { rate_headers: header_mode, ..build_limited_profile(5000, 30, 60) };
        let cluster = start_cluster(1, [("small", profile, deployment_settings)]);
        let (large_job, small_job) =
            tokio::join!(cluster.run_prompt(&large_prompt), cluster.run_prompt("small"));
        assert_eq!(large_job["error"]["code"], "request_exceeds_quota");
        assert_eq!(small_job["status"], "succeeded");
        cluster.assert_elapsed_seconds(..5);
    }
    let (small_profile, big_profile) =
        (build_limited_profile(5000, 30, 60), build_limited_profile(500_000, 3000, 60));
    let cluster = start_cluster(1, [("small", small_profile, "TPM=5000"), ("big", big_profile, "")]);
    assert_attempts(&cluster.run_prompt(&large_prompt).await, &["big:succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn field_report_6_local_rate_limit_delays_a_job_without_counting_an_attempt() {
    let profile = Profile::default().with_quota(Quota::bucket(100_000, Some(2)));
    let deployment_settings = "RPM=2 OUTLAST__MAX_ATTEMPTS=1";
    let cluster = start_cluster(1, ["a", "b"].map(|label| (label, profile.clone(), deployment_settings)));
    let jobs = cluster.run_concurrent_jobs(5).await;
    assert!(jobs.iter().all(|job| list_attempts(job).len() == 1));
    assert_eq!(jobs.iter().filter(|job| job["timing"]["quota_wait_ms"].as_u64() > Some(29_000)).count(), 1);
    cluster.assert_elapsed_seconds(..35);
}

#[tokio::test(start_paused = true)]
async fn field_report_7_two_workers_share_one_limit() {
    let cluster = start_one_region(2, build_limited_profile(1_000_000, 60, 10), "RPM=60");
    cluster.run_concurrent_jobs(40).await;
    assert!(cluster.count_rejections() <= 8, "{} rejected", cluster.count_rejections());
    cluster.assert_elapsed_seconds(..=35);
}

#[tokio::test(start_paused = true)]
async fn inline_image_is_not_counted_as_text_tokens() {
    let cluster = start_one_region(1, Profile::default(), "TPM=30000");
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(16_000))}});
    let request = json!({"messages": [{"role": "user", "content": [image]}], "max_tokens": 100});
    let jobs = join_all((0..12).map(|_| cluster.run_job(&request))).await;
    assert!(jobs.iter().all(|job| job["status"] == "succeeded"));
    cluster.assert_elapsed_seconds(..5);
}

#[tokio::test(start_paused = true)]
async fn large_job_is_not_starved_by_small_jobs() {
    for worker_count in [1, 3] {
        let cluster = start_one_region(worker_count, build_limited_profile(60_000, 600, 10), "TPM=60000");
        let run_large_job = async {
            sleep_seconds(10).await;
            let job = cluster.run_prompt("word ".repeat(6000)).await;
            (job["status"].clone(), cluster.get_elapsed_seconds())
        };
        let ((status, end_seconds), _) = tokio::join!(run_large_job, cluster.run_jobs_at_rate(3, 90));
        assert!(status == "succeeded", "{worker_count} workers: {status} at {end_seconds}");
        assert!(end_seconds < 40, "{worker_count} workers: {status} at {end_seconds}");
    }
}

#[tokio::test(start_paused = true)]
async fn deployments_in_a_quota_group_share_one_rate_limit() {
    let deployment_settings = "QUOTA_GROUP=shared RPM=10 PRIORITY=1";
    let cluster = start_cluster(1, ["a", "b"].map(|label| (label, Profile::default(), deployment_settings)));
    cluster.submit_jobs(20, &[]).await;
    sleep_seconds(50).await;
    // The full bucket admits 10 calls, and 50 s of refill admits 8.
    assert_eq!(cluster.get_call_counts().iter().sum::<u64>(), 10 + 8);
}

#[tokio::test(start_paused = true)]
async fn interactive_jobs_take_priority_over_bulk_when_a_region_fails() {
    let (profile, deployment_settings) = (build_limited_profile(75_000, 450, 10), "TPM=75000 RPM=450");
    let cluster =
        start_cluster(3, ["east", "west"].map(|label| (label, profile.clone(), deployment_settings)));
    cluster.submit_jobs(500, BULK_HEADERS).await;
    let start_outage = async {
        sleep_seconds(15).await;
        cluster.regions[0].set_condition(Condition::DOWN);
    };
    let (jobs, ()) = tokio::join!(cluster.run_jobs_at_rate(1, 50), start_outage);
    let get_wait_times = |job: &Value| {
        ["queue_ms", "quota_wait_ms", "backoff_ms"].map(|field| job["timing"][field].as_u64().unwrap())
    };
    let mut wait_times: Vec<u64> = jobs.iter().map(|job| get_wait_times(job).iter().sum()).collect();
    wait_times.sort_unstable();
    assert!(wait_times[44] < 2000 && wait_times[49] < 6000, "{wait_times:?}");
    assert!(cluster.regions[1].get_stats().success_count > 110);
}
