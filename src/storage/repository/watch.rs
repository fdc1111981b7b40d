//! Watches one job for changes, with a bounded rate of storage reads.

use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{JobRepository, ReadError, Subscription, VersionedJob};
use crate::job::{Job, JobId, PriorityClass};
use crate::runtime::Time;

/// Most jobs complete within a few seconds, so new jobs are polled more often.
const FAST_POLL_MAX_JOB_AGE: Duration = Duration::from_secs(3);
pub(super) const FAST_POLL_INTERVAL: Duration = Duration::from_millis(100);
pub(super) const DEFAULT_POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// Limits an instance to 400 reads per second for interactive jobs and 100 for bulk, across all watchers.
const MIN_READ_INTERVALS: EnumMap<PriorityClass, Duration> =
    EnumMap::from_array([Duration::from_micros(2500), Duration::from_millis(10)]);

/// The time of the last scheduled read, per priority class.
#[derive(Default)]
pub(super) struct ReadRateLimiter(EnumMap<PriorityClass, Mutex<Option<Instant>>>);

impl ReadRateLimiter {
    async fn wait_for_slot(&self, class: PriorityClass) {
        let now = Instant::now();
        let read_time = {
            let mut last_read_time = self.0[class].lock();
            let read_time = last_read_time.map_or(now, |time| now.max(time + MIN_READ_INTERVALS[class]));
            *last_read_time.insert(read_time)
        };
        if read_time > now {
            tokio::time::sleep_until(read_time).await;
        }
    }
}

pub struct JobWatcher {
    pub(super) repository: Arc<JobRepository>,
    pub record: VersionedJob,
    subscription: Subscription,
}

impl JobRepository {
    pub async fn watch_job(self: &Arc<Self>, id: JobId) -> Result<Option<JobWatcher>, ReadError> {
        let subscription = self.subscribe(id);
        let record = self.load_record(id, &self.response_budget, None).await?;
        Ok(record.map(|record| self.create_watcher(record, subscription)))
    }

    /// `subscription` must have been created before `record` was read.
    pub fn create_watcher(
        self: &Arc<Self>,
        mut record: VersionedJob,
        subscription: Subscription,
    ) -> JobWatcher {
        record.permit.get_or_insert_with(|| self.response_budget.create_permit());
        JobWatcher { repository: self.clone(), record, subscription }
    }
}

impl JobWatcher {
    pub fn get_job(&self) -> &Job {
        &self.record.job
    }

    /// Recovers the job if necessary. An error is only logged, so that the client still gets the known state.
    pub async fn recover_job(&mut self) {
        if let Err(error) = self.repository.recover_job(&mut self.record).await {
            tracing::warn!(job = %self.get_job().id, %error, "could not revive a job");
        }
    }

    /// Returns when the job is terminal or cannot progress in this process, or at `deadline`.
    pub async fn wait_for_completion(&mut self, deadline: Time) {
        let context = self.repository.context.clone();
        let poll_loop = async {
            while !self.get_job().status.is_terminal() && self.can_progress() {
                let is_recent = context.now() < self.get_job().id.get_created_at() + FAST_POLL_MAX_JOB_AGE;
                let min_interval = if is_recent { FAST_POLL_INTERVAL } else { DEFAULT_POLL_INTERVAL };
                self.wait_for_change(self.get_poll_interval(min_interval)).await;
                self.refresh_job().await;
            }
        };
        context.run_with_deadline(deadline, poll_loop).await;
    }

    /// False once a shutdown is requested, unless this process runs the job and the shutdown has not expired.
    pub(super) fn can_progress(&self) -> bool {
        let shutdown = self.repository.context.get_shutdown();
        let is_local = self.get_job().lease.is_some_and(|lease| self.repository.is_own_lease(&lease));
        !shutdown.is_requested() || (is_local && !shutdown.is_expired())
    }

    /// Returns `min_interval`, or a longer interval for a bulk job or one with a long expected wait.
    pub(super) fn get_poll_interval(&self, min_interval: Duration) -> Duration {
        let job = self.get_job();
        // At its start deadline, a watched job fails or moves to a fallback, whatever its wait reason.
        let resume_time =
            job.waiting.map(|waiting| waiting.until.min(job.get_start_deadline()).min(job.get_timeout_at()));
        let expected_wait = resume_time
            .map_or(Duration::ZERO, |resume_time| resume_time.duration_since(self.repository.context.now()));
        let min_interval = if job.submission.class == PriorityClass::Bulk {
            DEFAULT_POLL_INTERVAL * 2
        } else {
            min_interval
        };
        (expected_wait / 4).clamp(min_interval, MAX_POLL_INTERVAL)
    }

    /// Waits for a change notification, or for at most `poll_interval` if other processes share the store.
    /// Each shutdown phase ends the wait.
    pub(super) async fn wait_for_change(&mut self, poll_interval: Duration) {
        let (repository, now) = (&self.repository, self.repository.context.now());
        let is_shared = repository.store.is_shared();
        let timeout = if is_shared {
            poll_interval
        } else {
            self.get_job().get_recovery_check_at().duration_since(now).max(DEFAULT_POLL_INTERVAL)
        };
        let notification = async {
            tokio::select! {
                biased;
                () = self.subscription.wait_for_change() => {}
                () = repository.context.get_shutdown().wait_for_next_phase() => {}
            }
        };
        if tokio::time::timeout(timeout, notification).await.is_err() && is_shared {
            repository.read_rate_limiter.wait_for_slot(self.get_job().submission.class).await;
        }
    }

    /// Backs off after a storage error, since storage may recover before the response deadline.
    pub(super) async fn refresh_job(&mut self) {
        let storage_permit = self.repository.acquire_poll_permit(self.get_job().submission.class).await;
        match self.repository.refresh_job_with_permit(&mut self.record, storage_permit).await {
            Ok(()) => self.recover_job().await,
            Err(_) => tokio::time::sleep(DEFAULT_POLL_INTERVAL).await,
        }
    }
}
