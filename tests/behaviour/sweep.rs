//! The sweep: deletion of expired jobs, job recovery, poison queues and storage call counts.

use outlast::job::{JobSummary, Submission};
use outlast::storage::{MAX_METADATA_BYTES, MAX_PAGE_SIZE, encode_json, listing};

use crate::prelude::*;

const HOUR: Duration = Duration::from_hours(1);

/// Inserts `job_count` canceled jobs with 72 h retention, evenly spaced over the last `creation_period`.
async fn insert_jobs(cluster: &TestCluster, job_count: u32, creation_period: Duration) {
    let submission = Submission { retention_ms: 72 * 3_600_000, ..Submission::default() };
    let mut job = Job::new(JobId::new(Time(0), [0; 10]), submission, None, Time(0));
    job.cancel("by the test", Time(0));
    let (body, mut summary) = (encode_json(&job), JobSummary::from_job(&job));
    for index in 0..job_count {
        let creation_time = cluster.clock.now() - creation_period * index / job_count;
        summary.expires = creation_time + HOUR * 72;
        let key = keys::build_job_key(JobId::new(creation_time, [0; 10]));
        let metadata = summary.clone().into_metadata(MAX_METADATA_BYTES);
        cluster.memory_store.put(&key, body.clone(), &metadata, Precondition::Absent).await.unwrap();
    }
}

async fn count_job_blobs(cluster: &TestCluster) -> usize {
    futures::StreamExt::count(listing::list_entries(&cluster.memory_store, keys::JOBS_PREFIX, MAX_PAGE_SIZE))
        .await
}

#[tokio::test(start_paused = true)]
async fn deletes_only_expired_jobs_with_their_blobs_and_dedup_entries() {
    let instance = TestAppBuilder::default().start();
    let stream_request = with_field(build_large_request("old"), "stream", true);
    instance.run_job_with(&stream_request, &[("idempotency-key", "k")]).await;
    assert_eq!(count_job_blobs(&instance.cluster).await, 2);
    assert_eq!(instance.cluster.list_keys("keys/").await.len(), 1);
    sleep_seconds(3600).await;
    let newer_job = instance.run_prompt("newer").await;

    sleep_seconds(71 * 3600 + 600).await;
    let expected = [keys::build_job_key(get_job_id(&newer_job))];
    assert_eq!(instance.cluster.list_keys(keys::JOBS_PREFIX).await, expected);
    assert!(instance.cluster.list_keys("keys/").await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn recovers_jobs_after_a_lost_message_or_worker_crash_without_polling() {
    let cluster = TestAppBuilder::default().build_cluster();
    let killed_instance = cluster.start_instance();
    let jobs =
        [killed_instance.submit_prompt("lost").await, killed_instance.submit_prompt("[[think:10]]").await];
    drain_queue(&cluster, Queue::Interactive).await;
    deliver_message(&killed_instance, &jobs[1]);
    sleep_seconds(1).await;
    killed_instance.kill();

    cluster.start_worker();
    sleep_seconds(6 * 60).await;
    assert_eq!(cluster.get_stats().success_count, 2);
}

#[tokio::test(start_paused = true)]
async fn fails_overdue_jobs_and_does_not_duplicate_backlog_messages() {
    let instance = TestAppBuilder::default().with_webhook().start_frontend();
    for index in 0..5 {
        instance.submit_prompt(index).await;
    }
    let overdue_job = instance.submit_prompt_with("late", &[("outlast-deadline", "60")]).await;
    sleep_seconds(3600).await;
    assert!(instance.app.run_sweep().await);
    let overdue_job = instance.app.repository.read_job(get_job_id(&overdue_job)).await.unwrap().unwrap().job;
    // 6 original messages, plus 1 for the webhook of `overdue_job`.
    assert_eq!((overdue_job.status.is_terminal(), get_queue_depth(&instance.cluster).await), (true, 7));
}

#[tokio::test(start_paused = true)]
async fn drains_poison_queues_and_requeues_only_unfinished_jobs() {
    let instance = TestAppBuilder::default().start_frontend();
    let bulk_job = instance.submit_prompt_with("bulk", BULK_HEADERS).await;
    let (queued_job, completed_job) =
        (instance.submit_prompt("waiting").await, instance.submit_prompt("finished").await);
    deliver_message(&instance, &completed_job).await.unwrap();
    let cluster = &instance.cluster;
    assert_eq!(drain_queue(cluster, Queue::Interactive).await + drain_queue(cluster, Queue::Bulk).await, 3);
    cluster.send_message(Queue::BulkPoison, &build_queue_message(&bulk_job)).await;
    for message in [build_queue_message(&queued_job), build_queue_message(&completed_job)]
        .into_iter()
        .chain((0..100).map(|index| index.to_string()))
    {
        cluster.send_message(Queue::InteractivePoison, &message).await;
    }

    assert!(instance.app.run_sweep().await);
    let queues = <Queue as strum::VariantArray>::VARIANTS.iter();
    let depths =
        futures::future::try_join_all(queues.map(|&queue| cluster.memory_store.get_queue_depth(queue))).await;
    assert_eq!(depths.unwrap(), [1, 1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn deletes_an_orphaned_request_blob_after_a_grace_period() {
    let cluster = TestAppBuilder::default().build_cluster();
    let killed_instance = cluster.start_instance();
    killed_instance.store.inject_fault_if(StoreFault::REJECTED, |call| !call.key.ends_with("request"));
    killed_instance.post_chat(&build_large_request("q"), &[]).await.expect_status(503);
    killed_instance.kill();

    cluster.start_worker();
    sleep_seconds(11 * 60).await;
    assert_eq!(count_job_blobs(&cluster).await, 1);
    sleep_seconds(15 * 60).await;
    assert_eq!(count_job_blobs(&cluster).await, 0);
}

#[tokio::test(start_paused = true)]
async fn storage_calls_scale_with_expired_jobs_not_stored_jobs() {
    let instance = TestAppBuilder::default().start_frontend();
    insert_jobs(&instance.cluster, 100_000, HOUR * 70).await;
    instance.store.set_fault_rule(|call| {
        let latency_ms = if call.operation == StoreOperation::List { 500 } else { 20 };
        StoreFault::Latency(Duration::from_millis(latency_ms))
    });
    let measure_sweep = async || {
        let (storage_calls, start_time) = (instance.store.record_calls(), Instant::now());
        assert!(instance.app.run_sweep().await && start_time.elapsed() < Duration::from_secs(480));
        let count_calls = |operation| count_operations(&storage_calls.lock(), operation);
        let full_scan_pages =
            storage_calls.lock().iter().filter(|call| call.key == keys::JOBS_PREFIX).count();
        let [list_count, get_count, delete_count] =
            [StoreOperation::List, StoreOperation::Get, StoreOperation::Delete].map(count_calls);
        let thread_list_count =
            storage_calls.lock().iter().filter(|call| call.key == keys::RESPONSES_PREFIX).count();
        assert_eq!(thread_list_count, 1);
        (full_scan_pages, list_count - thread_list_count, get_count, delete_count)
    };
    // The first sweep has no saved state, so it lists all jobs. It reads no job record.
    assert!(matches!(measure_sweep().await, (20, _, 1, 0)));

    sleep(HOUR).await;
    let idle_counts = measure_sweep().await;
    assert!(matches!(idle_counts, (0, ..=6, 1, 0)), "{idle_counts:?}");

    sleep(HOUR * 2).await;
    let busy_counts = measure_sweep().await;
    assert!(matches!(busy_counts, (0, ..=16, 1, 1400..=1600)), "{busy_counts:?}");
    assert_eq!(count_job_blobs(&instance.cluster).await, 100_000 - busy_counts.3);
}

#[tokio::test(start_paused = true)]
async fn stops_at_the_timeout_and_resumes_in_the_next_run() {
    let instance = TestAppBuilder::default().start_frontend();
    insert_jobs(&instance.cluster, 5000, HOUR).await;
    sleep(HOUR * 73).await;
    instance.store.set_fault_rule(|call| {
        StoreFault::Latency(Duration::from_secs(if call.operation == StoreOperation::Delete { 5 } else { 0 }))
    });

    let start_time = Instant::now();
    assert!(instance.app.run_sweep().await && start_time.elapsed() < Duration::from_secs(570));
    assert!((1..5000).contains(&count_job_blobs(&instance.cluster).await));
    assert!(instance.app.run_sweep().await);
    assert_eq!(count_job_blobs(&instance.cluster).await, 0);
}

#[tokio::test(start_paused = true)]
async fn storage_error_is_reported_and_does_not_block_other_deletions() {
    let instance = TestAppBuilder::default().start_frontend();
    insert_jobs(&instance.cluster, 10, HOUR).await;
    let failing_key = instance.cluster.list_keys(keys::JOBS_PREFIX).await.remove(3);
    sleep(HOUR * 73).await;
    let key = failing_key.clone();
    instance.store.inject_fault_if(StoreFault::REJECTED, move |call| {
        call.operation == StoreOperation::Receive || call.key == key
    });
    assert!(!instance.app.run_sweep().await);
    assert_eq!(instance.cluster.list_keys(keys::JOBS_PREFIX).await, [failing_key]);

    instance.store.clear_faults();
    assert!(instance.app.run_sweep().await);
    assert_eq!(count_job_blobs(&instance.cluster).await, 0);
}

#[tokio::test(start_paused = true)]
async fn tolerates_corrupt_sweep_state_and_missing_listing_metadata() {
    let instance = TestAppBuilder::default().start_frontend();
    let job = instance.submit_prompt("q").await;
    deliver_message(&instance, &job).await.unwrap();
    let record = encode_json(&instance.app.repository.read_job(get_job_id(&job)).await.unwrap().unwrap().job);
    instance.cluster.put_blob(&keys::build_job_key(get_job_id(&job)), record, "").await;
    instance.cluster.put_blob(keys::SWEEP_STATE, "{", "").await;
    sleep(HOUR * 73).await;
    assert!(instance.app.run_sweep().await);
    assert_eq!(count_job_blobs(&instance.cluster).await, 0);
}

#[tokio::test(start_paused = true)]
async fn first_listing_that_exceeds_the_timeout_is_resumed() {
    let instance = TestAppBuilder::default().start_frontend();
    insert_jobs(&instance.cluster, 10_100, HOUR).await;
    sleep(HOUR * 73).await;
    // Each sweep has time for one of the three pages.
    instance.store.set_fault_rule(|call| {
        StoreFault::Latency(Duration::from_secs(if call.key == keys::JOBS_PREFIX { 300 } else { 0 }))
    });
    for expected_count in [10_100, 10_100, 0] {
        assert!(instance.app.run_sweep().await);
        assert_eq!(count_job_blobs(&instance.cluster).await, expected_count);
    }
}
