use outlast::config::Settings;
use outlast::policy::{ProbeResult, RouteCatalog, Scheduler};
use outlast::protocol::{ApiKind, CallError, ErrorKind};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::cluster::*;
use crate::support::prelude::*;

#[tokio::test(start_paused = true)]
async fn field_report_4_retry_after_confirmed_by_second_job_applies_to_all_instances() {
    let cluster = start_one_region(3, Profile::default(), "");
    cluster.regions[0].enqueue_responses([build_throttle_response(45), build_throttle_response(45)]);
    let first_job = cluster.submit_prompt("first").await;
    sleep_seconds(1).await;
    cluster.submit_prompt("second").await;
    sleep_seconds(2).await;
    cluster.run_jobs_at_rate(1, 20).await;
    assert_attempts(&cluster.wait_for_completion(&first_job).await, &["east:quota", "east:succeeded"]);
    let next_call_time = cluster.regions[0].get_call_log()[2].arrival_offset;
    assert_in_range(next_call_time, Duration::from_secs(46)..Duration::from_secs(48));
}

#[tokio::test(start_paused = true)]
async fn field_report_5_filtered_prompts_start_no_cooldown() {
    let cluster = start_regions(["east"]);
    for _ in 0..6 {
        let job = cluster.run_prompt("[[filter]]").await;
        assert_eq!((job["error"]["code"].as_str(), list_attempts(&job).len()), (Some("content_filter"), 1));
        assert!(job["error"]["detail"].is_object());
    }
    assert_eq!(cluster.run_concurrent_jobs(1).await[0]["timing"]["backoff_ms"], 0);
    assert_eq!(cluster.get_call_counts(), [7]);
}

#[tokio::test(start_paused = true)]
async fn field_report_8_shortest_retry_after_is_used_and_returned_to_clients() {
    let cluster = start_regions(["a", "b"]);
    cluster.regions[0].enqueue_responses([build_throttle_response(60)]);
    cluster.regions[1].enqueue_responses([build_throttle_response(5)]);
    let job = cluster.submit_prompt("hello").await;
    sleep_seconds(2).await;
    let retry_after: u64 =
        cluster.get(get_status_url(&job)).await.get_header("retry-after").unwrap().parse().unwrap();
    assert!((3..=4).contains(&retry_after), "{retry_after}");
    assert_attempts(&cluster.wait_for_completion(&job).await, &["a:quota", "b:quota", "b:succeeded"]);
    assert!((6..=7).contains(&cluster.get_elapsed_seconds()));
}

#[tokio::test(start_paused = true)]
async fn field_report_9_open_breaker_defers_jobs_and_one_probe_closes_it() {
    let cluster = start_regions(["east"]);
    cluster.regions[0].set_condition(Condition::DOWN);
    let end_outage = async {
        sleep_seconds(60).await;
        cluster.regions[0].set_condition(Condition::Healthy);
    };
    tokio::join!(cluster.run_jobs_at_rate(1, 50), end_outage);
    let stats = cluster.regions[0].get_stats();
    assert!(stats.failure_count < 25 && stats.success_count == 51, "{stats:?}");
    assert!(cluster.get_elapsed_seconds() < 80);
}

#[tokio::test(start_paused = true)]
async fn breaker_honors_retry_after() {
    let cluster = start_regions(["east"]);
    cluster.regions[0].set_condition(Condition::Down { retry_after: Some(30) });
    let end_outage = async {
        sleep_seconds(100).await;
        cluster.regions[0].set_condition(Condition::Healthy);
    };
    tokio::join!(cluster.run_jobs_at_rate(1, 20), end_outage);
    let failed_calls = cluster.regions[0].get_call_log().into_iter().filter(|call| call.status == Some(503));
    let failure_times: Vec<_> = failed_calls.map(|call| call.arrival_offset).collect();
    // `retry-after` applies per job until three jobs fail and open the breaker. Later calls are probes.
    assert_eq!(failure_times.len(), 6, "{failure_times:?}");
    for &[earlier, later] in failure_times[2..].array_windows() {
        assert_in_range(later - earlier, Duration::from_secs(30)..);
    }
}

#[tokio::test(start_paused = true)]
async fn always_failing_prompt_fails_after_five_calls_and_opens_no_breaker() {
    for has_other_traffic in [false, true] {
        let cluster = start_regions(["east"]);
        let other_jobs = cluster.run_jobs_at_rate(2, if has_other_traffic { 30 } else { 0 });
        let (failed_job, other_jobs) = tokio::join!(cluster.run_prompt("[[fail]]"), other_jobs);
        assert_eq!(failed_job["error"]["code"], "attempts_exhausted");
        assert_attempts(&failed_job, &["east:outage"; 5]);
        assert!(other_jobs.iter().all(|job| job["timing"]["backoff_ms"] == 0));
    }
}

#[tokio::test(start_paused = true)]
async fn single_job_succeeds_after_a_long_total_or_partial_outage() {
    for (condition, max_calls) in [(Condition::DOWN, 150), (Condition::Flaky(0.9), 200)] {
        let cluster = start_regions(["east"]);
        cluster.regions[0].set_condition(condition);
        let job = cluster.submit_prompt("alone").await;
        sleep_seconds(3600).await;
        cluster.regions[0].set_condition(Condition::Healthy);
        assert_eq!(cluster.wait_for_completion(&job).await["status"], "succeeded");
        cluster.assert_elapsed_seconds(..3600 + 150);
        assert!(cluster.get_call_counts()[0] < max_calls, "{:?}", cluster.get_call_counts());
    }
}

#[tokio::test(start_paused = true)]
async fn new_instance_loads_breakers_from_shared_state() {
    let mut cluster = start_regions(["east", "west"]);
    cluster.regions[0].set_condition(Condition::DOWN);
    cluster.run_jobs_at_rate(2, 10).await;
    sleep_seconds(2).await;
    cluster.restart(2);
    assert!(cluster.run_concurrent_jobs(10).await.iter().all(|job| list_attempts(job) == ["west:succeeded"]));
}

#[tokio::test(start_paused = true)]
async fn jobs_run_when_shared_state_is_unavailable() {
    let cluster =
        start_cluster(2, [("east", Profile::default(), "TPM=600000"), ("west", Profile::default(), "")]);
    cluster.storage.is_shared_state_down.store(true, std::sync::atomic::Ordering::Relaxed);
    cluster.regions[0].set_condition(Condition::DOWN);
    cluster.run_jobs_at_rate(5, 20).await;
    cluster.assert_elapsed_seconds(..=22);
    assert!(cluster.get_call_counts()[0] < 35, "{:?}", cluster.get_call_counts());
}

#[test]
fn probe_with_a_rejected_entra_token_keeps_the_breaker_open() {
    let region = Region::new("east", Profile::default(), 1);
    let settings = Settings::from_vars(region.build_settings(region.get_endpoint(), "gpt", 1), None);
    let route =
        RouteCatalog::new(&settings.deployments).list_routes("gpt", ApiKind::ChatCompletions).remove(0);
    let (mut scheduler, mut rng) = (Scheduler::new("instance".into(), false), StdRng::seed_from_u64(1));
    for error_kind in [ErrorKind::Unavailable, ErrorKind::StaleToken] {
        let error = CallError::new(error_kind, "");
        assert_eq!(scheduler.on_probe(&route, Err(&error), TEST_EPOCH, &mut rng), ProbeResult::Failed);
    }
}
