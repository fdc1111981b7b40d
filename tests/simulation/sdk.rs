//! A simulated OpenAI SDK: it holds its request open, follows redirects, times out and retries.

use http_body_util::BodyExt;
use outlast::job::{Code, Outcome};

use crate::clients::{PendingResponse, SimulatedClient, send_with_retry, start_request};
use crate::runner::Simulation;
use crate::support::prelude::*;

const MAX_REDIRECTS: u32 = 20;

#[derive(Debug, PartialEq, Eq)]
enum AttemptResult {
    /// The SDK returned a model response, or an error that is not retryable.
    Finished,
    Retryable,
}

/// Makes one SDK call, including retries. Returns false if the retries are exhausted.
pub async fn run_sdk_call(
    simulation: &Simulation,
    client: &mut SimulatedClient,
    headers: Headers<'_>,
    body: &str,
) -> bool {
    let mut headers = headers.to_vec();
    // A host in forwarding mode does not send `x-ms-invocation-id`.
    headers.extend(simulation.sample_bool(0.8).then_some(("x-ms-invocation-id", "1")));
    let request_timeout = Duration::from_secs(simulation.choose(&[10, 40, 600, 600]));
    // The Node SDK's `AzureOpenAI` client follows no redirect.
    let max_redirects = simulation.choose(&[0, MAX_REDIRECTS, MAX_REDIRECTS]);
    for retry_count in 0..=simulation.choose(&[0, 2, 2, 5]) {
        if retry_count > 0 {
            simulation.checker.count_event("SDK retried");
            sleep(Duration::from_millis(500) + simulation.sample_uniform(Duration::from_secs(2))).await;
        }
        let retry_count = retry_count.to_string();
        let headers = [&headers[..], &[("x-stainless-retry-count", &retry_count)]].concat();
        client.submission_count += 1;
        match timeout(request_timeout, send_with_redirects(simulation, &headers, body, max_redirects)).await {
            Err(_) => simulation.checker.count_event("SDK timed out"),
            Ok(None) => {}
            Ok(Some(pending_response)) => {
                if read_response(simulation, client, pending_response).await == AttemptResult::Finished {
                    return true;
                }
            }
        }
    }
    false
}

/// Returns the last response, or `None` if the responding instance is killed.
async fn send_with_redirects(
    simulation: &Simulation,
    headers: Headers<'_>,
    body: &str,
    mut remaining_redirects: u32,
) -> Option<PendingResponse> {
    let mut next_request = build_request("POST", SDK_PATH, headers, body.to_owned());
    loop {
        let (instance, response, started_at) = start_request(simulation, next_request).await?;
        if response.status() != 303 || remaining_redirects == 0 {
            return Some((instance, response, started_at));
        }
        simulation.checker.count_event("SDK redirected");
        remaining_redirects -= 1;
        next_request = build_request("GET", response.headers()["location"].to_str().unwrap(), headers, ());
    }
}

async fn read_response(
    simulation: &Simulation,
    client: &mut SimulatedClient,
    pending_response: PendingResponse,
) -> AttemptResult {
    let headers = pending_response.1.headers();
    let get_header = |name| headers.get(name).map(|value| value.to_str().unwrap());
    let job_id: Option<JobId> = get_header("x-request-id").map(|id| id.parse().unwrap());
    client.job_id = job_id.or(client.job_id);
    if get_header("content-type") == Some("text/event-stream") {
        read_stream(simulation, client, pending_response).await;
        return AttemptResult::Finished;
    }
    let response = TestResponse::read(pending_response.1).await;
    let is_retryable = response.get_header("x-should-retry") == Some("true");
    match (response.status, job_id) {
        (303, _) => check!(simulation, is_retryable, "redirect without x-should-retry: true: {response:?}"),
        (_, Some(job_id)) => check_final_response(simulation, job_id, &response),
        (status, None) => {
            check!(simulation, status == 503 && is_retryable, "an SDK call returned {response:?}");
        }
    }
    if is_retryable { AttemptResult::Retryable } else { AttemptResult::Finished }
}

fn check_final_response(simulation: &Simulation, job_id: JobId, response: &TestResponse) {
    let checker = &simulation.checker;
    let Some(job) = checker.get_terminal_record(job_id) else {
        return checker.record_violation(format!("non-terminal job {job_id} returned {response:?}"));
    };
    let Some(error) = &job.error else {
        checker.count_event("SDK call succeeded");
        let attempt = job.attempts.iter().find(|attempt| attempt.outcome == Outcome::Succeeded);
        let expected = (json!(job.result), attempt.and_then(|attempt| attempt.request_id.as_deref()));
        let actual = (response.parse_json(), response.get_header("apim-request-id"));
        return check!(simulation, actual == expected, "got {actual:?}, expected {expected:?}");
    };
    let is_retryable =
        error.code == Code::NotStarted && job.attempts.iter().all(|attempt| attempt.usage.is_none());
    let expected = (Some(error.code.as_str()), Some(if is_retryable { "true" } else { "false" }));
    let actual = (response.get_header("x-ms-error-code"), response.get_header("x-should-retry"));
    check!(simulation, actual == expected, "job {job_id} returned {actual:?}, expected {expected:?}");
    let is_cancel_valid = error.code != Code::Canceled || !simulation.scenario.has_reliable_workers();
    check!(simulation, is_cancel_valid, "job {job_id} was canceled while its client was waiting");
}

async fn read_stream(simulation: &Simulation, client: &SimulatedClient, pending_response: PendingResponse) {
    let (instance, response, started_at) = pending_response;
    let (mut body, mut text, mut last_data) = (response.into_body(), String::new(), String::new());
    loop {
        let Some(frame) = instance.run_until_killed(body.frame()).await else { return };
        let Some(Ok(frame)) = frame else { break };
        let event = Event::from_frame(frame);
        let Some(data) = event.get_field("data") else { continue };
        text += &event.get_text();
        last_data = data.to_owned();
    }
    let checker = &simulation.checker;
    simulation.check_function_timeout(started_at, client);
    client.check_text(simulation, &text, last_data == "[DONE]");
    if last_data == "[DONE]" {
        return checker.count_event("SDK stream completed");
    }
    let error = serde_json::from_str::<Value>(&last_data).unwrap_or_default()["error"].take();
    let Some(result_url) = error["result_url"].as_str() else {
        return checker.record_violation(format!("the stream of {client:?} ended with {last_data:?}"));
    };
    if error["code"] == "stream_interrupted" {
        checker.count_event("SDK stream interrupted");
        check_interrupted_job(simulation, result_url).await;
    }
}

/// The job must continue without an open request, unless a storage fault lost the write that removes the
/// job's client lease.
async fn check_interrupted_job(simulation: &Simulation, result_url: &str) {
    loop {
        sleep(Duration::from_secs(60)).await;
        let response = send_with_retry(simulation, "GET", result_url).await;
        if response.status != 202 {
            let has_timed_out =
                matches!(response.get_header("x-ms-error-code"), Some("not_started" | "canceled"));
            let is_valid = !has_timed_out || simulation.scenario.storage_fault_rate > 0.0;
            return check!(simulation, is_valid, "an interrupted stream's result_url returned {response:?}");
        }
    }
}
