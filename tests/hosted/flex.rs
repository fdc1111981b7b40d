//! Tests the handler with the Bicep template's settings against the emulator's Flex Consumption rules.

use crate::support::host::LogLevel;
use crate::support::host::storage_proxy::StorageFault;
use crate::support::prelude::*;

const HTTP_CONCURRENCY: usize = 6;

/// Evaluates the line `NAME: httpConcurrency * N` in app.bicep for the setting `name`.
fn read_template_setting(name: &str) -> usize {
    let mut template_lines = include_str!("../../infra/modules/app.bicep").lines();
    let factor =
        template_lines.find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(": httpConcurrency * "));
    HTTP_CONCURRENCY * factor.unwrap().parse::<usize>().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn http_scales_out_before_waiting_requests_are_shed() {
    let setting_names =
        ["OUTLAST__MAX_WAITING_REQUESTS", "AzureFunctionsJobHost__extensions__http__maxConcurrentRequests"];
    let builder = setting_names.iter().fold(HostedAppBuilder::default(), |builder, name| {
        builder.with_setting(name, read_template_setting(name))
    });
    let app = builder.with_workers(0).start().await;
    // Polls of bulk jobs are the first to be shed.
    let job =
        submit_job(app.post("/api/chat").header("outlast-class", "bulk").json(&build_chat_request("q")))
            .await;
    let long_poll_url = format!("{}&wait=200", get_status_url(&job));
    let mut polls: JoinSet<_> = (0..9).map(|_| app.client.get(&long_poll_url).send()).collect();
    polls.join_next().await.unwrap().unwrap().unwrap();
    assert_eq!(app.host.get_http_instance_target(HTTP_CONCURRENCY), 2);
}

#[tokio::test]
async fn host_logs_warnings_and_errors_at_their_own_levels() {
    let app =
        HostedAppBuilder::default().with_workers(0).with_setting("OUTLAST__MAX_ATEMPTS", 3).start().await;
    app.storage_proxy.inject_fault(StorageFault::Busy);
    app.get("/api/ops/health").send().await.unwrap();
    for (level, log_message) in [
        (LogLevel::Information, "handler started"),
        (LogLevel::Warning, "a request failed on storage"),
        (LogLevel::Error, "bad setting"),
    ] {
        wait_until(log_message, async || {
            app.host.get_log().list_traces(level).concat().contains(log_message)
        })
        .await;
    }
}
