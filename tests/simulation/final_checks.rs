//! Invariants that are checked after the fault phase.

use outlast::job::{Code, Outcome, Status};

use crate::clients::{ClientBehavior, SimulatedClient};
use crate::invariants::{CheckerState, JobHistory, describe_job};
use crate::runner::Simulation;
use crate::scenario::MAX_ATTEMPTS;
use crate::support::prelude::*;

/// No blob may remain after DELETE, except a blob from a late write, which remains until the job expires.
pub async fn check_erasures(simulation: &Simulation, clients: &[SimulatedClient]) {
    let deleting_clients = clients.iter().filter(|client| client.behavior == ClientBehavior::Deletes);
    for id in deleting_clients.filter_map(|client| client.job_id) {
        for key in simulation.cluster.list_keys(&keys::build_child_prefix(id)).await {
            let is_late_write = simulation.checker.state.lock().late_write_keys.contains(&key);
            check!(simulation, is_late_write, "{key} still exists after DELETE");
        }
    }
}

pub async fn list_remaining_data(simulation: &Simulation) -> Vec<String> {
    let mut remaining_data = simulation.cluster.list_keys(keys::JOBS_PREFIX).await;
    remaining_data.extend(simulation.cluster.list_keys(keys::RESPONSES_PREFIX).await);
    for &queue in <Queue as strum::VariantArray>::VARIANTS {
        let depth = simulation.cluster.memory_store.get_queue_depth(queue).await.unwrap();
        remaining_data.extend((depth > 0).then(|| format!("{depth} in {}", queue.get_name())));
    }
    remaining_data
}

pub async fn check_final_state(simulation: &Simulation, clients: &[SimulatedClient]) {
    let remaining_data = list_remaining_data(simulation).await;
    check!(simulation, remaining_data.is_empty(), "storage is not empty: {remaining_data:?}");
    for key in clients.iter().filter_map(|client| client.corrupt_dedup_key.as_ref()) {
        let is_deleted = simulation.cluster.list_keys(key).await.is_empty();
        let is_late_write = simulation.checker.state.lock().late_write_keys.contains(key);
        check!(simulation, is_deleted || is_late_write, "corrupt dedup entry {key} was never deleted");
    }
    let state = &*simulation.checker.state.lock();
    for client in clients {
        check_billing(simulation, state, client);
        if client.behavior == ClientBehavior::HasCorruptRecord
            || (client.behavior == ClientBehavior::UsesSdk && client.job_id.is_none())
        {
            continue;
        }
        match client.job_id.and_then(|id| state.job_histories.get(&id)) {
            Some(job_history @ JobHistory { terminal_record: Some(job), .. }) => {
                let outcome = job.error.as_ref().map_or("succeeded", |error| error.code.as_str());
                simulation.checker.count_event(&format!("ended {outcome}"));
                check_job_outcome(simulation, client, job);
                check_webhook(simulation, job_history, job);
            }
            _ => simulation.record_violation(format!("accepted job has no terminal state: {client:?}")),
        }
    }
}

/// Each failure needs a cause in the scenario. Otherwise a job orphaned until its deadline would pass.
fn check_job_outcome(simulation: &Simulation, client: &SimulatedClient, job: &Job) {
    let scenario = &simulation.scenario;
    let is_expected_outcome = match job.error.as_ref().map(|error| error.code) {
        None => {
            let expected_message = json!({"role": "assistant", "content": client.expected_text});
            let choice = &json!(job.result)["choices"][0];
            ["role", "content"].iter().all(|field| choice["message"][field] == expected_message[field])
                && choice["finish_reason"] == "stop"
        }
        Some(Code::Canceled) => matches!(
            client.behavior,
            ClientBehavior::Cancels | ClientBehavior::Deletes | ClientBehavior::UsesSdk
        ),
        Some(Code::NotStarted) => {
            let may_wait = scenario.has_quota || scenario.has_region_faults || client.always_fails;
            client.behavior == ClientBehavior::UsesSdk && (may_wait || !scenario.has_reliable_workers())
        }
        Some(Code::DeadlineExceeded) => client.deadline.is_some(),
        Some(Code::ContentFilter) => client.always_fails,
        Some(Code::AttemptsExhausted) => client.always_fails || scenario.has_region_faults,
        Some(Code::AttemptTimeout) => scenario.has_region_faults,
        Some(Code::WorkerCrashed) => !scenario.has_reliable_workers(),
        Some(_) => false,
    };
    check!(simulation, is_expected_outcome, "unexpected outcome {} for {client:?}", describe_job(job));
}

fn check_billing(simulation: &Simulation, state: &CheckerState, client: &SimulatedClient) {
    let job_histories =
        state.job_histories.values().filter(|job_history| job_history.client_index == Some(client.index));
    let jobs: Vec<&Job> = job_histories.map(|job_history| &job_history.latest_record).collect();
    // DELETE, a client timeout and corruption each release the idempotency key, even to an in-flight retry.
    let key_release_count = jobs.iter().filter(|job| job.erased || job.has_client_timeout_error()).count()
        + usize::from(client.corrupt_dedup_key.is_some());
    let max_job_count =
        if client.has_idempotency_key { 1 + key_release_count } else { client.submission_count as usize };
    let job_count = jobs.len();
    check!(simulation, job_count <= max_job_count, "{client:?}: {job_count} jobs, limit {max_job_count}");
    if client.behavior == ClientBehavior::UsesSdk
        && simulation.scenario.has_reliable_workers()
        && !client.is_streamed
    {
        let success_count = jobs.iter().filter(|job| job.status == Status::Succeeded).count();
        check!(simulation, success_count <= 1, "a retry of {client:?} was not deduplicated");
    }

    let (scenario, billed_count) =
        (&simulation.scenario, state.billed_call_counts.get(&client.index).copied().unwrap_or(0));
    let expects_single_call =
        scenario.has_reliable_workers() && !scenario.has_region_faults && scenario.region_count == 1;
    let mut max_billed_count = 0;
    for job in jobs {
        let recorded_count = job.attempts.iter().filter(|attempt| attempt.usage.is_some()).count() as i64;
        let max_recorded_count =
            if expects_single_call && !client.always_fails { 1 } else { 2 * i64::from(MAX_ATTEMPTS) };
        let is_within_limit = recorded_count <= max_recorded_count;
        check!(simulation, is_within_limit, "over {max_recorded_count} billed calls: {}", describe_job(job));
        // An interrupted run may have sent a hedged call that no lease renewal has recorded yet.
        let was_interrupted =
            |outcome| matches!(outcome, Outcome::Interrupted | Outcome::Canceled | Outcome::Running);
        let interrupted_count =
            job.attempts.iter().filter(|attempt| was_interrupted(attempt.outcome) && !attempt.hedge).count();
        max_billed_count +=
            recorded_count + if scenario.region_count > 1 { interrupted_count as i64 } else { 0 };
    }
    let is_within_limit = billed_count <= max_billed_count;
    check!(
        simulation,
        is_within_limit,
        "{client:?} was billed {billed_count} times, limit {max_billed_count}"
    );
}

fn check_webhook(simulation: &Simulation, job_history: &JobHistory, job: &Job) {
    let events = simulation.cluster.webhook_receiver.events.lock();
    let job_events = events.iter().map(|event| &event["data"]).filter(|data| data["id"] == json!(job.id));
    let statuses: Vec<Status> =
        job_events.map(|data| serde_json::from_value(data["status"].clone()).unwrap()).collect();
    let is_webhook_required = simulation.scenario.has_webhook && !job_history.latest_record.erased;
    let is_valid =
        statuses.iter().all(|status| *status == job.status) && !(is_webhook_required && statuses.is_empty());
    check!(simulation, is_valid, "webhook statuses {statuses:?} for job {}", describe_job(job));
}
