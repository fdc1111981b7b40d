//! Invalid settings block new jobs and preserve existing ones.

use crate::prelude::*;

#[tokio::test(start_paused = true)]
async fn invalid_settings_reject_new_jobs_serve_status_and_defer_queued_jobs() {
    let cluster = TestAppBuilder::default().build_cluster();
    let frontend = cluster.start_instance();
    let (completed_job, queued_job) =
        (frontend.submit_prompt("finished").await, frontend.submit_prompt("waiting").await);
    deliver_message(&frontend, &completed_job).await.unwrap();

    let invalid_builder = TestAppBuilder::default()
        .with_setting("OUTLAST__MAX_ATEMPTS", 3)
        .with_setting("OUTLAST__ATTEMPT_TIMEOUT", "1h");
    let invalid_instance =
        TestCluster { settings: invalid_builder.build_cluster().settings, ..cluster.clone() }.start_worker();
    let rejection = invalid_instance.post_prompt("q", &[]).await;
    let message = rejection.expect_error(503, "bad_settings");
    assert!(message.contains("OUTLAST__MAX_ATEMPTS") && message.contains("functionTimeout"), "{message}");
    assert!(rejection.get_header("retry-after").is_some());

    sleep_seconds(3600).await;
    assert_eq!(invalid_instance.poll_job(&completed_job).await["status"], "succeeded");
    assert_eq!(invalid_instance.poll_job(&queued_job).await["waiting"]["reason"], "settings");
    assert_eq!((frontend.get_call_count(), get_queue_depth(&cluster).await), (1, 1));

    invalid_instance.kill();
    cluster.start_worker();
    sleep_seconds(65).await;
    assert_outcomes(&frontend.poll_job(&queued_job).await, &["succeeded"]);
}

#[tokio::test(start_paused = true)]
async fn missing_deployment_error_names_the_setting() {
    let instance = TestAppBuilder::default().with_regions([]).start();
    let message = instance.post_prompt("q", &[]).await.expect_error(503, "bad_settings");
    assert_contains(&message, "AZURE_OPENAI_ENDPOINT");
}

#[tokio::test(start_paused = true)]
async fn wrong_api_key_fails_the_job_as_misconfigured_without_leaking_the_key() {
    let instance = TestAppBuilder::default().with_east_setting("API_KEY", "mistyped-key").start();
    let job = instance.run_prompt("q").await;
    assert_failed(&job, "deployment_misconfigured");
    assert!(!job.to_string().contains("mistyped-key"));
}
