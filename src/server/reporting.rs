//! Feeds job summaries to `analysis`. Loads no job records, and holds one page in memory at a time.

use std::pin::pin;
use std::time::Duration;

use enum_map::enum_map;
use futures::TryStreamExt;

use crate::config::{MAX_DEADLINE, Settings};
use crate::job::{ApiTimestamp, JobId, JobSummary, PriorityClass};
use crate::observability::analysis::{
    Activity, Backlog, Coverage, Health, QueueHeadTimes, RECENT_WINDOW, RecentCalls, Report, ReportBuilder,
    Window, get_next_job_time,
};
use crate::runtime::Time;
use crate::storage::{Precondition, Queue, Store, StoreError, keys, listing};

const LISTING_PAGE_SIZE: usize = 1000;
/// A health check reads at least this many jobs regardless of age, since an old job may still be running.
const MIN_HEALTH_SCAN_JOBS: u64 = 500;
const MAX_HEALTH_SCAN_JOBS: u64 = 5000;
/// The number of jobs read at the head of each priority class's queue.
const MAX_QUEUE_HEAD_JOBS: usize = 1000;

pub async fn build_report(store: &dyn Store, window: Window, max_jobs: u64) -> Result<Report, StoreError> {
    let mut report_builder = ReportBuilder::new(window);
    // A job that was accepted long before `window` may still have been running during it.
    let min_creation_time = window.since.0 - MAX_DEADLINE;
    let should_continue = |id: JobId, _| id.get_created_at() >= min_creation_time;
    let scan_future = scan_jobs(store, max_jobs, should_continue, |id, job| report_builder.add_job(id, job));
    let (coverage, (shared_state, _)) = futures::try_join!(scan_future, listing::read_shared_state(store))?;
    Ok(report_builder.finish(coverage, &shared_state))
}

pub async fn check_health(store: &dyn Store, settings: &Settings, now: Time) -> Result<Health, StoreError> {
    collect_health(store, settings, now, None).await
}

/// Returns the health and the jobs accepted in the last `span`, from one listing.
pub async fn build_overview(
    store: &dyn Store,
    settings: &Settings,
    span: Duration,
    now: Time,
) -> Result<(Health, Activity), StoreError> {
    let mut activity = Activity::new(span, now);
    Ok((collect_health(store, settings, now, Some(&mut activity)).await?, activity))
}

async fn collect_health(
    store: &dyn Store,
    settings: &Settings,
    now: Time,
    mut activity: Option<&mut Activity>,
) -> Result<Health, StoreError> {
    let mut recent_calls = RecentCalls::new(now);
    let since = activity.as_ref().map_or(Time::NEVER, |activity| activity.since.0).min(now - RECENT_WINDOW);
    let should_continue =
        |id: JobId, read_count| read_count < MIN_HEALTH_SCAN_JOBS || id.get_created_at() >= since;
    let scan_future = scan_jobs(store, MAX_HEALTH_SCAN_JOBS, should_continue, |id, summary| {
        recent_calls.add_job(id, summary);
        activity.iter_mut().for_each(|activity| activity.add_job(id, summary));
    });
    let write_check = async { Ok(check_storage_writable(store).await.err().map(|error| error.to_string())) };
    let (mut coverage, (shared_state, _), backlog, queue_heads, write_error) = futures::try_join!(
        scan_future,
        listing::read_shared_state(store),
        read_backlog(store),
        read_queue_heads(store),
        write_check
    )?;
    // With a backlog, the newest jobs are all queued and the running jobs are older.
    let mut oldest_read_time = coverage.oldest_read.map_or(Time(0), |timestamp| timestamp.0);
    let mut head_times =
        queue_heads.map(|class, _| get_next_job_time(class, queue_heads, &shared_state, now)).into_array();
    head_times.sort();
    for head_time in head_times.into_iter().rev().flatten() {
        if head_time < oldest_read_time {
            let head_jobs = list_jobs_before(store, head_time).await?;
            head_jobs.iter().for_each(|(id, summary)| recent_calls.add_job(*id, summary));
            activity.iter_mut().for_each(|activity| activity.add_queue_head_jobs(&head_jobs));
            coverage.queue_head_jobs_read += head_jobs.len() as u64;
            oldest_read_time = head_jobs.last().map_or(head_time, |(id, _)| id.get_created_at());
        }
    }
    activity.into_iter().for_each(|activity| activity.finish(coverage));
    recent_calls.finish(coverage);
    Ok(Health::new(settings, &shared_state, &recent_calls, backlog, queue_heads, write_error))
}

/// Creates a blob, as job creation does. Storage that is full or read-only still serves every read.
async fn check_storage_writable(store: &dyn Store) -> Result<(), StoreError> {
    store.put(keys::HEALTH_CHECK, "{}".into(), "", Precondition::Unconditional).await?;
    store.delete(keys::HEALTH_CHECK).await
}

async fn read_queue_heads(store: &dyn Store) -> Result<QueueHeadTimes, StoreError> {
    let (interactive, bulk) =
        futures::try_join!(store.peek_sent_at(Queue::Interactive), store.peek_sent_at(Queue::Bulk))?;
    Ok(enum_map! { PriorityClass::Interactive => interactive, PriorityClass::Bulk => bulk })
}

async fn list_jobs_before(store: &dyn Store, time: Time) -> Result<Vec<(JobId, JobSummary)>, StoreError> {
    let mut summaries = Vec::new();
    for prefix in keys::list_prefixes_before(time) {
        let mut jobs = pin!(listing::list_summaries_with_prefix(store, prefix, LISTING_PAGE_SIZE));
        while let Some((id, summary)) = jobs.try_next().await? {
            summaries.extend((id.get_created_at() <= time).then_some((id, summary)));
            if summaries.len() == MAX_QUEUE_HEAD_JOBS {
                return Ok(summaries);
            }
        }
    }
    Ok(summaries)
}

async fn read_backlog(store: &dyn Store) -> Result<Backlog, StoreError> {
    let (interactive, bulk, poison, bulk_poison) = futures::try_join!(
        store.get_queue_depth(Queue::Interactive),
        store.get_queue_depth(Queue::Bulk),
        store.get_queue_depth(Queue::InteractivePoison),
        store.get_queue_depth(Queue::BulkPoison),
    )?;
    Ok(Backlog { interactive, bulk, poison: poison + bulk_poison })
}

/// Visits jobs, newest first, while `should_continue(id, read_count)` holds, up to `max_jobs`.
async fn scan_jobs(
    store: &dyn Store,
    max_jobs: u64,
    should_continue: impl Fn(JobId, u64) -> bool,
    mut visit: impl FnMut(JobId, &JobSummary),
) -> Result<Coverage, StoreError> {
    let mut coverage = Coverage::default();
    let mut jobs = pin!(listing::list_summaries(store, LISTING_PAGE_SIZE));
    while let Some((id, summary)) = jobs.try_next().await? {
        if !should_continue(id, coverage.jobs_read) {
            break;
        }
        if coverage.jobs_read == max_jobs {
            coverage.truncated = true;
            break;
        }
        visit(id, &summary);
        coverage.jobs_read += 1;
        coverage.oldest_read = Some(ApiTimestamp(id.get_created_at()));
    }
    Ok(coverage)
}
