//! Scheduler state that was recorded during a failure is reset after recovery.

use outlast::upstream::simulator::FirstToken;

use crate::cluster::*;
use crate::support::prelude::*;

fn build_delayed_profile(first_token_seconds: u64) -> Profile {
    Profile { first_token: FirstToken::Fixed(Duration::from_secs(first_token_seconds)), ..Profile::default() }
}

#[tokio::test(start_paused = true)]
async fn breaker_closes_despite_high_probe_latency() {
    let cluster = start_one_region(1, build_delayed_profile(45), "");
    cluster.regions[0].set_condition(Condition::DOWN);
    let job = cluster.submit_prompt_with("hello", &[("outlast-deadline", "900")]).await;
    sleep_seconds(20).await;
    cluster.regions[0].set_condition(Condition::Healthy);
    assert_eq!(cluster.wait_for_completion(&job).await["status"], "succeeded");
}

#[tokio::test(start_paused = true)]
async fn slow_region_is_restored_when_other_regions_are_equally_slow() {
    let cluster = start_regions(["east", "west"]);
    cluster.run_jobs_at_rate(2, 10).await;
    cluster.regions[0].set_profile(build_delayed_profile(4));
    cluster.run_jobs_at_rate(1, 30).await;
    cluster.regions[1].set_profile(build_delayed_profile(4));
    let jobs = cluster.run_jobs_at_rate(1, 200).await;
    jobs[190..].iter().for_each(|job| assert_attempts(job, &["east:succeeded"]));
}

#[tokio::test(start_paused = true)]
async fn canceled_deferred_jobs_do_not_delay_new_jobs() {
    let profile = Profile::instant().with_quota(Quota::sliding(5000, 600, Duration::from_secs(60)));
    for (idle_seconds, max_seconds) in [(180, 330), (0, 1000)] {
        let cluster = start_one_region(1, profile.clone(), "TPM=5000");
        let jobs = cluster.submit_jobs(400, &[]).await;
        sleep_seconds(30).await;
        for job in &jobs {
            cluster.delete_job(job).await;
        }
        sleep_seconds(idle_seconds).await;
        let start_seconds = cluster.get_elapsed_seconds();
        // The 60 new jobs need 5 minutes of quota. The canceled jobs were scheduled over 30 minutes.
        cluster.run_concurrent_jobs(60).await;
        cluster.assert_elapsed_seconds(..start_seconds + max_seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn changing_the_endpoint_of_a_label_resets_its_state() {
    let low_quota_profile = Profile::default().with_quota(Quota::sliding(1000, 6, Duration::from_secs(60)));
    let mut cluster =
        start_cluster(1, [("old", low_quota_profile, ""), ("new", Profile::default(), "DEPLOYMENT=other")]);
    cluster.run_concurrent_jobs(1).await;
    sleep_seconds(5).await;
    cluster.shared.settings.deployments.retain(|deployment| deployment.label == "new");
    let deployment = &mut cluster.shared.settings.deployments[0];
    (deployment.label, deployment.model) = ("old".into(), Some("gpt".into()));
    cluster.restart(1);
    cluster.run_concurrent_jobs(10).await;
    cluster.assert_elapsed_seconds(..15);
}

#[tokio::test(start_paused = true)]
async fn request_above_a_lowered_limit_does_not_block_other_jobs() {
    let build_quota = |tpm| Quota::sliding(tpm, 600, Duration::from_secs(10));
    let cluster = start_one_region(1, Profile::default().with_quota(build_quota(60_000)), "");
    let large_prompt = "word ".repeat(6000);
    assert_eq!(cluster.run_prompt(&large_prompt).await["status"], "succeeded");
    sleep_seconds(60).await;
    cluster.regions[0].set_quota(Some(build_quota(30_000)));
    let large_job = cluster.submit_prompt_with(&large_prompt, &[("outlast-deadline", "1800")]).await;
    sleep_seconds(1).await;
    cluster.run_concurrent_jobs(3).await;
    cluster.assert_elapsed_seconds(..80);
    assert_eq!(cluster.wait_for_completion(&large_job).await["error"]["code"], "request_exceeds_quota");
}

#[tokio::test(start_paused = true)]
async fn repeatedly_throttled_job_backs_off() {
    for (code, message) in [("NoCapacity", "The system is experiencing high demand."), ("429", "slow down")] {
        let cluster =
            start_one_region(1, Profile { rate_headers: RateHeaders::Off, ..Profile::default() }, "");
        cluster.regions[0].set_hook(move |call| {
            (call.prompt_tokens > 1000)
                .then(|| MockResponse::from_error(429, code, message).with_header("retry-after", 20))
        });
        cluster.submit_prompt_with("word ".repeat(6000), &[("outlast-deadline", "1800")]).await;
        let jobs = cluster.run_jobs_at_rate(1, 300).await;
        let was_delayed =
            |job: &&Value| job["timing"]["quota_wait_ms"] != 0 || job["timing"]["backoff_ms"] != 0;
        let delayed_count = jobs.iter().filter(was_delayed).count();
        assert!(delayed_count < 150, "{code}: {delayed_count}");
    }
}

#[tokio::test(start_paused = true)]
async fn slow_rejections_cause_no_retry_storm() {
    let cluster = start_regions(["east"]);
    let rejection = MockResponse::from_error(429, "NoCapacity", "high demand")
        .with_header("retry-after", 5)
        .with_delay(Duration::from_secs(3));
    cluster.regions[0].set_hook(move |_| Some(rejection.clone()));
    cluster.submit_jobs(30, &[]).await;
    sleep_seconds(120).await;
    assert!(cluster.get_call_counts()[0] < 70, "{:?}", cluster.get_call_counts());
}

#[tokio::test(start_paused = true)]
async fn concurrent_jobs_succeed_after_a_partial_outage() {
    let cluster = start_one_region(1, Profile::instant(), "");
    cluster.regions[0].set_condition(Condition::Flaky(0.9));
    let jobs = cluster.submit_jobs(40, &[]).await;
    sleep_seconds(1800).await;
    cluster.regions[0].set_condition(Condition::Healthy);
    for job in &jobs {
        assert_eq!(cluster.wait_for_completion(job).await["status"], "succeeded");
    }
}

#[tokio::test(start_paused = true)]
async fn rejection_by_the_fallback_model_does_not_fail_the_job() {
    let fallback_settings = "DEPLOYMENT=mini FALLBACK_FOR=gpt OUTLAST__FALLBACK_AFTER=30";
    let cluster =
        start_cluster(1, [("east", Profile::default(), ""), ("mini", Profile::default(), fallback_settings)]);
    cluster.regions[0].set_condition(Condition::DOWN);
    enqueue_error(&cluster.regions[1], 400, "context_length_exceeded", "too long");
    let job = cluster.submit_prompt("long").await;
    sleep_seconds(100).await;
    cluster.regions[0].set_condition(Condition::Healthy);
    assert_eq!(list_attempts(&cluster.wait_for_completion(&job).await).last().unwrap(), "east:succeeded");
    assert_eq!(cluster.get_call_counts()[1], 1);
}

#[tokio::test(start_paused = true)]
async fn request_above_quota_does_not_wait_for_a_disabled_deployment() {
    let low_quota_profile = Profile::default().with_quota(Quota::sliding(5000, 30, Duration::from_secs(60)));
    let cluster =
        start_cluster(1, [("small", low_quota_profile, "TPM=5000"), ("big", Profile::default(), "")]);
    cluster.regions[1].set_condition(Condition::InvalidApiKey);
    let job = cluster.submit_prompt_with("word ".repeat(16_000), &[("outlast-deadline", "600")]).await;
    assert_eq!(cluster.wait_for_completion(&job).await["error"]["code"], "deployment_misconfigured");
}

#[tokio::test(start_paused = true)]
async fn large_bulk_jobs_use_the_quota_of_a_long_window() {
    for (tpm, rpm) in [(50_000, 600), (1_000_000, 11)] {
        let profile = Profile::instant().with_quota(Quota::sliding(tpm, rpm, Duration::from_secs(60)));
        let cluster = start_one_region(1, profile, "");
        let unlimited_request = json!({"messages": [{"role": "user", "content": "word ".repeat(100)}]});
        join_all((0..120).map(|_| cluster.submit_job_with(&unlimited_request, BULK_HEADERS))).await;
        sleep_seconds(600).await;
        // Both quotas admit 11 requests per minute.
        assert!(cluster.regions[0].get_stats().success_count > 88, "{:?}", cluster.regions[0].get_stats());
    }
}
