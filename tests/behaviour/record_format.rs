//! Backward compatibility with stored records of format 1. Never edit the fixtures.

use crate::prelude::*;

const RUNNING_RECORD: &str = include_str!("format-1/running.json");
const SUCCEEDED_RECORD: &str = include_str!("format-1/succeeded.json");

/// Stores `record` under its format 1 key and returns it with a `status_url` field.
async fn insert_record(instance: &TestInstance, record: &str) -> Value {
    let mut job: Value = serde_json::from_str(record).unwrap();
    let (id, token) = (get_job_id(&job), job["submission"]["token"].as_str().unwrap());
    let key = format!("jobs/{:012x}-{id}", (1 << 48) - 1 - id.get_created_at().0);
    instance.cluster.put_blob(&key, record.to_owned(), "").await;
    job["status_url"] = format!("/api/status/{id}?token={token}").into();
    job
}

/// `actual` may have additional fields, but must contain every field of `expected`.
fn assert_contains_fields(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(expected) => expected.iter().for_each(|(key, expected)| {
            assert_contains_fields(&actual[key], expected, &format!("{path}.{key}"))
        }),
        Value::Array(expected) => expected
            .iter()
            .enumerate()
            .for_each(|(index, expected)| assert_contains_fields(&actual[index], expected, path)),
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

#[test]
fn format_1_record_round_trips_without_loss() {
    for record in [RUNNING_RECORD, SUCCEEDED_RECORD] {
        let job: Job = serde_json::from_str(record).unwrap();
        assert_contains_fields(&json!(job), &serde_json::from_str(record).unwrap(), "record");
    }
}

#[tokio::test(start_paused = true)]
async fn format_1_completed_job_is_served_and_running_job_is_resumed() {
    let instance = TestAppBuilder::default().start();
    let completed_job = insert_record(&instance, SUCCEEDED_RECORD).await;
    assert_eq!(instance.poll_job(&completed_job).await["result"], completed_job["result"]);

    let job = instance.wait_for_completion(&insert_record(&instance, RUNNING_RECORD).await).await;
    instance.assert_result(&job, "What is kept?");
    assert_outcomes(&job, &["outage", "interrupted", "succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn record_of_a_later_format_is_not_modified() {
    let instance = TestAppBuilder::default().start_frontend();
    let job = insert_record(&instance, &RUNNING_RECORD.replace(r#""format": 1"#, r#""format": 3"#)).await;
    let storage_calls = instance.store.record_calls();
    instance.get(get_status_url(&job)).await.expect_error(503, "storage_unavailable");
    assert_eq!(deliver_message(&instance, &job).await.unwrap(), Some(false));
    instance.app.run_sweep().await;
    assert!(storage_calls.lock().iter().all(
        |call| call.key != keys::build_job_key(get_job_id(&job)) || call.operation == StoreOperation::Get
    ));
}

#[tokio::test(start_paused = true)]
async fn missing_start_deadline_of_a_stored_sdk_job_is_set_at_its_next_delivery() {
    let instance = TestAppBuilder::default().start();
    instance.get_east_region().set_condition(Condition::DOWN);
    let mut record: Value = serde_json::from_str(RUNNING_RECORD).unwrap();
    record["submission"]["start_within_ms"] = 30_000.into();
    record["attendant"] = json!({"id": 1, "retries": 0, "until": 1_800_000_500_000_u64, "left": false});
    let start_time = Instant::now();
    let job = insert_record(&instance, &record.to_string()).await;
    assert_failed(&instance.wait_for_completion(&job).await, "not_started");
    // The lease lasts 12 s, recovery takes 2 s, and the start timeout with its grace period is 33 s.
    assert_eq!(start_time.elapsed().as_secs(), 47);
}

async fn overwrite_record(instance: &TestInstance, job: &Value, body: &str) {
    let (key, cluster) = (keys::build_job_key(get_job_id(job)), &instance.cluster);
    let entry = cluster.memory_store.list(&key, None, 1).await.unwrap().entries.remove(0);
    cluster.put_blob(&key, body.to_owned(), &entry.metadata).await;
}

#[tokio::test(start_paused = true)]
async fn corrupt_record_gives_a_distinct_error_and_is_deleted_at_expiry() {
    for body in ["", r#"{"format": 1, "id": "#, r#"{"format": 1}"#] {
        let instance = TestAppBuilder::default().start_frontend();
        let job = instance.submit_job(&build_large_request("q")).await;
        overwrite_record(&instance, &job, body).await;
        let response = instance.get(get_status_url(&job)).await;
        response.expect_error(424, "record_corrupt");
        assert_eq!(response.get_header("retry-after"), None);
        assert_eq!(deliver_message(&instance, &job).await.unwrap(), Some(true));

        sleep_seconds(3600).await;
        assert!(instance.app.run_sweep().await);
        assert_eq!(instance.cluster.list_keys(keys::JOBS_PREFIX).await.len(), 2);
        sleep_seconds(78 * 3600).await;
        assert!(instance.app.run_sweep().await);
        assert_eq!(instance.cluster.list_keys(keys::JOBS_PREFIX).await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn record_corrupted_during_a_call_ends_the_call_and_the_long_poll() {
    let instance = TestAppBuilder::default().start();
    let job = instance.submit_prompt("[[think:100]]").await;
    let corrupt_record = async {
        sleep_seconds(3).await;
        overwrite_record(&instance, &job, "{").await;
        sleep_seconds(5).await;
    };
    let (polled_job, ()) = tokio::join!(instance.wait_for_completion(&job), corrupt_record);
    assert_failed(&polled_job, "record_corrupt");
    assert_eq!((instance.get_stats().open_count, get_queue_depth(&instance.cluster).await), (0, 0));
}
