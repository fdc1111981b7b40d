//! Detects stalled queues and locates each queue head.

use std::time::Duration;

use enum_map::EnumMap;

use super::was_delayed;
use crate::job::{Code, JobId, JobSummary, PriorityClass, Status};
use crate::policy::SharedState;
use crate::runtime::Time;

/// Longer than the platform takes to scale workers from zero.
const STALL_THRESHOLD: Duration = Duration::from_secs(3 * 60);

/// The enqueue time of the message at the head of each queue.
pub type QueueHeadTimes = EnumMap<PriorityClass, Option<Time>>;

/// Indicators of a stalled queue, per priority class, from the jobs that were read.
#[derive(Debug, Default)]
pub(super) struct QueueLag {
    has_overdue_job: EnumMap<PriorityClass, bool>,
    has_worker_activity: EnumMap<PriorityClass, bool>,
}

impl QueueLag {
    pub fn add_job(&mut self, id: JobId, job: &JobSummary, now: Time) {
        let is_recent = |time| now.duration_since(time) < STALL_THRESHOLD;
        // The creation time plus all wait and call durations is the time of the last write by a worker.
        let elapsed_ms = job.timing.queue_ms + job.timing.get_delay_ms() + job.timing.get_model_ms();
        let last_update_at = id.get_created_at() + Duration::from_millis(elapsed_ms);
        self.has_worker_activity[job.class] |=
            job.attempts.iter().filter_map(|call| call.ended).any(is_recent)
                || match job.status {
                    Status::Running => job.check_at.is_some_and(is_recent),
                    Status::Queued => was_delayed(job) && is_recent(last_update_at),
                    _ => false,
                };
        self.has_overdue_job[job.class] |= job.error == Some(Code::NotStarted)
            || (job.status == Status::Queued && job.check_at.is_some_and(|at| !is_recent(at)));
    }

    /// A queue is stalled only if it has an old head message, an overdue job and no recent worker activity.
    pub fn list_stalled_classes(
        &self,
        queue_heads: QueueHeadTimes,
        shared_state: &SharedState,
        now: Time,
    ) -> Vec<PriorityClass> {
        let is_active_on_unread_jobs = now.duration_since(shared_state.get_last_update()) < STALL_THRESHOLD
            && !self.has_worker_activity.as_slice().contains(&true);
        let is_stalled = |&class: &PriorityClass| {
            queue_heads[class].is_some_and(|enqueued_at| now.duration_since(enqueued_at) >= STALL_THRESHOLD)
                && self.has_overdue_job[class]
                && !(self.has_worker_activity[class] || is_active_on_unread_jobs)
        };
        queue_heads.into_iter().map(|(class, _)| class).filter(is_stalled).collect()
    }
}

/// The creation time of the next job of `class`: the earlier of the first quota waiter and the queue head.
pub fn get_next_job_time(
    class: PriorityClass,
    queue_heads: QueueHeadTimes,
    shared_state: &SharedState,
    now: Time,
) -> Option<Time> {
    let quota_waiters = shared_state.list_demand(now).filter_map(|(_, demand)| demand.head);
    // Azure truncates the enqueue time to whole seconds.
    let queue_head_time = queue_heads[class].map(|enqueued_at| enqueued_at + Duration::from_secs(1));
    quota_waiters.filter(|head| head.class == class).map(|head| head.created).chain(queue_head_time).min()
}
