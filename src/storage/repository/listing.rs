//! Reads job summaries and the shared state without loading job records.

use futures::Stream;

use super::keys;
use crate::job::{JobId, JobSummary};
use crate::policy::SharedState;
use crate::storage::{Entry, Store, StoreError, Version};

/// Lists jobs lazily, newest first, `page_size` entries per request.
pub fn list_summaries(
    store: &dyn Store,
    page_size: usize,
) -> impl Stream<Item = Result<(JobId, JobSummary), StoreError>> {
    list_summaries_with_prefix(store, keys::JOBS_PREFIX.to_owned(), page_size)
}

pub fn list_summaries_with_prefix(
    store: &dyn Store,
    prefix: String,
    page_size: usize,
) -> impl Stream<Item = Result<(JobId, JobSummary), StoreError>> {
    async_stream::try_stream! {
        for await entry in list_entries(store, &prefix, page_size) {
            let entry = entry?;
            if let Some((id, false)) = keys::parse_job_key(&entry.key)
                && let Ok(summary) = serde_json::from_str(&entry.metadata)
            {
                yield (id, summary);
            }
        }
    }
}

pub fn list_entries(
    store: &dyn Store,
    prefix: &str,
    page_size: usize,
) -> impl Stream<Item = Result<Entry, StoreError>> {
    async_stream::try_stream! {
        let mut cursor = None;
        loop {
            let page = store.list(prefix, cursor.as_deref(), page_size).await?;
            for entry in page.entries {
                yield entry;
            }
            cursor = page.next_cursor;
            if cursor.is_none() {
                break;
            }
        }
    }
}

/// The workers' shared deployment state. Empty if the blob is missing or cannot be parsed.
pub async fn read_shared_state(store: &dyn Store) -> Result<(SharedState, Option<Version>), StoreError> {
    let (body, version) = store.get(keys::SHARED_STATE, None).await?.try_as_found().unzip();
    Ok((body.and_then(|body| serde_json::from_slice(&body).ok()).unwrap_or_default(), version))
}
