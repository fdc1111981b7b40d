//! Attribution of rejections to the request or to the deployment.

use crate::cluster::*;
use crate::support::prelude::*;

fn build_tenant_error() -> Option<MockResponse> {
    let code = "Tenant provided in token does not match resource token";
    Some(MockResponse::from_error(400, code, "Token tenant 1f2e does not match"))
}

#[tokio::test(start_paused = true)]
async fn deployment_that_rejects_every_call_with_400_is_misconfigured() {
    let cluster = start_regions(["east", "west"]);
    cluster.regions[0].set_hook(|_| build_tenant_error());
    let job = cluster.run_prompt("first").await;
    assert_attempts(&job, &["east:adjusted", "east:misconfigured", "west:succeeded"]);
    assert!(cluster.run_jobs_at_rate(1, 60).await.iter().all(|job| list_attempts(job) == ["west:succeeded"]));
    let health = cluster.get("/api/ops/health").await.parse_json();
    assert_eq!([&health["status"], &health["deployments"][0]["verdict"]], ["degraded", "misconfigured"]);

    cluster.regions[0].set_hook(|_| None);
    assert_attempts(cluster.run_jobs_at_rate(1, 40).await.last().unwrap(), &["east:succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn jobs_fail_as_misconfigured_if_the_only_deployment_rejects_every_call() {
    let cluster = start_regions(["east"]);
    cluster.regions[0].set_hook(|_| build_tenant_error());
    for prompt in ["first", "second"] {
        assert_eq!(cluster.run_prompt(prompt).await["error"]["code"], "deployment_misconfigured");
    }
    assert!(cluster.get_elapsed_seconds() < 5);
}

#[tokio::test(start_paused = true)]
async fn forbidden_prompt_fails_with_reason_within_two_calls() {
    let cluster = start_regions(["east", "west"]);
    reject_prompt(&cluster.regions[0], "bad", MockResponse::from_error(403, "Safety", "Blocked by policy"));
    let job = cluster.run_prompt("bad").await;
    assert_eq!(job["error"]["code"], "request_rejected");
    assert_eq!(job["error"]["detail"]["error"]["message"], "Blocked by policy");
    assert_eq!(cluster.get_call_counts(), [2, 0]);
    assert_attempts(&cluster.run_prompt("good").await, &["east:succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn gateway_that_rejects_probe_still_serves_valid_requests() {
    let cluster = start_regions(["east"]);
    let has_user = |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap().get("user").is_some();
    cluster.regions[0].set_hook(move |call| {
        (!has_user(&call.body)).then(|| MockResponse::from_error(400, "Bad", "A field is missing"))
    });
    assert_eq!(cluster.run_prompt("invalid").await["status"], "failed");
    let messages = json!([{"role": "user", "content": "valid"}]);
    let valid_request = json!({"model": "gpt", "messages": messages, "max_tokens": 400, "user": "alice"});
    assert_attempts(&cluster.run_job(&valid_request).await, &["east:succeeded"]);
    assert_eq!(cluster.run_prompt("invalid").await["error"]["code"], "request_rejected");
    assert_attempts(&cluster.run_job(&valid_request).await, &["east:succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn rate_limit_wrapped_in_400_is_retried_after_the_stated_delay() {
    let cluster = start_regions(["east"]);
    let message = "An error occurred when calling Azure OpenAI: Server responded with status 429. Try again in 7 seconds.";
    enqueue_error(&cluster.regions[0], 400, "400", message);
    assert_attempts(&cluster.run_prompt("q").await, &["east:quota", "east:succeeded"]);
    assert_eq!(cluster.get_elapsed_seconds(), 8);
}

#[tokio::test(start_paused = true)]
async fn filtered_completion_in_400_is_content_filter_error() {
    let cluster = start_regions(["east"]);
    let body = json!({"choices": [{"finish_reason": "content_filter"}]});
    cluster.regions[0].enqueue_responses([MockResponse::from_json(400, &body)]);
    assert_eq!(cluster.run_prompt("q").await["error"]["code"].as_str(), Some("content_filter"));
    assert_eq!(cluster.get_call_counts(), vec![1]);
}

#[tokio::test(start_paused = true)]
async fn streaming_rejected_without_reason_is_learned_for_deployment() {
    for status in [400, 422] {
        let cluster = start_regions(["east"]);
        cluster.regions[0].set_hook(move |call| call.stream.then(|| MockResponse::from_status(status)));
        assert_attempts(&cluster.run_prompt("first").await, &["east:adjusted", "east:succeeded"]);
        sleep_seconds(2).await;
        assert_attempts(&cluster.run_prompt("second").await, &["east:succeeded"]);
    }
}

#[tokio::test(start_paused = true)]
async fn streaming_rejected_for_one_request_stays_on_for_others() {
    let cluster = start_regions(["east"]);
    cluster.regions[0]
        .set_hook(|call| (call.stream && call.prompt == "special").then(|| MockResponse::from_status(400)));
    assert_attempts(&cluster.run_prompt("special").await, &["east:adjusted", "east:succeeded"]);
    sleep_seconds(2).await;
    cluster.run_concurrent_jobs(1).await;
    assert!(cluster.regions[0].get_call_log().pop().unwrap().request.stream);
}

#[tokio::test(start_paused = true)]
async fn call_that_started_before_the_rejections_does_not_clear_them() {
    let cluster = start_regions(["east", "west"]);
    let long_job = cluster.run_prompt("[[think:5]]");
    let later_jobs = async {
        sleep_seconds(1).await;
        cluster.regions[0]
            .set_hook(|_| Some(MockResponse::from_error(403, "403", "Access denied by firewall rules")));
        cluster.run_jobs_at_rate(1, 20).await
    };
    let (long_job, later_jobs) = tokio::join!(long_job, later_jobs);
    assert_attempts(&long_job, &["east:succeeded"]);
    assert!(later_jobs.iter().all(|job| list_attempts(job).last().unwrap() == "west:succeeded"));
}

#[tokio::test(start_paused = true)]
async fn missing_file_in_the_first_request_does_not_disable_the_deployment() {
    let cluster = start_regions(["east"]);
    reject_prompt(&cluster.regions[0], "bad", MockResponse::from_error(404, "404", "No such File object"));
    assert_eq!(cluster.run_prompt("bad").await["error"]["code"], "request_rejected");
    assert_attempts(&cluster.run_prompt("good").await, &["east:succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn downstream_failures_delay_no_other_job_and_report_the_upstream_message() {
    let cluster = start_regions(["east"]);
    let message = "Failed to download the image: HTTP 429";
    reject_prompt(&cluster.regions[0], "bad", MockResponse::from_error(400, "invalid_image_url", message));
    let failing_jobs = join_all((0..6).map(|_| cluster.run_prompt("bad")));
    let (failing_jobs, other_jobs) = tokio::join!(failing_jobs, cluster.run_jobs_at_rate(2, 10));
    for job in failing_jobs {
        assert_eq!(job["error"]["code"], "request_rejected");
        assert_eq!(job["error"]["detail"]["error"]["message"], message);
        assert_eq!(list_attempts(&job).len(), 5);
    }
    for job in other_jobs {
        assert_eq!([&job["timing"]["quota_wait_ms"], &job["timing"]["backoff_ms"]], [0, 0]);
    }
}

fn build_stream(events: &[&str]) -> MockResponse {
    events.iter().fold(MockResponse::new_stream(), |stream, event| stream.with_event(Duration::ZERO, event))
}

const TEXT_CHUNK: &str = r#"{"choices":[{"index":0,"delta":{"content":"text"}}]}"#;
const FINAL_CHUNK: &str = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;

#[tokio::test(start_paused = true)]
async fn deployment_whose_streams_are_unusable_is_called_unstreamed() {
    let response_builders: [fn() -> MockResponse; 5] = [
        || build_stream(&[TEXT_CHUNK, "[DONE]"]),
        || build_stream(&[TEXT_CHUNK]),
        || build_stream(&["keep-alive", TEXT_CHUNK, FINAL_CHUNK, "[DONE]"]),
        || build_stream(&[TEXT_CHUNK, FINAL_CHUNK, "[DONE]"]),
        || MockResponse::from_error(501, "501", "stream is not supported"),
    ];
    for (index, build_response) in response_builders.into_iter().enumerate() {
        let cluster = start_regions(["east"]);
        cluster.regions[0].set_hook(move |call| call.stream.then(build_response));
        assert_eq!(cluster.run_prompt("first").await["status"], "succeeded", "{index}");
        let job = cluster.run_prompt("second").await;
        assert_eq!(list_attempts(&job), ["east:succeeded"], "{index}");
        assert_eq!(job["result"]["usage"]["completion_tokens"], 100, "{index}");
    }
}
