//! `serve` under a low limit on open files.

use crate::support::prelude::*;

/// `nofile_limits` has the format `SOFT:HARD`.
fn start_serve(nofile_limits: &str) -> (ServeProcess, ServeFixture) {
    let fixture = ServeFixture::new(Profile::instant());
    (fixture.start_wrapped_serve(&["prlimit", &format!("--nofile={nofile_limits}")], &[], &[]), fixture)
}

/// Polls until `job` succeeds and returns its final state. A long poll that is shed returns immediately.
async fn wait_for_success(client: &reqwest::Client, job: &Value) -> Value {
    let (long_poll_url, mut job) = (format!("{}&wait=30", get_status_url(job)), Value::Null);
    wait_until("the job succeeds", async || {
        job = client.get(&long_poll_url).send().await.unwrap().json().await.unwrap();
        job["status"] == "succeeded"
    })
    .await;
    job
}

#[tokio::test(flavor = "multi_thread")]
async fn soft_limit_is_raised_to_the_hard_limit() {
    let (serve, _) = &start_serve("64:512");
    serve.submit_prompt("q").await;
    let limits_text = std::fs::read_to_string(format!("/proc/{}/limits", serve.get_pid())).unwrap();
    let line = limits_text.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(line.split_whitespace().collect::<Vec<_>>(), ["512", "512", "files"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn long_polls_exceeding_open_file_limit_all_complete() {
    let ((serve, _), client) = (&start_serve("192:192"), create_client());
    let submit_slow_job =
        |_| submit_job(client.post(format!("{}/chat", serve.url)).json(&build_chat_request("[[think:1]]")));
    let jobs = join_all((0..30).map(submit_slow_job)).await;
    for job in join_all(jobs.iter().cycle().take(240).map(|job| wait_for_success(&client, job))).await {
        assert_outcomes(&job, &["succeeded"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn descriptor_exhaustion_is_not_recorded_as_failed_call() {
    let ((serve, _), client) = (&start_serve("512:512"), create_client());
    // Later requests reuse this connection.
    client.get(format!("{}/ops/health", serve.url)).send().await.unwrap().bytes().await.unwrap();
    serve.set_soft_limit("nofile", "3");
    let job = submit_job(client.post(format!("{}/chat", serve.url)).json(&build_chat_request("q"))).await;
    wait_until("the call has started", async || {
        let job = fetch_json(client.get(get_status_url(&job))).await;
        job["attempts"][0].is_object()
    })
    .await;
    sleep(Duration::from_millis(500)).await;
    serve.set_soft_limit("nofile", "512");
    assert_outcomes(&wait_for_success(&client, &job).await, &["succeeded"]);
}
