//! Runs the probes of `outlast diagnose`. The `diagnosis` module interprets their results.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use strum::VariantArray;
use tokio::time::{Instant, sleep};

use crate::config::Deployment;
use crate::observability::analysis::{
    ANY_MODEL, DeploymentLocation, Probe, RELATIVE_SLOW_THRESHOLD, StorageCheck, get_primary_route,
};
use crate::policy::Route;
use crate::protocol::{ApiKind, ErrorKind, RequestOptions, is_unsupported_operation};
use crate::runtime::to_millis;
use crate::storage::{Precondition, Queue, ReadResult, Store, StoreError, keys};
use crate::upstream::{PROBE_OUTPUT_LIMIT, ProbeParams, ProbeResponse, UpstreamClient};

const PROBE_RETRY_DELAY: Duration = Duration::from_millis(500);
/// A reasoning model may reject a request whose reasoning tokens exceed the output limit.
const FALLBACK_OUTPUT_LIMIT: u32 = 1024;

/// Probes all `deployments` concurrently. `model` is the default for an unconfigured deployment name.
pub async fn probe_deployments(
    upstream: &UpstreamClient,
    deployments: &[Deployment],
    model: Option<&str>,
    timeout: Duration,
) -> Vec<Probe> {
    let routes = deployments.iter().filter_map(|deployment| {
        get_primary_route(deployment, model.unwrap_or(ANY_MODEL), ApiKind::default())
    });
    join_all(routes.map(|route| async move { probe_route(upstream, &route, timeout).await })).await
}

async fn probe_route(upstream: &UpstreamClient, route: &Route, timeout: Duration) -> Probe {
    let mut probe = Probe {
        deployment: route.deployment.label.clone(),
        model: route.get_model().to_owned(),
        configured_tpm: route.deployment.tpm,
        ..Probe::default()
    };
    if route.name == ANY_MODEL {
        return probe;
    }
    let Route { deployment, name, api, .. } = route;
    let mut params = ProbeParams { deployment, name, api: *api, output_limit: PROBE_OUTPUT_LIMIT, timeout };
    let (mut options, mut has_retried) = (RequestOptions::default(), false);
    loop {
        let response = upstream.probe(params, options, false).await;
        options = response.request_options;
        if let Some(error) = &response.stream_error {
            probe.previous_failure =
                Some(format!("a streamed call failed, so responses will not be streamed: {}", error.summary));
        }
        record_probe_response(&mut probe, deployment, response);
        match probe.error_kind {
            error_kind if is_rejection(error_kind) && params.output_limit == PROBE_OUTPUT_LIMIT => {
                params.output_limit = FALLBACK_OUTPUT_LIMIT
            }
            _ if has_retried => break,
            // A single failure does not indicate an outage.
            Some(ErrorKind::Unavailable | ErrorKind::Disconnected) => {
                (has_retried, probe.previous_failure) = (true, probe.cause.clone());
                sleep(PROBE_RETRY_DELAY).await;
            }
            // The first call's duration includes token acquisition and connection setup.
            None if probe.duration_ms > to_millis(RELATIVE_SLOW_THRESHOLD) => has_retried = true,
            _ => break,
        }
    }
    // No setting names a deployment's API, so a rejection may only mean that the model serves another API.
    if is_rejection(probe.error_kind) {
        for &api in ApiKind::VARIANTS.iter().filter(|api| !api.is_default()) {
            let response =
                upstream.probe(ProbeParams { api, ..params }, RequestOptions::default(), false).await;
            let error_kind = response.response.result.as_ref().err().map(|error| error.kind);
            if error_kind.is_none()
                || (is_unsupported_operation(probe.code.as_deref()) && !is_rejection(error_kind))
            {
                record_probe_response(&mut probe, deployment, response);
                break;
            }
        }
    }
    probe
}

fn is_rejection(error_kind: Option<ErrorKind>) -> bool {
    matches!(error_kind, Some(ErrorKind::InvalidParameter | ErrorKind::Rejected { .. }))
}

fn record_probe_response(
    probe: &mut Probe,
    deployment: &Deployment,
    ProbeResponse { response, url, duration, .. }: ProbeResponse,
) {
    (probe.url, probe.duration_ms) = (Some(url), to_millis(duration));
    probe.location = DeploymentLocation::from_deployment(deployment, response.metadata.region);
    (probe.http_status, probe.request_id) = (response.metadata.http_status, response.metadata.request_id);
    probe.reported_tpm = response.hints.tokens_per_minute;
    (probe.model_version, probe.error_kind, probe.code, probe.cause) = match response.result {
        Ok(model_response) => (model_response.model, None, None, None),
        Err(error) => (None, Some(error.kind), error.code, Some(error.summary)),
    };
}

/// Writes, reads and deletes a test blob, lists jobs and reads the queue depth. Dequeues no messages.
pub async fn check_storage(store: &dyn Store, name: String) -> StorageCheck {
    let start_time = Instant::now();
    let key = keys::build_diagnostic_key(rand::random());
    let storage_operations = async {
        store.put(&key, Bytes::from_static(b"{}"), "", Precondition::Unconditional).await?;
        let read_result = store.get(&key, None).await;
        store.delete(&key).await?;
        if !matches!(read_result?, ReadResult::Found(..)) {
            let message = format!("test blob {key} was not found after it was written");
            return Err(StoreError::Unavailable(message));
        }
        store.list(keys::JOBS_PREFIX, None, 1).await?;
        store.get_queue_depth(Queue::Interactive).await
    };
    let error = storage_operations.await.err().map(|error| error.to_string());
    StorageCheck { name, duration_ms: to_millis(start_time.elapsed()), error }
}
