//! The memory budget of running jobs: their requests, responses and unpublished chunks.
//!
//! A response's size is unknown in advance, so reservations grow, and jobs that each hold part of the pool
//! could deadlock. One reservation at a time may therefore overcommit memory and finish without waiting.

use std::pin::pin;

use enum_map::EnumMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use crate::job::PriorityClass;

const POOL_BYTES: usize = 128 << 20;
/// The part of the pool that bulk jobs cannot use.
const INTERACTIVE_RESERVE_BYTES: usize = 32 << 20;
/// The part of the pool that a reservation over `MAX_SMALL_JOB_BYTES` cannot use.
const SMALL_JOB_RESERVE_BYTES: usize = 16 << 20;
/// The part of the pool that a starting job cannot use, so that the responses of running jobs can grow.
const GROWTH_RESERVE_BYTES: usize = 16 << 20;
const MAX_SMALL_JOB_BYTES: usize = 2 << 20;
/// Per class, in addition to the pool. Only for the requests of small jobs that the pool cannot admit.
const START_RESERVE_BYTES: usize = 8 << 20;

pub(super) struct MemoryBudget {
    pool: Mutex<MemoryPool>,
    release_notify: Notify,
    overcommit: Semaphore,
    /// Lets one bulk job at a time wait for `overcommit`, so an interactive job waits for at most two.
    bulk_overcommit_lock: Semaphore,
}

#[derive(Default)]
struct MemoryPool {
    used_bytes: usize,
    /// The used part of `START_RESERVE_BYTES`, by class.
    start_reserve_bytes: EnumMap<PriorityClass, usize>,
}

/// Released when dropped.
pub(super) struct MemoryReservation<'a> {
    budget: &'a MemoryBudget,
    class: PriorityClass,
    state: Mutex<ReservationState>,
}

#[derive(Default)]
struct ReservationState {
    bytes: usize,
    /// Taken from `START_RESERVE_BYTES`, and not included in `bytes`.
    start_reserve_bytes: usize,
    /// The reservation holds the `MemoryBudget::overcommit` permit, and its bytes are outside the pool.
    is_overcommitted: bool,
    has_waited_to_grow: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    Running,
}

impl MemoryBudget {
    pub fn new() -> MemoryBudget {
        MemoryBudget {
            pool: Mutex::default(),
            release_notify: Notify::new(),
            overcommit: Semaphore::new(1),
            bulk_overcommit_lock: Semaphore::new(1),
        }
    }

    /// Waits until a job that needs `bytes` may start.
    pub async fn reserve(&self, class: PriorityClass, bytes: usize) -> MemoryReservation<'_> {
        let reservation = MemoryReservation { budget: self, class, state: Mutex::default() };
        reservation.acquire(bytes, Phase::Starting).await;
        reservation
    }

    async fn acquire_overcommit(&self, class: PriorityClass) -> SemaphorePermit<'_> {
        let _bulk_guard = match class {
            PriorityClass::Bulk => self.bulk_overcommit_lock.acquire().await.ok(),
            PriorityClass::Interactive => None,
        };
        self.overcommit.acquire().await.expect("the semaphore is never closed")
    }
}

impl MemoryPool {
    /// Whether the pool can give `added_bytes` to a reservation that then has `total_bytes`.
    fn has_capacity(
        &self,
        class: PriorityClass,
        phase: Phase,
        added_bytes: usize,
        total_bytes: usize,
    ) -> bool {
        let reserves = [
            (class == PriorityClass::Bulk, INTERACTIVE_RESERVE_BYTES),
            (total_bytes > MAX_SMALL_JOB_BYTES, SMALL_JOB_RESERVE_BYTES),
            (phase == Phase::Starting, GROWTH_RESERVE_BYTES),
        ];
        let unavailable_bytes: usize =
            reserves.iter().filter(|(applies, _)| *applies).map(|(_, bytes)| bytes).sum();
        self.used_bytes + added_bytes + unavailable_bytes <= POOL_BYTES
    }
}

impl MemoryReservation<'_> {
    /// Cancel-safe: reserves nothing if the future is dropped.
    pub async fn grow(&self, bytes: usize) {
        if !self.try_grow(bytes) {
            self.state.lock().has_waited_to_grow = true;
            self.acquire(bytes, Phase::Running).await;
        }
    }

    pub fn has_waited_to_grow(&self) -> bool {
        self.state.lock().has_waited_to_grow
    }

    pub fn try_grow(&self, bytes: usize) -> bool {
        self.try_acquire(bytes, Phase::Running)
    }

    pub fn shrink(&self, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let (mut state, mut pool) = (self.state.lock(), self.budget.pool.lock());
        let reserve_bytes = bytes.min(state.start_reserve_bytes);
        state.start_reserve_bytes -= reserve_bytes;
        pool.start_reserve_bytes[self.class] -= reserve_bytes;
        let bytes = bytes - reserve_bytes;
        state.bytes -= bytes;
        if !state.is_overcommitted {
            pool.used_bytes -= bytes;
        } else if state.bytes == 0 || pool.has_capacity(self.class, Phase::Running, state.bytes, state.bytes)
        {
            pool.used_bytes += state.bytes;
            state.is_overcommitted = false;
            self.budget.overcommit.add_permits(1);
        }
        self.budget.release_notify.notify_waiters();
    }

    async fn acquire(&self, bytes: usize, phase: Phase) {
        // A small job that has not started holds nothing, so it cannot be part of a deadlock.
        let can_overcommit = phase == Phase::Running || bytes > MAX_SMALL_JOB_BYTES;
        let mut overcommit_future = pin!(self.budget.acquire_overcommit(self.class));
        loop {
            let release_future = self.budget.release_notify.notified();
            if self.try_acquire(bytes, phase) {
                return;
            }
            tokio::select! {
                biased;
                () = release_future => {}
                permit = &mut overcommit_future, if can_overcommit => {
                    permit.forget();
                    let mut state = self.state.lock();
                    self.budget.pool.lock().used_bytes -= state.bytes;
                    (state.bytes, state.is_overcommitted) = (state.bytes + bytes, true);
                    return self.budget.release_notify.notify_waiters();
                }
            }
        }
    }

    fn try_acquire(&self, bytes: usize, phase: Phase) -> bool {
        let (mut state, mut pool) = (self.state.lock(), self.budget.pool.lock());
        if !state.is_overcommitted {
            if bytes > 0 && !pool.has_capacity(self.class, phase, bytes, state.bytes + bytes) {
                let used_bytes = &mut pool.start_reserve_bytes[self.class];
                let fits_reserve = phase == Phase::Starting
                    && bytes <= MAX_SMALL_JOB_BYTES
                    && *used_bytes + bytes <= START_RESERVE_BYTES;
                if fits_reserve {
                    *used_bytes += bytes;
                    state.start_reserve_bytes = bytes;
                }
                return fits_reserve;
            }
            pool.used_bytes += bytes;
        }
        state.bytes += bytes;
        true
    }
}

impl Drop for MemoryReservation<'_> {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        let bytes = state.bytes + state.start_reserve_bytes;
        self.shrink(bytes);
    }
}
