//! The job repository. Storage is the source of truth: in-memory state is only an optimization.

mod codec;
mod concurrency;
mod create;
mod item_index;
pub mod keys;
pub mod listing;
mod message;
mod notifications;
mod recovery;
mod stream;
mod sweep;
mod thread_sweep;
mod threads;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use enum_map::EnumMap;
use futures::TryStreamExt;

pub use self::codec::{ReadError, encode_json};
use self::concurrency::StoragePermit;
pub use self::create::{CreateOutcome, DedupMode};
pub use self::message::{parse_job_id, select_queue};
pub use self::notifications::Subscription;
pub use self::stream::{Cursor, StreamEvent, StreamReader, StreamWriter};
pub use self::threads::{History, Turn};
pub use self::watch::JobWatcher;
use super::{
    MAX_METADATA_BYTES, MAX_PAGE_SIZE, Precondition, ReadBudget, ReadPermit, ReadResult, Store, StoreError,
    Version,
};
use crate::job::{Job, JobError, JobId, JobSummary, Lease, PriorityClass};
use crate::observability::telemetry::{self, JobSnapshot};
use crate::runtime::{Backoff, RuntimeContext, Time};

const ERASURE_CHECK_DELAY: Duration = Duration::from_mins(2);

pub struct JobRepository {
    store: Arc<dyn Store>,
    context: RuntimeContext,
    /// The upper half of every lease holder that this process creates.
    holder_prefix: u64,
    notifier: notifications::ChangeNotifier,
    /// For records that a response holds until its client has read it.
    response_budget: ReadBudget,
    /// For all other reads, which must not wait for a slow client.
    internal_budget: ReadBudget,
    read_rate_limiter: watch::ReadRateLimiter,
    queue_heads: recovery::QueueHeadCache,
    rollback_limiter: create::RollbackLimiter,
    bulk_limiter: Arc<concurrency::ConcurrencyLimiter>,
    poll_limiters: EnumMap<PriorityClass, Arc<concurrency::ConcurrencyLimiter>>,
}

/// A job as last read or written. A missing record is represented as erased, and a corrupt one as failed.
#[derive(Clone, Debug)]
pub struct VersionedJob {
    pub job: Job,
    /// `None` once the record is missing or corrupt, which rules out further writes.
    version: Option<Version>,
    /// The memory reservation for `job`, if it was read from storage.
    permit: Option<ReadPermit>,
}

impl VersionedJob {
    fn new(job: Job, version: Version) -> VersionedJob {
        VersionedJob { job, version: Some(version), permit: None }
    }

    /// Keeps the record's memory reserved until `bytes`, which are derived from it, are dropped.
    pub fn attach_permit(&self, bytes: Bytes) -> Bytes {
        match &self.permit {
            Some(permit) => permit.attach_to(bytes),
            None => bytes,
        }
    }

    /// Frees the result and its reservation. The record must be read again before it can be updated.
    pub fn evict_result(&mut self) {
        (self.job.result, self.version, self.permit) = (None, None, None);
    }
}

impl JobRepository {
    pub fn new(store: Arc<dyn Store>, context: RuntimeContext) -> JobRepository {
        JobRepository {
            store,
            holder_prefix: context.generate_random::<u32>().into(),
            context,
            notifier: Default::default(),
            response_budget: Default::default(),
            internal_budget: Default::default(),
            read_rate_limiter: Default::default(),
            queue_heads: Default::default(),
            rollback_limiter: Default::default(),
            bulk_limiter: Default::default(),
            poll_limiters: Default::default(),
        }
    }

    pub fn get_store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    pub fn create_lease_holder(&self) -> u64 {
        self.holder_prefix << 32 | u64::from(self.context.generate_random::<u32>())
    }

    fn is_own_lease(&self, lease: &Lease) -> bool {
        lease.holder >> 32 == self.holder_prefix
    }

    /// `None` if the record is missing or corrupt.
    pub async fn read_job(&self, id: JobId) -> Result<Option<VersionedJob>, StoreError> {
        self.read_job_with_permit(id, None).await
    }

    /// Like [`JobRepository::read_job`]. Releases `storage_permit` before waiting for memory.
    pub async fn read_job_with_permit(
        &self,
        id: JobId,
        storage_permit: Option<StoragePermit>,
    ) -> Result<Option<VersionedJob>, StoreError> {
        ReadError::ignore_corrupt(self.load_record(id, &self.internal_budget, storage_permit).await)
    }

    /// Like [`JobRepository::read_job`], but a corrupt record is an error.
    pub async fn read_job_checked(&self, id: JobId) -> Result<Option<VersionedJob>, ReadError> {
        self.load_record(id, &self.internal_budget, None).await
    }

    async fn load_record(
        &self,
        id: JobId,
        budget: &ReadBudget,
        storage_permit: Option<StoragePermit>,
    ) -> Result<Option<VersionedJob>, ReadError> {
        let (key, permit) = (keys::build_job_key(id), budget.create_permit());
        let read_result = self.get_record_blob(&key, None, &permit, storage_permit).await?;
        let ReadResult::Found(body, version) = read_result else { return Ok(None) };
        let job = self.decode_job(&key, &body)?;
        Ok(Some(VersionedJob { job, version: Some(version), permit: Some(permit) }))
    }

    /// Makes one storage call, unless it has to wait for memory.
    async fn get_record_blob(
        &self,
        key: &str,
        cached_version: Option<&Version>,
        permit: &ReadPermit,
        mut storage_permit: Option<StoragePermit>,
    ) -> Result<ReadResult, StoreError> {
        loop {
            let read_result = self.store.get_within_budget(key, cached_version, permit).await?;
            drop(storage_permit.take());
            match read_result {
                Ok(read_result) => return Ok(read_result),
                Err(over_budget) => permit.reserve(over_budget.blob_bytes).await?,
            }
        }
    }

    fn decode_job(&self, key: &str, body: &[u8]) -> Result<Job, ReadError> {
        let mut job = codec::decode_json(key, body, |job: &Job| job.format)?;
        let now = self.context.now();
        job.expire_future_timers(now);
        // The process that holds the data directory's lock is the only worker, so any other holder has exited.
        if !self.store.is_shared()
            && let Some(lease) = job.lease.as_mut().filter(|lease| !self.is_own_lease(lease))
        {
            lease.until = lease.until.min(now);
        }
        Ok(job)
    }

    pub async fn refresh_job(&self, record: &mut VersionedJob) -> Result<(), StoreError> {
        self.refresh_job_with_permit(record, None).await
    }

    async fn refresh_job_with_permit(
        &self,
        record: &mut VersionedJob,
        storage_permit: Option<StoragePermit>,
    ) -> Result<(), StoreError> {
        let key = keys::build_job_key(record.job.id);
        let permit = record.permit.get_or_insert_with(|| self.internal_budget.create_permit());
        match self.get_record_blob(&key, record.version.as_ref(), permit, storage_permit).await? {
            ReadResult::Found(body, version) => match self.decode_job(&key, &body) {
                Ok(job) => (record.job, record.version) = (job, Some(version)),
                Err(ReadError::Store(error)) => return Err(error),
                Err(ReadError::Corrupt) => {
                    record.job.fail(JobError::for_corrupt_record(), self.context.now());
                    record.version = None;
                }
            },
            ReadResult::Missing => {
                record.job.erase(self.context.now());
                record.version = None;
            }
            ReadResult::Unchanged => {}
        }
        Ok(())
    }

    /// Applies `change` and writes the job conditionally, rereading and retrying on a conflict.
    /// Returns whether it was written. `change` returns false to skip the write.
    pub async fn update_job(
        &self,
        record: &mut VersionedJob,
        change: impl FnMut(&mut Job, Time) -> bool,
    ) -> Result<bool, StoreError> {
        self.update_job_until(Time(0), record, change).await
    }

    /// Like [`JobRepository::update_job`], but retries storage errors until `deadline`.
    pub async fn update_job_until(
        &self,
        deadline: Time,
        record: &mut VersionedJob,
        mut change: impl FnMut(&mut Job, Time) -> bool,
    ) -> Result<bool, StoreError> {
        let write_id = self.context.generate_random();
        let (mut failure_count, mut previous_snapshot) = (0, JobSnapshot::from_job(&record.job));
        while record.job.write_id != write_id {
            let Some(version) = &record.version else { return Ok(false) };
            previous_snapshot = JobSnapshot::from_job(&record.job);
            let mut job = Job { write_id, ..record.job.clone() };
            if !change(&mut job, self.context.now()) {
                return Ok(false);
            }
            let write_result = match self.write_job(&job, Precondition::Version(version)).await {
                Ok(version) => {
                    (record.job, record.version) = (job, Some(version));
                    Ok(())
                }
                // The conflicting write may be this one, if its response was lost.
                Err(StoreError::Conflict) => self.refresh_job(record).await,
                Err(error) => Err(error),
            };
            if let Err(error) = write_result {
                self.back_off(error, &mut failure_count, deadline).await?;
            }
        }
        let job = &record.job;
        self.notifier.notify_subscribers(job.id);
        telemetry::record_job_change(previous_snapshot, job);
        // If a deletion fails, the sweep repeats it.
        if job.status.is_terminal() && !previous_snapshot.is_terminal() {
            if job.get_last_segment().is_some() {
                let (store, id) = (self.store.clone(), job.id);
                // There may be hundreds of segments, which a client's response must not wait for.
                self.context.spawn(async move { delete_child_blobs(&*store, id).await });
            } else if job.submission.external_request_bytes.is_some() {
                let _ = self.store.delete(&keys::build_request_key(job.id)).await;
            }
        }
        Ok(true)
    }

    /// Retries `operation` with backoff until it succeeds or `deadline` passes.
    pub async fn retry_until<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        deadline: Time,
        mut operation: impl FnMut() -> F,
    ) -> Result<T, StoreError> {
        let mut failure_count = 0;
        loop {
            match operation().await {
                Ok(value) => return Ok(value),
                Err(error) => self.back_off(error, &mut failure_count, deadline).await?,
            }
        }
    }

    /// Terminates a job from outside its worker, and enqueues it if it still needs one.
    pub async fn terminate_job(
        &self,
        record: &mut VersionedJob,
        change: impl FnMut(&mut Job, Time) -> bool,
    ) -> Result<(), StoreError> {
        if self.update_job(record, change).await? && record.job.needs_worker() {
            // If this fails, a poll or the sweep detects the overdue webhook.
            let _ = self.enqueue(&record.job, Time(0)).await;
        }
        Ok(())
    }

    /// Cancels a job, and deletes its prompt and model response.
    pub async fn erase_job(&self, record: &mut VersionedJob) -> Result<(), StoreError> {
        // The sweep does not look for a deleted job's turns, so a worker completes an interrupted deletion.
        if record.job.submission.metadata.is_stored {
            self.enqueue(&record.job, self.context.now() + ERASURE_CHECK_DELAY).await?;
        }
        self.terminate_job(record, Job::erase).await?;
        self.delete_content(&record.job).await
    }

    /// Deletes what an erased job has stored outside its record.
    pub async fn delete_content(&self, job: &Job) -> Result<(), StoreError> {
        self.erase_turns(job).await?;
        delete_child_blobs(&*self.store, job.id).await
    }

    /// `None` if the request is stored inside the record, or has been deleted.
    pub async fn read_request_blob(&self, job: &Job) -> Result<Option<Bytes>, StoreError> {
        if job.submission.external_request_bytes.is_none() {
            return Ok(None);
        }
        Ok(self.store.get(&keys::build_request_key(job.id), None).await?.try_as_found().map(|(body, _)| body))
    }

    async fn write_job(&self, job: &Job, precondition: Precondition<'_>) -> Result<Version, StoreError> {
        let metadata = JobSummary::from_job(job).into_metadata(MAX_METADATA_BYTES);
        self.store.put(&keys::build_job_key(job.id), encode_json(job), &metadata, precondition).await
    }

    async fn back_off(
        &self,
        error: StoreError,
        failure_count: &mut u32,
        deadline: Time,
    ) -> Result<(), StoreError> {
        *failure_count += 1;
        let retry_time =
            self.context.now() + Backoff::STORAGE.get_delay(*failure_count, &mut *self.context.lock_rng());
        if retry_time > deadline {
            return Err(error);
        }
        if *failure_count == 1 {
            tracing::warn!(%error, "waiting for storage");
        }
        self.context.sleep_until(retry_time).await;
        Ok(())
    }
}

async fn delete_child_blobs(store: &dyn Store, id: JobId) -> Result<(), StoreError> {
    let prefix = keys::build_child_prefix(id);
    let child_entries: Vec<_> = listing::list_entries(store, &prefix, MAX_PAGE_SIZE).try_collect().await?;
    delete_keys(store, child_entries.into_iter().map(|entry| entry.key).collect()).await
}

async fn delete_keys(store: &dyn Store, keys: Vec<String>) -> Result<(), StoreError> {
    for key in keys {
        store.delete(&key).await?;
    }
    Ok(())
}
