//! Operator tools: `demo`, `diagnose`, `report`, the `ops` routes and the dashboard.

#[path = "../support/mod.rs"]
mod support;

mod aggregation;
mod commands;
mod demo;
mod diagnose;
mod docs;
mod health;
mod report;
mod routes;

use std::process::Command;

use outlast::upstream::simulator::MockResponse;

const INJECTION_PAYLOAD: &str = "<img src=x onerror=alert(1)>`|[a](b)";

/// An error response with HTML and Markdown in every upstream-controlled field.
fn build_injection_error() -> MockResponse {
    MockResponse::from_error(500, INJECTION_PAYLOAD, INJECTION_PAYLOAD)
        .with_header("apim-request-id", INJECTION_PAYLOAD)
        .with_header("x-ms-region", INJECTION_PAYLOAD)
}

/// Asserts that `command` exits with `expected_code`. Returns stdout, or stderr if stdout is empty.
async fn assert_exit_code(expected_code: i32, command: Command) -> String {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(expected_code), "{stdout}\n{stderr}");
    if stdout.is_empty() { stderr } else { stdout }
}

/// Runs one scenario of `tests/node/dashboard.cjs`.
async fn run_dashboard_scenario(arguments: &[&str]) {
    let mut node =
        tokio::task::spawn_blocking(|| support::npm::build_node_command("dashboard.cjs")).await.unwrap();
    node.args(arguments);
    assert_exit_code(0, node).await;
}
