//! Recovers orphaned jobs. Called by polls and by the sweep.

use std::time::Duration;

use enum_map::EnumMap;
use serde_json::Value;
use tokio::sync::Mutex;

use super::message::select_queue;
use super::{JobRepository, VersionedJob, keys};
use crate::job::{Job, PriorityClass, RecoveryReason};
use crate::runtime::{CLOCK_STEP_THRESHOLD, Time};
use crate::storage::{ReadResult, StoreError};

/// After a storage outage, lets the lease holder save its result before another worker reruns the job.
const RECOVERY_DELAY: Duration = Duration::from_secs(2);
const QUEUE_HEAD_TTL: Duration = Duration::from_secs(5);
/// Allows for clock skew, and for the time that a worker takes to record its lease.
const QUEUE_HEAD_MARGIN: Duration = Duration::from_secs(10);

/// Per priority class: the entry's expiry time, and the time before which all messages have been dequeued.
#[derive(Default)]
pub(super) struct QueueHeadCache(EnumMap<PriorityClass, Mutex<(Time, Time)>>);

impl JobRepository {
    /// Of any number of concurrent calls, only one enqueues the job. That call returns true.
    pub async fn recover_job(&self, record: &mut VersionedJob) -> Result<bool, StoreError> {
        let Some(reason) = record.job.get_recovery_reason(self.context.now()) else { return Ok(false) };
        let is_recovered = match reason {
            RecoveryReason::TimedOut => {
                return self.terminate_job(record, Job::expire_if_due).await.map(|()| false);
            }
            RecoveryReason::LeaseExpired => self.update_job(record, Job::interrupt).await?,
            // A job that is still behind the head of the queue has not lost its message.
            RecoveryReason::NotPickedUp => {
                self.get_queue_head_time(record.job.submission.class).await?
                    > record.job.due + QUEUE_HEAD_MARGIN
                    && self.update_job(record, Job::recover_lost_message).await?
            }
        };
        if is_recovered {
            tracing::warn!(job = %record.job.id, cause = ?reason, "job revived");
            self.enqueue(&record.job, self.context.now() + RECOVERY_DELAY).await?;
        }
        Ok(is_recovered)
    }

    /// Deletes shared state that was written before the clock was set back. Its cooldowns and probe times
    /// would block every job until the clock caught up, and all of it can be relearned.
    pub async fn discard_future_shared_state(&self) -> Result<(), StoreError> {
        let ReadResult::Found(body, _) = self.store.get(keys::SHARED_STATE, None).await? else {
            return Ok(());
        };
        let write_time = find_latest_timestamp(&serde_json::from_slice(&body).unwrap_or_default());
        if write_time > self.context.now() + CLOCK_STEP_THRESHOLD {
            tracing::warn!(written = %write_time, "the clock was set back; discarding the shared state");
            self.store.delete(keys::SHARED_STATE).await?;
        }
        Ok(())
    }

    async fn get_queue_head_time(&self, class: PriorityClass) -> Result<Time, StoreError> {
        let mut cache_entry = self.queue_heads.0[class].lock().await;
        let now = self.context.now();
        if now >= cache_entry.0 {
            *cache_entry =
                (now + QUEUE_HEAD_TTL, self.store.peek_sent_at(select_queue(class)).await?.unwrap_or(now));
        }
        Ok(cache_entry.1)
    }
}

/// Every entry of the shared state has the time of its last write in a field named `at`.
fn find_latest_timestamp(value: &Value) -> Time {
    let timestamp = Time(value["at"].as_u64().unwrap_or(0));
    let members = value.as_object().into_iter().flat_map(|object| object.values());
    members.map(find_latest_timestamp).fold(timestamp, Time::max)
}
