//! Invariants of the Responses API that are checked after the fault phase.

use outlast::job::{Code, Outcome, Warning};

use crate::conversations::{HistoryMode, TurnRequest};
use crate::invariants::{CheckerState, JobHistory, describe_job};
use crate::runner::Simulation;
use crate::support::prelude::*;

/// Twice the number of polls before the poll interval has grown to 10 s. Later polls are limited to one per 5 s.
const MAX_INITIAL_POLL_COUNT: u64 = 100;

/// No conversation blob may have the content of a deleted or unstored response, and no blob of its job may
/// have that of a deleted one. As in `final_checks::check_erasures`, a late write remains until it expires.
pub async fn check_erasures(simulation: &Simulation, requests: &[TurnRequest]) {
    let cluster = &simulation.cluster;
    for request in
        requests.iter().filter(|request| request.is_deleted || request.history_mode == HistoryMode::Unstored)
    {
        let mut blob_keys = cluster.list_keys(keys::RESPONSES_PREFIX).await;
        if let Some(id) = request.job_id.filter(|_| request.is_deleted) {
            blob_keys.extend(cluster.list_keys(&keys::build_child_prefix(id)).await);
            blob_keys.push(keys::build_job_key(id));
        }
        for key in blob_keys {
            let ReadResult::Found(body, _) = cluster.memory_store.get(&key, None).await.unwrap() else {
                continue;
            };
            let text = String::from_utf8_lossy(&body);
            let has_content = text.contains(&request.tag) || text.contains(&request.expected_text);
            let is_late_write = simulation.checker.state.lock().late_write_keys.contains(&key);
            check!(
                simulation,
                !has_content || is_late_write,
                "{key} still has the content of {}",
                request.tag
            );
        }
    }
}

pub fn check_final_state(simulation: &Simulation, requests: &[TurnRequest]) {
    let (state, scenario) = (&*simulation.checker.state.lock(), &simulation.scenario);
    let mut max_tool_count = 0;
    for request in requests {
        let tag = &request.tag;
        let call_count = state.admitted_call_counts.get(tag).copied().unwrap_or(0);
        if request.has_side_effects {
            check!(simulation, call_count <= 1, "{tag} has side effects and ran {call_count} times");
            max_tool_count += u64::from(call_count > 0);
        }
        match state.job_histories.values().find(|job_history| job_history.tag.as_ref() == Some(tag)) {
            Some(job_history @ JobHistory { terminal_record: Some(job), .. }) => {
                check_outcome(simulation, request, job);
                check_model_input(simulation, state, request, job);
                check_background_calls(simulation, job_history, job);
            }
            // A request that received no response may have left a record without a queue message.
            _ => check!(simulation, request.job_id.is_none(), "{tag} has no terminal state"),
        }
    }
    let regions = simulation.cluster.simulator.list_regions();
    let tool_count: u64 = regions.iter().map(|region| region.get_stats().hosted_tool_count).sum();
    check!(
        simulation,
        tool_count <= max_tool_count,
        "{tool_count} hosted tool calls, limit {max_tool_count}"
    );
    if tool_count > 0 {
        simulation.checker.count_event("hosted tool called");
    }
    // Duplicate queue messages must not multiply the polls.
    let poll_count: u64 = regions.iter().map(|region| region.get_stats().poll_count).sum();
    let attempts = state
        .job_histories
        .values()
        .filter(|job_history| job_history.first_background_attempt.is_some())
        .flat_map(|job_history| &job_history.latest_record.attempts);
    let max_poll_count: u64 = attempts
        .filter_map(|attempt| attempt.get_duration_ms())
        .map(|duration_ms| MAX_INITIAL_POLL_COUNT + duration_ms / 5000)
        .sum();
    check!(simulation, poll_count <= max_poll_count, "{poll_count} background polls, limit {max_poll_count}");
    if scenario.has_reliable_workers() && !scenario.has_region_faults {
        let stored_count: usize = regions.iter().map(Region::count_stored_responses).sum();
        check!(simulation, stored_count == 0, "the service still stores {stored_count} responses");
    }
}

/// Each failure needs a cause in the scenario.
fn check_outcome(simulation: &Simulation, request: &TurnRequest, job: &Job) {
    let (scenario, code) = (&simulation.scenario, job.error.as_ref().map(|error| error.code));
    let (has_region_faults, has_worker_faults) =
        (scenario.has_region_faults, !scenario.has_reliable_workers());
    let is_expected_outcome = match code {
        None => true,
        Some(Code::Canceled) => request.is_canceled || (!request.is_background && has_worker_faults),
        Some(Code::NotStarted) => {
            !request.is_background && (scenario.has_quota || has_region_faults || has_worker_faults)
        }
        Some(Code::AttemptsExhausted | Code::AttemptTimeout) => has_region_faults,
        Some(Code::WorkerCrashed) => has_worker_faults,
        Some(Code::SideEffectsUncertain) => {
            request.has_side_effects && (has_region_faults || has_worker_faults)
        }
        Some(_) => false,
    };
    check!(simulation, is_expected_outcome, "unexpected outcome {} for {}", describe_job(job), request.tag);
    simulation
        .checker
        .count_event(&format!("response ended {}", code.map_or("succeeded", |code| code.as_str())));
}

/// The successful call must have received every message of the conversation, in order.
fn check_model_input(simulation: &Simulation, state: &CheckerState, request: &TurnRequest, job: &Job) {
    let attempt = job.attempts.iter().find(|attempt| attempt.outcome == Outcome::Succeeded);
    let Some(attempt) = attempt.filter(|_| job.error.is_none()) else { return };
    let messages = attempt.request_id.as_ref().and_then(|id| state.messages_by_request_id.get(id));
    let expected = &request.expected_messages;
    check!(simulation, messages == Some(expected), "the model received {messages:?}, expected {expected:?}");
    if job.warnings.contains(&Warning::PortableInput) {
        simulation.checker.count_event("portable input sent");
    }
}

/// Only a region fault can make a job repeat a call whose upstream id was stored.
fn check_background_calls(simulation: &Simulation, job_history: &JobHistory, job: &Job) {
    let Some(number) = job_history.first_background_attempt else { return };
    if job.attempts.iter().any(|attempt| attempt.number > number && !attempt.hedge) {
        simulation.checker.count_event("background call failed over");
        let has_cause = simulation.scenario.has_region_faults;
        check!(simulation, has_cause, "background call {number} was repeated: {}", describe_job(job));
    }
}
