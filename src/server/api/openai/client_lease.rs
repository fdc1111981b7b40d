//! The client lease, which keeps a job active only while an SDK request is waiting for it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use crate::job::{ClientLease, Job, JobId};
use crate::runtime::Time;
use crate::server::api::Api;
use crate::storage::{JobRepository, StoreError, VersionedJob};

/// The time allowed for an SDK to follow a redirect, or to back off and retry.
pub(super) const LEASE_GRACE_PERIOD: Duration = Duration::from_secs(15);

/// Releases the lease on drop, which starts the grace period, unless [`ClientLeaseGuard::disarm`] was called.
pub(super) struct ClientLeaseGuard {
    api: Arc<Api>,
    pub lease: ClientLease,
    job_id: Option<JobId>,
    _slot: OwnedSemaphorePermit,
}

impl ClientLeaseGuard {
    /// The lease covers the maximum duration of a request for `job`, so a slow reader need not renew it.
    pub fn new(
        api: Arc<Api>,
        slot: OwnedSemaphorePermit,
        job: &Job,
        retry_count: u32,
        start_time: Time,
    ) -> ClientLeaseGuard {
        let timeouts = &api.settings.timeouts;
        let expires_at = start_time
            + if job.submission.metadata.stream { timeouts.invocation } else { timeouts.http_wait };
        let lease = ClientLease {
            id: api.context.generate_random(),
            retries: retry_count,
            until: expires_at + LEASE_GRACE_PERIOD,
            disconnected: false,
        };
        ClientLeaseGuard { api, lease, job_id: None, _slot: slot }
    }

    /// Binds the guard to a new job that is being stored with `self.lease`.
    pub fn bind_job(&mut self, job_id: JobId) {
        self.job_id = Some(job_id);
    }

    /// Takes over the client lease of `record` if `predicate` is true, and returns the result of `predicate`.
    /// A job without a client lease is left unchanged.
    pub async fn try_acquire(
        &mut self,
        record: &mut VersionedJob,
        predicate: impl Fn(&Job, Time) -> bool,
    ) -> Result<bool, StoreError> {
        let mut is_acquired = false;
        let acquire_lease = |job: &mut Job, now| {
            is_acquired = predicate(job, now);
            is_acquired && job.client_lease.is_some() && job.acquire_client_lease(Some(self.lease))
        };
        self.api.repository.update_job(record, acquire_lease).await?;
        self.job_id = is_acquired.then_some(record.job.id);
        Ok(is_acquired)
    }

    /// Call before a redirect, since the SDK may retry immediately instead of following the redirect.
    pub async fn release(mut self, record: &mut VersionedJob) {
        if release_lease(&self.api.repository, record, self.lease.id).await.is_ok() {
            self.disarm();
        }
    }

    /// Prevents the release on drop. Call once the client has the job's outcome.
    pub fn disarm(&mut self) {
        self.job_id = None;
    }
}

impl Drop for ClientLeaseGuard {
    fn drop(&mut self) {
        let Some(job_id) = self.job_id else { return };
        let (repository, lease_id) = (self.api.repository.clone(), self.lease.id);
        // If the release fails, the lease still expires at the request's deadline.
        let release_task = async move {
            let mut record = repository.read_job(job_id).await.ok()??;
            release_lease(&repository, &mut record, lease_id).await.ok()
        };
        self.api.context.spawn(self.api.context.get_shutdown().track_future(release_task));
    }
}

/// Also restores the dedup entry: the SDK's retry must find this job, not a later identical request's.
async fn release_lease(
    repository: &JobRepository,
    record: &mut VersionedJob,
    lease_id: u64,
) -> Result<(), StoreError> {
    let apply_release = |job: &mut Job, now| job.release_client_lease(lease_id, now + LEASE_GRACE_PERIOD);
    if repository.update_job(record, apply_release).await? {
        repository.restore_dedup_entry(&record.job).await?;
    }
    Ok(())
}
