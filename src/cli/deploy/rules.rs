//! Validation rules and advisory notes for host.json and function.json on a hosting plan.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::Value;

use super::{FunctionApp, Plan};
use crate::config::{FunctionTimeout, HostConfig, Settings, format_duration, get_member, parse_json};
use crate::storage::MAX_STORAGE_CONNECTIONS;

/// `worker` and `bulk`, which share an instance on every plan but Flex.
const QUEUE_FUNCTION_COUNT: usize = 2;
/// Spare connections serve hedges, probes and webhooks.
const CALLS_PER_SPARE_CONNECTION: usize = 10;

const MAX_POLLING_INTERVAL: Duration = Duration::from_secs(10);
const MAX_VISIBILITY_TIMEOUT: Duration = Duration::from_mins(5);

/// The maximum outbound connections of one instance.
pub(super) struct ConnectionBudget {
    pub calls: usize,
    pub spare: usize,
    pub storage: usize,
}

impl ConnectionBudget {
    pub fn new(host: &HostConfig, plan: Plan) -> ConnectionBudget {
        let calls = host.queues.get_concurrency() * if plan == Plan::Flex { 1 } else { QUEUE_FUNCTION_COUNT };
        let spare = calls.div_ceil(CALLS_PER_SPARE_CONNECTION);
        ConnectionBudget { calls, spare, storage: MAX_STORAGE_CONNECTIONS }
    }

    pub fn get_total(&self) -> usize {
        self.calls + self.spare + self.storage
    }
}

/// The largest batchSize + newBatchThreshold that stays within `connection_limit`.
fn get_max_concurrent_jobs(connection_limit: usize) -> usize {
    (connection_limit - MAX_STORAGE_CONNECTIONS) * CALLS_PER_SPARE_CONNECTION
        / (CALLS_PER_SPARE_CONNECTION + 1)
        / QUEUE_FUNCTION_COUNT
}

pub(super) fn list_validation_errors(app: &FunctionApp, host: &HostConfig, plan: Plan) -> Vec<String> {
    let mut errors = Vec::new();
    errors.extend(check_function_timeout(host, plan));
    errors.extend(check_connection_limit(host, plan));
    errors.extend(check_request_queue(host));
    errors.extend(check_queue_options(host));
    errors.extend(check_required_options(host));
    errors.extend(app.functions.iter().filter_map(|(name, json)| check_function(name, json, app, host)));
    errors
}

fn check_function_timeout(host: &HostConfig, plan: Plan) -> Option<String> {
    let max_timeout = plan.get_max_timeout()?;
    let timeout = match host.function_timeout {
        FunctionTimeout::Set(timeout) if timeout > max_timeout => format_duration(timeout),
        FunctionTimeout::Unbounded => "-1 (unbounded)".to_owned(),
        _ => return None,
    };
    Some(format!(
        "functionTimeout is {timeout}, over the maximum of {plan}, so the host will not start; set it to \
         00:{}:00 (hours:minutes:seconds), or move to Flex Consumption",
        max_timeout.as_secs() / 60
    ))
}

fn check_connection_limit(host: &HostConfig, plan: Plan) -> Option<String> {
    let connection_count = ConnectionBudget::new(host, plan).get_total();
    let limit = plan.get_connection_limit().filter(|limit| connection_count > *limit)?;
    Some(format!(
        "an instance may open {connection_count} connections, over the limit of {limit} on {plan}; keep batchSize + \
         newBatchThreshold at {} or less",
        get_max_concurrent_jobs(limit)
    ))
}

fn check_request_queue(host: &HostConfig) -> Option<String> {
    let (max_concurrent, max_outstanding) = (host.max_concurrent_requests?, host.max_outstanding_requests?);
    (max_outstanding < max_concurrent).then(|| {
        format!(
            "maxOutstandingRequests ({max_outstanding}) is under maxConcurrentRequests ({max_concurrent}), though it counts \
             running requests too, so the host returns 429 while slots are free; raise it to {max_concurrent} or more"
        )
    })
}

fn check_queue_options(host: &HostConfig) -> Vec<String> {
    let queues = &host.queues;
    let mut errors = Vec::new();
    if queues.max_polling_interval > MAX_POLLING_INTERVAL {
        errors.push(format!(
            "maxPollingInterval is {}, so a job sent to an idle app waits that long to start; set it to 00:00:01",
            format_duration(queues.max_polling_interval)
        ));
    }
    if queues.new_batch_threshold < queues.batch_size {
        errors.push(format!(
            "newBatchThreshold ({}) is under batchSize ({}), so dequeuing stops while {} slow jobs run; raise \
             newBatchThreshold to about the number of jobs that an instance should run concurrently",
            queues.new_batch_threshold,
            queues.batch_size,
            queues.new_batch_threshold + 1
        ));
    }
    if queues.visibility_timeout > MAX_VISIBILITY_TIMEOUT {
        errors.push(format!(
            "visibilityTimeout is {}, so a job waits that long after a failed invocation; set it to 00:00:05 \
             (it is not a limit on running time)",
            format_duration(queues.visibility_timeout)
        ));
    }
    errors
}

fn check_required_options(host: &HostConfig) -> impl Iterator<Item = String> {
    let executable_error =
        "customHandler.description.defaultExecutablePath is missing; set it to the binary's path";
    let bundle_error = "extensionBundle is missing, so the queue triggers will not load; add \
                          Microsoft.Azure.Functions.ExtensionBundle, version [4.*, 5.0.0)";
    [(&host.executable, executable_error), (&host.extension_bundle, bundle_error)]
        .into_iter()
        .filter(|(value, _)| value.is_none())
        .map(|(_, message)| message.to_owned())
}

fn check_function(name: &str, json: &[u8], app: &FunctionApp, host: &HostConfig) -> Option<String> {
    let function_json = match parse_json(json) {
        Ok(function_json) => function_json,
        Err(error) => return Some(format!("{name}/function.json {error}")),
    };
    let get_string_field = |binding, field| get_member(binding, field).and_then(Value::as_str);
    let Some(bindings) = get_member(&function_json, "bindings").and_then(Value::as_array) else {
        return Some(format!("{name}/function.json has no list of bindings; restore it"));
    };
    let find_binding = |kind: &str| {
        bindings.iter().find(|binding| {
            get_string_field(binding, "type")
                .is_some_and(|binding_type| binding_type.eq_ignore_ascii_case(kind))
        })
    };
    let trigger = find_binding("httpTrigger")?;
    if bindings.len() != 2 || find_binding("http").is_none() {
        return Some(format!(
            "{name}/function.json must have one httpTrigger, one http output and nothing else, or the host will \
             not forward its requests as HTTP"
        ));
    }
    // The host invokes a queue or timer function at POST /NAME. With an empty routePrefix, an HTTP route can
    // expose that endpoint.
    let route = get_string_field(trigger, "route").unwrap_or(name).trim_matches('/');
    let is_other_function = app
        .functions
        .iter()
        .any(|(other_name, _)| *other_name != name && route.eq_ignore_ascii_case(other_name));
    (host.route_prefix.is_empty() && (route.starts_with('{') || is_other_function)).then(|| {
        format!(
            "with an empty routePrefix, the route {route} of {name} lets any client reach the host's own \
             endpoints, such as POST /worker; set routePrefix, or start the route with {name}/"
        )
    })
}

pub(super) fn list_notes(settings: &Settings, plan: Plan) -> Vec<String> {
    let host = &settings.host;
    let mut notes = vec![format!("{} An interrupted job is retried.", plan.describe_grace_period())];
    notes.extend(plan.get_caveat().map(str::to_owned));
    notes.push(match plan.get_max_timeout() {
        Some(max_timeout) if host.get_time_budget() < max_timeout => {
            format!("This plan lets you raise functionTimeout to {}.", format_duration(max_timeout))
        }
        Some(_) => "For longer attempts, move to Flex Consumption, which has no maximum timeout.".into(),
        None => "This plan has no maximum functionTimeout: raise it to allow longer attempts.".into(),
    });
    notes.extend(match plan.get_connection_limit().map(get_max_concurrent_jobs) {
        Some(max_jobs) => (host.queues.get_concurrency() < max_jobs)
            .then(|| format!("This plan lets you raise batchSize + newBatchThreshold to {max_jobs}.")),
        None => Some("This plan lets you raise newBatchThreshold as far as memory and quota allow.".into()),
    });
    if host.dynamic_throttles {
        notes.push(
            "dynamicThrottlesEnabled lets the host reject any request, including polls, with an empty 429."
                .into(),
        );
    }
    if host.queues.visibility_timeout * host.queues.max_dequeue_count.saturating_sub(1)
        < Duration::from_secs(10)
    {
        notes.push(
            "A transient fault can exhaust a message's deliveries, delaying its job until the hourly sweep; raise \
             visibilityTimeout or maxDequeueCount."
                .into(),
        );
    }
    notes.extend(list_single_region_notes(settings));
    notes
}

/// An endpoint does not identify its region, but a single resource is always in a single region.
fn list_single_region_notes(settings: &Settings) -> Vec<String> {
    let mut resources_by_model: BTreeMap<&str, BTreeSet<_>> = BTreeMap::new();
    for deployment in &settings.deployments {
        let primary_model = deployment.model.as_deref().unwrap_or("Any model");
        for model in deployment.fallback_for.iter().map(String::as_str).chain([primary_model]) {
            resources_by_model
                .entry(model)
                .or_default()
                .insert(deployment.endpoint.get_base_url().authority());
        }
    }
    let single_region_models = resources_by_model.into_iter().filter(|(_, resources)| resources.len() == 1);
    single_region_models
        .map(|(model, _)| {
            format!(
                "{model} is served from a single region, so its jobs wait until an outage there ends; add a deployment \
                 in another region under OUTLAST__DEPLOYMENTS__<LABEL>__ENDPOINT."
            )
        })
        .collect()
}
