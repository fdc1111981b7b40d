//! Queue messages. A message contains only a job id, so a duplicate or stale one is harmless.

use serde::Deserialize;

use super::JobRepository;
use crate::job::{Job, JobId, PriorityClass};
use crate::runtime::Time;
use crate::storage::{MAX_MESSAGE_DELAY, Queue, StoreError};

/// The host copies a message's fields over its own metadata, so the field must not be named `id`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    job_id: JobId,
}

pub fn parse_job_id(message: &str) -> Option<JobId> {
    serde_json::from_str(message).ok().map(|Message { job_id }| job_id)
}

pub fn select_queue(class: PriorityClass) -> Queue {
    match class {
        PriorityClass::Interactive => Queue::Interactive,
        PriorityClass::Bulk => Queue::Bulk,
    }
}

impl JobRepository {
    /// Sends a message that becomes visible at `due_time`, or immediately if that has passed.
    pub async fn enqueue(&self, job: &Job, due_time: Time) -> Result<(), StoreError> {
        let delay = due_time.duration_since(self.context.now()).min(MAX_MESSAGE_DELAY);
        let text = format!(r#"{{"jobId":"{}"}}"#, job.id);
        self.store.send_message(select_queue(job.submission.class), &text, delay).await
    }
}
