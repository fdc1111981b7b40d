//! The memory budget of record reads.

use axum::response::Response;
use http_body_util::BodyExt;

use crate::fixture::*;
use crate::support::prelude::*;

/// Eleven records of this size fit in the read budget.
const LARGE_RECORD_BYTES: usize = 4 << 20;

/// Each prompt is parsed as the response size in bytes.
fn start_instance(builder: TestAppBuilder) -> TestInstance {
    let respond =
        |prompt: &str| respond_with_delay(0, build_delta_event(&"x".repeat(prompt.parse().unwrap())));
    create_cluster(builder, respond).start_worker()
}

async fn start_get_request(instance: &TestInstance, url: &str) -> Response {
    instance.start_request(build_request("GET", url, &[], ())).await
}

async fn exhaust_read_budget(instance: &TestInstance, job: &Value) -> Vec<Response> {
    let mut responses = Vec::new();
    for _ in 0..11 {
        responses.push(start_get_request(instance, get_job_url(job, "result_url")).await);
    }
    assert!(responses.iter().all(|response| response.status() == 200));
    responses
}

#[tokio::test(start_paused = true)]
async fn large_record_holds_memory_until_its_response_is_sent() {
    let instance = start_instance(TestAppBuilder::default().with_client_key());
    let job = instance.run_prompt_with(LARGE_RECORD_BYTES, &[("api-key", CLIENT_KEY)]).await;
    let result_url = get_job_url(&job, "result_url");
    let mut responses = exhaust_read_budget(&instance, &job).await;
    let sdk_url = get_status_url(&job).replace("/status/", "/openai/v1/jobs/");
    for slow_reader_url in [result_url, get_status_url(&job), get_job_url(&job, "stream_url"), &sdk_url] {
        responses.pop();
        let mut body = start_get_request(&instance, slow_reader_url).await.into_body();
        // An HTTP server drops a complete body, but keeps the body's frame until the frame is written.
        let frame = body.frame().await;
        let body = slow_reader_url.contains("/stream").then_some(body);
        instance.get(result_url).await.expect_error(503, "overloaded");

        let delayed_release = async {
            sleep_seconds(3).await;
            drop((frame, body));
        };
        let (response, ()) = tokio::join!(start_get_request(&instance, result_url), delayed_release);
        assert_eq!(response.status(), 200, "{slow_reader_url}");
        responses.push(response);
    }
}

#[tokio::test(start_paused = true)]
async fn small_record_needs_one_read_and_does_not_wait_for_large_records() {
    let instance = start_instance(TestAppBuilder::default());
    let large_job = instance.run_prompt(LARGE_RECORD_BYTES).await;
    let _responses = exhaust_read_budget(&instance, &large_job).await;
    let small_reads = async {
        for size in [10, 500_000] {
            let started_at = Instant::now();
            let job = instance.run_prompt(size).await;
            let calls = instance.store.record_calls();
            assert_eq!(get_result_text(&instance.poll_job(&job).await).len(), size);
            assert_eq!(count_operations(&calls.lock(), StoreOperation::Get), 1);
            assert_eq!(started_at.elapsed().as_secs(), 0);
        }
    };
    let (response, ()) = tokio::join!(instance.get(get_job_url(&large_job, "result_url")), small_reads);
    response.expect_error(503, "overloaded");
}

#[tokio::test(start_paused = true)]
async fn webhook_and_delete_do_not_wait_for_slow_readers() {
    let instance = start_instance(TestAppBuilder::default().with_webhook());
    *instance.cluster.webhook_receiver.rejection_status.lock() = Some(500);
    let job = instance.run_prompt(LARGE_RECORD_BYTES).await;
    let _responses = exhaust_read_budget(&instance, &job).await;
    *instance.cluster.webhook_receiver.rejection_status.lock() = None;
    sleep_seconds(120).await;
    assert_eq!(instance.cluster.webhook_receiver.events.lock().len(), 1);
    assert_eq!(instance.delete_job(&job).await.status, 204);
}

#[tokio::test(start_paused = true)]
async fn sdk_is_redirected_while_its_response_exceeds_read_budget() {
    let instance = start_instance(TestAppBuilder::default().with_client_key());
    let job = instance.run_prompt_with(LARGE_RECORD_BYTES, &[("api-key", CLIENT_KEY)]).await;
    let _responses = exhaust_read_budget(&instance, &job).await;
    let sdk_url = get_status_url(&job).replace("/status/", "/openai/v1/jobs/");
    let response = instance.get(&sdk_url).await;
    let query = &sdk_url[sdk_url.find('?').unwrap()..];
    assert_eq!((response.status, response.get_header("location")), (303, Some(query)));
}
