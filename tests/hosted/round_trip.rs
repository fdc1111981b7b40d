use crate::support::host::{HostOptions, HttpMode, OutputStream};
use crate::support::prelude::*;

const PROMPT: &str = "a private question";

async fn check_round_trip(app: &HostedApp) {
    let response = app.post("/API/Chat/").json(&build_chat_request(PROMPT)).send().await.unwrap();
    assert_eq!(response.status(), 202);
    let headers = response.headers().clone();
    let job: Value = response.json().await.unwrap();
    assert_eq!(headers["operation-location"], get_status_url(&job));
    assert_eq!(headers["location"], get_job_url(&job, "result_url"));
    assert_eq!(headers["retry-after"], "1");
    assert!(get_status_url(&job).starts_with(&app.get_url("/api/status/")));

    // Field reports 29 and 30: clients poll immediately, and without the function key.
    let first_poll_response = app.client.get(get_job_url(&job, "result_url")).send().await.unwrap();
    assert!(first_poll_response.status().is_success());

    let job = wait_for_completion(&app.client, &job).await;
    assert_eq!(get_result_text(&job), app.get_east_region().generate_text(PROMPT));
    assert_outcomes(&job, &["succeeded"]);
    let result = fetch_json(app.client.get(get_job_url(&job, "result_url"))).await;
    assert_eq!(result, job["result"]);

    let (log, request_id) =
        (app.host.get_log().get_text(), &app.get_east_region().get_call_log()[0].request_id);
    assert_eq!(job["attempts"][0]["request_id"], *request_id);
    assert!(log.contains(request_id));
    let token = get_status_url(&job).split_once("token=").unwrap().1;
    for secret in [PROMPT, get_result_text(&job), token, REGION_KEY, app.get_host_key()] {
        assert!(!log.contains(secret), "{secret} is in the log");
    }
    assert_eq!(app.host.get_log().list_lines(OutputStream::Stderr), [""; 0]);
    app.assert_no_violations();
}

#[tokio::test]
async fn job_succeeds_in_proxied_mode() {
    check_round_trip(&HostedApp::start().await).await;
}

#[tokio::test]
async fn job_succeeds_in_forwarded_mode() {
    let set_mode = |options| HostOptions { mode: HttpMode::Forwarded, ..options };
    check_round_trip(&HostedAppBuilder::default().with_options(set_mode).start().await).await;
}

#[tokio::test]
async fn plain_job_makes_at_most_seven_storage_calls_and_idle_app_makes_none() {
    let app = HostedApp::start().await;
    app.run_prompt("creates the container").await;
    sleep(Duration::from_secs(4)).await;

    // A stall can add a lease renewal or a state sync to one job, but a regression adds a call to all three.
    let mut calls_per_job = Vec::new();
    for completed_count in 2..=4 {
        app.storage_proxy.clear_calls();
        let job = app.submit_prompt(PROMPT).await;
        wait_until("the job is done", async || {
            app.host.get_log().get_counters("worker").success_count == completed_count
        })
        .await;
        sleep(Duration::from_secs(3)).await;
        let calls = app.storage_proxy.list_calls();
        assert_eq!(wait_for_completion(&app.client, &job).await["status"], "succeeded");
        if calls.len() <= 7 {
            return;
        }
        calls_per_job.push(calls);
    }
    panic!("every job made more than 7 storage calls: {calls_per_job:?}");
}
