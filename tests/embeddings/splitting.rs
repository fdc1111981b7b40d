//! Requests that exceed a deployment's whole quota.

use std::time::Duration;

use outlast::storage::keys;
use outlast::upstream::simulator::{Condition, MockResponse, Profile, Quota, RateHeaders};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::support::jobs::list_outcomes;
use crate::{
    ADMIN_KEY, CLIENT_KEY, assert_vectors, build_inputs, build_request, configure_app, post_request, run_job,
    submit_job,
};

const TPM: u64 = 6000;

fn build_profile() -> Profile {
    Profile::default().with_quota(Quota::bucket(TPM, None))
}

#[tokio::test(start_paused = true)]
async fn request_over_the_quota_is_split_and_each_input_is_billed_once() {
    let window_quota = Quota::sliding(TPM, 360, Duration::from_secs(10));
    // The TPM limit is configured, reported in headers, unknown, or enforced over a shorter window.
    for (profile, is_configured, input_count, max_seconds) in [
        (build_profile(), true, 1000, 150),
        (build_profile(), false, 1000, 150),
        (Profile { rate_headers: RateHeaders::Off, ..build_profile() }, false, 1000, 200),
        (Profile::default().with_quota(window_quota), true, 200, 80),
    ] {
        let builder = configure_app([("east", profile.clone())]);
        let instance = if is_configured {
            builder.with_setting("OUTLAST__DEPLOYMENTS__EAST__TPM", TPM)
        } else {
            builder
        }
        .start();
        let (inputs, start_time) = (build_inputs(input_count, 20), Instant::now());
        let job = run_job(&instance, &build_request(inputs.clone())).await;
        assert!(start_time.elapsed().as_secs() <= max_seconds, "{:?}: {profile:?}", start_time.elapsed());
        assert_vectors(&job["result"], &inputs);
        let token_count = input_count as u64 * 20;
        assert_eq!(
            job["result"]["usage"],
            json!({"prompt_tokens": token_count, "total_tokens": token_count})
        );
        // Each probe is charged 1 token, and each input 20 tokens.
        assert!(
            (token_count..token_count + 20).contains(&instance.get_region("east").get_stats().tokens_charged)
        );
        assert_eq!(job["discarded_usage"]["prompt_tokens"], 0);
        let report =
            instance.send_request("GET", "/api/ops/report", &[("api-key", ADMIN_KEY)], ()).await.parse_json();
        assert_eq!(report["tokens"]["prompt"], token_count, "{report}");
        sleep(Duration::from_secs(1)).await;
        assert_eq!(instance.cluster.list_keys(keys::JOBS_PREFIX).await.len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn request_within_the_quota_is_one_call() {
    let instance = configure_app([("east", build_profile())])
        .with_setting("OUTLAST__DEPLOYMENTS__EAST__TPM", TPM)
        .start();
    assert_eq!(
        list_outcomes(&run_job(&instance, &build_request(build_inputs(300, 20))).await),
        ["succeeded"]
    );
}

#[tokio::test(start_paused = true)]
async fn split_sdk_request_succeeds_past_the_start_timeout_without_blocking_queries() {
    let instance = configure_app([("east", build_profile())]).start();
    let inputs = build_inputs(1500, 20);
    let index_documents = async {
        let mut response =
            post_request(&instance, "openai/v1/embeddings", &build_request(inputs.clone())).await;
        while let Some(url) = response.get_header("location") {
            response = instance.send_request("GET", url, &[("api-key", CLIENT_KEY)], ()).await;
        }
        response.expect_status(200)
    };
    let send_queries = async {
        let mut max_latency = Duration::ZERO;
        for _ in 0..30 {
            sleep(Duration::from_secs(7)).await;
            let start_time = Instant::now();
            post_request(&instance, "openai/v1/embeddings", &build_request("query")).await.expect_status(200);
            max_latency = start_time.elapsed().max(max_latency);
        }
        max_latency
    };
    let (response, max_query_latency) = tokio::join!(index_documents, send_queries);
    assert_vectors(&response, &inputs);
    assert!(max_query_latency < Duration::from_secs(12), "{max_query_latency:?}");
}

#[tokio::test(start_paused = true)]
async fn completed_segments_are_not_resent_after_crashes_or_a_regional_outage() {
    let cluster = configure_app([("east", build_profile()), ("west", build_profile())]).build_cluster();
    let inputs = build_inputs(2048, 20);
    let job = submit_job(&cluster.start_instance(), &build_request(inputs.clone())).await;
    for uptime_seconds in [1, 33, 47, 29] {
        let instance = cluster.start_instance().with_triggers();
        instance.poll_job(&job).await;
        sleep(Duration::from_secs(uptime_seconds)).await;
        instance.kill();
    }
    cluster.get_region("east").set_condition(Condition::DOWN);
    let job = cluster.start_instance().with_triggers().wait_for_completion(&job).await;
    assert_vectors(&job["result"], &inputs);
    let [east_tokens, west_tokens] =
        ["east", "west"].map(|name| cluster.get_region(name).get_stats().tokens_charged);
    // Each crash repeats at most one segment.
    assert!(
        east_tokens > 0 && west_tokens > 0 && east_tokens + west_tokens <= 2048 * 20 + 4 * TPM / 6,
        "{east_tokens}, {west_tokens}"
    );
}

#[tokio::test(start_paused = true)]
async fn segments_of_different_models_are_never_merged() {
    let other_profile = Profile { model: "text-embedding-ada-002".into(), ..build_profile() };
    let instance = configure_app([("east", build_profile()), ("west", other_profile)]).start();
    let inputs = build_inputs(1000, 20);
    let job = run_job(&instance, &build_request(inputs.clone())).await;
    assert_vectors(&job["result"], &inputs);
    assert_eq!(list_outcomes(&job).iter().filter(|outcome| **outcome == "misconfigured").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn single_input_over_the_quota_fails_before_any_call_is_billed() {
    let instance =
        configure_app([("east", Profile::default().with_quota(Quota::bucket(1000, None)))]).start();
    let inputs = [build_inputs(1, 2000), build_inputs(50, 10)].concat();
    assert_eq!(run_job(&instance, &build_request(inputs)).await["error"]["code"], "request_exceeds_quota");
    assert_eq!(instance.get_region("east").get_stats().tokens_charged, 0);
}

#[tokio::test(start_paused = true)]
async fn cancellation_stops_the_calls_and_deletes_the_segments() {
    let instance = configure_app([("east", build_profile())]).start();
    let job = submit_job(&instance, &build_request(build_inputs(1000, 20))).await;
    sleep(Duration::from_secs(25)).await;
    assert!(instance.cluster.list_keys(keys::JOBS_PREFIX).await.len() > 3);
    let job = instance.cancel_job(&job).await.expect_status(200);
    assert_eq!(
        job["discarded_usage"]["prompt_tokens"],
        instance.get_region("east").get_stats().tokens_charged
    );
    let call_count = instance.get_region("east").get_stats().call_count;
    sleep(Duration::from_mins(5)).await;
    assert_eq!(instance.get_region("east").get_stats().call_count, call_count);
    assert_eq!(instance.cluster.list_keys(keys::JOBS_PREFIX).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn segment_with_missing_vectors_is_not_merged() {
    let instance = configure_app([("east", build_profile())])
        .with_setting("OUTLAST__DEPLOYMENTS__EAST__TPM", TPM)
        .start();
    instance
        .get_region("east")
        .enqueue_responses([MockResponse::from_json(200, &json!({"data": [{"embedding": [1]}]}))]);
    let job = run_job(&instance, &build_request(build_inputs(1000, 20))).await;
    assert_eq!(job["error"]["message"], "deployment east returned 1 results for 50 inputs");
}

#[tokio::test(start_paused = true)]
async fn segment_size_recovers_after_a_period_of_throttling() {
    let instance = configure_app([("east", build_profile())]).start();
    let rejection = MockResponse::from_error(429, "429", "token rate limit").with_header("retry-after", 5);
    instance.get_region("east").enqueue_responses(vec![rejection; 36]);
    let inputs = build_inputs(1000, 20);
    let job = run_job(&instance, &build_request(inputs.clone())).await;
    assert_vectors(&job["result"], &inputs);
    let call_log = instance.get_region("east").get_call_log();
    assert!(call_log.len() < 100, "{} calls", call_log.len());
    assert!(
        call_log[..36]
            .array_windows()
            .all(|[first, second]| (second.arrival_offset - first.arrival_offset).as_secs() >= 5)
    );
}
