//! Cancellation, storage faults, the sweep and invalid settings, with the real Azure store.

use outlast::storage::AzureStore;

use crate::support::host::storage_proxy::StorageFault;
use crate::support::host::{Host, Role};
use crate::support::prelude::*;

fn count_prompt_calls(app: &HostedApp, prompt: &str) -> usize {
    app.get_east_region().get_call_log().iter().filter(|call| call.request.prompt == prompt).count()
}

/// Asserts that `request` returns 503 with `error_code`, and returns the response body.
async fn expect_unavailable(request: reqwest::RequestBuilder, error_code: &str) -> String {
    let response = request.json(&build_chat_request("rejected")).send().await.unwrap();
    assert_eq!(response.status().as_u16(), 503);
    assert_eq!(response.headers()["x-ms-error-code"].to_str().unwrap(), error_code);
    assert!(response.headers().contains_key("retry-after"));
    response.text().await.unwrap()
}

async fn check_cancel_closes_upstream_connection(app: &HostedApp) {
    let job = app.submit_prompt("[[think:400]]").await;
    wait_until("the call is open", async || app.get_stats().open_count == 1).await;
    let response = app.client.post(get_status_url(&job).replace('?', "/cancel?")).send().await.unwrap();
    assert_eq!(response.json::<Value>().await.unwrap()["status"], "canceled");
    wait_until("the connection has closed", async || app.get_stats().dropped_count == 1).await;
}

async fn check_writes_with_lost_responses_are_detected(app: &HostedApp) {
    let mut write_count = 0;
    app.storage_proxy.set_fault_rule(move |call| {
        let is_record_write = call.method == "PUT" && call.path.contains("jobs") && call.kind == "blob";
        write_count += u32::from(is_record_write);
        (is_record_write && write_count % 2 == 1).then_some(StorageFault::ResponseLost)
    });
    let job = app.run_prompt("lost responses").await;
    assert_eq!((list_outcomes(&job), count_prompt_calls(app, "lost responses")), (vec!["succeeded"], 1));
    app.storage_proxy.clear_faults();
}

async fn check_outage_rejects_jobs_and_retains_model_response(app: &HostedApp) {
    let (region, prompt) = (app.get_east_region(), "[[think:2]]");
    let initial_success_count = region.get_stats().success_count;
    let job = app.submit_prompt(prompt).await;
    wait_until("the call has started", async || count_prompt_calls(app, prompt) == 1).await;
    app.storage_proxy.inject_fault(StorageFault::Busy);
    expect_unavailable(app.post("/api/chat"), "storage_unavailable").await;
    wait_until("the model has responded", async || region.get_stats().success_count > initial_success_count)
        .await;
    app.storage_proxy.inject_fault(StorageFault::Reset);
    expect_unavailable(app.post("/api/chat"), "storage_unavailable").await;

    app.storage_proxy.clear_faults();
    assert_outcomes(&wait_for_completion(&app.client, &job).await, &["succeeded"]);
    assert_eq!((count_prompt_calls(app, prompt), count_prompt_calls(app, "rejected")), (1, 0));
}

#[tokio::test]
async fn cancel_closes_upstream_call_and_storage_faults_lose_no_data() {
    let app = HostedApp::start().await;
    check_cancel_closes_upstream_connection(&app).await;
    check_writes_with_lost_responses_are_detected(&app).await;
    check_outage_rejects_jobs_and_retains_model_response(&app).await;
    app.assert_no_violations();
}

#[tokio::test]
async fn sweep_requeues_poisoned_job_and_deletes_it_after_retention() {
    let mut app =
        HostedAppBuilder::default().with_workers(0).with_setting("OUTLAST__RETENTION", "1s").start().await;
    let (queue, poison_queue) = (app.get_queue("chat-jobs"), app.get_queue("chat-jobs-poison"));
    app.submit_prompt("poisoned").await;
    let message = queue.receive(1, Duration::from_mins(10)).await.unwrap().remove(0);
    poison_queue.send(&message.message_text.unwrap()).await.unwrap();
    // The host moves this message to the poison queue, because its text is not base64.
    queue.send("not base64!").await.unwrap();
    app.add_worker().await;
    wait_until("both messages are poisoned", async || poison_queue.get_depth().await.unwrap() == 2).await;

    app.workers[0].fire_timer("sweep").await.unwrap();
    assert_eq!(poison_queue.get_depth().await.unwrap(), 0);
    wait_until("the job has run", async || app.get_stats().success_count == 1).await;

    let store = AzureStore::new(&app.azurite.get_storage_settings()).unwrap();
    wait_until("the job is deleted", async || {
        app.workers[0].fire_timer("sweep").await.unwrap();
        store.list(keys::JOBS_PREFIX, None, 10).await.unwrap().entries.is_empty()
    })
    .await;
    app.assert_no_violations();
}

#[tokio::test]
async fn invalid_settings_defer_jobs_without_crashing() {
    let mut app = HostedAppBuilder::default().with_workers(0).start().await;
    let job = app.submit_prompt("accepted before the misconfiguration").await;
    let options = HostedAppBuilder::default()
        .with_setting("AzureWebJobsStorage", app.azurite.get_connection_string())
        .with_setting("OUTLAST__MAX_ATEMPTS", 3)
        .options;
    let host = Host::start(options).unwrap();
    let _http_instance = host.start_instance(Role::Http).await.unwrap();
    app.workers.push(host.start_instance(Role::from_functions(&["worker", "sweep"])).await.unwrap());

    let request =
        app.client.post(host.get_url() + "/api/chat").header("x-functions-key", host.get_host_key());
    assert!(expect_unavailable(request, "bad_settings").await.contains("OUTLAST__MAX_ATEMPTS"));
    wait_until("the job is deferred", async || host.get_log().get_counters("worker").success_count > 0).await;
    let status_url = get_status_url(&job).replace(&app.host.get_url(), &host.get_url());
    let job = fetch_json(app.client.get(status_url)).await;
    assert_eq!(job["waiting"]["reason"], "settings");

    app.workers[0].fire_timer("sweep").await.unwrap();
    assert_eq!(
        (host.get_log().get_counters("worker").failure_count, host.get_log().list_violations()),
        (0, vec![])
    );
}

#[tokio::test]
async fn handler_reports_missing_storage_setting_without_exiting() {
    let host = Host::start(HostedAppBuilder::default().options).unwrap();
    let http_instance = host.start_instance(Role::Http).await.unwrap();
    let pid = http_instance.get_handler_pid().await.unwrap();
    for _ in 0..4 {
        let request =
            create_client().post(host.get_url() + "/api/chat").header("x-functions-key", host.get_host_key());
        assert!(expect_unavailable(request, "bad_settings").await.contains("AzureWebJobsStorage"));
    }
    assert_eq!(
        (http_instance.get_handler_pid().await.unwrap(), host.get_log().list_violations()),
        (pid, vec![])
    );
}

#[tokio::test]
async fn jobs_poisoned_by_invalid_storage_setting_run_after_it_is_corrected() {
    let mut app = HostedAppBuilder::default().with_workers(0).start().await;
    let job = app.submit_prompt("accepted before the misconfiguration").await;
    let mut options =
        HostedAppBuilder::default().with_setting("AzureWebJobsStorage", "AccountName=only").options;
    options.host_connection_string = Some(app.azurite.get_connection_string());
    let host = Host::start(options.with_host_json("extensions.queues.maxDequeueCount", 1)).unwrap();
    let misconfigured_worker = host.start_instance(Role::from_functions(&["worker"])).await.unwrap();
    let poison_queue = app.get_queue("chat-jobs-poison");
    wait_until("the message is poisoned", async || poison_queue.get_depth().await.unwrap() == 1).await;
    misconfigured_worker.kill_instance().await;

    app.add_worker().await;
    app.workers[0].fire_timer("sweep").await.unwrap();
    assert_outcomes(&wait_for_completion(&app.client, &job).await, &["succeeded"]);
    assert_eq!(host.get_log().list_violations(), []);
}
