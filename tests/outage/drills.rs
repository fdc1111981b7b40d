//! Every drill meets its targets. The clock is simulated, so results do not depend on machine speed.

use std::process::Command;

use outlast::cli::drill::{InProcessApp, Metric, SCENARIOS, Scenario, Score, run_scenario};
use outlast::storage::MemoryStore;

use crate::cluster::*;
use crate::latency_store::LatencyStore;
use crate::support::prelude::*;

async fn score_scenario(scenario: &Scenario, worker_count: u64) -> Score {
    score_scenario_with_seed(scenario, worker_count, 1).await
}

async fn score_scenario_with_seed(scenario: &Scenario, worker_count: u64, seed: u64) -> Score {
    run_drill(scenario, &scenario.create_regions(seed), worker_count, |_| ()).await
}

/// Uses the same in-process app as `outlast drill`, on a store that `configure_store` can modify.
async fn run_drill(
    scenario: &Scenario,
    regions: &[Region],
    worker_count: u64,
    configure_store: impl FnOnce(&LatencyStore),
) -> Score {
    let (settings, clock) = (InProcessApp::build_settings(scenario, regions), Clock::from_epoch(TEST_EPOCH));
    let storage = LatencyStore::new(MemoryStore::new(clock));
    configure_store(&storage);
    let app = InProcessApp::start(&settings, regions, worker_count, Arc::new(storage.store), clock);
    run_scenario(scenario, regions, &app.create_client(), || ()).await
}

/// Returns `None` if `score` meets the thresholds of `scenario`.
fn describe_failure(scenario: &Scenario, worker_count: u64, score: &Score) -> Option<String> {
    let thresholds = scenario.get_thresholds(worker_count);
    let build_description =
        || format!("{}, {worker_count} workers: {}", scenario.name, score.describe(&thresholds));
    (!score.meets_thresholds(&thresholds)).then(build_description)
}

macro_rules! drills {
    ($($name:ident)*) => {
        $(#[tokio::test(start_paused = true)]
        async fn $name() {
            let scenario = Scenario::find_by_name(&stringify!($name).replace('_', "-")).unwrap();
            for workers in [1, 4] {
                let score = score_scenario(scenario, workers).await;
                assert_eq!(describe_failure(scenario, workers, &score), None);
            }
        })*

        #[test]
        fn every_scenario_has_a_test() {
            assert_eq!([$(stringify!($name)),*].len(), SCENARIOS.len());
        }
    };
}

drills!(healthy uncapped uncapped_stream bucket_burst burst loose_cap blackout hang brownout mixed cut long_window lowered_ceiling seesaw thinking);

#[test]
#[ignore = "takes minutes"]
fn every_drill_meets_its_targets_on_ten_seeds() {
    let mut failures = Vec::new();
    for scenario in SCENARIOS {
        for (seed, worker_count) in (1..=10).flat_map(|seed| [(seed, 1), (seed, 4)]) {
            let score = run_paused(score_scenario_with_seed(scenario, worker_count, seed));
            failures.extend(describe_failure(scenario, worker_count, &score).map(|text| (seed, text)));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[tokio::test(start_paused = true)]
async fn bursts_meet_their_targets_on_congested_storage() {
    let runs = [("mixed", 1, 0), ("mixed", 4, 1), ("mixed", 4, 2), ("loose-cap", 4, 17), ("burst", 4, 3)];
    for (name, worker_count, seed) in runs {
        let scenario = Scenario::find_by_name(name).unwrap();
        let regions = scenario.create_regions(seed);
        let score = run_drill(scenario, &regions, worker_count, |store| store.limit_throughput(seed)).await;
        assert_eq!(describe_failure(scenario, worker_count, &score), None, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn blackout_backlog_drains_within_10_seconds_for_any_probe_phase() {
    let blackout = Scenario::find_by_name("blackout").unwrap();
    for end_seconds in 41..=47 {
        let shifted_events = blackout.events.iter().map(|&(event_seconds, region, change)| {
            (if event_seconds == 45 { end_seconds } else { event_seconds }, region, change)
        });
        let mut scenario = blackout.clone();
        scenario.events = shifted_events.collect::<Vec<_>>().leak();
        let score = score_scenario(&scenario, 1).await;
        let drain_seconds = score.get_metric(Metric::LastCompletion) - end_seconds as f64;
        assert!(
            score.is_complete() && (0.0..10.0).contains(&drain_seconds),
            "ended at {end_seconds} s: {drain_seconds} s"
        );
    }
}

#[test]
fn drill_is_deterministic() {
    let record_calls = || {
        run_paused(async {
            let scenario = Scenario::find_by_name("burst").unwrap();
            let regions = scenario.create_regions(1);
            regions[0].enable_call_log();
            run_drill(scenario, &regions, 4, |_| ()).await;
            let calls = regions[0].get_call_log().into_iter();
            calls.map(|call| (call.arrival_offset, call.request.prompt)).collect::<Vec<_>>()
        })
    };
    let first_calls = record_calls();
    assert!(!first_calls.is_empty() && first_calls == record_calls());
}

#[tokio::test(start_paused = true)]
async fn right_sizing_doubles_throughput_under_a_quota() {
    let right_sized_scenario = Scenario::find_by_name("loose-cap").unwrap();
    let mut baseline_scenario = right_sized_scenario.clone();
    baseline_scenario.right_size = false;
    let (right_sized_score, baseline_score) =
        (score_scenario(right_sized_scenario, 1).await, score_scenario(&baseline_scenario, 1).await);
    assert!(right_sized_score.is_complete() && baseline_score.is_complete());
    assert_eq!(baseline_score.get_metric(Metric::ExtraCalls), 0.0);
    assert!(
        right_sized_score.get_metric(Metric::LastCompletion) * 2.0
            < baseline_score.get_metric(Metric::LastCompletion)
    );
}

#[test]
fn drill_command_prints_a_table_and_lists_scenarios_on_error() {
    let run_drill_command =
        |name| Command::new(env!("CARGO_BIN_EXE_outlast")).args(["drill", name]).output().unwrap();
    let table = String::from_utf8(run_drill_command("Long-Window").stdout).unwrap();
    assert!(table.contains("300 of 300") && table.contains("≤ 30 throttled"), "{table}");

    let error_output = run_drill_command("meteor");
    assert!(!error_output.status.success());
    assert!(String::from_utf8_lossy(&error_output.stderr).contains("blackout"));
}
