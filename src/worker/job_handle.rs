//! A job's record during one invocation, and storage operations that retry within its time budget.

use crate::config::Timeouts;
use crate::job::{Job, Waiting};
use crate::runtime::Time;
use crate::storage::{JobRepository, StoreError, VersionedJob};

#[derive(Clone, Copy)]
pub(super) struct TimeBudget {
    /// A call that starts after this time might not get its full timeout.
    pub start_deadline: Time,
    pub call_deadline: Time,
    pub invocation_deadline: Time,
}

impl TimeBudget {
    pub fn new(timeouts: &Timeouts, now: Time) -> TimeBudget {
        let start_deadline = now + timeouts.inline_wait;
        TimeBudget {
            start_deadline,
            call_deadline: start_deadline + timeouts.attempt,
            invocation_deadline: now + timeouts.invocation,
        }
    }
}

pub(super) struct JobHandle<'a> {
    pub repository: &'a JobRepository,
    pub record: VersionedJob,
    pub budget: TimeBudget,
}

impl JobHandle<'_> {
    pub fn get_job(&self) -> &Job {
        &self.record.job
    }

    /// Retries storage errors while a call can still start.
    pub async fn update_job(
        &mut self,
        change: impl FnMut(&mut Job, Time) -> bool,
    ) -> Result<bool, StoreError> {
        self.repository.update_job_until(self.budget.start_deadline, &mut self.record, change).await
    }

    /// Retries storage errors until the invocation ends, for a change that a redelivery could not repeat.
    pub async fn commit_job(
        &mut self,
        change: impl FnMut(&mut Job, Time) -> bool,
    ) -> Result<bool, StoreError> {
        self.repository.update_job_until(self.budget.invocation_deadline, &mut self.record, change).await
    }

    /// Records the wait and requeues the job for `due_at`.
    pub async fn defer_job(
        &mut self,
        waiting: Waiting,
        waiting_since: Time,
        due_at: Time,
    ) -> Result<(), StoreError> {
        let _bulk_permit = self.repository.acquire_bulk_permit(self.get_job().submission.class).await;
        let due_at = due_at.min(self.get_job().get_timeout_at());
        let is_recorded = self.update_job(|job, _| job.record_wait(waiting, waiting_since, due_at)).await?;
        self.requeue_job(if is_recorded { due_at } else { Time(0) }).await
    }

    pub async fn requeue_job(&self, due_at: Time) -> Result<(), StoreError> {
        self.retry_storage(|| self.repository.enqueue(self.get_job(), due_at)).await
    }

    /// Retries `operation` until the invocation ends.
    pub async fn retry_storage<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        operation: impl FnMut() -> F,
    ) -> Result<T, StoreError> {
        self.repository.retry_until(self.budget.invocation_deadline, operation).await
    }
}
