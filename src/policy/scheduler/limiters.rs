//! The rate limiter of each pool.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use enum_map::enum_map;

use super::call::{CallRequest, RouteCandidate};
use super::sync::PendingSync;
use crate::job::PriorityClass;
use crate::policy::rate_limit::{Peers, RateLimiter};
use crate::policy::route::Route;
use crate::policy::shared_state::SharedState;
use crate::protocol::{QuotaDimension, RequestMetadata};

/// A segment uses ten seconds of a quota. That size fits Azure's shortest documented window, tolerates an
/// inaccurate token estimate, and bounds the wait of later jobs.
const SEGMENTS_PER_MINUTE: u64 = 6;

#[derive(Debug, Default)]
pub struct RateLimiters(BTreeMap<Arc<str>, RateLimiter>);

impl RateLimiters {
    /// Runs `query` on the limiter of `route`, or on a temporary limiter if the route's limiter was evicted.
    pub fn read_limiter<T>(&self, route: &Route, query: impl Fn(&RateLimiter) -> T) -> T {
        self.0.get(&route.pool).map_or_else(|| query(&create_limiter(route)), &query)
    }

    pub fn get_or_insert(&mut self, route: &Route) -> &mut RateLimiter {
        self.0.entry(route.pool.clone()).or_insert_with(|| create_limiter(route))
    }

    pub fn retain_pools(&mut self, pools: BTreeSet<&str>) {
        self.0.retain(|pool, _| pools.contains(&**pool));
    }

    pub fn retain_heads(&mut self, has_waiter: impl Fn(&str) -> bool) {
        self.0.iter_mut().for_each(|(pool, limiter)| _ = limiter.head.take_if(|_| !has_waiter(pool)));
    }

    /// Reduces `prompt_tokens` to the size of a segment if the request must be split for `candidate`.
    pub fn get_call_metadata(&self, request: &CallRequest, candidate: &RouteCandidate) -> RequestMetadata {
        let metadata @ RequestMetadata { prompt_tokens, .. } = request.metadata;
        let Some(min_tokens) = metadata.min_segment_tokens else { return metadata };
        let token_limit = self.0.get(&candidate.route.pool).and_then(RateLimiter::get_token_limit);
        let exceeded_limit = token_limit.filter(|&limit| request.is_split || prompt_tokens > limit);
        let quota_tokens = exceeded_limit.map_or(u64::MAX, |limit| limit / SEGMENTS_PER_MINUTE);
        let max_tokens = quota_tokens.min(candidate.max_segment_tokens.unwrap_or(u64::MAX));
        RequestMetadata { prompt_tokens: prompt_tokens.min(max_tokens.max(min_tokens)), ..metadata }
    }

    /// How long the quotas of `routes` take to admit `call_count` calls with `tokens` in total. With
    /// `shared_class`, each quota is divided between the instances that have waiting jobs of that class.
    pub fn estimate_admission_time(
        &self,
        routes: &[&Route],
        (tokens, call_count): (u64, u64),
        shared_class: Option<PriorityClass>,
    ) -> Option<Duration> {
        let cost = enum_map! { QuotaDimension::Tokens => tokens as f64, QuotaDimension::Requests => call_count as f64 };
        let (mut counted_pools, mut batches_per_second) = (BTreeSet::new(), 0.0);
        for route in routes.iter().filter(|route| counted_pools.insert(&route.pool)) {
            batches_per_second += self.read_limiter(route, |limiter| {
                let contender_count = shared_class.map_or(1.0, |class| limiter.peers.count_contenders(class));
                Some(1.0 / (limiter.get_refill_time(cost)?.as_secs_f64() * contender_count))
            })?;
        }
        Duration::try_from_secs_f64(1.0 / batches_per_second).ok()
    }

    /// Whether a job waits for a quota that other instances use, or a reported limit is unpublished.
    pub fn needs_urgent_sync(&self) -> bool {
        let is_contended = |limiter: &RateLimiter| limiter.head.is_some() && !limiter.peers.0.is_empty();
        self.0.values().any(|limiter| is_contended(limiter) || limiter.reported_limits.is_dirty())
    }

    /// Merges the reported limits, publishes this instance's demand, and reads the other instances' demand.
    pub fn prepare_sync(&mut self, state: &mut SharedState, pending_sync: &mut PendingSync) {
        for (pool, limiter) in &mut self.0 {
            limiter.merge_limits(&mut state.service_limits, pool, pending_sync.now);
            limiter.peers = limiter.get_demand(pending_sync.now).map_or_default(|demand| {
                let entries = state.demand.entry(pool.to_string()).or_default();
                pending_sync.has_published |= demand.head.is_some();
                pending_sync.publish_value(entries, demand);
                Peers(pending_sync.read_peer_values(entries))
            });
        }
    }

    pub fn on_synced(&mut self, state: &SharedState) {
        for (pool, limiter) in &mut self.0 {
            limiter.reported_limits.mark_synced(&state.service_limits, pool);
        }
    }

    pub fn on_sync_failed(&mut self) {
        self.0.values_mut().for_each(|limiter| limiter.peers = Peers::default());
    }
}

fn create_limiter(route: &Route) -> RateLimiter {
    let mut limiter = RateLimiter::default();
    limiter.configure(route.deployment.tpm, route.deployment.rpm);
    limiter
}
