//! Runs the real host from Azure Functions Core Tools, with Azurite and a simulated region.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use crate::jobs::{PROMPT, run_plain_and_streamed_jobs};
use crate::support::azurite::Azurite;
use crate::support::prelude::*;

const MISSING_FUNC_MESSAGE: &str =
    "this test needs `func` on PATH: npm install --global azure-functions-core-tools@4";
/// The first start downloads the extension bundle.
const STARTUP_TIMEOUT: Duration = Duration::from_mins(5);

struct FuncProcess(Child);

/// `func` from npm is a wrapper script, so kill its process group, which includes the host and the handler.
impl Drop for FuncProcess {
    fn drop(&mut self) {
        let _ = Command::new("kill").args(["-s", "KILL", "--", &format!("-{}", self.0.id())]).status();
        let _ = self.0.wait();
    }
}

fn build_func_command() -> Command {
    let mut command = Command::new("func");
    let is_outlast_setting =
        |name: &str| ["AZURE_OPENAI_", "OUTLAST__"].iter().any(|prefix| name.starts_with(prefix));
    // The developer's own deployments must not be called.
    command
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| !is_outlast_setting(&name.to_ascii_uppercase())));
    command.env("FUNCTIONS_CORE_TOOLS_TELEMETRY_OPTOUT", "1").stdin(Stdio::null());
    command
}

#[tokio::test]
#[ignore = "needs Azure Functions Core Tools, and the network for its extension bundle"]
async fn real_host_runs_jobs() {
    assert!(
        build_func_command().arg("--version").status().expect(MISSING_FUNC_MESSAGE).success(),
        "{MISSING_FUNC_MESSAGE}"
    );
    let directory = TempDir::new().unwrap();
    assert!(build_outlast_command(directory.path(), &[]).args(["init", "app"]).status().unwrap().success());
    let azurite = Azurite::start();
    let region = Region::new("east", Profile { api_key: Some(REGION_KEY.into()), ..Profile::default() }, 1);
    let model_server = region.listen().unwrap();

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // Environment variables override local.settings.json.
    let spawn_result = build_func_command()
        .args(["start", "--port", &port.to_string(), "--verbose"])
        .current_dir(directory.path().join("app"))
        .env("AzureWebJobsStorage", azurite.get_connection_string())
        .env("AZURE_OPENAI_ENDPOINT", model_server.get_url())
        .envs([("AZURE_OPENAI_API_KEY", REGION_KEY), ("AZURE_OPENAI_DEPLOYMENT", MODEL)])
        .process_group(0)
        .spawn();
    let mut func_process = FuncProcess(spawn_result.unwrap());

    let (client, api_url, started_at) =
        (create_client(), format!("http://127.0.0.1:{port}/api"), Instant::now());
    // The host listens before the handler does, and only the handler's 404 has `x-ms-error-code`.
    let get_unknown_job =
        || client.get(format!("{api_url}/status/none")).timeout(Duration::from_secs(30)).send();
    while !get_unknown_job().await.is_ok_and(|response| response.headers().contains_key("x-ms-error-code")) {
        assert_eq!(func_process.0.try_wait().unwrap(), None, "func exited during startup");
        assert!(
            started_at.elapsed() < STARTUP_TIMEOUT,
            "the handler did not respond within {STARTUP_TIMEOUT:?}"
        );
        sleep(Duration::from_millis(500)).await;
    }

    // The local host does not check keys.
    let result_texts =
        run_plain_and_streamed_jobs("under func", &client, &format!("{api_url}/chat"), "").await;
    assert_eq!(result_texts, [region.generate_text(PROMPT), region.generate_text(PROMPT)]);
}
