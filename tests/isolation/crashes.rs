//! A job that crashes its worker.

use tokio::sync::Notify;

use crate::fixture::*;
use crate::support::prelude::*;

#[tokio::test(start_paused = true)]
async fn only_the_job_that_crashes_the_worker_fails() {
    let crash_signal = Arc::new(Notify::new());
    let crash_trigger = crash_signal.clone();
    let cluster = create_cluster(TestAppBuilder::default(), move |prompt| {
        if prompt == "crash" {
            crash_trigger.notify_one();
        }
        respond_with_delay(30, build_delta_event("ok"))
    });
    let client = cluster.start_instance();
    let mut jobs = Vec::new();
    for prompt in ["a", "crash", "b", "c"] {
        jobs.push(client.submit_prompt(prompt).await);
    }
    tokio::spawn(async move {
        loop {
            let worker = cluster.start_worker();
            crash_signal.notified().await;
            sleep_seconds(10).await;
            worker.kill();
            sleep_seconds(30).await;
        }
    });

    let finished_jobs = join_all(jobs.iter().map(|job| client.wait_for_completion(job))).await;
    let error_codes: Vec<_> = finished_jobs.iter().map(|job| job["error"]["code"].clone()).collect();
    assert_eq!(json!(error_codes), json!([null, "worker_crashed", null, null]));
}
