//! Outlast and its peers, each in its recommended production configuration, with the same simulated model.

use std::fs;
use std::path::Path;
use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use serde_json::json;

use crate::child_process::{ChildProcess, find_free_ports};
use crate::client::{ApiMode, BenchClient, TestRequest};
use crate::meter::ProcessMeter;
use crate::support::app::{MODEL, REGION_KEY, create_client, wait_until};
use crate::support::peers;
use crate::target::start_server;

const LITELLM_KEY: &str = "sk-bench-master-key-41d8c07be25a";

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Product {
    LiteLlm,
    Portkey,
    Restate,
    Outlast,
}

pub struct RunningProduct {
    processes: Vec<ChildProcess>,
    endpoint: Endpoint,
}

enum Endpoint {
    /// A chat completion request without its body.
    Completions(Box<RequestBuilder>),
    Jobs(BenchClient),
}

impl Product {
    pub fn get_name(self) -> &'static str {
        match self {
            Product::LiteLlm => "LiteLLM proxy",
            Product::Portkey => "Portkey gateway",
            Product::Restate => "Restate + a Node handler",
            Product::Outlast => "`outlast serve`",
        }
    }

    pub fn is_durable(self) -> bool {
        matches!(self, Product::Restate | Product::Outlast)
    }

    /// Returns as soon as the product accepts requests. `model_url` is the origin of the model service.
    pub async fn start(self, directory: &Path, model_url: &str) -> RunningProduct {
        let (processes, request) = match self {
            Product::LiteLlm => start_litellm(directory, model_url),
            Product::Portkey => start_portkey(directory, model_url),
            Product::Restate => start_restate(directory, model_url).await,
            Product::Outlast => {
                let (process, client) = start_server(directory, model_url);
                return RunningProduct { processes: vec![process], endpoint: Endpoint::Jobs(client) };
            }
        };
        RunningProduct { processes, endpoint: Endpoint::Completions(Box::new(request)) }
    }
}

impl RunningProduct {
    pub fn create_meter(&self) -> ProcessMeter {
        ProcessMeter(self.processes.iter().map(ChildProcess::get_pid).collect())
    }

    pub async fn run_request(&self, test_request: TestRequest) {
        match &self.endpoint {
            Endpoint::Completions(request) => {
                test_request.send_completion(request.try_clone().unwrap()).await
            }
            Endpoint::Jobs(client) => drop(client.run_request(ApiMode::LongPoll, &test_request).await),
        }
    }
}

fn build_post_request(client: &Client, port: u16, path: &str) -> RequestBuilder {
    client.post(format!("http://127.0.0.1:{port}{path}"))
}

/// One worker, no database and no request logging.
fn start_litellm(directory: &Path, model_url: &str) -> (Vec<ChildProcess>, RequestBuilder) {
    let [port] = find_free_ports();
    let deployment = json!({"model": format!("openai/{MODEL}"), "api_base": format!("{model_url}/v1"), "api_key": REGION_KEY});
    let config = json!({
        "model_list": [{"model_name": MODEL, "litellm_params": deployment}],
        "general_settings": {"master_key": LITELLM_KEY},
    });
    fs::write(directory.join("config.yaml"), config.to_string()).unwrap();
    let mut proxy = ChildProcess::start(
        peers::build_python_command()
            .args(["-c", "import litellm; litellm.run_server()", "--config", "config.yaml"])
            .args(["--host", "127.0.0.1", "--port", &port.to_string()])
            .env("LITELLM_LOG", "ERROR")
            .current_dir(directory),
    );
    proxy.wait_for_port(port);
    (vec![proxy], build_post_request(&create_client(), port, "/v1/chat/completions").bearer_auth(LITELLM_KEY))
}

/// Disables the console, which would store a request log.
fn start_portkey(directory: &Path, model_url: &str) -> (Vec<ChildProcess>, RequestBuilder) {
    let [port] = find_free_ports();
    let mut gateway = ChildProcess::start(
        peers::build_command_without_env("node")
            .arg(peers::install_node_modules().join("@portkey-ai/gateway/build/start-server.js"))
            .args(["--headless", &format!("--port={port}")])
            .env("NODE_ENV", "production")
            .current_dir(directory),
    );
    gateway.wait_for_port(port);
    let request = build_post_request(&create_client(), port, "/v1/chat/completions")
        .bearer_auth(REGION_KEY)
        .header("x-portkey-provider", "openai")
        .header("x-portkey-custom-host", format!("{model_url}/v1"));
    (vec![gateway], request)
}

/// One node with the default durability, which fsyncs its log.
async fn start_restate(directory: &Path, model_url: &str) -> (Vec<ChildProcess>, RequestBuilder) {
    let [handler_port, node_port, admin_port, ingress_port] = find_free_ports();
    let node_modules = peers::install_node_modules();
    let mut handler = ChildProcess::start(
        peers::build_command_without_env("node")
            .arg(peers::get_file_path("restate-handler.mjs"))
            .env("NODE_PATH", &node_modules)
            .envs([("NODE_ENV", "production"), ("RESTATE_LOGGING", "WARN"), ("MODEL_KEY", REGION_KEY)])
            .envs([
                ("PORT", handler_port.to_string()),
                ("MODEL_URL", format!("{model_url}/v1/chat/completions")),
            ]),
    );
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    let mut server = ChildProcess::start(
        peers::build_command_without_env(
            node_modules.join(format!("@restatedev/restate-server-linux-{architecture}/bin/restate-server")),
        )
        .args(["--no-logo", "--log-filter", "warn", "--listen-mode", "tcp", "--advertised-host", "127.0.0.1"])
        .args(["--bind-ip", "127.0.0.1", "--bind-port", &node_port.to_string()])
        .env("RESTATE_ADMIN__BIND_ADDRESS", format!("127.0.0.1:{admin_port}"))
        .env("RESTATE_INGRESS__BIND_ADDRESS", format!("127.0.0.1:{ingress_port}"))
        .env("RESTATE_DISABLE_TELEMETRY", "true")
        .current_dir(directory),
    );
    handler.wait_for_port(handler_port);
    server.wait_for_port(admin_port);
    let (client, deployment) = (create_client(), json!({"uri": format!("http://127.0.0.1:{handler_port}")}));
    let is_successful = async |request: RequestBuilder| {
        request
            .timeout(Duration::from_secs(10))
            .send()
            .await
            .is_ok_and(|response| response.status().is_success())
    };
    wait_until("Restate registers the handler", async || {
        is_successful(build_post_request(&client, admin_port, "/deployments").json(&deployment)).await
    })
    .await;
    let get_health = || client.get(format!("http://127.0.0.1:{ingress_port}/restate/health")).send();
    wait_until("Restate serves the handler", async || match get_health().await {
        Ok(response) => response.text().await.unwrap().contains("chat"),
        Err(_) => false,
    })
    .await;
    (vec![handler, server], build_post_request(&client, ingress_port, "/chat/complete"))
}
