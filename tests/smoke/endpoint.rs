//! Runs jobs against the real model that `AZURE_OPENAI_*` configures.

use crate::jobs::run_plain_and_streamed_jobs;
use crate::support::prelude::*;

const REQUIRED_ENV_VARS: [&str; 2] = ["AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_DEPLOYMENT"];
/// The API key, the variables that `az login` credentials need, and the proxy configuration.
const OPTIONAL_ENV_VARS: [&str; 6] =
    ["AZURE_OPENAI_API_KEY", "PATH", "HOME", "AZURE_CONFIG_DIR", "HTTPS_PROXY", "NO_PROXY"];

fn read_settings() -> Vec<(&'static str, String)> {
    let read_variable =
        |name| Some((name, std::env::var(name).ok().filter(|value| !value.trim().is_empty())?));
    let required_settings = REQUIRED_ENV_VARS.map(|name| {
        read_variable(name).unwrap_or_else(|| panic!("set {name}: this test calls a real model"))
    });
    required_settings.into_iter().chain(OPTIONAL_ENV_VARS.into_iter().filter_map(read_variable)).collect()
}

#[tokio::test]
#[ignore = "calls the model that AZURE_OPENAI_ENDPOINT and AZURE_OPENAI_DEPLOYMENT name"]
async fn real_model_responds_under_host() {
    let builder = read_settings()
        .into_iter()
        .fold(HostedAppBuilder::default(), |builder, (name, value)| builder.with_setting(name, value));
    let app = builder.with_regions([]).start().await;
    run_plain_and_streamed_jobs("under the host", &app.client, &app.get_url("/api/chat"), app.get_host_key())
        .await;
    app.assert_no_violations();
}

#[tokio::test]
#[ignore = "calls the model that AZURE_OPENAI_ENDPOINT and AZURE_OPENAI_DEPLOYMENT name"]
async fn real_model_responds_through_serve() {
    let (settings, directory) = (read_settings(), TempDir::new().unwrap());
    let settings: Vec<_> = settings.iter().map(|(name, value)| (*name, value.as_str())).collect();
    let serve = ServeProcess::start(directory.path(), &[], &settings);
    run_plain_and_streamed_jobs("through serve", &create_client(), &format!("{}/chat", serve.url), "").await;
}
