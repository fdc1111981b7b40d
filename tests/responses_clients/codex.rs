//! The scenarios of [`crate::scenario`] with the Codex CLI, which always streams.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use axum::http::{StatusCode, Uri};
use tokio::process::Command;

use crate::scenario::{Scenario, ScenarioApp, ScenarioKind};
use crate::support::npm::install_packages;
use crate::support::prelude::*;

const PACKAGE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node/codex");
/// Disables telemetry, update checks and every feature that contacts another service.
const OFFLINE_CONFIG: &str = r#"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[features]
api_key_model_discovery = false
apps = false
daemon_auto_start = false
daemon_updates = false
model_catalog_lookup = false
plugins = false
remote_plugin = false
shell_snapshot = false
statsig_gates = false
"#;

/// Returns an outcome in the format of the scripts.
async fn run_codex(node_modules: &Path, proxy_url: &str, call: &Value) -> Value {
    let directory = TempDir::new().unwrap();
    let (model, base_url) = (get_string_field(call, "model"), get_string_field(call, "base_url"));
    // Without `stream_max_retries = 0`, Codex resends the request after a failed stream.
    let config = format!(
        r#"model = "{model}"
model_provider = "outlast"
{OFFLINE_CONFIG}
[model_providers.outlast]
name = "Outlast"
base_url = "{base_url}/openai/v1"
env_key = "OUTLAST_KEY"
stream_max_retries = 0
"#
    );
    fs::write(directory.path().join("config.toml"), config).unwrap();
    let mut command = Command::new(node_modules.join(".bin/codex"));
    command
        .args(["exec", "--json", "--strict-config", "--ephemeral", "--skip-git-repo-check"])
        .arg(get_string_field(call, "prompt"))
        .current_dir(directory.path())
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .envs(["HOME", "CODEX_HOME"].map(|name| (name, directory.path())))
        .envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, proxy_url)))
        .envs([("NO_PROXY", "127.0.0.1,localhost"), ("OUTLAST_KEY", CLIENT_KEY)])
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = timeout(Duration::from_secs(120), command.output()).await.unwrap().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let events: Vec<Value> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let last_event = events.last().unwrap_or_else(|| panic!("Codex printed no event: {stderr}"));
    if !output.status.success() {
        return json!({"raised": last_event["type"], "message": last_event["error"]["message"]});
    }
    let messages = events.iter().filter(|event| event["item"]["type"] == "agent_message");
    json!({"text": messages.map(|event| get_string_field(&event["item"], "text")).collect::<String>()})
}

async fn check_codex(scenarios: Vec<Scenario>) {
    let install_codex = || install_packages("codex", Path::new(PACKAGE_DIRECTORY));
    let node_modules = tokio::task::spawn_blocking(install_codex).await.unwrap();
    // The proxy rejects and records each request to a host other than loopback.
    let external_uris = Arc::new(Mutex::new(Vec::new()));
    let recorded_uris = external_uris.clone();
    let reject_request = async move |uri: Uri| {
        recorded_uris.lock().push(uri);
        StatusCode::FORBIDDEN
    };
    let proxy_url = start_mock_server(Router::new().fallback(reject_request)).await;

    let scenario_app = ScenarioApp::start(scenarios).await;
    let calls = scenario_app.build_calls();
    let outcomes = join_all(calls.iter().map(|call| run_codex(&node_modules, &proxy_url, call))).await;
    assert_eq!(*external_uris.lock(), [] as [Uri; 0]);
    scenario_app.assert_outcomes(&outcomes);
}

#[tokio::test]
#[ignore = "slow: installs the Codex CLI"]
async fn codex_fails_over_between_turns_and_fails_on_a_truncated_stream() {
    // This built-in tool runs no shell command.
    let tool_loop = Scenario {
        tool_call: concat!(r#"view_image {"path":""#, env!("CARGO_MANIFEST_DIR"), r#"/docs/dashboard.png"}"#),
        tool_output: "data:image/",
        ..Scenario::new(ScenarioKind::ToolLoop, true, json!({}))
    };
    check_codex(vec![tool_loop, Scenario::new(ScenarioKind::TruncatedStream, true, json!({}))]).await;
}

#[tokio::test]
#[ignore = "slow: installs the Codex CLI"]
async fn codex_follows_redirects() {
    check_codex(vec![Scenario::new(ScenarioKind::LongCall, true, json!({}))]).await;
}

#[tokio::test]
#[ignore = "slow: installs the Codex CLI"]
async fn codex_accepts_a_heartbeat_during_reasoning() {
    check_codex(vec![Scenario::new(ScenarioKind::LongReasoning, true, json!({}))]).await;
}
