//! Calls that wait for memory while their response is read.

use futures::StreamExt;
use outlast::job::PriorityClass;

use crate::fixture::*;
use crate::support::prelude::*;

/// The response to the prompt `N` has 11 MiB of output and ends N seconds after that output is read. Three
/// such responses fit in the bulk memory budget, and a fourth may exceed the budget. The first response to
/// the prompt `truncated` has no final events.
fn create_instance(attempt_timeout: &str) -> TestInstance {
    let builder = TestAppBuilder::default()
        .with_setting("OUTLAST__ATTEMPT_TIMEOUT", attempt_timeout)
        .with_setting("OUTLAST__BETWEEN_TOKENS_TIMEOUT", attempt_timeout)
        .with_setting("OUTLAST__MAX_ATTEMPTS", 1);
    let (chunk, was_truncated) = (build_delta_event(&"x".repeat(1 << 20)), AtomicBool::new(false));
    let cluster = create_cluster(builder, move |prompt| {
        let build_output = |mib_count| futures::stream::iter(std::iter::repeat_n(chunk.clone(), mib_count));
        match prompt.parse() {
            Ok(seconds) => Box::pin(build_output(11).chain(respond_with_delay(seconds, String::new()))),
            Err(_) if prompt == "truncated" && !was_truncated.swap(true, Ordering::Relaxed) => {
                Box::pin(build_output(11))
            }
            Err(_) => respond_with_delay(0, build_delta_event("ok")),
        }
    });
    cluster.start_instance()
}

/// Starts four calls that exhaust the memory of bulk jobs for `seconds`.
async fn exhaust_memory(instance: &TestInstance, seconds: u64) {
    for _ in 0..4 {
        let job = instance.submit_prompt_with(seconds, BULK_HEADERS).await;
        let (worker, message) = (instance.app.worker.clone(), build_queue_message(&job));
        tokio::spawn(async move { worker.handle_message(PriorityClass::Bulk, &message).await });
        sleep_seconds(1).await;
    }
}

#[tokio::test(start_paused = true)]
async fn wait_for_memory_does_not_count_against_the_attempt_timeout() {
    let instance = create_instance("30");
    exhaust_memory(&instance, 25).await;
    let job = instance.submit_prompt_with("25", BULK_HEADERS).await;
    instance.app.worker.handle_message(PriorityClass::Bulk, &build_queue_message(&job)).await.unwrap();
    let job = instance.poll_job(&job).await;
    assert_outcomes(&job, &["succeeded"]);
    assert!(job["attempts"][0]["duration_ms"].as_u64().unwrap() > 30_000);
}

#[tokio::test(start_paused = true)]
async fn call_delayed_by_memory_ends_within_invocation_and_consumes_no_attempt() {
    for prompt in ["400", "truncated"] {
        let instance = create_instance("450");
        exhaust_memory(&instance, 400).await;
        let (job, started_at) = (instance.submit_prompt_with(prompt, BULK_HEADERS).await, Instant::now());
        instance.app.worker.handle_message(PriorityClass::Bulk, &build_queue_message(&job)).await.unwrap();
        assert!(started_at.elapsed() < instance.app.settings.timeouts.invocation);
        instance.app.worker.handle_message(PriorityClass::Bulk, &build_queue_message(&job)).await.unwrap();
        assert_eq!(list_outcomes(&instance.poll_job(&job).await), ["interrupted", "succeeded"], "{prompt}");
    }
}
