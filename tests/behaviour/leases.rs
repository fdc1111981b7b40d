//! Job leases: mutual exclusion between workers, and recovery after a crash.

use crate::prelude::*;

const SLOW_PROMPT: &str = "[[think:90]]";

/// The first worker loses storage access during its call, and the second takes over the expired lease.
async fn take_over_lease(prompt: &str) -> (TestInstance, TestInstance, Value) {
    let cluster = TestAppBuilder::default().build_cluster();
    let (first_worker, second_worker) = (cluster.start_instance(), cluster.start_instance());
    let job = first_worker.submit_prompt(prompt).await;
    deliver_message(&first_worker, &job);
    sleep_seconds(1).await;
    first_worker.store.set_fault_rule(|_| StoreFault::REJECTED);
    sleep_seconds(25).await;
    deliver_message(&second_worker, &job);
    sleep_seconds(1).await;
    (first_worker, second_worker, job)
}

#[tokio::test(start_paused = true)]
async fn concurrent_and_duplicate_deliveries_make_one_call_despite_clock_skew() {
    let cluster = TestAppBuilder::default().build_cluster();
    let instances = [-6000, 0, 6000].map(|clock_skew_ms| cluster.start_skewed_instance(clock_skew_ms));
    let job = instances[1].submit_prompt(SLOW_PROMPT).await;
    for _ in 0..120 {
        for instance in &instances {
            instance.store.set_latency_ms(20);
            deliver_message(instance, &job);
            instance.poll_job(&job).await;
        }
        sleep_seconds(1).await;
    }
    assert_outcomes(&instances[0].poll_job(&job).await, &["succeeded"]);
    assert_eq!(instances[0].get_call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn worker_aborts_its_call_after_losing_the_lease() {
    let (first_worker, second_worker, job) = take_over_lease(SLOW_PROMPT).await;
    assert_eq!(first_worker.get_stats().open_count, 2);

    first_worker.store.clear_faults();
    sleep_seconds(2).await;
    assert_eq!(first_worker.get_stats().dropped_count, 1);
    assert_outcomes(&second_worker.wait_for_completion(&job).await, &["interrupted", "succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn worker_cannot_write_the_record_after_losing_the_lease() {
    let (first_worker, second_worker, job) = take_over_lease("[[think:10]]").await;

    first_worker.store.clear_faults();
    sleep_seconds(3).await;
    assert_outcomes(&second_worker.poll_job(&job).await, &["interrupted", "running"]);
    let job = second_worker.wait_for_completion(&job).await;
    assert_eq!(job["attempts"][1]["request_id"], first_worker.get_east_region().get_call_log()[1].request_id);
}

#[tokio::test(start_paused = true)]
async fn polling_at_retry_after_recovers_a_job_within_25_seconds_of_a_crash() {
    for kill_delay_seconds in 200..215 {
        let (frontend, killed_worker) = TestAppBuilder::default().start_frontend_and_worker();
        let cluster = frontend.cluster.clone();
        let job = frontend.submit_prompt("[[think:300]]").await;
        sleep_seconds(kill_delay_seconds).await;
        killed_worker.kill();
        cluster.start_worker();

        let kill_time = Instant::now();
        tokio::spawn(async move {
            sleep_seconds(kill_delay_seconds % 10).await;
            loop {
                let response = frontend.get(get_status_url(&job)).await;
                sleep_seconds(response.get_header("retry-after").unwrap().parse().unwrap()).await;
            }
        });
        while cluster.get_stats().call_count < 2 {
            assert!(kill_time.elapsed().as_secs() < 25, "no retry after a kill at {kill_delay_seconds} s");
            sleep(Duration::from_millis(250)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_polls_of_an_expired_lease_enqueue_one_message() {
    let cluster = TestAppBuilder::default().build_cluster();
    let (killed_worker, frontends) =
        (cluster.start_instance(), [cluster.start_instance(), cluster.start_instance()]);
    let job = killed_worker.submit_prompt(SLOW_PROMPT).await;
    drain_queue(&cluster, Queue::Interactive).await;
    deliver_message(&killed_worker, &job);
    sleep_seconds(1).await;
    killed_worker.kill();
    sleep_seconds(21).await;

    frontends.iter().for_each(|frontend| frontend.store.set_latency_ms(20));
    for _ in 0..5 {
        join_all((0..50).map(|index| frontends[index % 2].poll_job(&job))).await;
        sleep_seconds(1).await;
    }
    assert_eq!(get_queue_depth(&cluster).await, 1);
}

#[tokio::test(start_paused = true)]
async fn job_resumes_after_a_handler_crash_without_polling() {
    let cluster = TestAppBuilder::default().build_cluster();
    let crashed_worker = cluster.start_instance();
    let job = crashed_worker.submit_prompt("[[think:10]]").await;
    drain_queue(&cluster, Queue::Interactive).await;
    deliver_message(&crashed_worker, &job);
    sleep_seconds(1).await;
    crashed_worker.kill();

    // The host redelivers the message before the lease expires, and deletes it when the handler returns.
    let restarted_instance = cluster.start_worker();
    assert_eq!(deliver_message(&restarted_instance, &job).await.unwrap(), Some(true));
    sleep_seconds(35).await;
    assert_outcomes(&restarted_instance.poll_job(&job).await, &["interrupted", "succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn job_fails_after_five_worker_crashes() {
    let cluster = TestAppBuilder::default().build_cluster();
    let frontend = cluster.start_instance();
    let job = frontend.submit_prompt(SLOW_PROMPT).await;
    for _ in 0..8 {
        let worker = cluster.start_instance();
        deliver_message(&worker, &job);
        sleep_seconds(1).await;
        worker.kill();
        sleep_seconds(25).await;
    }
    let job = frontend.poll_job(&job).await;
    assert!(assert_failed(&job, "worker_crashed").contains("5 times"));
    assert_eq!(frontend.get_call_count(), 5);
    assert!(job["discarded_usage"]["prompt_tokens"].as_u64().unwrap() > 0);
}

#[tokio::test(start_paused = true)]
async fn poll_replaces_a_lost_message_but_not_a_backlogged_one() {
    let frontend = TestAppBuilder::default().start_frontend();
    frontend.submit_prompt("ahead").await;
    let job = frontend.submit_prompt("behind").await;
    sleep_seconds(3600).await;
    frontend.poll_job(&job).await;
    assert_eq!(drain_queue(&frontend.cluster, Queue::Interactive).await, 2);

    sleep_seconds(10).await;
    assert!(!is_terminal(&frontend.poll_job(&job).await));
    assert_eq!(get_queue_depth(&frontend.cluster).await, 1);
    assert_eq!(frontend.with_triggers().wait_for_completion(&job).await["status"], "succeeded");
}

#[tokio::test(start_paused = true)]
async fn invalid_or_orphaned_message_is_dropped() {
    let instance = TestAppBuilder::default().start();
    for message in ["", "not json", r#"{"jobId":7}"#, r#"{"jobId":"01a3185c-fcf1-7028-a467-19f1d530a896"}"#] {
        instance.cluster.send_message(Queue::Interactive, message).await;
    }
    sleep_seconds(1).await;
    assert_eq!((get_queue_depth(&instance.cluster).await, instance.get_call_count()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn interrupted_call_counts_as_model_time_until_its_lease_expires() {
    let cluster = TestAppBuilder::default().build_cluster();
    let (frontend, killed_worker) = (cluster.start_instance(), cluster.start_instance());
    let job = frontend.submit_prompt(SLOW_PROMPT).await;
    deliver_message(&killed_worker, &job);
    sleep_seconds(26).await;
    killed_worker.kill();
    sleep_seconds(74).await;
    deliver_message(&cluster.start_instance(), &job);

    // The last renewal was at 25 s, so the lease expired at 45 s. The second call started at 100 s.
    let timing = frontend.wait_for_completion(&job).await["timing"].take();
    assert_eq!((&timing["first_token_ms"], &timing["queue_ms"]), (&json!(45_000 + 90_000), &json!(55_000)));
}

#[tokio::test(start_paused = true)]
async fn jobs_resume_after_a_restart_with_the_clock_set_back() {
    let cluster = TestAppBuilder::default().build_cluster();
    let previous_instance = cluster.start_worker();
    let mut jobs = vec![previous_instance.submit_prompt("[[think:20]]").await];
    sleep_seconds(1).await;
    cluster.get_region("east").set_condition(Condition::Down { retry_after: Some(20) });
    for index in 0..10 {
        jobs.push(previous_instance.submit_prompt(index).await);
    }
    sleep_seconds(5).await;
    previous_instance.kill();
    sleep_seconds(1).await;

    // The embedded store makes received messages visible again at start-up.
    for job in &jobs {
        let message = build_queue_message(job);
        cluster.send_message(Queue::Interactive, &message).await;
    }
    cluster.get_region("east").set_condition(Condition::Healthy);
    let restarted_instance = cluster.start_skewed_instance(-3_600_000).with_triggers();
    sleep_seconds(30).await;
    for job in &jobs {
        let job = restarted_instance.poll_job(job).await;
        assert_eq!(job["status"], "succeeded", "{job}");
    }
}
