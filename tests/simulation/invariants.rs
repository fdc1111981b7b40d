//! Checks invariants on every applied storage write, and counts billed model calls.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use outlast::job::{Outcome, Status};

use crate::conversations::parse_tag;
use crate::scenario::MAX_CLOCK_SKEW;
use crate::support::prelude::*;

#[derive(Default)]
pub struct SimulationReport {
    pub violations: Vec<String>,
    pub event_counts: BTreeMap<String, u64>,
    /// A hash of every storage call, with its time and content.
    pub history_hash: u64,
}

/// The stored history of one job.
#[derive(Clone)]
pub struct JobHistory {
    pub client_index: Option<usize>,
    /// The tag of a Responses request.
    pub tag: Option<String>,
    /// The number of the first attempt whose upstream id was stored.
    pub first_background_attempt: Option<u32>,
    pub latest_record: Job,
    /// The first record that had a terminal status.
    pub terminal_record: Option<Job>,
    pub is_deleted: bool,
    /// The index of the instance that acquired the latest lease.
    lease_holder_index: Option<usize>,
}

#[derive(Default)]
pub struct CheckerState {
    pub job_histories: BTreeMap<JobId, JobHistory>,
    /// The number of model calls that the service did not reject, by client index.
    pub billed_call_counts: BTreeMap<usize, i64>,
    /// The number of Responses calls that the service did not reject, by tag.
    pub admitted_call_counts: BTreeMap<String, i64>,
    /// The input messages of each admitted Responses call, by `apim-request-id`.
    pub messages_by_request_id: BTreeMap<String, Vec<String>>,
    /// The keys of writes that were applied after the store had returned an error.
    pub late_write_keys: BTreeSet<String>,
    /// The client index of each job whose request is stored in a separate blob.
    request_blob_client_indexes: BTreeMap<JobId, usize>,
    request_blob_tags: BTreeMap<JobId, String>,
    history_hasher: DefaultHasher,
}

pub struct InvariantChecker {
    pub state: Mutex<CheckerState>,
    report: Mutex<SimulationReport>,
    clock: Clock,
    is_verbose: bool,
}

impl InvariantChecker {
    pub fn new(clock: Clock, is_verbose: bool) -> InvariantChecker {
        InvariantChecker { state: Mutex::default(), report: Mutex::default(), clock, is_verbose }
    }

    pub fn log_event(&self, event: fmt::Arguments<'_>) {
        if self.is_verbose {
            println!("{:9.3} {event}", self.clock.now().duration_since(TEST_EPOCH).as_secs_f64());
        }
    }

    pub fn count_event(&self, event: &str) {
        *self.report.lock().event_counts.entry(event.to_owned()).or_default() += 1;
    }

    pub fn record_violation(&self, message: String) {
        self.log_event(format_args!("VIOLATION: {message}"));
        self.report.lock().violations.push(message);
    }

    pub fn take_report(&self) -> SimulationReport {
        let history_hash = std::mem::take(&mut *self.state.lock()).history_hasher.finish();
        SimulationReport { history_hash, ..std::mem::take(&mut *self.report.lock()) }
    }

    pub fn get_terminal_record(&self, id: JobId) -> Option<Job> {
        self.state.lock().job_histories.get(&id)?.terminal_record.clone()
    }

    /// `client_index` is `None` for a probe call.
    pub fn add_billed_calls(&self, client_index: Option<usize>, delta: i64) {
        if let Some(client_index) = client_index {
            self.log_event(format_args!("billed calls of client {client_index}: {delta:+}"));
            *self.state.lock().billed_call_counts.entry(client_index).or_default() += delta;
        }
    }

    pub fn add_admitted_calls(&self, tag: &str, delta: i64) {
        self.log_event(format_args!("admitted calls of {tag:?}: {delta:+}"));
        *self.state.lock().admitted_call_counts.entry(tag.to_owned()).or_default() += delta;
    }

    pub fn record_late_write(&self, key: &str) {
        self.state.lock().late_write_keys.insert(key.to_owned());
    }

    pub fn on_call_applied(&self, instance_index: usize, call: &StoreCall) {
        let state = &mut *self.state.lock();
        (self.clock.now(), instance_index, call).hash(&mut state.history_hasher);
        if !matches!(call.operation, StoreOperation::Put | StoreOperation::Delete) {
            return;
        }
        match (call.operation, keys::parse_job_key(&call.key)) {
            (StoreOperation::Put, Some((id, true))) => {
                state.request_blob_client_indexes.extend(
                    crate::clients::parse_client_index(&call.body).map(|client_index| (id, client_index)),
                );
                state.request_blob_tags.extend(parse_tag(&call.body).map(|tag| (id, tag)));
            }
            (StoreOperation::Put, Some((id, false))) => {
                let job: Job = serde_json::from_slice(&call.body).unwrap();
                self.log_event(format_args!("instance {instance_index} writes {}", describe_job(&job)));
                let job_history = state.job_histories.entry(id).or_insert_with(|| JobHistory {
                    client_index: crate::clients::parse_client_index(&call.body)
                        .or(state.request_blob_client_indexes.get(&id).copied()),
                    tag: parse_tag(&call.body).or(state.request_blob_tags.get(&id).cloned()),
                    first_background_attempt: None,
                    latest_record: job.clone(),
                    terminal_record: None,
                    is_deleted: false,
                    lease_holder_index: None,
                });
                self.check_lease(job_history, instance_index, &job);
                self.check_background_call(job_history, &job);
                self.check_terminal_state(job_history, &job);
                (job_history.latest_record, job_history.is_deleted) = (job, false);
            }
            (StoreOperation::Delete, Some((id, false))) => {
                self.log_event(format_args!("instance {instance_index} deletes {id}"));
                state.job_histories.entry(id).and_modify(|job_history| job_history.is_deleted = true);
            }
            _ => {}
        }
    }

    fn check_lease(&self, job_history: &mut JobHistory, instance_index: usize, job: &Job) {
        let (previous_record, id) = (&job_history.latest_record, job.id);
        if let (Status::Running, Some(lease)) = (previous_record.status, previous_record.lease)
            && !job.status.is_terminal()
            && (job.runs > previous_record.runs || (job.status == Status::Queued && job.lease.is_some()))
        {
            self.count_event("lease taken over");
            let has_expired = self.clock.now() + MAX_CLOCK_SKEW >= lease.until;
            check!(self, has_expired, "job {id} was taken over before its lease expired");
        }
        if job.runs > previous_record.runs {
            job_history.lease_holder_index = Some(instance_index);
        }
        // Any worker may poll a background call whose job is queued, and store that call's result.
        let stores_polled_result = previous_record.status == Status::Queued
            && previous_record.get_background_attempt().is_some_and(|polled| {
                job.attempts
                    .iter()
                    .any(|attempt| (attempt.number, attempt.outcome) == (polled.number, Outcome::Succeeded))
            });
        let stores_result =
            job.status == Status::Succeeded && !previous_record.status.is_terminal() && !stores_polled_result;
        let renews_lease = job.status == Status::Running && job.lease != previous_record.lease;
        let releases_lease =
            job.status == Status::Queued && previous_record.lease.is_some() && job.lease.is_none();
        let needs_lease = stores_result || renews_lease || releases_lease;
        let holds_lease = job_history.lease_holder_index == Some(instance_index);
        check!(self, !needs_lease || holds_lease, "instance {instance_index} wrote {id} without its lease");
    }

    /// While a background call with a stored id is running, no run may start, and no interruption may end it.
    fn check_background_call(&self, job_history: &mut JobHistory, job: &Job) {
        let previous_record = &job_history.latest_record;
        let Some(number) = previous_record.get_background_attempt().map(|attempt| attempt.number) else {
            return;
        };
        job_history.first_background_attempt.get_or_insert(number);
        let outcome =
            job.attempts.iter().find(|attempt| attempt.number == number).map(|attempt| attempt.outcome);
        let is_preserved = match outcome {
            Some(Outcome::Running) => job.background_call.is_some() && job.runs == previous_record.runs,
            None | Some(Outcome::Interrupted) => false,
            Some(_) => true,
        };
        check!(self, is_preserved, "background call {number} was abandoned: {}", describe_job(job));
        if (previous_record.status, job.status) == (Status::Running, Status::Queued) && job.lease.is_some() {
            self.count_event("background call outlived its lease");
        }
    }

    fn check_terminal_state(&self, job_history: &mut JobHistory, job: &Job) {
        let get_terminal_fields = |job: &Job| {
            json!([job.status, job.ended, job.error.as_ref().map(|error| error.code), job.attempts])
        };
        let id = job.id;
        match &job_history.terminal_record {
            None => job_history.terminal_record = job.status.is_terminal().then(|| job.clone()),
            Some(terminal_record) => {
                let is_unchanged = get_terminal_fields(terminal_record) == get_terminal_fields(job)
                    && (job.erased || json!(terminal_record.result) == json!(job.result));
                check!(self, is_unchanged, "a terminal state changed to {}", describe_job(job));
            }
        }
        let is_empty = job.request.is_none() && job.result.is_none();
        check!(self, job.erased || !job_history.latest_record.erased, "job {id} was restored after DELETE");
        check!(self, is_empty || !job.erased, "deleted job {id} still has a request or result");
        let success_count =
            job.attempts.iter().filter(|attempt| attempt.outcome == Outcome::Succeeded).count();
        let is_valid = job.status != Status::Succeeded || success_count == 1;
        check!(self, is_valid, "job {id} has {success_count} successful attempts, expected 1");
    }
}

pub fn describe_job(job: &Job) -> String {
    let Job { id, status, runs, erased, .. } = job;
    let outcomes: Vec<_> = job.attempts.iter().map(|attempt| attempt.outcome).collect();
    let (error_code, wait_reason) =
        (job.error.as_ref().map(|error| error.code), job.waiting.map(|waiting| waiting.reason));
    format!(
        "{id}: {status:?}, run {runs}, {outcomes:?}, waiting {wait_reason:?}, error {error_code:?}, erased {erased}"
    )
}
