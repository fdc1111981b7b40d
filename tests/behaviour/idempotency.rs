//! Job creation is idempotent and atomic.

use crate::prelude::*;

const IDEMPOTENCY_KEY: (&str, &str) = ("idempotency-key", "order-17");

async fn count_records(cluster: &TestCluster) -> usize {
    let job_keys = cluster.list_keys(keys::JOBS_PREFIX).await;
    job_keys.iter().filter(|key| matches!(keys::parse_job_key(key), Some((_, false)))).count()
}

#[tokio::test(start_paused = true)]
async fn concurrent_posts_create_one_job_and_return_the_same_202() {
    for body in [build_chat_request("small"), build_large_request("large")] {
        let cluster = TestAppBuilder::default().build_cluster();
        let instances = [cluster.start_worker(), cluster.start_skewed_instance(3000).with_triggers()];
        for instance in &instances {
            let context = instance.app.context.clone();
            instance.store.set_fault_rule(move |_| {
                StoreFault::Latency(context.sample_jitter(Duration::from_millis(50)))
            });
        }
        let responses =
            join_all((0..20).map(|index| instances[index % 2].post_chat(&body, &[IDEMPOTENCY_KEY]))).await;
        for response in &responses {
            assert_eq!(response.expect_status(202)["id"], responses[0].parse_json()["id"]);
            assert_eq!(response.get_header("location"), responses[0].get_header("location"));
        }
        sleep_seconds(60).await;
        assert_eq!(instances[0].poll_job(&responses[0].parse_json()).await["status"], "succeeded");
        assert_eq!(count_records(&cluster).await, 1);
        assert_eq!(instances[0].get_call_count(), 1);
        assert_eq!(get_queue_depth(&cluster).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn same_key_with_a_different_body_returns_422() {
    let instance = TestAppBuilder::default().start();
    let job = instance.submit_prompt_with("one", &[IDEMPOTENCY_KEY]).await;
    instance.post_prompt("two", &[IDEMPOTENCY_KEY]).await.expect_error(422, "idempotency_conflict");
    instance.assert_result(&instance.wait_for_completion(&job).await, "one");
    assert_eq!(count_records(&instance.cluster).await, 1);
}

#[tokio::test(start_paused = true)]
async fn quoted_key_equals_unquoted_key() {
    let instance = TestAppBuilder::default().start();
    let job = instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY]).await;
    assert_eq!(
        instance.submit_prompt_with("q", &[(IDEMPOTENCY_KEY.0, "\"order-17\"")]).await["id"],
        job["id"]
    );
}

#[tokio::test(start_paused = true)]
async fn key_is_scoped_to_the_client() {
    let instance = TestAppBuilder::default().start();
    let first_client_job =
        instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY, ("x-functions-key", "ours")]).await;
    let second_client_job =
        instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY, ("x-functions-key", "theirs")]).await;
    assert_ne!(first_client_job["id"], second_client_job["id"]);
}

#[tokio::test(start_paused = true)]
async fn key_is_reusable_after_deletion_or_expiry() {
    let instance = TestAppBuilder::default().with_setting("OUTLAST__RETENTION", "1m").start();
    let first_job = instance.submit_prompt_with("one", &[IDEMPOTENCY_KEY]).await;
    instance.delete_job(&first_job).await.expect_status(204);
    let second_job = instance.submit_prompt_with("two", &[IDEMPOTENCY_KEY]).await;
    sleep_seconds(90).await;
    let third_job = instance.submit_prompt_with("[[think:400]]", &[IDEMPOTENCY_KEY]).await;
    assert!(first_job["id"] != second_job["id"] && second_job["id"] != third_job["id"]);

    // The sweep deletes the first two jobs and must keep the dedup entry, which refers to `third_job`.
    sleep_seconds(300).await;
    assert_eq!(count_records(&instance.cluster).await, 1);
    assert_eq!(instance.submit_prompt_with("[[think:400]]", &[IDEMPOTENCY_KEY]).await["id"], third_job["id"]);
}

#[tokio::test(start_paused = true)]
async fn client_disconnect_does_not_interrupt_job_creation() {
    for timeout_ms in (5..70).step_by(10) {
        let instance = TestAppBuilder::default().start();
        instance.store.set_latency_ms(30);
        let body = build_large_request("q");
        assert!(timeout(Duration::from_millis(timeout_ms), instance.post_chat(&body, &[])).await.is_err());
        sleep_seconds(10).await;
        assert_eq!((count_records(&instance.cluster).await, instance.get_stats().success_count), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn truncated_body_stores_nothing() {
    let instance = TestAppBuilder::default().start();
    let chunks = [Ok(build_chat_request("q").to_string()), Err(std::io::Error::other("reset"))];
    let body = Body::from_stream(futures::stream::iter(chunks));
    instance.post_body(body, &[IDEMPOTENCY_KEY]).await.expect_error(408, "body_timeout");
    assert!(instance.cluster.list_keys(keys::JOBS_PREFIX).await.is_empty());
    assert!(instance.cluster.list_keys("keys/").await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn retry_completes_job_creation_after_a_crash_at_any_step() {
    for kill_delay_ms in (5..130).step_by(15) {
        let cluster = TestAppBuilder::default().build_cluster();
        let killed_instance = cluster.start_instance();
        killed_instance.store.set_latency_ms(30);
        let body = build_large_request("q");
        let _ = timeout(
            Duration::from_millis(kill_delay_ms),
            killed_instance.post_chat(&body, &[IDEMPOTENCY_KEY]),
        )
        .await;
        killed_instance.kill();

        let instance = cluster.start_worker();
        let job = instance.submit_job_with(&build_large_request("q"), &[IDEMPOTENCY_KEY]).await;
        sleep_seconds(5).await;
        assert_eq!(instance.poll_job(&job).await["status"], "succeeded", "killed after {kill_delay_ms} ms");
        assert_eq!((count_records(&cluster).await, instance.get_call_count()), (1, 1));
    }
}

async fn overwrite_dedup_entry(cluster: &TestCluster, body: &'static str) {
    let key = cluster.list_keys("keys/").await.remove(0);
    cluster.put_blob(&key, body, "").await;
}

#[tokio::test(start_paused = true)]
async fn corrupt_dedup_entry_is_replaced_and_deleted_at_expiry() {
    let instance = TestAppBuilder::default().with_setting("OUTLAST__RETENTION", "1m").start();
    let first_job = instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY]).await;
    overwrite_dedup_entry(&instance.cluster, "{").await;
    let second_job = instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY]).await;
    assert_ne!(first_job["id"], second_job["id"]);
    assert_eq!(instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY]).await["id"], second_job["id"]);

    overwrite_dedup_entry(&instance.cluster, "{").await;
    sleep_seconds(400).await;
    assert_eq!(count_records(&instance.cluster).await, 0);
    assert_eq!(instance.cluster.list_keys("keys/").await.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn dedup_entry_of_a_later_format_is_not_replaced() {
    let instance = TestAppBuilder::default().start();
    instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY]).await;
    overwrite_dedup_entry(&instance.cluster, r#"{"format": 3}"#).await;
    instance.post_prompt("q", &[IDEMPOTENCY_KEY]).await.expect_error(503, "storage_unavailable");
}

#[tokio::test(start_paused = true)]
async fn key_of_a_corrupt_record_creates_a_new_job() {
    let instance = TestAppBuilder::default().start();
    let first_job = instance.run_prompt_with("q", &[IDEMPOTENCY_KEY]).await;
    instance.cluster.put_blob(&keys::build_job_key(get_job_id(&first_job)), "{", "").await;
    let second_job = instance.submit_prompt_with("q", &[IDEMPOTENCY_KEY]).await;
    instance.assert_result(&instance.wait_for_completion(&second_job).await, "q");
}
