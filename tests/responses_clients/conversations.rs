//! The scenarios of [`crate::scenario`] with SDKs and agent frameworks.

use std::path::Path;
use std::process::Command;

use crate::fixture::run_json_command;
use crate::scenario::{CommandBuilder, Scenario, ScenarioApp, ScenarioKind, build_scenarios};
use crate::support::npm::build_node_command;
use crate::support::prelude::*;
use crate::support::python::{build_python_command, install_venv};

const PYTHON_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python");

/// Runs a script of `tests/python` with the packages of `tests/python/agent_frameworks`.
fn build_agent_command(script_name: &str) -> Command {
    let directory = Path::new(PYTHON_DIRECTORY);
    let mut command = Command::new(install_venv("agent-frameworks", &directory.join("agent_frameworks")));
    command.arg("-B").arg(directory.join(script_name));
    command
}

async fn check_client(script_name: &'static str, build_command: CommandBuilder, scenarios: Vec<Scenario>) {
    let scenario_app = ScenarioApp::start(scenarios).await;
    scenario_app.assert_outcomes(&scenario_app.run_script(script_name, build_command).await);
}

/// With `store`, the script sends `previous_response_id`. Otherwise it replays the encrypted reasoning.
fn build_sdk_scenarios() -> Vec<Scenario> {
    let options = [(false, true), (true, false)]
        .map(|(is_azure, is_stored)| json!({"azure": is_azure, "store": is_stored}));
    let mut scenarios = build_scenarios(&options);
    for options in [json!({"stream_helper": true}), json!({"background": true})] {
        scenarios.push(Scenario::new(ScenarioKind::TruncatedStream, true, options));
    }
    scenarios
}

#[tokio::test]
async fn python_sdk_fails_over_between_turns_and_raises_on_a_truncated_stream() {
    check_client("responses_sdk.py", build_python_command, build_sdk_scenarios()).await;
}

#[tokio::test]
async fn node_sdk_fails_over_between_turns_and_raises_on_a_truncated_stream() {
    check_client("responses-sdk.cjs", build_node_command, build_sdk_scenarios()).await;
}

#[tokio::test]
async fn ai_sdk_fails_over_between_turns_and_raises_on_a_truncated_stream() {
    // By default, the AI SDK replays items as `item_reference`.
    let scenarios = build_scenarios(&[json!({}), json!({"store": false})]);
    check_client("responses-ai-sdk.cjs", build_node_command, scenarios).await;
}

#[tokio::test]
#[ignore = "slow: imports LangChain"]
async fn langchain_fails_over_between_turns_and_raises_on_a_truncated_stream() {
    let scenarios = build_scenarios(&[json!({}), json!({"use_previous_response_id": true})]);
    check_client("responses_langchain.py", build_python_command, scenarios).await;
}

#[tokio::test]
#[ignore = "slow: installs and imports the OpenAI Agents SDK"]
async fn agents_sdk_fails_over_between_turns_and_raises_on_a_truncated_stream() {
    let scenarios = build_scenarios(&[json!({}), json!({"auto_previous_response_id": true})]);
    check_client("responses_agents_sdk.py", build_agent_command, scenarios).await;
}

#[tokio::test]
#[ignore = "slow: installs and imports pydantic-ai"]
async fn pydantic_ai_fails_over_between_turns_and_raises_on_a_truncated_stream() {
    check_client("responses_pydantic_ai.py", build_agent_command, build_scenarios(&[json!({})])).await;
}

#[tokio::test]
#[ignore = "slow: installs and imports pydantic-ai"]
async fn pydantic_ai_follows_redirects_only_with_an_openai_client() {
    let scenarios =
        [false, true].map(|is_streamed| Scenario::new(ScenarioKind::LongCall, is_streamed, json!({})));
    let scenario_app = ScenarioApp::start(scenarios.into()).await;
    let script_name = "responses_pydantic_ai.py";
    scenario_app.assert_outcomes(&scenario_app.run_script(script_name, build_agent_command).await);

    let mut call = scenario_app.build_calls().swap_remove(0);
    call["options"]["default_http_client"] = true.into();
    let outcomes = run_json_command(script_name, || build_agent_command(script_name), json!([call])).await;
    assert_contains(&outcomes[0]["message"].to_string(), "303");
}

#[tokio::test]
#[ignore = "slow: waits for a heartbeat"]
async fn clients_accept_a_heartbeat_during_reasoning() {
    let sdk_options =
        [json!({}), json!({"stream_helper": true}), json!({"stream_helper": true, "background": true})];
    let default_options = &sdk_options[..1];
    let clients: [(_, CommandBuilder, &[Value]); _] = [
        ("responses_sdk.py", build_python_command, &sdk_options),
        ("responses-sdk.cjs", build_node_command, &sdk_options),
        ("responses-ai-sdk.cjs", build_node_command, default_options),
        ("responses_langchain.py", build_python_command, default_options),
        ("responses_agents_sdk.py", build_agent_command, default_options),
        ("responses_pydantic_ai.py", build_agent_command, default_options),
    ];
    // The last scenario is read without an SDK, to show that the stream has a heartbeat.
    let all_options = clients.iter().flat_map(|(_, _, options)| *options).chain(default_options);
    let scenarios =
        all_options.map(|options| Scenario::new(ScenarioKind::LongReasoning, true, options.clone()));
    let scenario_app = ScenarioApp::start(scenarios.collect()).await;
    let mut calls = scenario_app.build_calls().into_iter();
    let script_runs = clients.map(|(script_name, build_command, options)| {
        run_json_command(
            script_name,
            move || build_command(script_name),
            calls.by_ref().take(options.len()).collect(),
        )
    });
    let (outcomes, raw_outcome) = tokio::join!(
        join_all(script_runs),
        read_stream_with_heartbeat(&scenario_app.app, calls.next().unwrap())
    );
    scenario_app.assert_outcomes(&[outcomes.concat(), vec![raw_outcome]].concat());
}

/// Asserts that `response.in_progress` follows the first item's start. Returns an outcome.
async fn read_stream_with_heartbeat(app: &HostedApp, call: Value) -> Value {
    let body = json!({"model": call["model"], "input": call["prompt"], "stream": true});
    let request = app.client.post(app.get_url("/api/openai/v1/responses")).bearer_auth(CLIENT_KEY);
    let stream_text = request.json(&body).send().await.unwrap().text().await.unwrap();
    assert_contains(
        stream_text.split_once("response.output_item.added").unwrap().1,
        "event: response.in_progress",
    );
    let payloads = stream_text.lines().filter_map(|line| line.strip_prefix("data: "));
    let events: Vec<Value> = payloads.map(|payload| serde_json::from_str(payload).unwrap()).collect();
    json!({"text": events.iter().filter_map(|event| event["delta"].as_str()).collect::<String>()})
}
