//! An invocation limited by `functionTimeout`, and the request envelope of queue and timer triggers.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use axum::body::{Body, Bytes};
use http::Request;
use outlast::runtime::Time;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::handler::HandlerProcess;
use super::instance::InstanceState;
use super::{HostState, Violation, transport};

pub const HOST_VERSION: &str = "4.1052.200.0";
const KILL_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// In progress until dropped. The handler is killed if the invocation exceeds `functionTimeout`.
pub struct Invocation {
    pub id: String,
    pub process: HandlerProcess,
    pub has_succeeded: bool,
    host: Arc<HostState>,
    function: String,
    started_at: Instant,
    _watchdog: JoinSet<()>,
}

impl Invocation {
    pub async fn start(instance: &InstanceState, function: &str) -> Result<Invocation> {
        let process = instance.handler.wait_until_ready().await?;
        let (host, function) = (instance.host.clone(), function.to_owned());
        host.log.update_counters(&function, |counters| counters.started_count += 1);
        let watchdog = {
            let (host, function, kill_token) = (host.clone(), function.clone(), process.kill_token.clone());
            async move {
                sleep(host.config.function_timeout).await;
                host.log.record_violation(Violation::FunctionTimeout { function });
                sleep(KILL_GRACE_PERIOD).await;
                kill_token.cancel();
            }
        };
        let _watchdog = JoinSet::from_iter([watchdog]);
        Ok(Invocation {
            id: transport::generate_guid(),
            process,
            has_succeeded: false,
            host,
            function,
            started_at: Instant::now(),
            _watchdog,
        })
    }

    pub fn is_within_timeout(&self) -> bool {
        self.started_at.elapsed() < self.host.config.function_timeout
    }

    pub fn get_headers(&self) -> [(&'static str, &str); 2] {
        [("x-azure-functions-invocationid", &self.id), ("x-azure-functions-hostversion", HOST_VERSION)]
    }
}

impl Drop for Invocation {
    fn drop(&mut self) {
        let has_succeeded = self.has_succeeded && self.is_within_timeout();
        self.host.log.update_counters(&self.function, |counters| {
            *(if has_succeeded { &mut counters.success_count } else { &mut counters.failure_count }) += 1;
        });
    }
}

pub fn get_user_agent() -> String {
    format!("Azure-Functions-Host/{HOST_VERSION}")
}

/// Returns an object unchanged, and any other `value` as a JSON-encoded string.
pub fn encode_binding_value(value: Value) -> Value {
    if value.is_object() { value } else { Value::String(value.to_string()) }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct InvocationResponse {
    logs: Option<Vec<String>>,
}

pub async fn invoke_with_envelope(
    instance: &InstanceState,
    function: &str,
    trigger_data: Value,
    mut metadata: Value,
) -> Result<()> {
    let mut invocation = Invocation::start(instance, function).await?;
    let now = Time::from(SystemTime::now()).to_string();
    metadata["sys"] = json!({"MethodName": function, "UtcNow": now, "RandGuid": transport::generate_guid()});
    let binding_name = &instance.host.config.get_function(function)?.binding_name;
    let envelope =
        Bytes::from(json!({"Data": {binding_name: trigger_data}, "Metadata": metadata}).to_string());

    let mut request = Request::post(format!("http://{}/{function}", instance.handler.address))
        .header("content-type", "application/json; charset=utf-8")
        .header("user-agent", get_user_agent());
    for (name, value) in invocation.get_headers() {
        request = request.header(name, value);
    }
    // On Azure the envelope is sent without Content-Length.
    let chunked_body = Body::from_stream(futures::stream::iter([anyhow::Ok(envelope)]));
    let (response_parts, body) =
        invocation.process.client.request(request.body(chunked_body)?).await?.into_parts();
    let body = axum::body::to_bytes(Body::new(body), usize::MAX).await?;

    ensure!(response_parts.status.is_success(), "{function} returned status {}", response_parts.status);
    let content_type = response_parts.headers.get("content-type");
    let is_json = content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/json"));
    ensure!(body.is_empty() || is_json, "{function} returned a body that is not application/json");
    let response: Option<InvocationResponse> = if body.is_empty() {
        None
    } else {
        serde_json::from_slice(&body).context("malformed invocation response")?
    };
    if response.is_none() {
        instance.host.log.record_violation(Violation::EmptyResponse { function: function.to_owned() });
        invocation.process.kill_token.cancelled().await;
        bail!("{function} hung the host with an empty response");
    }
    ensure!(invocation.is_within_timeout(), "{function} exceeded functionTimeout");
    for line in response.and_then(|response| response.logs).unwrap_or_default() {
        instance.host.log.record_line(invocation.process.pid, super::OutputStream::Stdout, line);
    }
    invocation.has_succeeded = true;
    Ok(())
}
