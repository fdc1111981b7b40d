//! Errors inside a stream, requests with side effects, and deployments that serve only this API.

use outlast::cli::diagnose::probe_deployments;
use outlast::config::Identity;
use outlast::upstream::UpstreamClient;
use outlast::upstream::simulator::StreamFailure;
use strum::VariantArray;

use super::*;

#[tokio::test(start_paused = true)]
async fn error_before_any_output_fails_over_unseen() {
    for &failure in
        StreamFailure::VARIANTS.iter().filter(|&&failure| failure != StreamFailure::MissingTerminalEvent)
    {
        let instance = start_app();
        instance.get_east_region().enqueue_responses([MockResponse::from_stream_failure(failure)]);
        let events = create_stream(&instance, json!({"input": "hello"})).await;
        assert_eq!(
            events.iter().filter(|event| event["type"] == "response.created").count(),
            1,
            "{failure:?}"
        );
        assert_eq!(concat_deltas(&events), instance.get_region("west").generate_text("hello"), "{failure:?}");
        assert_eq!(events.last().unwrap()["type"], "response.completed");
    }
}

/// Runs more jobs than the quota admits at once, and returns the number of throttled calls.
async fn count_throttled_calls(throttles_in_stream: bool) -> u64 {
    let responses = ResponsesProfile { throttles_in_stream, ..Default::default() };
    let profile = Profile { rate_headers: RateHeaders::Off, ..build_profile(responses) }
        .with_quota(Quota::bucket(6000, None));
    let instance = TestAppBuilder::default().with_profile(profile).start();
    let run_job = async |index| {
        let body = json!({"input": format!("job {index}"), "max_output_tokens": 1000}).to_string();
        let job =
            instance.send_request("POST", "/api/chat?api=responses", &[], body).await.expect_status(202);
        instance.wait_for_completion(&job).await
    };
    for job in join_all((0..20).map(run_job)).await {
        assert_eq!(
            (&job["status"], &job["discarded_usage"]["prompt_tokens"]),
            (&json!("succeeded"), &json!(0))
        );
        assert!(list_outcomes(&job).iter().all(|outcome| ["quota", "succeeded"].contains(outcome)), "{job}");
    }
    instance.get_stats().throttled_count
}

#[tokio::test(start_paused = true)]
async fn in_stream_429_slows_calls_as_an_http_429_does_and_is_not_billed() {
    let http_count = count_throttled_calls(false).await;
    assert_in_range(count_throttled_calls(true).await, 1..=http_count * 5 / 4);
}

#[tokio::test(start_paused = true)]
async fn stream_that_fails_after_output_ends_with_both_error_events() {
    let instance = start_app();
    instance.get_east_region().set_condition(Condition::Truncating(1.0));
    let events = create_stream(&instance, json!({"input": "[[tokens:1000]]"})).await;
    let [.., error, failure] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&error["type"], &failure["type"]), (&json!("error"), &json!("response.failed")));
    assert_eq!(
        (&error["code"], &error["error"]["code"]),
        (&json!("stream_interrupted"), &json!("stream_interrupted"))
    );
    let response = wait_for_response(&instance, &failure["response"]).await;
    assert_in_range(concat_deltas(&events).len(), 1..get_output_text(&response).len());

    // The repeated call has other events, so a resumed stream must not splice them into the first call's.
    let path = format!("/{}?stream=true&starting_after=10", get_string_field(&response, "id"));
    let resumed_events = read_events(start_request(&instance, "GET", &path, &Value::Null).await).await;
    assert_eq!(resumed_events[0]["type"], "error");
}

fn build_mcp_request(input: &str) -> Value {
    json!({"input": input, "tools": [{"type": "mcp", "server_label": "orders", "server_url": "https://orders.example"}]})
}

#[tokio::test(start_paused = true)]
async fn request_with_side_effects_is_not_repeated_once_it_may_have_run() {
    for (condition, input) in [
        (Condition::Truncating(1.0), "[[hosted:5]]"),
        (Condition::Healthy, "[[fail]]"),
        (Condition::Hung, "hello"),
    ] {
        let instance = start_app();
        instance.get_east_region().set_condition(condition);
        let (status, error) = send_request(&instance, "POST", "", &build_mcp_request(input)).await;
        assert_eq!(
            (status, &error["error"]["code"]),
            (502, &json!("side_effects_uncertain")),
            "{condition:?}"
        );
        assert_eq!(
            instance
                .get_east_region()
                .get_call_log()
                .iter()
                .filter(|call| call.request.prompt == input)
                .count(),
            1
        );
        assert_eq!(instance.get_region("west").get_stats().call_count, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn request_with_side_effects_fails_over_after_a_rejection() {
    for condition in [Condition::DOWN, Condition::NoCapacity, Condition::InvalidApiKey] {
        let instance = start_app();
        instance.get_east_region().set_condition(condition);
        create_response(&instance, build_mcp_request("[[hosted:5]]")).await;
        assert_eq!(instance.get_region("west").get_stats().hosted_tool_count, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn request_with_side_effects_is_not_repeated_after_a_crash() {
    let (frontend, worker) = build_app(ResponsesProfile::default()).start_frontend_and_worker();
    let kill_worker = async {
        sleep_seconds(10).await;
        worker.kill();
        frontend.cluster.start_worker()
    };
    let body = build_mcp_request("[[hosted:60]]");
    let ((_, error), _worker) = tokio::join!(send_request(&frontend, "POST", "", &body), kill_worker);
    assert_eq!((&error["error"]["code"], frontend.get_call_count()), (&json!("side_effects_uncertain"), 1));
}

#[tokio::test(start_paused = true)]
async fn responses_only_deployment_is_probed_and_reported_by_its_api() {
    const ADMIN_KEY: &str = "admin-key-of-the-operator";
    let builder = TestAppBuilder::default().with_client_key().with_setting("OUTLAST__ADMIN_KEY", ADMIN_KEY);
    let instance = builder.with_east_setting("DEPLOYMENT", "gpt-5-pro").start();
    let get_status = async || {
        let health =
            instance.send_request("GET", "/api/ops/health", &[("api-key", ADMIN_KEY)], ()).await.parse_json();
        health["deployments"][0]["state"].clone()
    };
    instance.get_east_region().set_condition(Condition::DOWN);
    let responses =
        join_all((0..8).map(|index| {
            create_response(&instance, json!({"input": index.to_string(), "background": true}))
        }))
        .await;
    sleep_seconds(120).await;
    assert_eq!(get_status().await, "breaker_open");
    instance.get_east_region().set_condition(Condition::Healthy);
    for response in &responses {
        assert_eq!(wait_for_response(&instance, response).await["status"], "completed");
    }
    sleep_seconds(600).await;
    create_response(&instance, json!({"input": "hello"})).await;
    assert_eq!(get_status().await, "available");
    assert!(instance.get_east_region().get_call_log().iter().all(|call| call.request.responses.is_some()));
}

#[tokio::test(start_paused = true)]
async fn diagnose_probes_a_responses_only_deployment() {
    let cluster = TestAppBuilder::default().with_east_setting("DEPLOYMENT", "gpt-5-codex").build_cluster();
    let upstream = UpstreamClient::new(Arc::new(cluster.simulator.clone()), Identity::DeveloperTools);
    let probes =
        probe_deployments(&upstream, &cluster.settings.deployments, None, Duration::from_secs(20)).await;
    assert_eq!(probes[0].error_kind, None);
    assert!(probes[0].url.as_ref().unwrap().ends_with("/responses"), "{:?}", probes[0].url);
}
