//! Deterministic simulation: the real handlers and worker on several instances, with seeded fault injection.
//!
//! `SIMULATION_SEED=7` runs only seed 7, and prints its event log.
//! `SIMULATION_JOBS=100000` runs seeds until 100,000 jobs have been accepted.

#[path = "../support/mod.rs"]
mod support;

/// Like `assert!`, but calls `$recorder.record_violation` and continues.
macro_rules! check {
    ($recorder:expr, $condition:expr, $($message:tt)+) => {
        if !$condition {
            $recorder.record_violation(format!($($message)+));
        }
    };
}

mod clients;
mod conversation_checks;
mod conversations;
mod corruption;
mod final_checks;
mod host;
mod instances;
mod invariants;
mod runner;
mod scenario;
mod sdk;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

const SEED_COUNT: u64 = 200;

/// Coverage check: each of these events must occur in at least one seed.
const REQUIRED_EVENTS: [&str; 38] = [
    "handler killed",
    "instance killed",
    "storage call failed",
    "message duplicated",
    "message dropped",
    "message poisoned",
    "lease taken over",
    "client disconnected",
    "idempotency key reused",
    "job deleted",
    "stream completed",
    "record corrupted",
    "SDK redirected",
    "SDK timed out",
    "SDK retried",
    "SDK call succeeded",
    "SDK stream completed",
    "SDK stream interrupted",
    "SDK call resent to chat",
    "ended not_started",
    "ended succeeded",
    "ended canceled",
    "ended deadline_exceeded",
    "conversation continued with PreviousResponseId",
    "conversation continued with ItemReferences",
    "conversation continued with Unstored",
    "portable input sent",
    "hosted tool called",
    "background call outlived its lease",
    "background call failed over",
    "background call sent to a late-failing region",
    "response stream completed",
    "response stream failed",
    "response stream resumed",
    "response deleted",
    "response ended succeeded",
    "response ended canceled",
    "response ended side_effects_uncertain",
];

fn read_env_number(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|text| text.trim().parse().unwrap_or_else(|_| panic!("{name} must be an integer, got {text:?}")))
}

#[test]
fn invariants_hold_for_every_seed() {
    if let Some(seed) = read_env_number("SIMULATION_SEED") {
        let report = runner::run_seed(seed, true);
        return assert!(report.violations.is_empty(), "seed {seed}:\n{}", report.violations.join("\n"));
    }
    let (target_job_count, next_seed) = (read_env_number("SIMULATION_JOBS"), AtomicU64::new(0));
    let (event_totals, violations_by_seed) =
        (Mutex::new(BTreeMap::<String, u64>::new()), Mutex::new(BTreeMap::new()));
    let run_seeds = || loop {
        let seed = next_seed.fetch_add(1, Ordering::Relaxed);
        let accepted_count = event_totals.lock().get("job accepted").copied().unwrap_or(0);
        if target_job_count.map_or(seed >= SEED_COUNT, |job_count| accepted_count >= job_count) {
            break;
        }
        let report = runner::run_seed(seed, false);
        let mut event_totals = event_totals.lock();
        for (event, count) in report.event_counts.into_iter().chain([("seed".to_owned(), 1)]) {
            *event_totals.entry(event).or_default() += count;
        }
        if let Some(violation) = report.violations.first() {
            eprintln!("SIMULATION_SEED={seed} {violation}");
            violations_by_seed.lock().insert(seed, violation.clone());
        }
    };
    let core_count = std::thread::available_parallelism().map_or(1, |core_count| core_count.get() as u64);
    std::thread::scope(|scope| {
        for _ in 0..read_env_number("RUST_TEST_THREADS").unwrap_or(core_count) {
            scope.spawn(run_seeds);
        }
    });
    let (event_totals, violations_by_seed) = (event_totals.into_inner(), violations_by_seed.into_inner());
    println!("{event_totals:#?}");
    assert_eq!(violations_by_seed.first_key_value(), None, "{} seeds failed", violations_by_seed.len());
    for event in REQUIRED_EVENTS {
        assert!(event_totals.contains_key(event), "event {event:?} occurred in no seed");
    }
}

#[test]
fn simulation_is_deterministic_per_seed() {
    let compute_history_hashes =
        || (0..8).map(|seed| runner::run_seed(seed, false).history_hash).collect::<Vec<_>>();
    let hashes = compute_history_hashes();
    assert_eq!(hashes, std::thread::spawn(compute_history_hashes).join().unwrap());
    assert!(hashes.windows(2).all(|pair| pair[0] != pair[1]));
}
