//! Idempotent, all-or-nothing job creation.
//!
//! The write order is dedup entry, request blob, record, queue message. After a crash at any step, either a
//! duplicate request completes the job, or the sweep recovers or deletes it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::Semaphore;

use super::{JobRepository, ReadError, VersionedJob, codec, encode_json, keys};
use crate::job::{BASE_RECORD_FORMAT, ClientLease, Job, JobId, Status};
use crate::runtime::Time;
use crate::storage::{Precondition, ReadResult, StoreError, Version};

/// A larger request is stored in its own blob, so that polls and lease renewals do not transfer it.
const MAX_INLINE_REQUEST_BYTES: usize = 16 * 1024;
/// If a job has no record this long after its id was generated, its creation has failed.
pub(super) const CREATE_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// Each request that fails during a storage outage starts a rollback. Rollbacks must not exhaust memory, or
/// delay the saving of model responses when storage recovers.
const MAX_PENDING_ROLLBACKS: usize = 4096;
const ROLLBACK_CONCURRENCY: usize = 4;

pub(super) struct RollbackLimiter {
    pending_slots: Arc<Semaphore>,
    running_slots: Semaphore,
}

impl Default for RollbackLimiter {
    fn default() -> RollbackLimiter {
        RollbackLimiter {
            pending_slots: Arc::new(Semaphore::new(MAX_PENDING_ROLLBACKS)),
            running_slots: Semaphore::new(ROLLBACK_CONCURRENCY),
        }
    }
}

/// How a duplicate request finds this job.
#[derive(Clone, Debug)]
pub enum DedupMode {
    Never,
    /// By a hash of the client's idempotency key.
    ByKey(String),
    /// By its fingerprint, through [`JobRepository::find_by_fingerprint`].
    ByContent,
}

#[derive(Debug)]
pub enum CreateOutcome {
    /// The new job, or the existing job with the same idempotency key.
    Job(Box<VersionedJob>),
    /// The idempotency key belongs to a different request.
    KeyConflict,
}

#[derive(Serialize, Deserialize)]
struct DedupEntry {
    format: u32,
    job: JobId,
    fingerprint: String,
}

impl JobRepository {
    pub async fn create_job(
        self: &Arc<Self>,
        mut job: Job,
        request: Box<RawValue>,
        dedup_mode: DedupMode,
    ) -> Result<CreateOutcome, StoreError> {
        let submission = Arc::make_mut(&mut job.submission);
        submission.dedup_key = match &dedup_mode {
            DedupMode::Never => None,
            DedupMode::ByKey(dedup_key) => Some(dedup_key.clone()),
            DedupMode::ByContent => Some(submission.fingerprint.clone()),
        };
        let request_blob = if request.get().len() > MAX_INLINE_REQUEST_BYTES {
            submission.external_request_bytes = Some(u32::try_from(request.get().len()).unwrap_or(u32::MAX));
            Some(Bytes::from(String::from(Box::<str>::from(request))))
        } else {
            job.request = Some(request.into());
            None
        };
        job.write_id = self.context.generate_random();

        if let DedupMode::ByKey(dedup_key) = &dedup_mode {
            return self.create_job_idempotently(dedup_key, job, request_blob).await;
        }
        let (id, client_lease) = (job.id, job.client_lease);
        let create_future = async {
            if let Some(dedup_key) = &job.submission.dedup_key {
                self.put_dedup_entry(dedup_key, &job, Precondition::Unconditional).await?;
            }
            self.insert_job(job, request_blob).await
        };
        create_future.await.inspect_err(|_| self.roll_back_job(id, client_lease))
    }

    /// The latest job with `fingerprint` that was created with [`DedupMode::ByContent`].
    pub async fn find_by_fingerprint(&self, fingerprint: &str) -> Result<Option<JobId>, StoreError> {
        Ok(self.get_dedup_entry(fingerprint).await?.and_then(|(entry, _)| entry).map(|entry| entry.job))
    }

    /// Points the fingerprint's dedup entry back to `job`, if it was created with [`DedupMode::ByContent`].
    pub async fn restore_dedup_entry(&self, job: &Job) -> Result<(), StoreError> {
        match job.submission.dedup_key.as_ref().filter(|dedup_key| **dedup_key == job.submission.fingerprint)
        {
            Some(dedup_key) => self.put_dedup_entry(dedup_key, job, Precondition::Unconditional).await,
            None => Ok(()),
        }
    }

    /// Keeps the entry if it now refers to a job other than `id`.
    pub(super) async fn delete_dedup_entry(&self, dedup_key: &str, id: JobId) -> Result<(), StoreError> {
        let stored_entry = self.get_dedup_entry(dedup_key).await?;
        if stored_entry.is_some_and(|(entry, _)| entry.is_none_or(|entry| entry.job == id)) {
            self.store.delete(&keys::build_dedup_key(dedup_key)).await?;
        }
        Ok(())
    }

    async fn create_job_idempotently(
        &self,
        dedup_key: &str,
        mut job: Job,
        request_blob: Option<Bytes>,
    ) -> Result<CreateOutcome, StoreError> {
        let mut stale_version: Option<Version> = None;
        loop {
            let precondition = stale_version.as_ref().map_or(Precondition::Absent, Precondition::Version);
            match self.put_dedup_entry(dedup_key, &job, precondition).await {
                Ok(()) => return self.insert_job(job, request_blob).await,
                Err(StoreError::Conflict) => stale_version = None,
                Err(error) => return Err(error),
            }
            let Some((entry, version)) = self.get_dedup_entry(dedup_key).await? else { continue };
            // From here on, `continue` overwrites the entry.
            stale_version = Some(version);
            let Some(entry) = entry else { continue };
            let existing_record = match self.read_job_checked(entry.job).await {
                Ok(existing_record) => existing_record,
                Err(ReadError::Corrupt) => continue,
                Err(ReadError::Store(error)) => return Err(error),
            };
            let now = self.context.now();
            if existing_record.as_ref().map_or(now > entry.job.get_created_at() + CREATE_TIMEOUT, |record| {
                record.job.is_deleted_or_expired(now)
            }) {
                continue;
            }
            if entry.fingerprint != job.submission.fingerprint {
                return Ok(CreateOutcome::KeyConflict);
            }
            let Some(mut existing_record) = existing_record else {
                job.set_id(entry.job);
                return self.insert_job(job, request_blob).await;
            };
            self.remove_client_lease_if_async(&mut existing_record, &job).await?;
            if !existing_record.job.has_client_timeout_error() {
                return self.ensure_queued(existing_record).await;
            }
        }
    }

    /// A duplicate that gets a 202 does not wait, so `existing_record` must run without a client lease.
    async fn remove_client_lease_if_async(
        &self,
        existing_record: &mut VersionedJob,
        duplicate: &Job,
    ) -> Result<(), StoreError> {
        if duplicate.client_lease.is_none() {
            self.update_job(existing_record, |job, _| job.acquire_client_lease(None)).await?;
        }
        Ok(())
    }

    async fn insert_job(&self, job: Job, request_blob: Option<Bytes>) -> Result<CreateOutcome, StoreError> {
        if let Some(request) = request_blob {
            let key = keys::build_request_key(job.id);
            self.store.put(&key, request, "", Precondition::Unconditional).await?;
        }
        let record = match self.write_job(&job, Precondition::Absent).await {
            Ok(version) => VersionedJob::new(job, version),
            // The conflicting write is this request's own, or a duplicate's.
            Err(StoreError::Conflict) => {
                let mut existing_record = self.read_job(job.id).await?.ok_or(StoreError::Conflict)?;
                self.remove_client_lease_if_async(&mut existing_record, &job).await?;
                existing_record
            }
            Err(error) => return Err(error),
        };
        self.ensure_queued(record).await
    }

    /// The instance that stored the job may have crashed before enqueuing it, and a 202 guarantees a run.
    async fn ensure_queued(&self, record: VersionedJob) -> Result<CreateOutcome, StoreError> {
        let job = &record.job;
        if job.status == Status::Queued && job.runs == 0 && job.waiting.is_none() {
            self.enqueue(job, Time(0)).await?;
        }
        Ok(CreateOutcome::Job(Box::new(record)))
    }

    /// Deletes a partially created job. The client has received an error, so the job must not run.
    fn roll_back_job(self: &Arc<Self>, id: JobId, client_lease: Option<ClientLease>) {
        let (repository, deadline) = (self.clone(), self.context.now() + CREATE_TIMEOUT);
        let Ok(pending_slot) = self.rollback_limiter.pending_slots.clone().try_acquire_owned() else {
            return;
        };
        self.context.spawn(async move {
            let _permits = (pending_slot, repository.rollback_limiter.running_slots.acquire().await);
            // An SDK's retry may have rejoined the job. The conditional write resolves that race.
            if let Some(client_lease) = client_lease {
                // The record's write may still apply, so the request blob is left to the sweep.
                let Some(mut record) = repository.retry_until(deadline, || repository.read_job(id)).await?
                else {
                    return Ok(());
                };
                let erase_unless_rejoined = |job: &mut Job, now| {
                    job.client_lease.is_some_and(|latest_lease| latest_lease.id == client_lease.id)
                        && job.erase(now)
                };
                repository.update_job_until(deadline, &mut record, erase_unless_rejoined).await?;
                if !record.job.erased {
                    return Ok(());
                }
            }
            let key = keys::build_job_key(id);
            repository.retry_until(deadline, || repository.store.delete(&key)).await?;
            super::delete_child_blobs(&*repository.store, id).await
        });
    }

    async fn put_dedup_entry(
        &self,
        dedup_key: &str,
        job: &Job,
        precondition: Precondition<'_>,
    ) -> Result<(), StoreError> {
        let entry = DedupEntry {
            format: BASE_RECORD_FORMAT,
            job: job.id,
            fingerprint: job.submission.fingerprint.clone(),
        };
        self.store
            .put(&keys::build_dedup_key(dedup_key), encode_json(&entry), "", precondition)
            .await
            .map(drop)
    }

    /// The inner `None` means that the entry is corrupt.
    async fn get_dedup_entry(
        &self,
        dedup_key: &str,
    ) -> Result<Option<(Option<DedupEntry>, Version)>, StoreError> {
        let key = keys::build_dedup_key(dedup_key);
        let ReadResult::Found(body, version) = self.store.get(&key, None).await? else { return Ok(None) };
        let entry = codec::decode_json(&key, &body, |entry: &DedupEntry| entry.format);
        Ok(Some((ReadError::ignore_corrupt(entry.map(Some))?, version)))
    }
}
