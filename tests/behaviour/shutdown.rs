//! Graceful shutdown and rolling updates of settings.

use outlast::server::start_triggers;

use crate::prelude::*;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);

#[tokio::test(start_paused = true)]
async fn drain_finishes_running_calls_and_starts_no_others() {
    let cluster = TestAppBuilder::default().with_east_setting("MAX_CONCURRENCY", 1).build_cluster();
    let draining_instance = cluster.start_instance();
    let triggers = start_triggers(&draining_instance.app);
    let running_job = draining_instance.submit_prompt("[[think:10]]").await;
    sleep_seconds(2).await;
    let queued_job = draining_instance.submit_prompt("q").await;
    sleep_seconds(2).await;

    let start_time = Instant::now();
    triggers.drain(sleep(SHUTDOWN_TIMEOUT)).await;
    assert!(start_time.elapsed() < Duration::from_secs(10), "{:?}", start_time.elapsed());
    assert_outcomes(&draining_instance.poll_job(&running_job).await, &["succeeded"]);
    assert_eq!(draining_instance.get_call_count(), 1);
    draining_instance.kill();

    assert_outcomes(&cluster.start_worker().wait_for_completion(&queued_job).await, &["succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn shutdown_timeout_releases_the_lease_and_counts_no_attempt() {
    let cluster = TestAppBuilder::default().build_cluster();
    let frontend = cluster.start_instance();
    let job = frontend.submit_prompt("[[think:90]]").await;
    for restart_count in 1..=12 {
        let worker = cluster.start_instance();
        let triggers = start_triggers(&worker.app);
        sleep_seconds(2).await;
        assert_eq!(frontend.get_call_count(), restart_count);
        triggers.drain(sleep(SHUTDOWN_TIMEOUT)).await;
        worker.kill();
        assert_eq!(frontend.poll_job(&job).await["status"], "queued");
    }
    let job = cluster.start_worker().wait_for_completion(&job).await;
    assert_eq!(list_outcomes(&job), [vec!["interrupted"; 12], vec!["succeeded"]].concat());
}

async fn call_sdk_route(instance: &TestInstance, body: &Value, retry_count: &str) -> TestResponse {
    let headers = [("api-key", CLIENT_KEY), ("x-stainless-retry-count", retry_count)];
    instance.send_request("POST", SDK_PATH, &headers, body.to_string()).await
}

#[tokio::test(start_paused = true)]
async fn drain_ends_long_polls_and_streams_of_queued_jobs() {
    let draining_instance =
        TestAppBuilder::default().with_east_setting("MAX_CONCURRENCY", 1).start_frontend();
    let triggers = start_triggers(&draining_instance.app);
    let running_job = draining_instance.submit_prompt("[[think:10]]").await;
    sleep_seconds(2).await;
    let queued_job = draining_instance.submit_prompt("q").await;
    let start_time = Instant::now();
    let measure_request = async |job: &Value, link_name: &str| {
        let response = draining_instance.get(&format!("{}&wait=100", job[link_name].as_str().unwrap())).await;
        (response.expect_status(200)["status"].clone(), start_time.elapsed().as_secs())
    };
    let drain = async {
        sleep_seconds(1).await;
        triggers.drain(sleep(SHUTDOWN_TIMEOUT)).await;
    };
    let (running_poll, queued_poll, queued_stream, ()) = tokio::join!(
        measure_request(&running_job, "status_url"),
        measure_request(&queued_job, "status_url"),
        measure_request(&queued_job, "stream_url"),
        drain
    );
    assert_eq!(running_poll.0, "succeeded");
    assert_eq!((queued_poll, queued_stream.1), (("queued".into(), 1), 1));
}

#[tokio::test(start_paused = true)]
async fn interrupted_sdk_call_is_retryable_and_its_job_resumes_only_on_retry() {
    for (stream, should_retry) in [(false, true), (false, false), (true, true), (true, false)] {
        let cluster = TestAppBuilder::default().with_client_key().build_cluster();
        let (draining_instance, mut body) = (cluster.start_instance(), build_chat_request("[[think:40]]"));
        body["stream"] = stream.into();
        let (triggers, start_time) = (start_triggers(&draining_instance.app), Instant::now());
        let drain = async {
            sleep_seconds(2).await;
            triggers.drain(sleep(SHUTDOWN_TIMEOUT)).await;
        };
        let (response, ()) = tokio::join!(call_sdk_route(&draining_instance, &body, "0"), drain);
        assert_eq!((response.status, response.get_header("x-should-retry")), (503, Some("true")));
        assert_eq!(start_time.elapsed().as_secs(), 27);
        draining_instance.kill();

        sleep_seconds(if should_retry { 2 } else { 20 }).await;
        let new_worker = cluster.start_worker();
        if should_retry {
            let retry_response = call_sdk_route(&new_worker, &body, "1").await;
            assert_eq!(retry_response.status, 200);
            assert_eq!(retry_response.get_header("x-request-id"), response.get_header("x-request-id"));
        }
        sleep_seconds(60).await;
        assert_eq!(new_worker.get_call_count(), if should_retry { 2 } else { 1 });
    }
}

fn start_worker_without_model(cluster: &TestCluster) -> TestInstance {
    let mut cluster = cluster.clone();
    cluster.settings =
        TestAppBuilder::default().with_east_setting("DEPLOYMENT", "other").build_cluster().settings;
    cluster.start_worker()
}

#[tokio::test(start_paused = true)]
async fn job_is_deferred_until_a_worker_with_its_model_starts() {
    let cluster = TestAppBuilder::default().build_cluster();
    let (updated_instance, _outdated_worker) =
        (cluster.start_instance(), start_worker_without_model(&cluster));
    let jobs = join_all((0..30).map(async |_| updated_instance.submit_prompt("q").await)).await;
    sleep_seconds(120).await;
    assert_eq!(updated_instance.poll_job(&jobs[0]).await["waiting"]["reason"], "settings");

    let updated_instance = updated_instance.with_triggers();
    for job in &jobs {
        assert_outcomes(&updated_instance.wait_for_completion(job).await, &["succeeded"]);
    }
}

#[tokio::test(start_paused = true)]
async fn job_fails_after_the_grace_period_if_no_worker_has_its_model() {
    let cluster = TestAppBuilder::default().build_cluster();
    let (frontend, _worker) = (cluster.start_instance(), start_worker_without_model(&cluster));
    let job = frontend.submit_prompt("q").await;
    sleep_seconds(595).await;
    assert_eq!(frontend.poll_job(&job).await["status"], "queued");
    sleep_seconds(130).await;
    assert_eq!(frontend.poll_job(&job).await["error"]["code"], "model_not_found");
}
