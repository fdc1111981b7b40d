//! Parses host.json, its overrides, and each function.json.
//!
//! Independent of the handler's parser for these files, so that the tests detect bugs in that parser.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use outlast::config::{parse_duration, parse_json};
use serde::Deserialize;
use serde_json::Value;

use super::route::RouteTemplate;
use super::{HostOptions, HttpMode};

pub const EXECUTABLE_PATH_KEY: &str = "customHandler.description.defaultExecutablePath";

pub struct HostConfig {
    pub executable: PathBuf,
    pub arguments: Vec<String>,
    pub initialization_timeout: Duration,
    pub function_timeout: Duration,
    /// `None` if HTTP triggers would use the invocation envelope, which the emulator does not support.
    pub mode: Option<HttpMode>,
    pub max_concurrent_requests: Option<usize>,
    pub max_outstanding_requests: Option<usize>,
    pub max_body_bytes: usize,
    /// Whether Application Insights samples log lines.
    pub should_sample_traces: bool,
    pub queues: QueueConfig,
    /// In route matching order.
    pub functions: Vec<Function>,
}

pub struct QueueConfig {
    pub uses_base64: bool,
    pub batch_size: i32,
    pub new_batch_threshold: usize,
    pub max_polling_interval: Duration,
    pub visibility_timeout: Duration,
    pub max_dequeue_count: i64,
}

pub struct Function {
    pub name: String,
    pub binding_name: String,
    pub trigger: Trigger,
}

pub enum Trigger {
    Http { route: RouteTemplate, methods: Option<Vec<String>>, is_anonymous: bool },
    Queue { name: String },
    Timer,
}

pub fn build_override_name(path: &str) -> String {
    format!("AzureFunctionsJobHost__{}", path.replace('.', "__"))
}

impl HostOptions {
    /// `name` is case-insensitive.
    pub(super) fn get_setting(&self, name: &str) -> Option<&str> {
        self.settings.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }
}

impl HostConfig {
    pub fn load(options: &HostOptions) -> Result<HostConfig> {
        let host_json = HostJson { options, json: read_json(&options.app_directory.join("host.json"))? };
        let executable = host_json
            .get_string(EXECUTABLE_PATH_KEY)
            .context("defaultExecutablePath is missing from host.json")?;
        let path_in_app = options.app_directory.join(&executable);
        let is_proxying = options.mode == HttpMode::Proxied
            && host_json.get_value("customHandler.enableProxyingHttpRequest", false)?;
        let is_forwarding = host_json.get_value("customHandler.enableForwardingHttpRequest", false)?;
        let read_http_limit = |name| {
            host_json
                .get_value(&format!("extensions.http.{name}"), -1_i64)
                .map(|limit| usize::try_from(limit).ok())
        };
        let batch_size = host_json.get_value("extensions.queues.batchSize", 16)?;
        ensure!((1..=32).contains(&batch_size), "batchSize must be from 1 to 32, got {batch_size}");
        let route_prefix = host_json.get_string("extensions.http.routePrefix").unwrap_or("api".to_owned());
        let sampling_path = "logging.applicationInsights.samplingSettings";
        let excluded_types =
            host_json.get_string(&format!("{sampling_path}.excludedTypes")).unwrap_or_default();
        Ok(HostConfig {
            max_body_bytes: options
                .get_setting("FUNCTIONS_REQUEST_BODY_SIZE_LIMIT")
                .map_or(Ok(100 << 20), str::parse)?,
            should_sample_traces: host_json.get_value(&format!("{sampling_path}.isEnabled"), true)?
                && !excluded_types.split(';').any(|name| name == "Trace"),
            executable: if path_in_app.is_file() { path_in_app } else { executable.into() },
            arguments: (0..)
                .map_while(|index| {
                    host_json.get_string(&format!("customHandler.description.arguments.{index}"))
                })
                .collect(),
            initialization_timeout: host_json
                .get_duration("customHandler.initializationTimeout", Duration::from_secs(30))?,
            function_timeout: host_json.get_duration("functionTimeout", Duration::from_mins(30))?,
            mode: is_proxying.then_some(HttpMode::Proxied).or(is_forwarding.then_some(HttpMode::Forwarded)),
            max_concurrent_requests: read_http_limit("maxConcurrentRequests")?,
            max_outstanding_requests: read_http_limit("maxOutstandingRequests")?,
            queues: QueueConfig {
                uses_base64: host_json.get_value("extensions.queues.messageEncoding", "base64".to_owned())?
                    == "base64",
                batch_size,
                new_batch_threshold: host_json
                    .get_value("extensions.queues.newBatchThreshold", batch_size as usize / 2)?,
                max_polling_interval: host_json
                    .get_duration("extensions.queues.maxPollingInterval", Duration::from_mins(1))?,
                visibility_timeout: host_json
                    .get_duration("extensions.queues.visibilityTimeout", Duration::ZERO)?,
                max_dequeue_count: host_json.get_value("extensions.queues.maxDequeueCount", 5)?,
            },
            functions: load_functions(&options.app_directory, &route_prefix)?,
        })
    }

    pub fn get_function(&self, name: &str) -> Result<&Function> {
        let function = self.functions.iter().find(|function| function.name == name);
        function.with_context(|| format!("unknown function {name}"))
    }
}

struct HostJson<'a> {
    options: &'a HostOptions,
    json: Value,
}

impl HostJson<'_> {
    fn get_string(&self, path: &str) -> Option<String> {
        if let Some(text) = self.options.get_setting(&build_override_name(path)) {
            return Some(text.to_owned());
        }
        let json_value = path.split('.').try_fold(&self.json, |value, name| match value {
            Value::Array(items) => items.get(name.parse::<usize>().ok()?),
            _ => value
                .as_object()?
                .iter()
                .find(|(key, _)| key.eq_ignore_ascii_case(name))
                .map(|(_, value)| value),
        })?;
        Some(json_value.as_str().map_or_else(|| json_value.to_string(), str::to_owned))
    }

    fn get_value<T: FromStr<Err: Display>>(&self, path: &str, default: T) -> Result<T> {
        let parse_text =
            |text: String| text.to_lowercase().parse().map_err(|error| anyhow!("{path}: {error}"));
        self.get_string(path).map_or(Ok(default), parse_text)
    }

    fn get_duration(&self, path: &str, default: Duration) -> Result<Duration> {
        match self.get_string(path) {
            None => Ok(default),
            Some(text) if text == "-1" => Ok(Duration::MAX),
            Some(text) if text.matches(':').count() != 2 => bail!("{path} must be hh:mm:ss, got {text:?}"),
            Some(text) => parse_duration(&text).map_err(|error| anyhow!("{path} {error}")),
        }
    }
}

fn read_json(path: &Path) -> Result<Value> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse_json(&bytes).map_err(|error| anyhow!("{} {error}", path.display()))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Binding {
    r#type: String,
    name: String,
    auth_level: Option<String>,
    route: Option<String>,
    methods: Option<Vec<String>>,
    queue_name: Option<String>,
}

fn load_functions(app_dir: &Path, route_prefix: &str) -> Result<Vec<Function>> {
    let mut functions = Vec::new();
    for entry in fs::read_dir(app_dir)? {
        let entry = entry?;
        let function_json_path = entry.path().join("function.json");
        if function_json_path.is_file() {
            let name = entry.file_name().to_string_lossy().into_owned();
            functions.push(
                load_function(name, &function_json_path, route_prefix)
                    .with_context(|| function_json_path.display().to_string())?,
            );
        }
    }
    functions.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(functions)
}

fn load_function(name: String, function_json_path: &Path, route_prefix: &str) -> Result<Function> {
    let mut bindings: Vec<Binding> =
        serde_json::from_value(read_json(function_json_path)?["bindings"].take())?;
    let trigger_index = bindings.iter().position(|binding| binding.r#type.ends_with("Trigger"));
    let trigger_binding = bindings.remove(trigger_index.context("no trigger binding")?);
    ensure!(
        trigger_binding.name.chars().all(|c| c.is_ascii_alphanumeric()),
        "binding name {:?} must be alphanumeric",
        trigger_binding.name
    );
    let other_binding_types: Vec<&str> = bindings.iter().map(|binding| binding.r#type.as_str()).collect();
    let trigger = match (trigger_binding.r#type.as_str(), &other_binding_types[..]) {
        ("httpTrigger", ["http"]) => Trigger::Http {
            route: RouteTemplate::parse(&format!(
                "{route_prefix}/{}",
                trigger_binding.route.as_ref().unwrap_or(&name)
            ))?,
            methods: trigger_binding.methods,
            is_anonymous: trigger_binding
                .auth_level
                .is_some_and(|level| level.eq_ignore_ascii_case("anonymous")),
        },
        ("httpTrigger", _) => {
            bail!("an httpTrigger requires exactly one other binding, of type http")
        }
        ("queueTrigger", []) => {
            Trigger::Queue { name: trigger_binding.queue_name.context("queueName is missing")? }
        }
        ("timerTrigger", []) => Trigger::Timer,
        (trigger_type, other_binding_types) => {
            bail!("the emulator does not support a {trigger_type} with bindings {other_binding_types:?}")
        }
    };
    Ok(Function { name, binding_name: trigger_binding.name, trigger })
}
