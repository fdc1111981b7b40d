//! Job state transitions.
//!
//! Every change is stored by compare-and-swap and retried on a fresh copy after a conflict. Each transition
//! therefore checks its own precondition and returns whether it changed the job. A terminal state is final.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;

use super::{
    Attempt, Code, Degraded, Job, JobError, Lease, Outcome, Status, TurnRef, WaitReason, Waiting, Warning,
    WebhookState,
};
use crate::runtime::{CLOCK_STEP_THRESHOLD, Time, to_millis};

/// Short enough to recover from a crash within 30 s; long enough for a missed renewal plus clock skew.
pub const LEASE_DURATION: Duration = Duration::from_secs(20);
pub const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// A job that no worker has updated this long after `due` may have lost its queue message.
const DEQUEUE_GRACE_PERIOD: Duration = Duration::from_secs(20);
/// The time after the start deadline in which a job may still start on a fallback model.
const FALLBACK_GRACE_PERIOD: Duration = Duration::from_secs(3);
/// Bounds the record's size during prolonged throttling.
const MAX_STORED_ATTEMPTS: usize = 40;

#[derive(Clone, Debug)]
pub struct JobOutput {
    pub result: Arc<RawValue>,
    pub degraded: Option<Degraded>,
    pub warnings: Vec<Warning>,
    pub streamed_bytes: Option<u64>,
    pub turn: Option<TurnRef>,
}

/// Why a job needs recovery. The `Debug` output is logged as the `cause` field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryReason {
    TimedOut,
    LeaseExpired,
    /// The queue message is lost, or the queue is long.
    NotPickedUp,
}

impl Job {
    /// `None` unless the job is running with an unexpired lease.
    pub fn get_lease_expiry(&self, now: Time) -> Option<Time> {
        self.lease
            .filter(|lease| self.status == Status::Running && now < lease.until)
            .map(|lease| lease.until)
    }

    /// Ignores expiry: only another worker's claim or a terminal state revokes a lease.
    pub fn is_leased_by(&self, holder: u64) -> bool {
        self.lease.is_some_and(|lease| lease.holder == holder)
    }

    /// Acquires the lease for a run, if the job is queued and `runs` still equals `expected_runs`.
    pub fn claim(&mut self, holder: u64, expected_runs: u32, attempt: &Attempt, now: Time) -> bool {
        if self.status != Status::Queued || self.runs != expected_runs {
            return false;
        }
        self.add_wait_time(now);
        self.set_start_deadline_if_unset(now);
        self.waiting = None;
        self.model_missing_since = None;
        self.runs += 1;
        self.recovery_count = 0;
        self.lease = Some(Lease { holder, until: now });
        self.renew_lease(holder, std::slice::from_ref(attempt), now)
    }

    pub fn renew_lease(&mut self, holder: u64, attempts: &[Attempt], now: Time) -> bool {
        if !self.is_leased_by(holder) {
            return false;
        }
        self.status = Status::Running;
        self.waiting = None;
        self.lease = Some(Lease { holder, until: now + LEASE_DURATION });
        self.record_attempts(attempts);
        true
    }

    /// Releases the lease after the run's calls have ended. The job returns to `Queued`.
    pub fn release_lease(&mut self, holder: u64, attempts: &[Attempt], now: Time) -> bool {
        if !self.is_leased_by(holder) {
            return false;
        }
        self.record_attempts(attempts);
        self.extend_start_deadline(attempts, now.duration_since(self.timing_updated_at));
        self.add_run_time(now);
        self.lease = None;
        self.status = Status::Queued;
        self.waiting = None;
        self.due = now;
        true
    }

    /// Releases a lease whose call was never sent, and removes the attempt that the claim recorded.
    pub fn revoke_claim(&mut self, holder: u64, now: Time) -> bool {
        let is_released = self.release_lease(holder, &[], now);
        if is_released {
            self.attempts.retain(|attempt| attempt.outcome != Outcome::Running);
        }
        is_released
    }

    /// Records why the job has been waiting, and that a worker will next process it at `due_at`.
    pub fn record_wait(&mut self, waiting: Waiting, waiting_since: Time, due_at: Time) -> bool {
        if self.status != Status::Queued {
            return false;
        }
        self.add_wait_time(waiting_since);
        self.set_start_deadline_if_unset(waiting_since);
        self.waiting = Some(waiting);
        self.model_missing_since.take_if(|_| waiting.reason != WaitReason::Settings);
        self.due = due_at;
        true
    }

    /// Starts the grace period of a job whose model the receiving worker has no deployment for.
    pub fn record_missing_model(&mut self, now: Time) -> bool {
        let is_first_occurrence = self.status == Status::Queued && self.model_missing_since.is_none();
        if is_first_occurrence {
            self.model_missing_since = Some(now);
        }
        is_first_occurrence
    }

    pub fn succeed(&mut self, output: JobOutput, now: Time) -> bool {
        let is_changed = self.set_terminal_status(Status::Succeeded, None, now);
        if is_changed {
            self.result = Some(output.result);
            self.degraded = output.degraded;
            self.warnings = output.warnings;
            self.streamed_bytes = output.streamed_bytes;
            self.turn = output.turn;
        }
        is_changed
    }

    pub fn fail(&mut self, error: JobError, now: Time) -> bool {
        self.set_terminal_status(Status::Failed, Some(error), now)
    }

    pub fn cancel(&mut self, reason: &str, now: Time) -> bool {
        self.set_terminal_status(Status::Canceled, Some(JobError::new(Code::Canceled, reason)), now)
    }

    pub fn erase(&mut self, now: Time) -> bool {
        if self.erased {
            return false;
        }
        self.cancel("the job was deleted", now);
        self.erased = true;
        self.result = None;
        self.webhook = None;
        if let Some(context) = &mut Arc::make_mut(&mut self.submission).response {
            context.echoed_fields.clear();
        }
        // The service's error body may quote the prompt.
        self.error = self.error.take().map(|error| JobError { detail: None, ..error });
        true
    }

    /// The earliest of the job deadline, the client lease expiry and the start timeout.
    pub fn get_timeout_at(&self) -> Time {
        let start_timeout_at = match self.status {
            Status::Queued => self.get_start_deadline() + FALLBACK_GRACE_PERIOD,
            _ => Time::NEVER,
        };
        self.submission.deadline.min(self.get_client_lease_expiry()).min(start_timeout_at)
    }

    pub fn expire_if_due(&mut self, now: Time) -> bool {
        if self.status.is_terminal() || now < self.get_timeout_at() {
            return false;
        }
        if now >= self.get_client_lease_expiry() {
            return self.cancel("the job was canceled because no client request was open", now);
        }
        let (code, cause, remedy) = if now >= self.submission.deadline {
            (Code::DeadlineExceeded, "its deadline passed", "raise the Outlast-Deadline header")
        } else {
            (Code::NotStarted, "its start timeout expired", "raise OUTLAST__START_WITHIN")
        };
        let activity = match self.status {
            Status::Running => "in a model call".to_owned(),
            _ => format!(
                "waiting for {}",
                self.waiting.map_or(WaitReason::Worker, |waiting| waiting.reason).describe()
            ),
        };
        let billed_call_count = self.get_billed_call_count();
        let call_summary = match (billed_call_count, self.get_call_count()) {
            (0, 0) => "it never reached a model".to_owned(),
            (0, call_count) => {
                format!("it never reached a model, as the service accepted none of its {call_count} call(s)")
            }
            _ => format!("it reached a model {billed_call_count} time(s)"),
        };
        let mut message =
            format!("the job was {activity} when {cause}, and {call_summary}: send it again, or {remedy}");
        if self.submission.metadata.has_resource_state {
            message +=
                "; its files, vector stores or compaction items work only on the resource that created them";
        }
        let detail = self.error.take().and_then(|error| error.detail);
        self.fail(JobError { code, message, detail }, now)
    }

    /// The earliest time at which [`Job::get_recovery_reason`] returns `Some`, if the record does not change.
    pub fn get_recovery_check_at(&self) -> Time {
        // Each recovery doubles the grace period, which limits duplicate messages to a blocked worker.
        let dequeue_deadline = self.due + DEQUEUE_GRACE_PERIOD * 2u32.pow(self.recovery_count.min(5));
        match (self.status, self.lease) {
            // A live worker enforces the timeout itself, and may be about to store a response.
            (Status::Running, Some(lease)) => lease.until.min(self.get_timeout_at() + LEASE_RENEWAL_INTERVAL),
            (status, _) if !status.is_terminal() => dequeue_deadline.min(self.get_timeout_at()),
            _ if self.needs_worker() => dequeue_deadline,
            _ => Time::NEVER,
        }
    }

    /// Whether a terminal job still has a webhook to send, or a background call to delete.
    pub fn needs_worker(&self) -> bool {
        self.webhook.is_some() || self.background_call.is_some() || !self.undeleted_calls.is_empty()
    }

    pub fn get_recovery_reason(&self, now: Time) -> Option<RecoveryReason> {
        if now < self.get_recovery_check_at() {
            None
        } else if !self.status.is_terminal() && now >= self.get_timeout_at() {
            Some(RecoveryReason::TimedOut)
        } else if self.status == Status::Running {
            Some(RecoveryReason::LeaseExpired)
        } else {
            Some(RecoveryReason::NotPickedUp)
        }
    }

    /// Requeues a job whose lease has expired. A holder that only lost access to storage may still store its
    /// response until another worker claims the job.
    pub fn interrupt(&mut self, now: Time) -> bool {
        if self.status != Status::Running || self.get_lease_expiry(now).is_some() {
            return false;
        }
        self.add_run_time(self.lease.map_or(now, |lease| lease.until));
        // A background call continues without its worker.
        if self.get_background_attempt().is_none() {
            self.close_attempts(Outcome::Interrupted, now);
        }
        self.start_deadline = None;
        self.status = Status::Queued;
        self.waiting = Some(Waiting { reason: WaitReason::Worker, until: now });
        self.due = now;
        true
    }

    /// `retry_at` is `None` if the webhook was delivered or will not be retried.
    pub fn record_webhook_attempt(&mut self, retry_at: Option<Time>) -> bool {
        let Some(webhook) = self.webhook else { return false };
        self.webhook = retry_at.map(|_| WebhookState { failures: webhook.failures + 1 });
        self.due = retry_at.unwrap_or(self.due);
        true
    }

    /// Claims the replacement of a lost queue message. Only one of several concurrent callers succeeds.
    pub fn recover_lost_message(&mut self, now: Time) -> bool {
        if self.get_recovery_reason(now) != Some(RecoveryReason::NotPickedUp) {
            return false;
        }
        self.recovery_count += 1;
        self.due = now;
        true
    }

    /// Expires the lease and every wait of a record that was written before the clock was set back, as their
    /// timestamps are too far in the future. The job's deadline and expiry are unchanged.
    pub fn expire_future_timers(&mut self, now: Time) {
        let written_at =
            self.lease.map_or(Time(0), |lease| lease.until - LEASE_DURATION).max(self.timing_updated_at);
        if written_at <= now + CLOCK_STEP_THRESHOLD {
            return;
        }
        (self.timing_updated_at, self.due, self.recovery_count) = (now, now - DEQUEUE_GRACE_PERIOD, 0);
        self.start_deadline = None;
        self.lease.iter_mut().for_each(|lease| lease.until = now);
        self.waiting.iter_mut().for_each(|waiting| waiting.until = now);
        let retryable_attempts = self.attempts.iter_mut().filter(|attempt| attempt.retry_at != Time::NEVER);
        retryable_attempts.for_each(|attempt| attempt.retry_at = attempt.retry_at.min(now));
    }

    fn set_terminal_status(&mut self, status: Status, error: Option<JobError>, now: Time) -> bool {
        match self.status {
            Status::Queued => self.add_wait_time(now),
            Status::Running => self.add_run_time(now),
            _ => return false,
        }
        self.close_attempts(Outcome::Canceled, now);
        self.status = status;
        self.error = error;
        self.ended = Some(now);
        self.due = now;
        self.recovery_count = 0;
        self.request = None;
        self.lease = None;
        self.waiting = None;
        self.webhook = self.submission.webhook_base_url.as_ref().map(|_| WebhookState::default());
        true
    }

    pub(super) fn record_attempts(&mut self, attempts: &[Attempt]) {
        for attempt in attempts {
            match self.attempts.iter_mut().find(|stored_attempt| stored_attempt.number == attempt.number) {
                Some(stored_attempt) => *stored_attempt = attempt.clone(),
                None => self.attempts.push(attempt.clone()),
            }
        }
        // Keep the first attempt, which dates the failures, and the latest ones, which determine the backoff.
        if self.attempts.len() > MAX_STORED_ATTEMPTS {
            let mut removable_indices = 1..self.attempts.len() - MAX_STORED_ATTEMPTS / 4;
            if let Some(index) =
                removable_indices.find(|&index| !self.attempts[index].is_needed(&self.attempts[index + 1..]))
            {
                self.attempts.remove(index);
            }
        }
    }

    fn close_attempts(&mut self, outcome: Outcome, now: Time) {
        for attempt in self.attempts.iter_mut().filter(|attempt| attempt.outcome == Outcome::Running) {
            attempt.outcome = outcome;
            attempt.ended = Some(now);
        }
    }

    fn add_wait_time(&mut self, until: Time) {
        let total_ms = match self.waiting.map(|waiting| waiting.reason) {
            None | Some(WaitReason::Worker | WaitReason::Settings) => &mut self.timing.queue_ms,
            Some(WaitReason::Background) => &mut self.timing.generation_ms,
            Some(reason) if reason.is_quota() => &mut self.timing.quota_wait_ms,
            Some(_) => &mut self.timing.backoff_ms,
        };
        *total_ms += to_millis(until.duration_since(self.timing_updated_at));
        self.timing_updated_at = self.timing_updated_at.max(until);
    }

    fn add_run_time(&mut self, now: Time) {
        // A run that resumes after an interruption started before `timing_updated_at`.
        let run_attempts = self
            .attempts
            .iter()
            .filter(|attempt| attempt.ended.is_none_or(|ended_at| ended_at > self.timing_updated_at));
        let first_token = run_attempts
            .filter_map(|attempt| attempt.first_token)
            .fold(now, Time::min)
            .max(self.timing_updated_at);
        self.timing.first_token_ms += to_millis(first_token.duration_since(self.timing_updated_at));
        self.timing.generation_ms += to_millis(now.duration_since(first_token));
        self.timing_updated_at = self.timing_updated_at.max(now);
    }
}

#[cfg(test)]
mod tests;
