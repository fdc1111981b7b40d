//! The drill scenarios and their pass thresholds.

use std::time::Duration;

use super::threshold::Metric::{BulkShare, ExtraCalls, Failed, LastCompletion, Mean, Median, P95, Throttled};
use super::threshold::Threshold::{self, AtLeast, AtMost};
use crate::job::PriorityClass;
use crate::upstream::simulator::{Condition, FirstToken, Profile, Quota, Region, ResponseLength};

pub const MODEL: &str = "gpt-drill";
const EAST: usize = 0;
const WEST: usize = 1;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub description: &'static str,
    pub batches: &'static [ArrivalBatch],
    /// Offset in seconds, region index and change, sorted by offset.
    pub events: &'static [(u64, usize, RegionChange)],
    /// Per region. Outlast is configured with the TPM and RPM, but not the window length.
    pub quota: Option<Quota>,
    pub first_token: FirstToken,
    pub response_length: ResponseLength,
    /// The requests' `max_tokens`.
    pub output_limit: Option<u32>,
    pub stream: bool,
    /// 1 (east) or 2 (east and west).
    pub region_count: usize,
    pub right_size: bool,
    /// In addition to the common requirement that every job receives its own complete response.
    thresholds: &'static [Threshold],
}

#[derive(Clone, Copy, Debug)]
pub struct ArrivalBatch {
    pub job_count: u32,
    /// Arrivals are spread evenly over this duration.
    pub duration_seconds: u64,
    pub class: PriorityClass,
}

#[derive(Clone, Copy, Debug)]
pub enum RegionChange {
    Condition(Condition),
    Quota(Quota),
}

const fn build_interactive_batch(job_count: u32, duration_seconds: u64) -> ArrivalBatch {
    ArrivalBatch { job_count, duration_seconds, class: PriorityClass::Interactive }
}

const fn build_sliding_quota(tpm: u64, window_seconds: u64) -> Quota {
    Quota::sliding(tpm, tpm * 6 / 1000, Duration::from_secs(window_seconds))
}

const SET_DOWN: RegionChange = RegionChange::Condition(Condition::DOWN);
const SET_HEALTHY: RegionChange = RegionChange::Condition(Condition::Healthy);
const SET_TRUNCATING: RegionChange = RegionChange::Condition(Condition::Truncating(0.2));

const DEFAULT_SCENARIO: Scenario = Scenario {
    name: "",
    description: "",
    batches: &[build_interactive_batch(200, 40)],
    events: &[],
    quota: None,
    first_token: FirstToken::Fixed(Duration::from_millis(300)),
    response_length: ResponseLength::Fixed(100),
    output_limit: Some(400),
    stream: false,
    region_count: 2,
    right_size: false,
    thresholds: &[],
};

const UNCAPPED_SCENARIO: Scenario = Scenario {
    name: "uncapped",
    description: "2 jobs a second for 30 s without max_tokens, on one region's token bucket of 100,000 TPM",
    batches: &[build_interactive_batch(60, 30)],
    quota: Some(Quota::bucket(100_000, Some(600))),
    output_limit: None,
    region_count: 1,
    thresholds: &[AtMost(Median, 1.6), AtMost(Throttled, 0.0)],
    ..DEFAULT_SCENARIO
};

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "healthy",
        description: "5 jobs a second for 10 s",
        batches: &[build_interactive_batch(50, 10)],
        thresholds: &[AtMost(Median, 1.6), AtMost(ExtraCalls, 0.0)],
        ..DEFAULT_SCENARIO
    },
    UNCAPPED_SCENARIO,
    Scenario {
        name: "uncapped-stream",
        description: "uncapped, with stream: true",
        stream: true,
        ..UNCAPPED_SCENARIO
    },
    Scenario {
        name: "bucket-burst",
        description: "300 jobs at once on one region's token bucket of 81,000 TPM",
        batches: &[build_interactive_batch(300, 0)],
        quota: Some(Quota::bucket(81_000, Some(486))),
        region_count: 1,
        thresholds: &[AtMost(LastCompletion, 37.0), AtMost(Throttled, 20.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "burst",
        description: "300 jobs at once, five times what the quota's 10 s window holds",
        batches: &[build_interactive_batch(300, 0)],
        quota: Some(build_sliding_quota(75_000, 10)),
        thresholds: &[AtMost(LastCompletion, 47.0), AtMost(Throttled, 30.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "loose-cap",
        description: "280 jobs at once, with max_tokens 2,000 for responses of about 100 tokens; right-sizing is on",
        batches: &[build_interactive_batch(280, 0)],
        quota: Some(build_sliding_quota(180_000, 10)),
        response_length: ResponseLength::LogNormal { median: 100, sigma: 0.5 },
        output_limit: Some(2000),
        right_size: true,
        thresholds: &[AtMost(LastCompletion, 45.0), AtMost(ExtraCalls, 3.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "blackout",
        description: "5 jobs a second for 40 s; both regions return 503 from 5 s to 45 s",
        events: &[(5, EAST, SET_DOWN), (5, WEST, SET_DOWN), (45, EAST, SET_HEALTHY), (45, WEST, SET_HEALTHY)],
        thresholds: &[AtMost(LastCompletion, 60.0), AtMost(Failed, 50.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "hang",
        description: "5 jobs a second for 40 s; from 10 s east accepts calls and never responds",
        events: &[(10, EAST, RegionChange::Condition(Condition::Hung))],
        thresholds: &[AtMost(Mean, 3.0), AtMost(P95, 6.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "brownout",
        description: "5 jobs a second for 40 s; from 10 s east is 8 times slower",
        events: &[(10, EAST, RegionChange::Condition(Condition::Slow(8.0)))],
        thresholds: &[AtMost(Mean, 2.25)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "mixed",
        description: "600 bulk jobs at once on burst's quota, and an interactive job each second for 30 s",
        batches: &[
            ArrivalBatch { job_count: 600, duration_seconds: 0, class: PriorityClass::Bulk },
            build_interactive_batch(30, 30),
        ],
        quota: Some(build_sliding_quota(75_000, 10)),
        thresholds: &[AtMost(P95, 3.0), AtLeast(BulkShare, 80.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "cut",
        description: "5 jobs a second for 30 s; 20% of responses are truncated halfway",
        batches: &[build_interactive_batch(150, 30)],
        events: &[(0, EAST, SET_TRUNCATING), (0, WEST, SET_TRUNCATING)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "long-window",
        description: "burst, with the quota enforced over 60 s, so that all jobs fit in one window",
        batches: &[build_interactive_batch(300, 0)],
        quota: Some(build_sliding_quota(75_000, 60)),
        thresholds: &[AtMost(LastCompletion, 10.0), AtMost(Throttled, 30.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "lowered-ceiling",
        description: "5 jobs a second for 40 s on burst's quota; at 10 s Azure halves it in both regions",
        events: &[
            (10, EAST, RegionChange::Quota(build_sliding_quota(37_500, 10))),
            (10, WEST, RegionChange::Quota(build_sliding_quota(37_500, 10))),
        ],
        quota: Some(build_sliding_quota(75_000, 10)),
        thresholds: &[AtMost(LastCompletion, 70.0), AtMost(Throttled, 30.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "seesaw",
        description: "5 jobs a second for 40 s; the regions alternately return 503 for 10 s",
        events: &[
            (5, EAST, SET_DOWN),
            (15, EAST, SET_HEALTHY),
            (15, WEST, SET_DOWN),
            (25, WEST, SET_HEALTHY),
            (25, EAST, SET_DOWN),
            (35, EAST, SET_HEALTHY),
            (35, WEST, SET_DOWN),
        ],
        thresholds: &[AtMost(Mean, 2.25), AtMost(Failed, 50.0)],
        ..DEFAULT_SCENARIO
    },
    Scenario {
        name: "thinking",
        description: "5 jobs a second for 40 s; a healthy model reasons for 1 s to 2 minutes before its first token",
        first_token: FirstToken::Reasoning {
            min_delay: Duration::from_secs(1),
            max_delay: Duration::from_secs(120),
        },
        output_limit: Some(32_000),
        thresholds: &[AtMost(ExtraCalls, 5.0)],
        ..DEFAULT_SCENARIO
    },
];

impl Scenario {
    pub fn find_by_name(name: &str) -> Option<&'static Scenario> {
        SCENARIOS.iter().find(|scenario| scenario.name.eq_ignore_ascii_case(name.trim()))
    }

    pub fn create_regions(&self, seed: u64) -> Vec<Region> {
        let Scenario { first_token, response_length: length, quota, region_count, .. } = *self;
        let profile = Profile { first_token, length, quota, ..Profile::default() };
        ["east", "west"][..region_count].iter().map(|name| Region::new(name, profile.clone(), seed)).collect()
    }

    /// Builds Outlast's settings for `regions` at `endpoints`, in priority order.
    pub fn build_settings(&self, regions: &[Region], endpoints: Vec<String>) -> Vec<(String, String)> {
        let mut settings = vec![("OUTLAST__RIGHT_SIZE".to_owned(), self.right_size.to_string())];
        let rate_limits =
            [("TPM", self.quota.map(|quota| quota.tpm)), ("RPM", self.quota.and_then(|quota| quota.rpm))];
        for ((region, endpoint), priority) in regions.iter().zip(endpoints).zip(1..) {
            settings.extend(region.build_settings(endpoint, MODEL, priority));
            for (field, limit) in rate_limits {
                settings.extend(limit.map(|limit| (region.get_setting_name(field), limit.to_string())));
            }
        }
        settings
    }

    /// Workers see each other's calls late, so the `Throttled` threshold doubles if `worker_count > 1`.
    pub fn get_thresholds(&self, worker_count: u64) -> Vec<Threshold> {
        let scale_threshold = |threshold: &Threshold| match *threshold {
            AtMost(Throttled, max_value) if worker_count > 1 => AtMost(Throttled, max_value * 2.0),
            threshold => threshold,
        };
        self.thresholds.iter().map(scale_threshold).collect()
    }

    pub fn count_jobs(&self) -> u64 {
        self.batches.iter().map(|batch| u64::from(batch.job_count)).sum()
    }

    pub(super) fn list_arrivals(&self) -> impl Iterator<Item = (Duration, PriorityClass)> {
        let spread_arrivals = |batch: &ArrivalBatch| {
            let ArrivalBatch { job_count, duration_seconds, class } = *batch;
            (0..job_count)
                .map(move |job_index| (Duration::from_secs(duration_seconds) * job_index / job_count, class))
        };
        self.batches.iter().flat_map(spread_arrivals)
    }
}
