//! A cache of recently written small blobs. A job is read several times shortly after each write.
//!
//! Only the writer thread modifies the cache. An entry is invalidated before its write and inserted after the
//! commit, so a cache hit always matches the database.

use std::collections::HashMap;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::storage::backend::{ReadResult, Version};

const MAX_CACHED_BLOB_BYTES: usize = 32 << 10;
/// The size of each of the cache's two generations.
const GENERATION_BYTES: usize = 512 << 10;
const ENTRY_OVERHEAD_BYTES: usize = 128;

type BlobMap = HashMap<String, (Bytes, Version)>;

#[derive(Default)]
pub struct BlobCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    staged_writes: BlobMap,
    new_generation: BlobMap,
    new_generation_bytes: usize,
    old_generation: BlobMap,
}

impl BlobCache {
    pub fn get(&self, key: &str, cached_version: Option<&Version>) -> Option<ReadResult> {
        let state = self.0.lock();
        let (body, version) = state.new_generation.get(key).or_else(|| state.old_generation.get(key))?;
        Some(if Some(version) == cached_version {
            ReadResult::Unchanged
        } else {
            ReadResult::Found(body.clone(), version.clone())
        })
    }

    /// Call within the transaction that deletes the blob.
    pub fn invalidate(&self, key: &str) {
        let CacheState { staged_writes, new_generation, old_generation, .. } = &mut *self.0.lock();
        for blobs in [staged_writes, new_generation, old_generation] {
            blobs.remove(key);
        }
    }

    /// Call within the transaction that writes the blob.
    pub fn stage_write(&self, key: String, body: &[u8], version: Version) {
        self.invalidate(&key);
        if body.len() <= MAX_CACHED_BLOB_BYTES {
            // A copy, because the caller's buffer may be much larger than its content.
            self.0.lock().staged_writes.insert(key, (Bytes::copy_from_slice(body), version));
        }
    }

    /// Inserts the staged writes if `is_committed`; otherwise discards them.
    pub fn finish_transaction(&self, is_committed: bool) {
        let CacheState { staged_writes, new_generation, new_generation_bytes, old_generation } =
            &mut *self.0.lock();
        for (key, blob) in staged_writes.drain().filter(|_| is_committed) {
            if *new_generation_bytes > GENERATION_BYTES {
                (*old_generation, *new_generation_bytes) = (std::mem::take(new_generation), 0);
            }
            *new_generation_bytes += ENTRY_OVERHEAD_BYTES + key.len() + blob.0.len();
            new_generation.insert(key, blob);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stage_blob(cache: &BlobCache, key: &str, byte_count: usize) {
        cache.stage_write(key.into(), &vec![0; byte_count], Version(byte_count.to_string()));
    }

    #[test]
    fn get_returns_only_committed_current_blobs() {
        let cache = BlobCache::default();
        for key in ["kept", "failed", "grown"] {
            stage_blob(&cache, key, 1);
        }
        assert!(cache.get("kept", None).is_none());
        stage_blob(&cache, "deleted", 1);
        cache.invalidate("deleted");
        cache.finish_transaction(true);
        stage_blob(&cache, "failed", 2);
        cache.finish_transaction(false);
        stage_blob(&cache, "grown", MAX_CACHED_BLOB_BYTES + 1);
        cache.finish_transaction(true);

        assert!(matches!(cache.get("kept", None), Some(ReadResult::Found(body, _)) if body.len() == 1));
        assert!(matches!(cache.get("kept", Some(&Version("1".into()))), Some(ReadResult::Unchanged)));
        assert!(["deleted", "failed", "grown"].iter().all(|key| cache.get(key, None).is_none()));
    }

    #[test]
    fn oldest_entries_are_evicted() {
        let (cache, blob_count) = (BlobCache::default(), 3 * GENERATION_BYTES / MAX_CACHED_BLOB_BYTES);
        for key in 1..=blob_count {
            stage_blob(&cache, &key.to_string(), MAX_CACHED_BLOB_BYTES);
            cache.finish_transaction(true);
        }
        assert!(cache.get("1", None).is_none() && cache.get(&blob_count.to_string(), None).is_some());
    }
}
