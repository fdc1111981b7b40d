//! A deployment's `MAX_CONCURRENCY`, divided between instances as leases of call slots in the shared state.

use serde::{Deserialize, Serialize};

use crate::runtime::Time;

/// One instance's lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotLease {
    /// The number of leased call slots.
    pub held: u32,
    /// The creation time of the oldest job that is waiting for a slot.
    pub waiting_since: Option<Time>,
}

#[derive(Debug, Default)]
pub struct CallSlots {
    pub in_use: u32,
    /// New calls start while `in_use` is below this limit.
    pub limit: u32,
    /// A job has waited for a slot since the last lease was computed.
    pub is_exhausted: bool,
}

impl CallSlots {
    /// Returns the lease to publish and the limit that applies after the write. A decrease applies at once.
    /// `creation_times` are those of the jobs that are waiting for a slot.
    pub fn compute_lease(
        &mut self,
        max_concurrency: u32,
        creation_times: &[Time],
        peer_leases: &[SlotLease],
    ) -> (SlotLease, u32) {
        let free_slot_count =
            max_concurrency.saturating_sub(peer_leases.iter().map(|lease| lease.held).sum());
        let demand = self.in_use + creation_times.len() as u32;
        let waiting_since = creation_times.iter().min().copied();
        let active_peer_count = peer_leases.iter().filter(|lease| **lease != SlotLease::default()).count();
        let is_older = |since| since < waiting_since.unwrap_or(Time::NEVER);
        let is_starving = |lease: &SlotLease| lease.held == 0 && lease.waiting_since.is_some_and(is_older);
        let limit = if demand == 0 || peer_leases.iter().any(is_starving) {
            0
        } else if peer_leases.iter().any(|lease| lease.waiting_since.is_some()) {
            demand.min(max_concurrency.div_ceil(active_peer_count as u32 + 1)).min(free_slot_count)
        } else {
            // Half of the unused slots let new jobs start without waiting for the next lease.
            demand.midpoint(free_slot_count).min(free_slot_count)
        };
        (self.limit, self.is_exhausted) = (self.limit.min(limit), false);
        let waiting_since = waiting_since.filter(|_| demand > limit);
        (SlotLease { held: limit.max(self.in_use), waiting_since }, limit)
    }
}
