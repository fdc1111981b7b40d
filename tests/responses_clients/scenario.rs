//! Conversations that every client must handle, and their assertions.
//!
//! Each script reads a list of calls (`base_url`, `key`, `model`, `prompt`, `stream`, and the scenario's
//! `options`). It offers the tool `get_weather`, and runs until the model stops calling tools. For each call
//! it prints `text`, and after an exception also its class in `raised` and its `message`.

use std::process::Command;

use outlast::upstream::simulator::{CallRecord, ReceivedRequest};

use crate::fixture::{configure_short_timeouts, run_json_command};
use crate::support::host::HttpMode;
use crate::support::prelude::*;

const HTTP_WAIT: &str = "1s";
/// Exceeds [`HTTP_WAIT`].
const LONG_CALL_PROMPT: &str = "[[think:4]]";
/// Exceeds the heartbeat interval of 15 s.
const LONG_REASONING_PROMPT: &str = "[[think:19]]";
/// Generates text for 2 s before the stream is truncated.
const TRUNCATED_PROMPT: &str = "[[tokens:400]]";

/// Takes the name of a script.
pub type CommandBuilder = fn(&str) -> Command;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScenarioKind {
    /// The primary region calls a tool, and is down when the client sends the tool's output.
    ToolLoop,
    /// The stream ends prematurely after some text.
    TruncatedStream,
    /// The first output takes longer than `OUTLAST__HTTP_WAIT`.
    LongCall,
    /// A reasoning item stays open for longer than the heartbeat interval.
    LongReasoning,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub kind: ScenarioKind,
    pub is_streamed: bool,
    /// Client-specific fields of the call.
    pub options: Value,
    /// `NAME JSON_ARGUMENTS` of the model's tool call.
    pub tool_call: &'static str,
    /// A substring of the expected tool output.
    pub tool_output: &'static str,
}

impl Scenario {
    pub fn new(kind: ScenarioKind, is_streamed: bool, options: Value) -> Scenario {
        let (tool_call, tool_output) = (r#"get_weather {"city":"Oslo"}"#, "Sunny in Oslo");
        Scenario { kind, is_streamed, options, tool_call, tool_output }
    }

    pub fn build_prompt(&self) -> String {
        match self.kind {
            ScenarioKind::ToolLoop => format!("Grüße [[tool:{}]]", self.tool_call),
            ScenarioKind::TruncatedStream => TRUNCATED_PROMPT.into(),
            ScenarioKind::LongCall => LONG_CALL_PROMPT.into(),
            ScenarioKind::LongReasoning => LONG_REASONING_PROMPT.into(),
        }
    }
}

/// A plain and a streamed tool loop for each of `options`, and one truncated stream.
pub fn build_scenarios(options: &[Value]) -> Vec<Scenario> {
    let tool_loops = options.iter().flat_map(|options| {
        [false, true].map(|is_streamed| Scenario::new(ScenarioKind::ToolLoop, is_streamed, options.clone()))
    });
    tool_loops.chain([Scenario::new(ScenarioKind::TruncatedStream, true, options[0].clone())]).collect()
}

pub fn build_reasoning_profile(mut profile: Profile) -> Profile {
    profile.responses.emits_reasoning = true;
    profile
}

/// Each scenario has its own model and two regions, so that scenarios share no circuit breaker.
pub struct ScenarioApp {
    pub app: HostedApp,
    scenarios: Vec<Scenario>,
}

/// Clients detect a reasoning model by the prefix of its name.
fn format_model(index: usize) -> String {
    format!("gpt-5-test{index}")
}

fn format_region_names(index: usize) -> [String; 2] {
    [format!("east{index}"), format!("west{index}")]
}

fn find_item<'a>(request: &'a ReceivedRequest, item_type: &str) -> Option<&'a Value> {
    request.responses.as_ref()?.items.iter().find(|item| item["type"] == item_type)
}

impl ScenarioApp {
    pub async fn start(scenarios: Vec<Scenario>) -> ScenarioApp {
        let has_long_call = scenarios.iter().any(|scenario| scenario.kind == ScenarioKind::LongCall);
        let mut builder = if has_long_call {
            configure_short_timeouts(HttpMode::Proxied, HTTP_WAIT)
        } else {
            HostedAppBuilder::default().with_setting("OUTLAST__CLIENTS__SHOP__KEY", CLIENT_KEY)
        };
        builder.regions.clear();
        for (index, scenario) in scenarios.iter().enumerate() {
            let profile = match scenario.kind {
                ScenarioKind::ToolLoop | ScenarioKind::LongReasoning => {
                    build_reasoning_profile(Profile::instant())
                }
                ScenarioKind::TruncatedStream => build_reasoning_profile(Profile::default()),
                // A reasoning item would start the client's stream before the redirect.
                ScenarioKind::LongCall => Profile::instant(),
            };
            for name in format_region_names(index) {
                let setting_name = format!("OUTLAST__DEPLOYMENTS__{}__DEPLOYMENT", name.to_uppercase());
                builder = builder.with_setting(&setting_name, format_model(index));
                builder.regions.push((name.leak(), profile.clone()));
            }
        }
        let scenario_app = ScenarioApp { app: builder.start().await, scenarios };
        for (index, scenario) in scenario_app.scenarios.iter().enumerate() {
            let [east, west] = scenario_app.get_regions(index);
            match scenario.kind {
                ScenarioKind::ToolLoop => {
                    let region = east.clone();
                    east.set_hook(move |request| {
                        if find_item(request, "function_call_output").is_some() {
                            region.set_condition(Condition::DOWN);
                        }
                        None
                    });
                }
                ScenarioKind::TruncatedStream => {
                    east.set_condition(Condition::Truncating(1.0));
                    west.set_condition(Condition::Truncating(1.0));
                }
                ScenarioKind::LongCall | ScenarioKind::LongReasoning => {}
            }
        }
        scenario_app
    }

    pub fn get_regions(&self, index: usize) -> [&Region; 2] {
        format_region_names(index).map(|name| self.app.get_region(&name))
    }

    pub fn build_calls(&self) -> Vec<Value> {
        let build_call = |(index, scenario): (usize, &Scenario)| {
            json!({
                "base_url": self.app.get_url("/api"), "key": CLIENT_KEY, "model": format_model(index),
                "prompt": scenario.build_prompt(), "stream": scenario.is_streamed, "options": scenario.options,
            })
        };
        self.scenarios.iter().enumerate().map(build_call).collect()
    }

    pub async fn run_script(&self, script_name: &'static str, build_command: CommandBuilder) -> Vec<Value> {
        run_json_command(script_name, move || build_command(script_name), self.build_calls().into()).await
    }

    /// `outcomes` has one element for each scenario.
    pub fn assert_outcomes(&self, outcomes: &[Value]) {
        assert_eq!(outcomes.len(), self.scenarios.len());
        for (index, (scenario, outcome)) in self.scenarios.iter().zip(outcomes).enumerate() {
            let [east, west] = self.get_regions(index);
            let expected_text = east.generate_text(&scenario.build_prompt());
            // A background call continues without its connection, so its client receives the whole text.
            if scenario.kind == ScenarioKind::TruncatedStream && scenario.options["background"] != true {
                assert!(outcome["raised"].is_string(), "{scenario:?}: {outcome}");
                assert_contains(get_string_field(outcome, "message"), "mid-stream");
                // Codex prints only complete messages.
                if let Some(text) = outcome["text"].as_str() {
                    assert!(!text.is_empty() && expected_text.starts_with(text), "{scenario:?}: {outcome}");
                }
                continue;
            }
            assert_eq!(outcome, &json!({"text": expected_text}), "{scenario:?}");
            if scenario.kind == ScenarioKind::ToolLoop {
                assert_failover(scenario, east, west);
            } else {
                assert_eq!(
                    (east.get_stats().call_count, west.get_stats().call_count),
                    (1, 0),
                    "{scenario:?}"
                );
            }
        }
        self.app.assert_no_violations();
    }
}

/// Asserts that `east` served the first turn, and `west` the second.
fn assert_failover(scenario: &Scenario, east: &Region, west: &Region) {
    // The prompt filter excludes circuit breaker probes.
    let [east_calls, west_calls] = [east, west].map(|region| {
        let mut calls = region.get_call_log();
        calls.retain(|call| call.request.prompt == scenario.build_prompt());
        calls
    });
    let list_turns = |calls: &[CallRecord]| -> Vec<_> {
        let get_turn = |request| if find_item(request, "function_call_output").is_some() { 2 } else { 1 };
        calls.iter().map(|call| (get_turn(&call.request), call.status.unwrap())).collect()
    };
    // One job cannot open a circuit breaker, so it retries `east` if its backoff expires before `west` succeeds.
    let mut east_turns = list_turns(&east_calls);
    east_turns.dedup_by(|turn, previous_turn| turn == previous_turn && turn.1 == 503);
    assert_eq!(east_turns, [(1, 200), (2, 503)], "{scenario:?}");
    // `west` rejects the reasoning of `east`, and then accepts the portable input.
    assert_eq!(list_turns(&west_calls), [(2, 400), (2, 200)], "{scenario:?}");
    let original_request = &east_calls[1].request;
    assert!(
        find_item(original_request, "reasoning").is_some(),
        "{scenario:?}: no reasoning item was replayed"
    );
    let portable_request = &west_calls[1].request;
    let tool_output = &find_item(portable_request, "function_call_output").unwrap()["output"];
    assert_contains(&tool_output.to_string(), scenario.tool_output);
}
