//! The two timeouts of a job whose client holds a request open: the start deadline and the client lease.
//!
//! Both apply only while the job has a `client_lease`. Transitions follow the conventions of `states.rs`.

use std::time::Duration;

use super::{Attempt, ClientLease, Code, Job, Status};
use crate::runtime::Time;

impl Job {
    /// [`Time::NEVER`] if the job has no start timeout or no worker has received it yet.
    pub fn get_start_deadline(&self) -> Time {
        // A timeout after the first segment would discard responses that have been billed.
        let deadline =
            self.client_lease.and(self.start_deadline).filter(|_| self.get_last_segment().is_none());
        deadline.filter(|_| self.get_background_attempt().is_none()).unwrap_or(Time::NEVER)
    }

    /// Applies only to a job with a start timeout and a client lease. The timeout counts from `received_at`.
    pub fn set_start_deadline_if_unset(&mut self, received_at: Time) -> bool {
        let timeout_ms = self.submission.start_within_ms.filter(|_| self.client_lease.is_some());
        let Some(timeout_ms) = timeout_ms.filter(|_| self.start_deadline.is_none()) else { return false };
        self.start_deadline = Some(received_at + Duration::from_millis(timeout_ms));
        true
    }

    /// Time in a run does not count against the start timeout, and a billed call restarts that timeout.
    pub(super) fn extend_start_deadline(&mut self, run_attempts: &[Attempt], run_duration: Duration) {
        let deadline = self.start_deadline.filter(|_| !run_attempts.iter().any(Attempt::is_billable));
        self.start_deadline = deadline.map(|deadline| deadline + run_duration);
    }

    pub(super) fn get_client_lease_expiry(&self) -> Time {
        let Some(latest_lease) = self.client_lease else { return Time::NEVER };
        self.earlier_client_leases.iter().map(|lease| lease.until).fold(latest_lease.until, Time::max)
    }

    /// Whether the job ended by its start timeout or client lease expiry. That outcome is specific to the
    /// client's connection, so a duplicate request must not replay it.
    pub fn has_client_timeout_error(&self) -> bool {
        self.ended.zip(self.error.as_ref()).is_some_and(|(ended_at, error)| {
            error.code == Code::NotStarted
                || (error.code == Code::Canceled && ended_at >= self.get_client_lease_expiry())
        })
    }

    /// Records an open client request. If `lease` is `None`, the job continues without an open request.
    pub fn acquire_client_lease(&mut self, lease: Option<ClientLease>) -> bool {
        if self.status.is_terminal() || self.client_lease == lease {
            return false;
        }
        self.earlier_client_leases.extend(std::mem::replace(&mut self.client_lease, lease));
        self.earlier_client_leases.retain(|earlier_lease| !earlier_lease.disconnected);
        true
    }

    /// Marks request `id` as disconnected. Without another lease, the job is canceled at `expires_at`.
    pub fn release_client_lease(&mut self, id: u64, expires_at: Time) -> bool {
        let mut leases = self.client_lease.iter_mut().chain(&mut self.earlier_client_leases);
        let lease = leases.find(|lease| lease.id == id && !lease.disconnected);
        lease.map(|lease| *lease = ClientLease { until: expires_at, disconnected: true, ..*lease }).is_some()
    }

    /// Extends the latest client's lease to `expires_at`.
    pub fn renew_client_lease(&mut self, expires_at: Time) -> bool {
        let is_renewable = !self.status.is_terminal();
        let lease = self.client_lease.as_mut().filter(|lease| is_renewable && lease.until < expires_at);
        lease.map(|lease| lease.until = expires_at).is_some()
    }

    /// Whether an SDK retry numbered `retry_count` may attach to this job. Each retry number attaches once,
    /// so identical concurrent requests still get separate responses. A response newer than
    /// `disconnect_window` may have been sent to a client whose disconnect was not yet detected.
    pub fn can_reattach(&self, retry_count: u32, disconnect_window: Duration, now: Time) -> bool {
        self.client_lease.is_some_and(|lease| {
            let was_missed = lease.disconnected
                || self.ended.is_some_and(|ended_at| now.duration_since(ended_at) < disconnect_window);
            let is_undelivered = self.status == Status::Succeeded && was_missed;
            retry_count > lease.retries && now < lease.until && (!self.status.is_terminal() || is_undelivered)
        })
    }
}
