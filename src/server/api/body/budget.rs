//! The memory budget of request bodies, charged as bytes arrive.
//!
//! A body may grow only while its remaining bytes would fit in the free memory. The body that grew last can
//! therefore always complete, so partial bodies cannot deadlock, and a stalled body holds only the bytes
//! received so far.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, timeout_at};

/// A waiting body holds its connection's read buffers, which are not charged.
const MAX_WAITING_BODIES: usize = 1024;

pub struct MemoryBudget {
    free_bytes: AtomicUsize,
    release_notifier: Notify,
    waiting_slots: Semaphore,
    /// Bodies that wait to move to another budget may hold at most half of this budget's capacity.
    migrating_bytes: Semaphore,
}

/// One body's share of the budget, released on drop.
pub struct MemoryPermit {
    budget: Arc<MemoryBudget>,
    held_bytes: usize,
}

impl MemoryBudget {
    pub fn new(capacity_bytes: usize) -> Arc<MemoryBudget> {
        Arc::new(MemoryBudget {
            free_bytes: AtomicUsize::new(capacity_bytes),
            release_notifier: Notify::new(),
            waiting_slots: Semaphore::new(MAX_WAITING_BODIES),
            migrating_bytes: Semaphore::new(capacity_bytes / 2),
        })
    }

    pub fn create_permit(self: &Arc<Self>) -> MemoryPermit {
        MemoryPermit { budget: self.clone(), held_bytes: 0 }
    }
}

impl MemoryPermit {
    pub fn get_size(&self) -> usize {
        self.held_bytes
    }

    /// Grows the permit to `size` bytes, for a body of at most `max_size` bytes, and moves the permit to
    /// `budget` if it belongs to a different one.
    /// Returns false if the memory is not free by `deadline`, or too many bodies are waiting.
    pub async fn grow_to(
        &mut self,
        budget: &Arc<MemoryBudget>,
        size: usize,
        max_size: usize,
        deadline: Instant,
    ) -> bool {
        let (retained_bytes, moved_bytes) =
            if Arc::ptr_eq(budget, &self.budget) { (self.held_bytes, 0) } else { (0, self.held_bytes) };
        let (added_bytes, remaining_bytes) = (size - retained_bytes, max_size - retained_bytes);
        let try_charge =
            |free_bytes: usize| (free_bytes >= remaining_bytes).then(|| free_bytes - added_bytes);
        let mut waiting_slot = None;
        loop {
            // Created before the check, so that no release is missed.
            let release_notification = budget.release_notifier.notified();
            if budget.free_bytes.try_update(Ordering::SeqCst, Ordering::SeqCst, try_charge).is_ok() {
                break;
            }
            waiting_slot = waiting_slot.or_else(|| {
                let migration_permit = self.budget.migrating_bytes.try_acquire_many(moved_bytes as u32).ok();
                budget.waiting_slots.try_acquire().ok().zip(migration_permit)
            });
            if waiting_slot.is_none() || timeout_at(deadline, release_notification).await.is_err() {
                return false;
            }
        }
        drop(waiting_slot);
        // Dropping the previous permit releases only the bytes that have moved.
        self.held_bytes = moved_bytes;
        *self = MemoryPermit { budget: budget.clone(), held_bytes: size };
        true
    }
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        if self.held_bytes > 0 {
            self.budget.free_bytes.fetch_add(self.held_bytes, Ordering::SeqCst);
            self.budget.release_notifier.notify_waiters();
        }
    }
}
