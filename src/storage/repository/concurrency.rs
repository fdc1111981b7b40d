//! Limits the concurrency of low-priority storage operations, so that a burst of them delays no other work.
//!
//! The operations are creating, reading and deferring bulk jobs, and polling for waiting clients. A job with
//! a reserved upstream call needs no permit, since the quota already rate-limits the job.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::JobRepository;
use crate::job::PriorityClass;
use crate::policy::AdaptiveLimit;

/// After these timeouts an operation proceeds without a permit, so it progresses on slow or hung storage.
const BULK_PERMIT_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_PERMIT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct ConcurrencyLimiter {
    semaphore: Semaphore,
    adaptive_limit: Mutex<AdaptiveLimit>,
}

impl Default for ConcurrencyLimiter {
    fn default() -> ConcurrencyLimiter {
        let adaptive_limit = AdaptiveLimit::default();
        ConcurrencyLimiter {
            semaphore: Semaphore::new(adaptive_limit.get_limit()),
            adaptive_limit: Mutex::new(adaptive_limit),
        }
    }
}

/// Released on drop.
pub struct StoragePermit {
    limiter: Arc<ConcurrencyLimiter>,
    start_time: Instant,
}

impl JobRepository {
    /// `None` if the operation should proceed without a permit.
    pub async fn acquire_bulk_permit(&self, class: PriorityClass) -> Option<StoragePermit> {
        match class {
            PriorityClass::Bulk => self.acquire_permit(&self.bulk_limiter, BULK_PERMIT_TIMEOUT).await,
            PriorityClass::Interactive => None,
        }
    }

    pub(super) async fn acquire_poll_permit(&self, class: PriorityClass) -> Option<StoragePermit> {
        self.acquire_permit(&self.poll_limiters[class], POLL_PERMIT_TIMEOUT).await
    }

    async fn acquire_permit(
        &self,
        limiter: &Arc<ConcurrencyLimiter>,
        permit_timeout: Duration,
    ) -> Option<StoragePermit> {
        // The embedded store batches all pending operations, so it needs no limit.
        if !self.store.is_shared() {
            return None;
        }
        timeout(permit_timeout, limiter.semaphore.acquire()).await.ok()?.ok()?.forget();
        Some(StoragePermit { limiter: limiter.clone(), start_time: Instant::now() })
    }
}

impl Drop for StoragePermit {
    fn drop(&mut self) {
        let ConcurrencyLimiter { semaphore, adaptive_limit } = &*self.limiter;
        semaphore.add_permits(adaptive_limit.lock().on_completed(self.start_time.elapsed()));
    }
}
