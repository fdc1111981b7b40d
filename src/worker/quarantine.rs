//! Isolates jobs that a crash interrupted, so that only the job that causes the crashes fails.
//!
//! A job's last permitted run excludes the instance's other interrupted jobs. A job that has never been
//! interrupted does not wait.

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::job::Job;
use crate::policy::retry;

/// A shared run takes one permit, and an exclusive run takes all.
const PERMIT_COUNT: u32 = 1 << 24;

pub(super) struct Quarantine {
    permits: Semaphore,
    max_attempts: u32,
}

impl Quarantine {
    pub fn new(max_attempts: u32) -> Quarantine {
        Quarantine { permits: Semaphore::new(PERMIT_COUNT as usize), max_attempts }
    }

    /// Waits until `job` may run. The permit must be held until the run has ended.
    pub async fn acquire_permit(&self, job: &Job) -> Option<SemaphorePermit<'_>> {
        let is_last_run = retry::count_remaining_crashes(job, self.max_attempts)? <= 1;
        self.permits.acquire_many(if is_last_run { PERMIT_COUNT } else { 1 }).await.ok()
    }
}
