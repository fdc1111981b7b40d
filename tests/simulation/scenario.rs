//! The parameters derived from a seed. Each fault type is enabled in only some seeds, to cover both the
//! stricter invariants of fault-free runs and rare combinations of faults.

use outlast::upstream::simulator::{ResponseLength, ResponsesProfile};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::support::prelude::*;

/// Clients start in the first half of this period, and fault injection stops at its end.
pub const FAULT_PHASE_DURATION: Duration = Duration::from_mins(4);
/// The maximum offset of an instance's clock from the reference clock.
pub const MAX_CLOCK_SKEW: Duration = Duration::from_secs(4);
pub const RESPONSE_LENGTH: ResponseLength = ResponseLength::Fixed(12);
pub const JOB_RETENTION: Duration = Duration::from_hours(4);
pub const MAX_ATTEMPTS: u32 = 5;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub client_count: usize,
    /// The number of additional clients that use the Responses API.
    pub conversation_count: usize,
    pub http_instance_count: usize,
    pub worker_count: usize,
    pub region_count: usize,
    pub function_timeout: Duration,
    pub max_dequeue_count: u32,
    pub has_quota: bool,
    pub has_webhook: bool,
    pub has_kills: bool,
    /// The probability of a fault per storage call. If above 0, network partitions are also injected.
    pub storage_fault_rate: f64,
    pub has_region_faults: bool,
    pub message_loss_rate: f64,
    pub message_duplication_rate: f64,
    /// The delay before the first worker starts, as after scale to zero.
    pub worker_start_delay: Duration,
    pub max_waiting_requests: u32,
    pub responses_profile: ResponsesProfile,
    /// The first this many deployments have the `BACKGROUND` setting.
    pub background_deployment_count: usize,
}

impl Scenario {
    pub fn generate(rng: &mut StdRng) -> Scenario {
        let conversation_count = *[0, 0, 2, 3].choose(rng).unwrap();
        Scenario {
            // A conversation takes about as long to simulate as six chat clients.
            client_count: rng.random_range(1..=24 - 6 * conversation_count),
            conversation_count,
            http_instance_count: rng.random_range(1..=2),
            worker_count: rng.random_range(1..=4),
            region_count: rng.random_range(1..=3),
            function_timeout: Duration::from_secs(*[30, 120, 600, 600].choose(rng).unwrap()),
            max_dequeue_count: *[1, 2, 10].choose(rng).unwrap(),
            has_quota: rng.random_bool(0.2),
            has_webhook: rng.random_bool(0.5),
            has_kills: rng.random_bool(0.6),
            storage_fault_rate: *[0.0, 0.0, 0.01, 0.05, 0.25].choose(rng).unwrap(),
            has_region_faults: rng.random_bool(0.5),
            message_loss_rate: *[0.0, 0.05, 0.3].choose(rng).unwrap(),
            message_duplication_rate: *[0.0, 0.2, 0.9].choose(rng).unwrap(),
            worker_start_delay: Duration::from_secs(*[0, 0, 0, 90].choose(rng).unwrap()),
            max_waiting_requests: *[2, 60, 60].choose(rng).unwrap(),
            responses_profile: ResponsesProfile {
                emits_reasoning: rng.random_bool(0.7),
                accepts_foreign_state: rng.random_bool(0.5),
                throttles_in_stream: rng.random_bool(0.5),
                ..ResponsesProfile::default()
            },
            background_deployment_count: *[0, 0, 1, 3].choose(rng).unwrap(),
        }
    }

    /// No worker is killed or loses storage access, so no lease takeover is expected.
    pub fn has_reliable_workers(&self) -> bool {
        !self.has_kills && self.storage_fault_rate == 0.0
    }

    pub fn create_app_builder(&self, seed: u64) -> TestAppBuilder {
        let quota = self.has_quota.then(|| Quota::sliding(60_000, 12, Duration::from_secs(60)));
        let profile = Profile {
            length: RESPONSE_LENGTH,
            tokens_per_second: Some(10.0),
            quota,
            responses: self.responses_profile,
            ..Profile::default()
        };
        let regions = ["east", "west", "north"].into_iter().take(self.region_count);
        let timeout_seconds = self.function_timeout.as_secs();
        let builder = TestAppBuilder { seed, ..TestAppBuilder::default() }
            .with_access(Access::Host)
            .with_regions(regions.clone().map(|name| (name, profile.clone())))
            .with_function_timeout(&format!("00:{:02}:{:02}", timeout_seconds / 60, timeout_seconds % 60))
            .with_client_key()
            .with_setting("OUTLAST__MAX_WAITING_REQUESTS", self.max_waiting_requests)
            .with_setting("OUTLAST__BULK_DEADLINE", "6h")
            .with_setting("OUTLAST__RETENTION", JOB_RETENTION.as_secs())
            .with_setting("OUTLAST__RESPONSE_RETENTION", JOB_RETENTION.as_secs());
        let builder = regions.take(self.background_deployment_count).fold(builder, |builder, name| {
            builder.with_setting(&format!("OUTLAST__DEPLOYMENTS__{}__BACKGROUND", name.to_uppercase()), true)
        });
        if self.has_webhook { builder.with_webhook() } else { builder }
    }
}
