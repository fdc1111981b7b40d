//! Deletes the expired threads and item index entries of Responses conversations.

use futures::{StreamExt, TryStreamExt, stream};

use super::{JobRepository, keys};
use crate::runtime::Time;
use crate::storage::{MAX_PAGE_SIZE, StoreError};

const CONCURRENCY: usize = 32;

impl JobRepository {
    /// Resumes the listing at `cursor`, and updates it after each page.
    pub(super) async fn sweep_threads(&self, cursor: &mut Option<String>) -> Result<(), StoreError> {
        loop {
            let now = self.context.now();
            let page = self.store.list(keys::RESPONSES_PREFIX, cursor.as_deref(), MAX_PAGE_SIZE).await;
            // The store may no longer accept a cursor from an earlier sweep.
            let page = page.inspect_err(|_| *cursor = None)?;
            let expired_entries = page
                .entries
                .into_iter()
                .filter(|entry| entry.metadata.parse().is_ok_and(|expiry| Time(expiry) <= now));
            let deletions =
                stream::iter(expired_entries).map(async |entry| self.store.delete(&entry.key).await);
            deletions.buffer_unordered(CONCURRENCY).boxed().try_collect::<()>().await?;
            *cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }
}
