//! `Cache-Control: stale-if-error`: serves the same client's earlier response to an identical request.
//!
//! The index is built by listing jobs, and only when a job needs a fallback, so normal operation has no cost.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::Mutex;

use super::job_handle::JobHandle;
use crate::job::{Degraded, JobId, JobOutput, Status};
use crate::runtime::{RuntimeContext, Time};
use crate::storage::{MAX_PAGE_SIZE, Store, StoreError, listing};

const MAX_INDEXED_JOBS: usize = 100_000;
const MIN_INDEX_TTL: Duration = Duration::from_secs(10);

pub(super) struct ResponseCache {
    context: RuntimeContext,
    index: Mutex<CacheIndex>,
}

#[derive(Default)]
struct CacheIndex {
    expires_at: Time,
    by_fingerprint: HashMap<String, JobId>,
}

impl ResponseCache {
    pub fn new(context: RuntimeContext) -> ResponseCache {
        ResponseCache { context, index: Mutex::default() }
    }

    async fn find_latest_succeeded(
        &self,
        store: &dyn Store,
        fingerprint: &str,
    ) -> Result<Option<JobId>, StoreError> {
        let mut index = self.index.lock().await;
        let started_at = self.context.now();
        if started_at >= index.expires_at {
            let mut by_fingerprint = HashMap::new();
            let mut summaries = pin!(listing::list_summaries(store, MAX_PAGE_SIZE).take(MAX_INDEXED_JOBS));
            while let Some((id, summary)) = summaries.try_next().await? {
                if summary.status == Status::Succeeded && !summary.degraded && !summary.erased {
                    by_fingerprint.entry(summary.fingerprint).or_insert(id);
                }
            }
            // The TTL limits listing to a tenth of the elapsed time.
            let now = self.context.now();
            *index = CacheIndex {
                expires_at: now + MIN_INDEX_TTL.max(now.duration_since(started_at) * 10),
                by_fingerprint,
            };
        }
        Ok(index.by_fingerprint.get(fingerprint).copied())
    }

    /// Completes the job with a cached response if the client allows one. Returns whether the job changed.
    pub async fn serve_response(&self, handle: &mut JobHandle<'_>) -> Result<bool, StoreError> {
        let (repository, submission) = (handle.repository, &handle.get_job().submission);
        let Some(max_age) = submission.stale_within_ms.map(Duration::from_millis) else { return Ok(false) };
        let Some(id) = self.find_latest_succeeded(&**repository.get_store(), &submission.fingerprint).await?
        else {
            return Ok(false);
        };
        // `cached_record` holds the read's memory permit until the update has ended.
        let Some(cached_record) = repository.read_job(id).await? else { return Ok(false) };
        let (cached_job, now) = (&cached_record.job, self.context.now());
        let age = now.duration_since(cached_job.ended.unwrap_or_default());
        let is_usable = age <= max_age && !cached_job.is_deleted_or_expired(now);
        let Some(result) = cached_job.result.clone().filter(|_| is_usable) else { return Ok(false) };
        let output = JobOutput {
            result,
            degraded: Some(Degraded::CachedResponse { age_seconds: age.as_secs() }),
            warnings: cached_job.warnings.clone(),
            streamed_bytes: None,
            turn: None,
        };
        handle.update_job(|job, now| job.status == Status::Queued && job.succeed(output.clone(), now)).await
    }
}
