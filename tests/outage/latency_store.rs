//! An in-memory store that simulates network latency and counts the app's calls.

use std::sync::atomic::Ordering::Relaxed;

use outlast::storage::MemoryStore;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::prelude::*;

pub struct LatencyStore {
    pub store: FaultInjectingStore,
    pub call_count: Arc<AtomicU64>,
    pub is_shared_state_down: Arc<AtomicBool>,
}

impl LatencyStore {
    pub fn new(memory_store: MemoryStore) -> LatencyStore {
        let store = FaultInjectingStore::new(memory_store);
        let latency_store =
            LatencyStore { store, call_count: Arc::default(), is_shared_state_down: Arc::default() };
        let (call_count, is_shared_state_down) =
            (latency_store.call_count.clone(), latency_store.is_shared_state_down.clone());
        latency_store.store.set_fault_rule(move |call| {
            let is_host_call =
                matches!(call.operation, StoreOperation::Receive | StoreOperation::Acknowledge);
            let latency =
                Duration::from_millis(6 + call_count.fetch_add(u64::from(!is_host_call), Relaxed) * 7 % 20);
            if call.key == keys::SHARED_STATE && is_shared_state_down.load(Relaxed) {
                StoreFault::Rejected(latency)
            } else {
                StoreFault::Latency(latency)
            }
        });
        latency_store
    }

    /// Serializes subsequent calls at 650 per second, approximately the throughput of Azurite.
    pub fn limit_throughput(&self, seed: u64) {
        let (mut rng, mut busy_until) = (StdRng::seed_from_u64(seed), Instant::now());
        self.store.set_fault_rule(move |_| {
            busy_until = busy_until.max(Instant::now()) + Duration::from_secs(1) / 650;
            StoreFault::Latency(busy_until - Instant::now() + Duration::from_millis(rng.random_range(4..26)))
        });
    }
}
