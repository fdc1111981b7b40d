//! Differential test against a plain retry loop, on random limiters, workloads and instance counts.
//!
//! Bounds: the last job finishes within 10% + 2 s of the retry loop's, with at most
//! `max(20, retry loop rejections / 10)` rejections. `DIFFERENTIAL_SEEDS=START..END` selects the seeds of
//! `pass_rates_hold_over_many_seeds`.

use outlast::upstream::simulator::{Limiter, ResponseLength, RetryHint, Simulator};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};

use crate::cluster::*;
use crate::support::prelude::*;

const MAX_JOB_COUNT: f64 = 300.0;
/// A competing application can starve a large request in a small window indefinitely.
const MAX_WORKLOAD_DURATION: Duration = Duration::from_hours(1);

#[derive(Debug)]
struct TestCase {
    quota: Quota,
    rate_headers: RateHeaders,
    retry_hint: RetryHint,
    is_limit_configured: bool,
    /// The delay before the limits change, and the factor applied to them.
    limit_change: Option<(Duration, f64)>,
    competing_call_interval: Option<Duration>,
    worker_count: u64,
    mean_tokens: u64,
    has_varied_sizes: bool,
    job_count: u32,
    /// Zero for a burst.
    arrival_period: Duration,
}

impl TestCase {
    fn generate(seed: u64) -> TestCase {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (is_window, is_request_bound) = (rng.random_bool(0.5), rng.random_bool(0.3));
        let window_choices: &[u64] =
            if is_window { &[if is_request_bound { 1 } else { 5 }, 10, 10, 30, 60] } else { &[10, 60, 60] };
        let window = Duration::from_secs(*window_choices.choose(rng).unwrap());
        let calls_per_second =
            rng.random_range(0.5_f64.ln()..8_f64.ln()).exp().max(6.0 / window.as_secs_f64());
        let mean_tokens = *[100, 400, 2000].choose(rng).unwrap();
        let rpm = (calls_per_second * 60.0) as u64;
        let limiter = if is_window {
            Limiter::Sliding {
                token_window: if is_request_bound { window.max(Duration::from_secs(10)) } else { window },
                request_window: window,
            }
        } else {
            Limiter::Bucket { burst: window }
        };
        let (token_factor, request_factor) = if is_request_bound { (10, 1) } else { (1, 10) };
        let quota = Quota { tpm: rpm * mean_tokens * token_factor, rpm: Some(rpm * request_factor), limiter };

        let quota_seconds = rng.random_range(0.5..1.0) * window.as_secs_f64() + rng.random_range(0.0..80.0);
        let job_count = (calls_per_second * quota_seconds).clamp(10.0, MAX_JOB_COUNT);
        let overload_factor = rng.random_range(1.0..4.0);
        let arrival_seconds = if rng.random() { 0.0 } else { job_count / calls_per_second / overload_factor };
        let header_modes = [RateHeaders::On; 4].into_iter().chain([
            RateHeaders::Off,
            RateHeaders::MinusOne,
            RateHeaders::Overstated,
            RateHeaders::Understated,
        ]);
        let retry_hints =
            [RetryHint::Exact, RetryHint::Exact, RetryHint::Exact, RetryHint::Seconds, RetryHint::OneSecond];
        let candidate_change =
            (Duration::from_secs(rng.random_range(3..30)), *[0.5, 2.0].choose(rng).unwrap());
        let competing_call_interval =
            Duration::from_secs_f64(1.0 / calls_per_second / rng.random_range(0.15..0.4));
        let limit_change = rng.random_bool(0.4).then_some(candidate_change);
        TestCase {
            quota,
            rate_headers: header_modes.choose(rng).unwrap(),
            retry_hint: *retry_hints.choose(rng).unwrap(),
            // Without headers, a configured limit is obeyed, so an outdated limit is slower by design.
            is_limit_configured: rng.random() && limit_change.is_none_or(|(_, factor)| factor < 1.0),
            limit_change,
            competing_call_interval: rng.random_bool(0.3).then_some(competing_call_interval),
            worker_count: *[1, 1, 2, 4].choose(rng).unwrap(),
            mean_tokens,
            has_varied_sizes: rng.random(),
            job_count: job_count as u32,
            arrival_period: Duration::from_secs_f64(arrival_seconds),
        }
    }

    /// Whether the limiter and rate headers match Azure's behaviour in 2025 and 2026.
    fn is_current_azure(&self) -> bool {
        self.quota.limiter == Limiter::Bucket { burst: Duration::from_secs(60) }
            && self.rate_headers == RateHeaders::On
    }

    fn build_profile(&self) -> Profile {
        let TestCase { quota, rate_headers, retry_hint, .. } = *self;
        Profile {
            quota: Some(quota),
            rate_headers,
            retry_hint,
            length: ResponseLength::Fixed(5),
            ..Profile::default()
        }
    }

    fn build_request(&self, index: u32) -> Value {
        let factor = if self.has_varied_sizes {
            StdRng::seed_from_u64(index.into()).random_range(0.2..1.8)
        } else {
            1.0
        };
        let max_tokens = (self.mean_tokens as f64 * factor) as u64;
        json!({"model": "gpt", "messages": [{"role": "user", "content": index.to_string()}], "max_tokens": max_tokens})
    }

    /// Sends the workload. `send_request` must return when its job has been accepted or has finished.
    async fn run_workload(&self, region: &Region, send_request: impl AsyncFn(Value)) -> Measurement {
        let start_time = Instant::now();
        let send_job = async |index| {
            sleep(self.arrival_period * index / self.job_count).await;
            send_request(self.build_request(index)).await;
        };
        let complete_jobs = async {
            join_all((0..self.job_count).map(send_job)).await;
            while region.get_stats().success_count < self.job_count.into() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        let change_limit = async {
            if let Some((delay, factor)) = self.limit_change {
                sleep(delay).await;
                let scale_limit = |limit| (limit as f64 * factor) as u64;
                region.set_quota(Some(Quota {
                    tpm: scale_limit(self.quota.tpm),
                    rpm: self.quota.rpm.map(scale_limit),
                    ..self.quota
                }));
            }
        };
        let consume_quota = async {
            while let Some(interval) = self.competing_call_interval {
                region.consume_quota(self.mean_tokens);
                sleep(interval).await;
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            biased;
            _ = futures::future::join(change_limit, consume_quota) => unreachable!(),
            _ = timeout(MAX_WORKLOAD_DURATION, complete_jobs) => Measurement { duration_seconds: start_time.elapsed().as_secs_f64(), rejection_count: region.get_stats().throttled_count },
        }
    }

    async fn run_retry_loop(&self) -> Measurement {
        let region = Region::new("east", self.build_profile(), 1);
        let simulator = Simulator::new([region.clone()]);
        let send_with_retry = async |body: Value| loop {
            let request =
                http::Request::post(region.get_endpoint() + "/v1/chat/completions").body(body.to_string());
            let response = simulator.send(request.unwrap().try_into().unwrap()).await.unwrap();
            if response.status().is_success() {
                break drop(response.bytes().await.unwrap());
            }
            let parse_header = |name| {
                response.headers().get(name)?.to_str().ok()?.parse::<u64>().ok().filter(|&value| value > 0)
            };
            let delay_ms =
                parse_header("retry-after-ms").unwrap_or(parse_header("retry-after").unwrap() * 1000);
            sleep(Duration::from_millis(delay_ms)).await;
        };
        self.run_workload(&region, send_with_retry).await
    }

    async fn run_outlast(&self) -> Measurement {
        let limits = format!("TPM={} RPM={}", self.quota.tpm, self.quota.rpm.unwrap());
        let deployment_settings = if self.is_limit_configured { limits.as_str() } else { "" };
        let cluster = start_one_region(self.worker_count, self.build_profile(), deployment_settings);
        self.run_workload(&cluster.regions[0], async |body| drop(cluster.submit_job(&body).await)).await
    }
}

#[derive(Clone, Copy, Debug)]
struct Measurement {
    duration_seconds: f64,
    rejection_count: u64,
}

#[derive(Debug)]
struct Comparison {
    seed: u64,
    case: TestCase,
    retry_loop: Measurement,
    outlast: Measurement,
}

impl Comparison {
    /// `None` if the retry loop does not finish.
    fn run(seed: u64) -> Option<Comparison> {
        let case = TestCase::generate(seed);
        let retry_loop = run_paused(case.run_retry_loop());
        (retry_loop.duration_seconds < MAX_WORKLOAD_DURATION.as_secs_f64()).then(|| Comparison {
            seed,
            retry_loop,
            outlast: run_paused(case.run_outlast()),
            case,
        })
    }

    /// Outlast's duration divided by its upper bound (the retry loop's duration + 10% + 2 s).
    fn get_time_ratio(&self) -> f64 {
        self.outlast.duration_seconds / (self.retry_loop.duration_seconds * 1.1 + 2.0)
    }

    fn get_rejection_ratio(&self) -> f64 {
        self.outlast.rejection_count as f64 / (self.retry_loop.rejection_count / 10).max(20) as f64
    }

    fn is_within_bounds(&self) -> bool {
        self.get_time_ratio() <= 1.0 && self.get_rejection_ratio() <= 1.0
    }
}

/// Prints a summary, and fails if fewer than `min_percent` of `runs` are within the bounds.
fn check_pass_rate(label: &str, runs: &[Comparison], min_percent: usize) {
    let count_runs = |predicate: fn(&Comparison) -> bool| runs.iter().filter(|run| predicate(run)).count();
    let (pass_count, slow_count) =
        (count_runs(Comparison::is_within_bounds), count_runs(|run| run.get_time_ratio() > 1.0));
    println!(
        "{label}: {pass_count} of {} seeds are within bounds; {slow_count} exceed the time bound",
        runs.len()
    );
    for get_ratio in [Comparison::get_time_ratio, Comparison::get_rejection_ratio] {
        if let Some(worst_run) = runs.iter().max_by(|a, b| get_ratio(a).total_cmp(&get_ratio(b))) {
            println!("  worst, {:.2} times the bound: {worst_run:?}", get_ratio(worst_run));
        }
    }
    assert!(pass_count * 100 >= runs.len() * min_percent, "{label}: {pass_count} of {}", runs.len());
}

fn run_first_seeds(seed_count: usize, is_current_azure: bool) -> Vec<Comparison> {
    let seeds = (0..).filter(|&seed| TestCase::generate(seed).is_current_azure() == is_current_azure);
    seeds.filter_map(Comparison::run).take(seed_count).collect()
}

#[test]
fn bounds_hold_on_token_buckets_with_counters() {
    check_pass_rate("token bucket with counters", &run_first_seeds(10, true), 100);
}

/// Some seeds exceed the bounds. docs/performance.md lists the measurements and the causes.
#[test]
fn bounds_hold_on_most_other_limiters() {
    let runs = run_first_seeds(36, false);
    check_pass_rate("other limiters", &runs, 75);
    assert!(runs.iter().all(|run| run.get_time_ratio() < 1.5 && run.get_rejection_ratio() < 1.5));
}

#[test]
#[ignore = "takes minutes"]
fn pass_rates_hold_over_many_seeds() {
    let seeds = std::env::var("DIFFERENTIAL_SEEDS").unwrap_or("0..2000".into());
    let (start_seed, end_seed) = seeds.split_once("..").expect("DIFFERENTIAL_SEEDS must be START..END");
    let runs: Vec<_> =
        (start_seed.parse().unwrap()..end_seed.parse().unwrap()).filter_map(Comparison::run).collect();
    for run in runs.iter().filter(|run| !run.is_within_bounds()) {
        println!(
            "out of bounds: seed {} {:.0?} {:.0?} {:.0?}",
            run.seed, run.outlast, run.retry_loop, run.case
        );
    }
    let (azure_runs, other_runs): (Vec<_>, Vec<_>) =
        runs.into_iter().partition(|run| run.case.is_current_azure());
    check_pass_rate("token bucket with counters", &azure_runs, 95);
    check_pass_rate("other limiters", &other_runs, 75);
}
