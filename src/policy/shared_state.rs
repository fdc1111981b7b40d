//! The state that instances share through one blob.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::breaker::CircuitBreaker;
use super::concurrency::SlotLease;
use super::latency::{LatencyThresholds, SlowState};
use super::output_limit::OutputStats;
use super::rate_limit::{Demand, MINUTE, ServiceLimits};
use super::replicated::TimestampedMap;
use super::route::Route;
use crate::job::WaitReason;
use crate::protocol::RequestOptions;
use crate::runtime::Time;

const ENTRY_TTL: Duration = Duration::from_secs(7 * 24 * 3600);
/// With a server that accepts any model name, clients could otherwise grow the state without bound.
const MAX_MAP_ENTRIES: usize = 1000;
/// Waiting jobs renew a schedule. After this long without renewal, its jobs were canceled or completed.
const SCHEDULE_TTL: Duration = Duration::from_secs(120);
/// A worker renews its demand well within this time while it has jobs.
const DEMAND_TTL: Duration = Duration::from_secs(15);
const STREAK_TTL: Duration = Duration::from_secs(5);

/// Every value can be learned again, so an unreadable blob is replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SharedState {
    pub format: u32,
    /// By pool, then by instance.
    pub demand: BTreeMap<String, TimestampedMap<Demand>>,
    /// By pool.
    pub service_limits: TimestampedMap<ServiceLimits>,
    /// By route, then by instance.
    pub slot_leases: BTreeMap<String, TimestampedMap<SlotLease>>,
    /// By route.
    pub breakers: TimestampedMap<CircuitBreaker>,
    /// By route, then by instance: the number of recent consecutive job failures.
    pub streaks: BTreeMap<String, TimestampedMap<u32>>,
    /// By route.
    pub conditions: TimestampedMap<RouteCondition>,
    /// By route.
    #[serde(rename = "quirks")]
    pub capabilities: TimestampedMap<Capabilities>,
    /// By model.
    #[serde(alias = "habits")]
    pub output_stats: TimestampedMap<OutputStats>,
    /// By model and class: the latest scheduled time of a deferred job.
    #[serde(rename = "booked")]
    pub deferral_schedules: TimestampedMap<Time>,
    /// By route: the address for which its entries were learned.
    pub addresses: BTreeMap<String, [u8; 8]>,
}

/// Degradation that does not open the circuit breaker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteCondition {
    /// The end and reason of a cooldown that is not caused by the quota.
    #[serde(rename = "cooling")]
    pub cooldown: Option<(Time, WaitReason)>,
    pub slow: Option<SlowState>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    #[serde(rename = "dialect")]
    pub request_options: RequestOptions,
    /// The signature with which the deployment rejects the probe request although it accepts jobs.
    #[serde(default)]
    pub probe_rejection: Option<u64>,
    pub baseline: LatencyThresholds,
}

impl SharedState {
    /// When a worker last updated its demand, a circuit breaker or capabilities.
    pub fn get_last_update(&self) -> Time {
        let demand = self.demand.values().flat_map(BTreeMap::values).map(|entry| entry.updated_at);
        let breakers = self.breakers.values().map(|entry| entry.updated_at);
        let capabilities = self.capabilities.values().map(|entry| entry.updated_at);
        demand.chain(breakers).chain(capabilities).max().unwrap_or_default()
    }

    /// The current demand of each instance, with its pool.
    pub fn list_demand(&self, now: Time) -> impl Iterator<Item = (&str, &Demand)> {
        let entries = self
            .demand
            .iter()
            .flat_map(|(pool, pool_entries)| pool_entries.values().map(|entry| (&**pool, entry)));
        let entries = entries.filter(move |(_, entry)| now.duration_since(entry.updated_at) < DEMAND_TTL);
        entries.map(|(pool, entry)| (pool, &entry.value))
    }

    pub fn prune_expired(&mut self, now: Time) {
        self.format = 1;
        evict_entries(&mut self.service_limits, is_client_defined, now);
        evict_entries(&mut self.breakers, is_client_defined, now);
        evict_entries(&mut self.conditions, is_client_defined, now);
        evict_entries(&mut self.capabilities, is_client_defined, now);
        evict_entries(&mut self.output_stats, |_| true, now);
        remove_expired_entries(&mut self.streaks, STREAK_TTL, now);
        remove_expired_entries(&mut self.demand, MINUTE, now);
        remove_expired_entries(&mut self.slot_leases, MINUTE, now);
        self.deferral_schedules.retain(|_, slot| now < slot.value.min(slot.updated_at + SCHEDULE_TTL));
        let has_entry = |key: &str| self.breakers.contains_key(key) || self.capabilities.contains_key(key);
        self.addresses.retain(|key, _| has_entry(key));
    }

    /// Removes the route's entries if its address has changed. The breaker is kept, as a probe corrects it.
    pub fn record_address(&mut self, route: &Route) {
        let (key, address) = (&*route.state_key, route.get_address());
        if !self.breakers.contains_key(key) && !self.capabilities.contains_key(key) {
            return;
        }
        if self
            .addresses
            .insert(key.to_owned(), address)
            .is_some_and(|previous_address| previous_address != address)
        {
            self.conditions.remove(key);
            self.capabilities.remove(key);
            self.service_limits.remove(&*route.pool);
            self.output_stats.remove(&route.get_model_key());
        }
    }
}

fn remove_expired_entries<T>(groups: &mut BTreeMap<String, TimestampedMap<T>>, ttl: Duration, now: Time) {
    groups.retain(|_, entries| {
        entries.retain(|_, entry| now.duration_since(entry.updated_at) < ttl);
        !entries.is_empty()
    });
}

/// Only the key of a client-defined route or pool has a slash, after the label.
fn is_client_defined(key: &str) -> bool {
    key.contains('/')
}

/// Removes expired entries, and keeps only the newest `MAX_MAP_ENTRIES` keys that match `is_unbounded`.
fn evict_entries<T>(entries: &mut TimestampedMap<T>, is_unbounded: fn(&str) -> bool, now: Time) {
    let unbounded_entries = entries.iter().filter(|(key, _)| is_unbounded(key));
    let mut ages: Vec<_> = unbounded_entries.map(|(_, entry)| now.duration_since(entry.updated_at)).collect();
    ages.sort_unstable();
    let max_age = ages.get(MAX_MAP_ENTRIES).map_or(ENTRY_TTL, |&age| age.min(ENTRY_TTL));
    let get_ttl = |key: &str| if is_unbounded(key) { max_age } else { ENTRY_TTL };
    entries.retain(|key, entry| now.duration_since(entry.updated_at) < get_ttl(key));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::replicated::Timestamped;

    #[test]
    fn eviction_removes_only_client_defined_routes() {
        let keys = std::iter::once("west".to_owned()).chain((0..1500).map(|index| format!("east/{index}")));
        let breakers = (0..).zip(keys).map(|(time_ms, key)| {
            (key, Timestamped { updated_at: Time(time_ms), value: CircuitBreaker::default() })
        });
        let mut state = SharedState { breakers: breakers.collect(), ..SharedState::default() };
        state.prune_expired(Time(2000));
        assert_eq!(state.breakers.len(), 1 + MAX_MAP_ENTRIES);
        assert!(state.breakers.contains_key("west") && state.breakers.contains_key("east/1499"));
    }
}
