//! Synchronizes with other instances, by one read and at most one conditional write of the shared state.
//!
//! An instance syncs only while it has work, so an idle app makes no storage calls.

use std::sync::Arc;
use std::time::Duration;

use crate::policy::replicated::{Timestamped, TimestampedMap};
use crate::policy::route::Route;
use crate::runtime::Time;

pub const SYNC_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an instance's demand and slot lease stay valid without renewal, before `scale_interval`.
const LEASE_TTL: Duration = Duration::from_secs(3);
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(2);
/// The maximum time that jobs wait for a sync before they are dispatched without it.
const MAX_SYNC_WAIT: Duration = Duration::from_millis(750);
const DEFAULT_SYNC_INTERVAL: Duration = Duration::from_secs(1);
const URGENT_SYNC_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub struct SyncState {
    instance_id: String,
    last_sync_at: Time,
    has_failed: bool,
    has_dispatched_since_sync: bool,
    /// The last sync published a waiting job or a slot lease, which must be renewed or withdrawn.
    has_published: bool,
    /// The highest number of other instances using one quota or deployment at the last sync.
    pub peer_count: usize,
}

/// A sync in progress, with the changes to apply once the shared state is stored.
#[derive(Debug, Default)]
pub struct PendingSync {
    pub(super) instance_id: String,
    pub(super) now: Time,
    /// Other instances' entries that were updated before this time have expired.
    valid_since: Time,
    pub(super) peer_count: usize,
    pub(super) has_published: bool,
    pub(super) slot_limits: Vec<(Arc<Route>, u32)>,
    pub(super) probe_routes: Vec<Arc<Route>>,
    pub(super) schedule_updates: Vec<(String, Duration)>,
}

impl SyncState {
    pub fn new(instance_id: String) -> SyncState {
        SyncState { instance_id, ..SyncState::default() }
    }

    pub fn on_dispatch(&mut self, has_dispatched: bool, now: Time) {
        // A single job that was dispatched right after a sync needs no second sync.
        self.has_dispatched_since_sync |=
            has_dispatched && now.duration_since(self.last_sync_at) >= DEFAULT_SYNC_INTERVAL / 2;
    }

    /// If the local state is stale, the time until which a job with `enqueued_at` waits for a sync.
    pub fn get_wait_deadline(&self, enqueued_at: Time, now: Time) -> Option<Time> {
        let stale_at = self.last_sync_at + self.scale_interval(LEASE_TTL);
        let deadline = enqueued_at.max(stale_at) + MAX_SYNC_WAIT;
        (!self.has_failed && (stale_at..deadline).contains(&now)).then_some(deadline)
    }

    pub fn get_due_at(&self, has_waiters: bool, is_urgent: bool) -> Time {
        let is_active = has_waiters || self.has_dispatched_since_sync;
        let must_withdraw = self.has_published && !has_waiters && self.peer_count > 0;
        let interval = match self.has_failed {
            true if is_active => LEASE_TTL,
            false if is_urgent || must_withdraw => URGENT_SYNC_INTERVAL,
            false if is_active || self.has_published => DEFAULT_SYNC_INTERVAL,
            _ => return Time::NEVER,
        };
        self.last_sync_at + self.scale_interval(interval)
    }

    pub fn start_sync(&self, now: Time) -> PendingSync {
        let valid_since = now - self.scale_interval(LEASE_TTL) - MAX_CLOCK_SKEW;
        PendingSync { instance_id: self.instance_id.clone(), now, valid_since, ..PendingSync::default() }
    }

    /// `completed_sync` is `None` if the sync failed.
    pub fn finish_sync(&mut self, completed_sync: Option<&PendingSync>, now: Time) {
        self.has_published =
            completed_sync.map_or(self.has_published, |pending_sync| pending_sync.has_published);
        (self.has_failed, self.last_sync_at, self.has_dispatched_since_sync) =
            (completed_sync.is_none(), now, false);
    }

    /// All instances write one blob, so intervals grow with the instance count.
    fn scale_interval(&self, interval: Duration) -> Duration {
        interval.mul_f64(((self.peer_count + 1) as f64 / 5.0).max(1.0))
    }
}

impl PendingSync {
    /// Returns the other instances' unexpired values, and updates `peer_count`.
    pub(super) fn read_peer_values<T: Clone>(&mut self, entries: &TimestampedMap<T>) -> Vec<T> {
        let peer_entries = entries.iter().filter(|(id, _)| **id != self.instance_id).map(|(_, entry)| entry);
        let valid_entries = peer_entries.filter(|entry| entry.updated_at >= self.valid_since);
        let values: Vec<T> = valid_entries.map(|entry| entry.value.clone()).collect();
        self.peer_count = self.peer_count.max(values.len());
        values
    }

    /// Keeps a recent, equal value, so that the shared state need not be written.
    pub(super) fn publish_value<T: PartialEq>(&self, entries: &mut TimestampedMap<T>, value: T) {
        let equal_entry = entries.get(&self.instance_id).filter(|entry| entry.value == value);
        if equal_entry.is_none_or(|entry| self.now >= entry.updated_at + DEFAULT_SYNC_INTERVAL) {
            entries.insert(self.instance_id.clone(), Timestamped { updated_at: self.now, value });
        }
    }
}
