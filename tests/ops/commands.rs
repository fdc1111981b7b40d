//! `diagnose` and `report` of the built binary, on the embedded store and on Azure Storage.

use std::path::Path;
use std::process::Command;

use http::{HeaderMap, StatusCode};

use crate::support::prelude::*;
use crate::{INJECTION_PAYLOAD, assert_exit_code, build_injection_error, run_dashboard_scenario};

fn build_command(directory: &Path, command_line: &str, settings: &[(&str, &str)]) -> Command {
    let mut command = build_outlast_command(directory, settings);
    command.args(command_line.split(' '));
    command
}

fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[tokio::test]
async fn diagnose_and_report_work_while_serve_is_running() {
    let (directory, region) = (tempfile::tempdir().unwrap(), Region::new("east", Profile::instant(), 1));
    let region_server = region.listen().unwrap();
    let url = region_server.get_url();
    let settings = [("AZURE_OPENAI_ENDPOINT", url.as_str()), ("AZURE_OPENAI_API_KEY", "a-secret-key")];
    let run_command = async |expected_code, command_line| {
        assert_exit_code(expected_code, build_command(directory.path(), command_line, &settings)).await
    };

    assert!(run_command(1, "report").await.contains("--data"));
    assert!(run_command(1, "report --data typo").await.contains("--data typo is not a directory"));
    assert!(run_command(1, "report --data .").await.contains("cannot open the data directory"));
    assert!(run_command(1, "report --since soon").await.contains("since must be"));
    assert!(run_command(1, "diagnose --model m --data typo").await.contains("Storage: Not working"));
    let output = assert_exit_code(1, build_command(directory.path(), "diagnose", &[])).await;
    assert_contains(&output, "AZURE_OPENAI_ENDPOINT");
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);

    let server = ServeProcess::start(directory.path(), &[], &settings);
    assert!(run_command(0, "report").await.contains("No stored job"));
    enqueue_error(&region, 503, "Busy", "");
    let mut request = build_chat_request("hello");
    request["model"] = "m".into();
    let job = submit_job(create_client().post(format!("{}/chat", server.url)).json(&request)).await;
    let job = wait_for_completion(&create_client(), &job).await;
    let markdown = run_command(0, "report --since 2h --data outlast-data").await;
    assert!(markdown.contains("`503 Busy` × 1"), "{markdown}");
    assert!(markdown.contains(job["attempts"][0]["request_id"].as_str().unwrap()));
    assert_eq!(parse_json(&run_command(0, "report --json").await)["jobs"]["succeeded"], 1);

    region.set_condition(Condition::InvalidApiKey);
    let output = run_command(1, "diagnose --model m --json").await;
    assert!(!output.contains("a-secret-key"));
    let diagnosis = parse_json(&output);
    assert_eq!(diagnosis["deployments"][0]["verdict"], "misconfigured");
    assert_eq!(diagnosis["deployments"][0]["url"], format!("{url}/openai/v1/chat/completions"));
    assert_eq!(diagnosis["storage"]["name"], "the directory outlast-data");
    assert_eq!(diagnosis["storage"]["error"], Value::Null);
}

#[tokio::test]
async fn hosted_dashboard_diagnose_and_report_read_azure_storage() {
    let app = HostedApp::start().await;
    assert_eq!(app.client.get(app.get_url("/api/ops")).send().await.unwrap().status(), 401);
    app.get_east_region().enqueue_responses([build_injection_error()]);
    app.run_prompt("hello").await;
    run_dashboard_scenario(&["hosted", &app.get_url("/api/ops"), app.get_host_key(), INJECTION_PAYLOAD])
        .await;
    app.assert_no_violations();

    let (directory, connection_string) = (tempfile::tempdir().unwrap(), app.azurite.get_connection_string());
    let run_command = async |expected_code, command_line| {
        let settings = [("AzureWebJobsStorage", &*connection_string)];
        assert_exit_code(expected_code, build_command(directory.path(), command_line, &settings)).await
    };
    let report = parse_json(&run_command(0, "report --json").await);
    assert_eq!(report["incidents"][0]["samples"][0]["request_id"], INJECTION_PAYLOAD);
    assert_eq!(report["calls"]["total"], 2);
    assert!(run_command(1, "diagnose").await.contains("Storage: Healthy"));
}

#[tokio::test]
async fn managed_identity_token_request_ignores_http_proxy() {
    let issue_token = async |headers: HeaderMap| {
        assert_eq!(headers["x-identity-header"], "platform-secret");
        Json(
            json!({"access_token": "entra-token", "expires_on": "4102444800", "token_type": "Bearer", "resource": "r"}),
        )
    };
    let token_service = start_mock_server(Router::new().fallback(issue_token)).await;
    let rejecting_proxy = start_mock_server(Router::new().fallback(StatusCode::FORBIDDEN)).await;
    let region =
        Region::new("east", Profile { api_key: Some("entra-token".into()), ..Profile::instant() }, 1);
    let region_server = region.listen().unwrap();
    let settings = [
        ("AZURE_OPENAI_ENDPOINT", &*region_server.get_url().replace("127.0.0.1", "localhost")),
        ("IDENTITY_ENDPOINT", &token_service),
        ("IDENTITY_HEADER", "platform-secret"),
        ("HTTP_PROXY", &rejecting_proxy),
        ("NO_PROXY", "localhost"),
    ];
    let directory = tempfile::tempdir().unwrap();
    let output = assert_exit_code(0, build_command(directory.path(), "diagnose --model m", &settings)).await;
    assert_eq!(region.get_stats().success_count, 1, "{output}");
}
