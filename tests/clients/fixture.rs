//! Shared fixtures of the client tests.

use std::collections::HashSet;
use std::process::{Command, Stdio};

use outlast::upstream::simulator::BodyEnd;
use tokio::io::AsyncWriteExt;

use crate::support::host::{HostOptions, HttpMode};
use crate::support::npm::build_node_command;
use crate::support::prelude::*;
use crate::support::python::build_python_command;

/// The first call whose prompt contains this marker emits [`PARTIAL_OUTPUT`] and then ends prematurely.
pub const INTERRUPTED_PROMPT: &str = "interrupt once";
pub const PARTIAL_OUTPUT: &str = "partial output";
/// Wall-clock time for a reader to connect on a loaded machine.
pub const INTERRUPTION_DELAY: Duration = Duration::from_secs(10);
/// Emulates the platform's 230 s idle timeout. Far above `http_wait`, as a margin for loaded machines.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(6);

/// Sets `OUTLAST__HTTP_WAIT` to `http_wait` and the host's idle timeout to [`IDLE_TIMEOUT`].
pub fn configure_short_timeouts(mode: HttpMode, http_wait: &str) -> HostedAppBuilder {
    HostedAppBuilder::default()
        .with_setting("OUTLAST__CLIENTS__SHOP__KEY", CLIENT_KEY)
        .with_setting("OUTLAST__HTTP_WAIT", http_wait)
        .with_options(|options| HostOptions { mode, idle_timeout: IDLE_TIMEOUT, ..options })
}

pub fn interrupt_first_call(region: &Region, delay: Duration) {
    let interrupted_prompts = Mutex::new(HashSet::new());
    region.set_hook(move |call| {
        let chunk =
            json!({"choices": [{"index": 0, "delta": {"role": "assistant", "content": PARTIAL_OUTPUT}}]});
        (call.prompt.contains(INTERRUPTED_PROMPT) && interrupted_prompts.lock().insert(call.prompt.clone()))
            .then(|| {
                MockResponse::new_stream()
                    .with_event(Duration::ZERO, chunk)
                    .with_chunk(delay, ":\n\n")
                    .with_body_end(BodyEnd::Truncated)
            })
    });
}

pub fn headers_to_json(headers: &http::HeaderMap) -> Value {
    headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect()
}

/// Runs a script of `tests/python` or `tests/node` that reads JSON and prints a JSON array.
pub async fn run_script(script_name: &'static str, input: Value) -> Vec<Value> {
    let build_command = move || -> Command {
        if script_name.ends_with(".py") {
            build_python_command(script_name)
        } else {
            build_node_command(script_name)
        }
    };
    run_json_command(script_name, build_command, input).await
}

/// Like [`run_script`], for a script with its own packages. `build_command` may block to install them.
pub async fn run_json_command(
    script_name: &str,
    build_command: impl FnOnce() -> Command + Send + 'static,
    input: Value,
) -> Vec<Value> {
    let mut command =
        tokio::process::Command::from(tokio::task::spawn_blocking(build_command).await.unwrap());
    command.env("NO_PROXY", "*").env("no_proxy", "*").kill_on_drop(true);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.to_string().as_bytes()).await.unwrap();
    let output = timeout(Duration::from_secs(120), child.wait_with_output());
    let output = output.await.unwrap_or_else(|_| panic!("{script_name} timed out after 120 s")).unwrap();
    assert!(output.status.success(), "{script_name}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
