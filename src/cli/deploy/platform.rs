//! Validation rules for platform behavior: scaling, request buffering, CORS preflights and log sampling.

use super::Plan;
use crate::config::Settings;

/// The host's limit on a request body without `FUNCTIONS_REQUEST_BODY_SIZE_LIMIT`.
const DEFAULT_BODY_LIMIT_BYTES: u64 = 100 << 20;

/// `http_concurrency` is the site's `perInstanceConcurrency`, if known.
pub(super) fn list_validation_errors(
    settings: &Settings,
    plan: Plan,
    http_concurrency: Option<usize>,
) -> Vec<String> {
    let mut errors = Vec::new();
    let max_request_bytes = settings.limits.max_request_bytes;
    if let Some(limit) = settings.host.request_body_limit.filter(|limit| *limit < max_request_bytes as u64) {
        errors.push(format!(
            "FUNCTIONS_REQUEST_BODY_SIZE_LIMIT ({limit}) is under OUTLAST__MAX_REQUEST_BYTES ({max_request_bytes}), so \
             the host rejects requests that the handler accepts; set both to the same size"
        ));
    }
    if plan == Plan::Flex {
        errors.extend(describe_queue_scaling_gap(settings));
        let shedding_limit = get_shedding_limit(settings);
        if let Some(concurrency) = http_concurrency.filter(|concurrency| *concurrency >= shedding_limit) {
            errors.push(format!(
                "perInstanceConcurrency ({concurrency}) is not under {shedding_limit}, where the handler starts to \
                 shed waiting requests, so they never cause scale-out; lower perInstanceConcurrency, or raise OUTLAST__MAX_WAITING_REQUESTS"
            ));
        }
    }
    errors
}

pub(super) fn list_notes(settings: &Settings, plan: Plan) -> Vec<String> {
    let host = &settings.host;
    let mut notes = Vec::new();
    match plan {
        Plan::Flex => notes.extend([
            format!(
                "Flex adds an HTTP instance at the site's perInstanceConcurrency (16 by default at 2048 MB). Keep it \
                 under {}, where the handler starts to shed waiting requests; --http-concurrency checks it.",
                get_shedding_limit(settings)
            ),
            format!(
                "Every {0} queued jobs request an instance, including jobs that wait on quota. Keep \
                 maximumInstanceCount near the number of concurrent calls that your quota allows, divided by {0}.",
                host.queues.get_concurrency()
            ),
        ]),
        Plan::Consumption | Plan::Premium => notes.extend(describe_queue_scaling_gap(settings).map(|gap| gap + ".")),
        Plan::Dedicated | Plan::ContainerApps => {}
    }
    if matches!(plan, Plan::Flex | Plan::Consumption) {
        notes.push(
            "The host handles CORS preflights itself: list your pages' origins in the site's CORS settings."
                .into(),
        );
    }
    let (body_limit, advice) = match host.request_body_limit {
        Some(limit) => (limit, String::new()),
        None => (
            DEFAULT_BODY_LIMIT_BYTES,
            format!(" Set FUNCTIONS_REQUEST_BODY_SIZE_LIMIT to {}.", settings.limits.max_request_bytes),
        ),
    };
    notes.push(format!(
        "The host buffers each request body as UTF-16, on anonymous routes too: at least {} MiB for the largest.{advice}",
        2 * body_limit.div_ceil(1 << 20)
    ));
    if host.is_sampling_logs {
        notes.push(
            "Application Insights drops job log lines above 20 items a second; add Trace to \
             logging.applicationInsights.samplingSettings.excludedTypes."
                .into(),
        );
    }
    notes
}

/// The number of waiting requests at which load shedding starts. Requests for bulk jobs are shed first.
fn get_shedding_limit(settings: &Settings) -> usize {
    settings.limits.max_waiting_requests - settings.limits.count_reserved_waiting_requests()
}

/// The queue listener stops fetching above `newBatchThreshold`, but the scaler divides the queue length by
/// `newBatchThreshold + batchSize`.
fn describe_queue_scaling_gap(settings: &Settings) -> Option<String> {
    let queues = &settings.host.queues;
    (queues.batch_size > 1).then(|| {
        format!(
            "batchSize is {}, so an instance can stop fetching at {} jobs while scale-out starts only at {}; set it \
             to 1 and newBatchThreshold to {}",
            queues.batch_size,
            queues.new_batch_threshold + 1,
            queues.get_concurrency() + 1,
            queues.get_concurrency() - 1
        )
    })
}
