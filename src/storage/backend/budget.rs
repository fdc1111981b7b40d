//! The memory budget of blobs that have been read and are still in use.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::StoreError;

/// Blobs up to this size are not charged; the connection limit bounds their total.
const MAX_UNCHARGED_BYTES: usize = 128 << 10;
/// Blobs up to this size use a separate pool, so they never wait for larger ones.
const MAX_SMALL_BLOB_BYTES: usize = 1 << 20;
const SMALL_POOL_BYTES: usize = 32 << 20;
const LARGE_POOL_BYTES: usize = 96 << 20;
/// A record is in memory twice: decoded, and serialized as a response or as its next version.
const RECORD_COPY_COUNT: usize = 2;
const RESERVE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct ReadBudget {
    small_pool: Arc<Semaphore>,
    large_pool: Arc<Semaphore>,
}

/// One blob's share of the budget, released when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct ReadPermit {
    budget: ReadBudget,
    charge: Arc<Mutex<Option<Charge>>>,
}

#[derive(Debug)]
struct Charge {
    blob_bytes: usize,
    _pool_permit: OwnedSemaphorePermit,
}

impl Default for ReadBudget {
    fn default() -> ReadBudget {
        ReadBudget {
            small_pool: Arc::new(Semaphore::new(SMALL_POOL_BYTES)),
            large_pool: Arc::new(Semaphore::new(LARGE_POOL_BYTES)),
        }
    }
}

impl ReadBudget {
    pub fn create_permit(&self) -> ReadPermit {
        ReadPermit { budget: self.clone(), charge: Arc::default() }
    }

    /// Returns the pool for a blob of `blob_bytes`, and the number of its permits to acquire.
    fn select_pool(&self, blob_bytes: usize) -> (Arc<Semaphore>, u32) {
        let pool = if blob_bytes <= MAX_SMALL_BLOB_BYTES { &self.small_pool } else { &self.large_pool };
        (pool.clone(), blob_bytes.saturating_mul(RECORD_COPY_COUNT).min(LARGE_POOL_BYTES) as u32)
    }
}

impl ReadPermit {
    /// Whether the permit now covers a blob of `blob_bytes`.
    pub fn try_reserve(&self, blob_bytes: usize) -> bool {
        let mut charge = self.charge.lock();
        if blob_bytes <= charge.as_ref().map_or(0, |charge| charge.blob_bytes) + MAX_UNCHARGED_BYTES {
            return true;
        }
        let (pool, permit_count) = self.budget.select_pool(blob_bytes);
        let Ok(_pool_permit) = pool.try_acquire_many_owned(permit_count) else { return false };
        *charge = Some(Charge { blob_bytes, _pool_permit });
        true
    }

    /// Waits up to `RESERVE_TIMEOUT` until the permit covers a blob of `blob_bytes`.
    pub async fn reserve(&self, blob_bytes: usize) -> Result<(), StoreError> {
        if self.try_reserve(blob_bytes) {
            return Ok(());
        }
        // Release the current charge first: waiting while holding part of the pool could deadlock.
        *self.charge.lock() = None;
        let (pool, permit_count) = self.budget.select_pool(blob_bytes);
        let acquire_result =
            tokio::time::timeout(RESERVE_TIMEOUT, pool.acquire_many_owned(permit_count)).await;
        let Ok(Ok(_pool_permit)) = acquire_result else { return Err(StoreError::Overloaded) };
        *self.charge.lock() = Some(Charge { blob_bytes, _pool_permit });
        Ok(())
    }

    /// Wraps `bytes` without a copy, and holds the permit until they are dropped.
    pub fn attach_to(&self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(ChargedBytes { bytes, _permit: self.clone() })
    }
}

#[derive(derive_more::AsRef)]
struct ChargedBytes {
    #[as_ref([u8])]
    bytes: Bytes,
    _permit: ReadPermit,
}
