use outlast::upstream::simulator::Limiter;

use crate::cluster::*;
use crate::support::prelude::*;

#[tokio::test(start_paused = true)]
async fn jobs_are_routed_by_model_then_priority_then_weight() {
    let region_settings = [
        ("a", "PRIORITY=1 WEIGHT=3"),
        ("b", "PRIORITY=1"),
        ("c", "PRIORITY=2"),
        ("d", "PRIORITY=1 DEPLOYMENT=other"),
    ];
    let cluster =
        start_cluster(1, region_settings.map(|(label, fields)| (label, Profile::default(), fields)));
    cluster.run_jobs_at_rate(10, 20).await;
    let call_counts = cluster.get_call_counts();
    assert_in_range(call_counts[0], 130..170);
    assert_eq!(call_counts[0] + call_counts[1], 200);

    cluster.regions[..3].iter().for_each(|region| region.set_condition(Condition::DOWN));
    let job = cluster.run_prompt_with("no route", &[("outlast-deadline", "300")]).await;
    assert_eq!(job["error"]["code"], "deadline_exceeded");
    assert_eq!(cluster.get_call_counts()[3], 0);
}

#[tokio::test(start_paused = true)]
async fn short_retry_after_retries_the_same_route_and_long_one_fails_over() {
    let cluster = start_regions(["east", "west"]);
    let build_429 = |delay_ms: u32| {
        MockResponse::from_error(429, "429", "slow down").with_header("retry-after-ms", delay_ms)
    };
    cluster.regions[0].enqueue_responses([build_429(100)]);
    assert_attempts(&cluster.run_prompt("one").await, &["east:quota", "east:succeeded"]);
    cluster.regions[0].enqueue_responses([build_429(8000)]);
    assert_attempts(&cluster.run_prompt("two").await, &["east:quota", "west:succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn saturated_provisioned_deployment_spills_over_and_is_reused() {
    let quota =
        Quota { tpm: 30_000, rpm: None, limiter: Limiter::Provisioned { burst: Duration::from_secs(10) } };
    let provisioned_profile =
        Profile { rate_headers: RateHeaders::Off, ..Profile::default().with_quota(quota) };
    let regions = [("ptu", provisioned_profile, "PROVISIONED=true"), ("spill", Profile::default(), "")];
    let cluster = start_cluster(1, regions);
    let jobs = cluster.run_jobs_at_rate(10, 30).await;
    assert!(jobs.iter().any(|job| list_attempts(job) == ["ptu:provisioned_full", "spill:succeeded"]));
    // Each call uses about 100 tokens, so the quota admits 150 calls in 30 s.
    assert!(cluster.regions[0].get_stats().success_count > 120, "{:?}", cluster.regions[0].get_stats());
    assert!(cluster.get_elapsed_seconds() <= 32);
}

#[tokio::test(start_paused = true)]
async fn misconfigured_deployment_is_disabled_and_jobs_fail_when_all_are() {
    let cluster = start_regions(["east", "west"]);
    cluster.regions[0].set_condition(Condition::InvalidApiKey);
    assert_attempts(&cluster.run_prompt("one").await, &["east:misconfigured", "west:succeeded"]);
    assert_attempts(&cluster.run_prompt("two").await, &["west:succeeded"]);

    let single_region_cluster =
        start_one_region(1, Profile { deployments: Some(vec![]), ..Profile::default() }, "");
    let job = single_region_cluster.run_prompt("three").await;
    assert_eq!(job["error"]["code"], "deployment_misconfigured");
    assert!(single_region_cluster.get_elapsed_seconds() < 5);
}

#[tokio::test(start_paused = true)]
async fn previously_valid_key_has_a_15_minute_rotation_grace_period() {
    let cluster = start_regions(["east"]);
    cluster.run_concurrent_jobs(1).await;
    cluster.regions[0].set_condition(Condition::InvalidApiKey);
    let job = cluster.submit_prompt("rotated").await;
    sleep_seconds(10 * 60).await;
    assert_eq!(cluster.poll_job(&job).await["waiting"]["reason"], "misconfigured");
    cluster.regions[0].set_condition(Condition::Healthy);
    assert_eq!(cluster.wait_for_completion(&job).await["status"], "succeeded");

    cluster.regions[0].set_condition(Condition::InvalidApiKey);
    let failure_start_seconds = cluster.get_elapsed_seconds();
    assert_eq!(cluster.run_prompt("rejected").await["error"]["code"], "deployment_misconfigured");
    cluster.assert_elapsed_seconds(failure_start_seconds + 15 * 60..failure_start_seconds + 20 * 60);
}

#[tokio::test(start_paused = true)]
async fn unknown_model_fails_only_its_job() {
    let cluster = start_one_region(
        1,
        Profile { deployments: Some(vec!["gpt".into()]), ..Profile::default() },
        "DEPLOYMENT=",
    );
    for _ in 0..4 {
        let job =
            cluster.run_job(&json!({"model": "gtp", "messages": [{"role": "user", "content": "hi"}]})).await;
        assert_eq!(job["error"]["code"], "model_not_found");
    }
    cluster.run_concurrent_jobs(1).await;
    assert_eq!(cluster.get_call_counts(), [5]);
}

#[tokio::test(start_paused = true)]
async fn breaker_count_is_bounded_when_upstream_accepts_any_model_name() {
    let cluster = start_one_region(1, Profile::instant(), "DEPLOYMENT=");
    for batch in 0..7 {
        let run_with_unique_model = async |index| {
            let (model, messages) =
                (format!("model-{batch}-{index}"), json!([{"role": "user", "content": "q"}]));
            cluster.run_job(&json!({"model": model, "messages": messages, "max_tokens": 400})).await
        };
        let jobs = join_all((0..200).map(run_with_unique_model)).await;
        assert!(jobs.iter().all(|job| job["status"] == "succeeded"));
        sleep_seconds(11 * 60).await;
    }
    cluster.run_concurrent_jobs(1).await;
    let (shared_state, _) =
        outlast::storage::listing::read_shared_state(&cluster.storage.store).await.unwrap();
    assert!((500..=1001).contains(&shared_state.breakers.len()), "{}", shared_state.breakers.len());
}

#[tokio::test(start_paused = true)]
async fn each_failure_cause_has_a_distinct_wait_reason_and_outcome() {
    let build_quota = |tpm| Some(Quota::sliding(tpm, 600, Duration::from_secs(60)));
    let cases = [
        (Condition::NoCapacity, None, "", "capacity"),
        (Condition::DOWN, None, "", "outage"),
        (Condition::Healthy, build_quota(1000), "", "quota"),
        (Condition::Healthy, build_quota(1000), "TPM=900000", "ceiling_lowered"),
    ];
    for (condition, quota, deployment_settings, expected_reason) in cases {
        let cluster = start_one_region(1, Profile { quota, ..Profile::default() }, deployment_settings);
        cluster.regions[0].set_condition(condition);
        let jobs = cluster.submit_jobs(6, &[]).await;
        sleep_seconds(20).await;
        let jobs = join_all(jobs.iter().map(|job| cluster.poll_job(job))).await;
        let wait_reasons: Vec<_> = jobs.iter().filter_map(|job| job["waiting"]["reason"].as_str()).collect();
        assert!(
            wait_reasons.len() >= 3 && wait_reasons.iter().all(|reason| *reason == expected_reason),
            "{expected_reason}: {wait_reasons:?}"
        );
        assert!(
            jobs.iter().flat_map(list_attempts).any(|attempt| attempt == format!("east:{expected_reason}")),
            "{expected_reason}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn traffic_fails_over_from_a_slow_region_and_fails_back() {
    let cluster = start_regions(["east", "west"]);
    cluster.run_jobs_at_rate(2, 10).await;
    cluster.regions[0].set_condition(Condition::Slow(10.0));
    let jobs = cluster.run_jobs_at_rate(2, 60).await;
    assert!(jobs.iter().any(|job| list_attempts(job) == ["east:slow_region", "west:succeeded"]));
    assert!(cluster.get_call_counts()[0] < 20 + 20, "{:?}", cluster.get_call_counts());

    cluster.regions[0].set_condition(Condition::Healthy);
    let jobs = cluster.run_jobs_at_rate(2, 30).await;
    assert!(jobs[40..].iter().all(|job| list_attempts(job) == ["east:succeeded"]));
}

#[tokio::test(start_paused = true)]
async fn single_high_latency_call_is_not_aborted() {
    let cluster = start_regions(["east", "west"]);
    cluster.run_jobs_at_rate(2, 10).await;
    let (job, _) = tokio::join!(cluster.run_prompt("[[think:200]]"), cluster.run_jobs_at_rate(1, 30));
    assert_eq!(list_attempts(&job)[0], "east:succeeded");
    assert!(cluster.get_call_counts()[1] <= 1, "{:?}", cluster.get_call_counts());
}
