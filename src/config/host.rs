//! The effective host.json. `AzureFunctionsJobHost__` settings override the file, which overrides defaults.

use std::time::Duration;

use serde_json::Value;

use super::duration::parse_time_span;
use super::json::{get_member, parse_json, to_config_string};
use super::vars::{self, Vars};

pub const HOST_JSON: &str = include_str!("../../host.json");

const OVERRIDE_PREFIX: &str = "AzureFunctionsJobHost__";

pub(super) const PROXYING_REQUIRED_ERROR: &str = "customHandler.enableProxyingHttpRequest is not true, so a request to an \
                                            anonymous route can reach routes that need a key; set it to true in host.json";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostConfig {
    pub function_timeout: FunctionTimeout,
    /// Whether the Consumption plan's defaults may apply: true unless `WEBSITE_SKU` names another plan.
    pub is_consumption_plan: bool,
    pub route_prefix: String,
    /// `None` means unbounded.
    pub max_concurrent_requests: Option<usize>,
    /// Running plus queued requests. `None` means unbounded.
    pub max_outstanding_requests: Option<usize>,
    pub dynamic_throttles: bool,
    pub is_proxying: bool,
    pub executable: Option<String>,
    pub extension_bundle: Option<String>,
    pub queues: QueueOptions,
    /// Whether Application Insights may drop log lines by sampling.
    pub is_sampling_logs: bool,
    /// `FUNCTIONS_REQUEST_BODY_SIZE_LIMIT`. `None` if it is unset or not a number.
    pub request_body_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FunctionTimeout {
    Set(Duration),
    /// The plan's default applies.
    Absent,
    /// `-1`.
    Unbounded,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueOptions {
    pub is_base64: bool,
    pub batch_size: usize,
    pub new_batch_threshold: usize,
    pub max_polling_interval: Duration,
    pub visibility_timeout: Duration,
    pub max_dequeue_count: u32,
}

impl QueueOptions {
    /// The maximum number of concurrent invocations of one queue function on one instance.
    pub fn get_concurrency(&self) -> usize {
        self.batch_size + self.new_batch_threshold
    }
}

impl HostConfig {
    /// `functionTimeout`, or the plan's default if it is absent or unbounded.
    pub fn get_time_budget(&self) -> Duration {
        match self.function_timeout {
            FunctionTimeout::Set(timeout) => timeout,
            _ if self.is_consumption_plan => Duration::from_mins(5),
            _ => Duration::from_mins(30),
        }
    }

    /// A forwarding host decodes the path after authorization, so `status/..%5Cops` can arrive as `ops`.
    pub(super) fn check_proxying(&self, vars: &mut Vars) {
        let is_parse_error =
            |error: &String| error.starts_with("host.json ") || error.contains("enableProxyingHttpRequest");
        if !self.is_proxying && !vars.validation_errors.iter().any(is_parse_error) {
            vars.validation_errors.push(PROXYING_REQUIRED_ERROR.to_owned());
        }
    }

    pub(super) fn read(vars: &mut Vars, json: &[u8]) -> HostConfig {
        let is_consumption_plan =
            vars.read_string("WEBSITE_SKU").is_none_or(|sku| sku.eq_ignore_ascii_case("Dynamic"));
        let host_json = parse_json(json).unwrap_or_else(|message| {
            vars.report_error("host.json", message);
            Value::Null
        });
        let request_body_limit =
            vars.read_string("FUNCTIONS_REQUEST_BODY_SIZE_LIMIT").and_then(|text| text.parse().ok());
        let mut layers = ConfigLayers { vars, host_json };
        let mut read_request_limit = |name: &str, consumption_default: usize| {
            layers
                .get(&format!("extensions.http.{name}"), parse_request_limit)
                .unwrap_or(is_consumption_plan.then_some(consumption_default))
        };
        let max_concurrent_requests = read_request_limit("maxConcurrentRequests", 100);
        let max_outstanding_requests = read_request_limit("maxOutstandingRequests", 200);
        let parse_string = |value: &str| Ok(value.to_owned());
        let route_prefix = layers.get("extensions.http.routePrefix", parse_string);
        HostConfig {
            function_timeout: layers
                .get("functionTimeout", parse_function_timeout)
                .unwrap_or(FunctionTimeout::Absent),
            is_consumption_plan,
            route_prefix: route_prefix.as_deref().unwrap_or("api").trim_matches('/').to_owned(),
            max_concurrent_requests,
            max_outstanding_requests,
            dynamic_throttles: layers
                .get("extensions.http.dynamicThrottlesEnabled", vars::parse_bool)
                .unwrap_or(is_consumption_plan),
            is_proxying: layers
                .get("customHandler.enableProxyingHttpRequest", vars::parse_bool)
                .unwrap_or(false),
            executable: layers.get("customHandler.description.defaultExecutablePath", parse_string),
            extension_bundle: layers.get("extensionBundle.id", parse_string),
            queues: layers.read_queue_options(),
            is_sampling_logs: layers.is_sampling_logs(),
            request_body_limit,
        }
    }
}

struct ConfigLayers<'a> {
    vars: &'a mut Vars,
    host_json: Value,
}

impl ConfigLayers<'_> {
    fn get<T>(&mut self, path: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let setting = format_override_name(path);
        if self.vars.is_set(&setting) {
            return self.vars.parse(&setting, parse);
        }
        let text = to_config_string(path.split('.').try_fold(&self.host_json, get_member)?)?;
        parse(text.trim())
            .map_err(|message| self.vars.report_error(&format!("host.json: {path}"), message))
            .ok()
    }

    /// The handler's log lines have the telemetry type `Trace`.
    fn is_sampling_logs(&mut self) -> bool {
        const SAMPLING_PATH: &str = "logging.applicationInsights.samplingSettings";
        let has_trace =
            |types: &str| Ok(types.split(';').any(|name| name.trim().eq_ignore_ascii_case("Trace")));
        self.get(&format!("{SAMPLING_PATH}.isEnabled"), vars::parse_bool).unwrap_or(true)
            && self.get(&format!("{SAMPLING_PATH}.excludedTypes"), has_trace) != Some(true)
    }

    fn read_queue_options(&mut self) -> QueueOptions {
        let batch_size =
            self.get("extensions.queues.batchSize", |text| vars::parse_number(text, 1..=32)).unwrap_or(16);
        let new_batch_threshold =
            self.get("extensions.queues.newBatchThreshold", |text| vars::parse_number(text, 0..=1_000_000));
        let polling_interval =
            self.get("extensions.queues.maxPollingInterval", |text| match parse_host_duration(text)? {
                interval if interval < Duration::from_millis(100) => {
                    Err("must be at least 00:00:00.100".into())
                }
                interval => Ok(interval),
            });
        let max_dequeue_count =
            self.get("extensions.queues.maxDequeueCount", |text| vars::parse_number(text, 1..=1_000_000));
        let is_base64 =
            self.get("extensions.queues.messageEncoding", |text| match &*text.to_ascii_lowercase() {
                "base64" => Ok(true),
                "none" => Ok(false),
                _ => Err("must be base64 or none".into()),
            });
        QueueOptions {
            is_base64: is_base64.unwrap_or(true),
            batch_size,
            // The host multiplies its default by the number of cores, which is one on the smallest plans.
            new_batch_threshold: new_batch_threshold.unwrap_or(batch_size / 2),
            max_polling_interval: polling_interval.unwrap_or(Duration::from_mins(1)),
            visibility_timeout: self
                .get("extensions.queues.visibilityTimeout", parse_host_duration)
                .unwrap_or_default(),
            max_dequeue_count: max_dequeue_count.unwrap_or(5),
        }
    }
}

pub(super) fn format_override_name(path: &str) -> String {
    format!("{OVERRIDE_PREFIX}{}", path.replace('.', "__"))
}

fn parse_host_duration(text: &str) -> Result<Duration, String> {
    parse_time_span(text).ok_or_else(|| "must be written as hh:mm:ss, such as 00:10:00".into())
}

fn parse_function_timeout(text: &str) -> Result<FunctionTimeout, String> {
    if text == "-1" {
        return Ok(FunctionTimeout::Unbounded);
    }
    match parse_host_duration(text)? {
        timeout if timeout < Duration::from_secs(1) => Err("must be at least 00:00:01".into()),
        timeout => Ok(FunctionTimeout::Set(timeout)),
    }
}

fn parse_request_limit(text: &str) -> Result<Option<usize>, String> {
    if text == "-1" {
        return Ok(None);
    }
    vars::parse_number(text, 1..=i32::MAX as u64).map(Some).map_err(|message| format!("{message}, or -1"))
}
