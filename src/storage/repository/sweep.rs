//! Deletes expired jobs, recovers orphaned jobs, and drains the poison queues.
//!
//! The sweep stores the next due time of each bucket of creation times. It lists only new and due buckets,
//! and loads a record only if its listing metadata requires that.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::create::CREATE_TIMEOUT;
use super::keys::{self, TimeBucket};
use super::{JobRepository, ReadError, delete_keys, encode_json, listing, parse_job_id};
use crate::job::{BASE_RECORD_FORMAT, JobId, JobSummary, Status};
use crate::runtime::Time;
use crate::storage::{Entry, MAX_BATCH_SIZE, MAX_PAGE_SIZE, Precondition, Queue, StoreError};

const SWEEP_CONCURRENCY: usize = 32;
const BUCKET_PAGE_SIZE: usize = 1000;
/// A duplicate request may finish creating a job at `CREATE_TIMEOUT`, slowly, and with a lagging clock.
const CREATE_GRACE_PERIOD: Duration = CREATE_TIMEOUT.saturating_mul(2);
/// If a sweep crashes while processing poison messages, they are visible again for the next sweep.
const POISON_VISIBILITY_TIMEOUT: Duration = Duration::from_secs(4 * 60);

/// A full listing can rebuild this state, so it is replaced if it cannot be parsed.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
struct SweepState {
    format: u32,
    /// Every non-empty bucket before this one is in `due`.
    listed_before: Option<TimeBucket>,
    due: BTreeMap<TimeBucket, Time>,
    /// Present while the first listing is incomplete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scan: Option<ScanProgress>,
    /// Present while the listing of conversations is incomplete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    thread_cursor: Option<String>,
}

/// The progress of the listing of all jobs that precedes the first sweep.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct ScanProgress {
    /// The store's continuation token.
    cursor: String,
    /// The oldest bucket that could still receive new jobs when the listing began.
    #[serde(rename = "open_period")]
    open_bucket: TimeBucket,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SweepStats {
    pub deleted_count: u64,
    pub recovered_count: u64,
    pub poison_message_count: u64,
    /// Jobs skipped because of a storage error. The next sweep retries them.
    pub failed_count: u64,
}

/// The listing entries of one job.
struct JobEntries {
    id: JobId,
    metadata: Option<String>,
    child_keys: Vec<String>,
}

impl JobRepository {
    /// Stops at `deadline`. The next sweep resumes from there.
    pub async fn run_sweep(&self, deadline: Time) -> Result<SweepStats, StoreError> {
        let blob = self.store.get(keys::SWEEP_STATE, None).await?.try_as_found();
        let mut state: SweepState =
            blob.and_then(|(body, _)| serde_json::from_slice(&body).ok()).unwrap_or_default();
        let mut stats = SweepStats::default();
        let sweep_future = async {
            // A queue error must not prevent the deletion of expired jobs.
            let drain_result = self.drain_poison_queues(&mut stats).await;
            self.sweep_buckets(&mut state, &mut stats).await?;
            self.sweep_threads(&mut state.thread_cursor).await.and(drain_result)
        };
        let outcome = self.context.run_with_deadline(deadline, sweep_future).await;
        state.format = BASE_RECORD_FORMAT;
        self.store.put(keys::SWEEP_STATE, encode_json(&state), "", Precondition::Unconditional).await?;
        tracing::info!(
            deleted = stats.deleted_count,
            revived = stats.recovered_count,
            unpoisoned = stats.poison_message_count,
            failed = stats.failed_count,
            finished = matches!(outcome, Some(Ok(()))),
            "swept"
        );
        outcome.transpose().map(|_| stats)
    }

    async fn drain_poison_queues(&self, stats: &mut SweepStats) -> Result<(), StoreError> {
        for queue in [Queue::InteractivePoison, Queue::BulkPoison] {
            loop {
                let messages =
                    self.store.receive_messages(queue, MAX_BATCH_SIZE, POISON_VISIBILITY_TIMEOUT).await?;
                if messages.is_empty() {
                    break;
                }
                let requeue_message = async |message| {
                    let message: &crate::storage::Message = message;
                    // A record that cannot be read is found again by the listing.
                    if let Some(id) = parse_job_id(&message.text)
                        && let Ok(Some(record)) = self.read_job(id).await
                        && record.job.get_recovery_check_at() != Time::NEVER
                    {
                        self.enqueue(&record.job, Time(0)).await?;
                    }
                    self.store.acknowledge_message(queue, message).await
                };
                stats.poison_message_count +=
                    futures::future::try_join_all(messages.iter().map(requeue_message)).await?.len() as u64;
            }
        }
        Ok(())
    }

    async fn sweep_buckets(&self, state: &mut SweepState, stats: &mut SweepStats) -> Result<(), StoreError> {
        let now = self.context.now();
        let oldest_open_bucket = TimeBucket::from_time(now - CREATE_GRACE_PERIOD);
        let first_unlisted_bucket = match state.listed_before {
            Some(bucket) => bucket,
            None => self.scan_buckets(state, oldest_open_bucket).await?,
        };
        state.due.extend(
            (first_unlisted_bucket.0..=TimeBucket::from_time(now).0).map(|bucket| (TimeBucket(bucket), now)),
        );
        state.listed_before = Some(oldest_open_bucket);

        // Newest first: recovering an orphaned job is more urgent than deleting an expired one.
        let due_buckets: Vec<TimeBucket> =
            state.due.iter().filter(|(_, due_time)| **due_time <= now).map(|(bucket, _)| *bucket).collect();
        for bucket in due_buckets.into_iter().rev() {
            match self.sweep_bucket(bucket, stats).await? {
                Time::NEVER => state.due.remove(&bucket),
                next_due_time => state.due.insert(bucket, next_due_time),
            };
        }
        Ok(())
    }

    /// Marks every non-empty bucket as due, resuming from `state.scan`. Returns the scan's `open_bucket`.
    async fn scan_buckets(
        &self,
        state: &mut SweepState,
        open_bucket: TimeBucket,
    ) -> Result<TimeBucket, StoreError> {
        let open_bucket = state.scan.as_ref().map_or(open_bucket, |scan| scan.open_bucket);
        let mut is_first_page = true;
        loop {
            let cursor = state.scan.as_ref().map(|scan| scan.cursor.as_str());
            let page = self.store.list(keys::JOBS_PREFIX, cursor, MAX_PAGE_SIZE).await.inspect_err(|_| {
                // The store may no longer accept a cursor from an earlier sweep.
                state.scan.take_if(|_| is_first_page);
            })?;
            let ids = page.entries.iter().filter_map(|entry| keys::parse_job_key(&entry.key));
            state.due.extend(ids.map(|(id, _)| (TimeBucket::from_time(id.get_created_at()), Time(0))));
            state.scan = page.next_cursor.map(|cursor| ScanProgress { cursor, open_bucket });
            if state.scan.is_none() {
                return Ok(open_bucket);
            }
            is_first_page = false;
        }
    }

    /// Returns the next due time of `bucket`.
    async fn sweep_bucket(&self, bucket: TimeBucket, stats: &mut SweepStats) -> Result<Time, StoreError> {
        let prefix = bucket.to_prefix();
        let jobs = group_by_job(listing::list_entries(&*self.store, &prefix, BUCKET_PAGE_SIZE));
        let outcomes = jobs
            .map_ok(|job_entries| async move { Ok(self.sweep_job(job_entries).await) })
            .try_buffer_unordered(SWEEP_CONCURRENCY);
        let mut outcomes = pin!(outcomes);
        let mut next_due_time = Time::NEVER;
        while let Some(outcome) = outcomes.try_next().await? {
            match outcome {
                Ok(SweepOutcome::Deleted) => stats.deleted_count += 1,
                Ok(SweepOutcome::Retained { is_recovered, next_check_time }) => {
                    stats.recovered_count += u64::from(is_recovered);
                    next_due_time = next_due_time.min(next_check_time);
                }
                Err(_) => (stats.failed_count, next_due_time) = (stats.failed_count + 1, Time(0)),
            }
        }
        Ok(next_due_time)
    }

    async fn sweep_job(
        &self,
        JobEntries { id, metadata, child_keys }: JobEntries,
    ) -> Result<SweepOutcome, StoreError> {
        let now = self.context.now();
        let retain_until =
            |next_check_time| Ok(SweepOutcome::Retained { is_recovered: false, next_check_time });
        let Some(metadata) = metadata else {
            let orphaned_at = id.get_created_at() + CREATE_GRACE_PERIOD;
            return if now < orphaned_at {
                retain_until(orphaned_at)
            } else {
                delete_keys(&*self.store, child_keys).await.map(|()| SweepOutcome::Deleted)
            };
        };
        // A copied storage account may lack the listing metadata.
        let summary = match serde_json::from_str::<JobSummary>(&metadata) {
            Ok(summary) => summary,
            Err(_) => match self.read_job_checked(id).await {
                Ok(Some(record)) => JobSummary::from_job(&record.job),
                Ok(None) => return retain_until(now),
                Err(ReadError::Corrupt) => return retain_until(Time::NEVER),
                Err(ReadError::Store(error)) => return Err(error),
            },
        };
        if summary.status.is_terminal() {
            if now >= summary.expires {
                return self.delete_job(id, &summary, child_keys).await;
            }
            let is_obsolete = |child_key: &String| {
                summary.erased || summary.status != Status::Succeeded || !keys::is_stream_key(child_key)
            };
            delete_keys(
                &*self.store,
                child_keys.iter().filter(|child_key| is_obsolete(child_key)).cloned().collect(),
            )
            .await?;
        }
        match summary.check_at {
            Some(check_at) if now >= check_at => {
                let mut record = match self.read_job_checked(id).await {
                    Ok(Some(record)) => record,
                    Ok(None) => return retain_until(now),
                    Err(ReadError::Corrupt) if now < summary.expires => return retain_until(summary.expires),
                    Err(ReadError::Corrupt) => return self.delete_job(id, &summary, child_keys).await,
                    Err(ReadError::Store(error)) => return Err(error),
                };
                let is_recovered = self.recover_job(&mut record).await?;
                let next_check_time = record.job.get_recovery_check_at().min(record.job.get_expiry());
                Ok(SweepOutcome::Retained { is_recovered, next_check_time })
            }
            check_at => retain_until(check_at.unwrap_or(Time::NEVER).min(summary.expires)),
        }
    }

    async fn delete_job(
        &self,
        id: JobId,
        summary: &JobSummary,
        mut keys: Vec<String>,
    ) -> Result<SweepOutcome, StoreError> {
        if let Some(dedup_key) = &summary.dedup_key {
            self.delete_dedup_entry(dedup_key, id).await?;
        }
        // Delete the record last, so that the next sweep finds the remaining blobs after an interruption.
        keys.push(keys::build_job_key(id));
        delete_keys(&*self.store, keys).await.map(|()| SweepOutcome::Deleted)
    }
}

enum SweepOutcome {
    Deleted,
    Retained { is_recovered: bool, next_check_time: Time },
}

fn group_by_job(
    entries: impl futures::Stream<Item = Result<Entry, StoreError>>,
) -> impl futures::Stream<Item = Result<JobEntries, StoreError>> {
    async_stream::try_stream! {
        let mut current_group: Option<JobEntries> = None;
        for await entry in entries {
            let entry = entry?;
            let Some((id, is_child)) = keys::parse_job_key(&entry.key) else { continue };
            if let Some(previous_group) = current_group.take_if(|job_entries| job_entries.id != id) {
                yield previous_group;
            }
            let job_entries = current_group.get_or_insert(JobEntries { id, metadata: None, child_keys: Vec::new() });
            if is_child {
                job_entries.child_keys.push(entry.key);
            } else {
                job_entries.metadata = Some(entry.metadata);
            }
        }
        if let Some(last_group) = current_group {
            yield last_group;
        }
    }
}
