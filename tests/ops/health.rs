//! Every health status of `ops/health`, read from an instance that ran no jobs.

use outlast::job::{JobSummary, Submission};
use outlast::storage::MAX_METADATA_BYTES;

use crate::support::prelude::*;

/// A request whose `max_tokens` reserves 4,096 tokens of quota.
fn build_high_limit_request(index: u32) -> Value {
    json!({"messages": build_chat_request(&format!("question {index}"))["messages"], "max_tokens": 4096})
}

async fn send_traffic(instance: &TestInstance, duration_seconds: u32) {
    for index in 0..duration_seconds {
        instance.submit_job(&build_high_limit_request(index)).await;
        sleep_seconds(1).await;
    }
}

async fn get_health(instance: &TestInstance) -> Value {
    instance.cluster.start_instance().get("/api/ops/health").await.expect_status(200)
}

/// Returns the `status` of the app and the `verdict` of its first deployment.
async fn get_statuses(instance: &TestInstance) -> [Value; 2] {
    let health = get_health(instance).await;
    [health["status"].clone(), health["deployments"][0]["verdict"].clone()]
}

#[tokio::test(start_paused = true)]
async fn each_failure_condition_is_reported_until_recovery() {
    for (condition, expected_status) in [
        (Condition::DOWN, "regional_outage"),
        (Condition::Flaky(0.5), "regional_outage"),
        (Condition::Slow(20.0), "slow"),
        (Condition::NoCapacity, "capacity"),
        (Condition::InvalidApiKey, "misconfigured"),
    ] {
        let instance = TestAppBuilder::default().with_two_regions().start();
        assert_eq!(get_statuses(&instance).await, ["ok", "unknown"]);
        send_traffic(&instance, 15).await;
        assert_eq!(get_statuses(&instance).await, ["ok", "healthy"]);
        instance.get_east_region().set_condition(condition);
        send_traffic(&instance, 30).await;
        assert_eq!(get_statuses(&instance).await, ["degraded", expected_status], "{condition:?}");
        instance.get_east_region().set_condition(Condition::Healthy);
        send_traffic(&instance, 70).await;
        assert_eq!(get_statuses(&instance).await, ["ok", "healthy"], "after {condition:?}");
        instance.kill();
    }
}

#[tokio::test(start_paused = true)]
async fn total_outage_reports_down_with_the_backlog_wait_reason() {
    let instance = TestAppBuilder::default().start();
    instance.get_east_region().set_condition(Condition::DOWN);
    send_traffic(&instance, 10).await;
    sleep_seconds(20).await;
    assert_eq!(get_statuses(&instance).await, ["down", "outage"]);
    let health = get_health(&instance).await;
    assert_eq!(health["deployments"][0]["state"], "breaker_open");
    assert_eq!(health["backlog"]["interactive"], 10);
    assert_eq!(health["waiting"], json!({"outage": 10}));
}

#[tokio::test(start_paused = true)]
async fn exhausted_quota_is_distinguished_from_a_lowered_limit() {
    for (configured_tpm, expected_status) in [(60_000, "quota"), (600_000, "ceiling_lowered")] {
        let instance = TestAppBuilder::default().with_east_setting("TPM", configured_tpm).start();
        instance.get_east_region().set_quota(Some(Quota::sliding(60_000, 1000, Duration::from_secs(60))));
        send_traffic(&instance, 45).await;
        assert_eq!(get_statuses(&instance).await, ["degraded", expected_status]);
        let quota = &get_health(&instance).await["deployments"][0]["quota"];
        assert_eq!(quota["reported_tpm"], 60_000);
        assert!((45_000..=66_000).contains(&quota["used_tpm"].as_u64().unwrap()), "{quota}");
        instance.kill();
    }
}

#[tokio::test(start_paused = true)]
async fn single_failing_prompt_is_not_an_outage() {
    let instance = TestAppBuilder::default().start();
    instance.run_prompt("fine").await;
    assert_eq!(instance.run_prompt("[[fail]]").await["status"], "failed");
    assert_eq!(get_statuses(&instance).await, ["ok", "healthy"]);
}

#[tokio::test(start_paused = true)]
async fn unnamed_deployment_lists_only_model_names_that_succeeded() {
    let profile = Profile { deployments: Some(vec!["real".into()]), ..Profile::default() };
    let builder = TestAppBuilder::default().with_profile(profile);
    let instance = builder.with_east_setting("DEPLOYMENT", "").start();
    for model in ["real", "typo"] {
        instance.run_job(&json!({"model": model, "messages": build_chat_request("hello")["messages"]})).await;
    }
    sleep_seconds(3).await;
    let health = get_health(&instance).await;
    assert!(
        matches!(&health["deployments"].as_array().unwrap()[..], [deployment] if deployment["deployment"] == "east/real")
    );
    assert_eq!(get_statuses(&instance).await, ["ok", "healthy"]);
}

#[tokio::test(start_paused = true)]
async fn invalid_setting_is_reported() {
    let health =
        get_health(&TestAppBuilder::default().with_setting("OUTLAST__MAX_ATTEMPTS", "many").start()).await;
    assert_eq!(health["status"], "down");
    assert!(health["problems"][0].as_str().unwrap().starts_with("OUTLAST__MAX_ATTEMPTS"));
}

#[tokio::test(start_paused = true)]
async fn unconsumed_queue_is_reported_as_stalled_after_a_grace_period() {
    for (class, status) in [("interactive", "down"), ("bulk", "degraded")] {
        let instance = TestAppBuilder::default().start_frontend();
        let job = instance.submit_prompt_with("hello", &[("outlast-class", class)]).await;
        for (minutes, status, stalled_queues) in [(2, "ok", json!([])), (2, status, json!([class]))] {
            sleep(Duration::from_mins(minutes)).await;
            let health = get_health(&instance).await;
            assert_eq!((&health["status"], &health["stalled"]), (&status.into(), &stalled_queues));
        }
        instance.clone().with_triggers().wait_for_completion(&job).await;
        assert_eq!(get_statuses(&instance).await, ["ok", "healthy"]);
        instance.kill();
    }
}

#[tokio::test(start_paused = true)]
async fn large_backlog_shows_active_jobs_and_is_not_reported_as_stalled() {
    let quota = Quota::sliding(60_000, 1000, Duration::from_secs(60));
    for (concurrency, quota) in [(1, None), (200, Some(quota))] {
        let profile = Profile::reasoning(Duration::from_secs(9), Duration::from_secs(11));
        let mut cluster = TestAppBuilder::default().with_profile(profile).build_cluster();
        cluster.settings.limits.max_concurrent_jobs = concurrency;
        cluster.get_region("east").set_quota(quota);
        let instance = cluster.start_worker();
        for index in 0..120 {
            instance.submit_job(&build_high_limit_request(index)).await;
            sleep(Duration::from_millis(100)).await;
        }
        let now = cluster.clock.now();
        let submission = Submission { deadline: Time::NEVER, ..Submission::default() };
        let queued_job = Job::new(JobId::new(now, [0; 10]), submission, None, now);
        let metadata = JobSummary::from_job(&queued_job).into_metadata(MAX_METADATA_BYTES);
        sleep(Duration::from_mins(4)).await;
        for index in 0..5001 {
            let key = keys::build_job_key(JobId::new(now + Duration::from_millis(index), [0; 10]));
            cluster.put_blob(&key, Bytes::new(), &metadata).await;
        }

        let overview = instance.get("/api/ops/overview").await.expect_status(200);
        let (health, activity) = (&overview["health"], &overview["activity"]);
        assert_eq!(health["stalled"], json!([]));
        let jobs = activity["jobs"].as_array().unwrap();
        assert!(jobs.iter().any(|job| job["status"] == "succeeded"), "{health}");
        let buckets = activity["buckets"].as_array().unwrap().iter();
        let success_count: u64 = buckets.map(|bucket| bucket["succeeded"].as_u64().unwrap()).sum();
        assert!(success_count > 10, "{health}");
        assert!(health["deployments"][0]["recent"]["answered"] == success_count, "{health}");
        instance.kill();
    }
}
