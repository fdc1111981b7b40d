//! The cost of each interface on each store, by payload size.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outlast::upstream::simulator::{Condition, Profile};
use parking_lot::Mutex;
use serde_json::Value;

use crate::client::{ApiMode, PayloadSize, TestRequest, build_instant_profile};
use crate::meter::compute_median;
use crate::support::app::wait_until;
use crate::table::{self, format_count, format_millis, format_number};
use crate::target::{Cost, Target, create_hosted_builder};
use crate::{bulk, stored};

const SMALL_PAYLOAD: PayloadSize = PayloadSize { bytes: 200, tokens: 10 };
const LARGE_REQUEST: PayloadSize = PayloadSize { bytes: 4 << 20, ..SMALL_PAYLOAD };
const LONG_RESPONSE: PayloadSize = PayloadSize { tokens: 16_000, ..SMALL_PAYLOAD };
const EXTREME_SIZES: [PayloadSize; 3] = [SMALL_PAYLOAD, LARGE_REQUEST, LONG_RESPONSE];
/// Tenfold steps toward each of `EXTREME_SIZES`.
const SIZE_STEPS: [PayloadSize; 7] = [
    SMALL_PAYLOAD,
    PayloadSize { bytes: 4 << 10, ..SMALL_PAYLOAD },
    PayloadSize { bytes: 40 << 10, ..SMALL_PAYLOAD },
    PayloadSize { bytes: 400 << 10, ..SMALL_PAYLOAD },
    LARGE_REQUEST,
    PayloadSize { tokens: 1600, ..SMALL_PAYLOAD },
    LONG_RESPONSE,
];
const POLL_COUNT: usize = 200;
const STREAM_COUNT: usize = 5;

pub const COST_COLUMNS: [&str; 5] = ["Embedded: time", "CPU", "Azurite: time", "CPU", "Storage calls"];

pub async fn run() {
    let targets = [Target::start_embedded(), Target::start_hosted(create_hosted_builder()).await];
    for target in &targets {
        target.client.run_request(ApiMode::LongPoll, &TestRequest::new(SMALL_PAYLOAD, false)).await;
    }
    table::print_header(&[&["Interface", "Request", "Tokens"][..], &COST_COLUMNS].concat());
    print_rows(&targets, "`chat`, to the 202", &EXTREME_SIZES[..2], measure_submission).await;
    for (row_label, mode, sizes) in [
        ("`chat`, long poll", ApiMode::LongPoll, &SIZE_STEPS[..]),
        ("`chat`, stream", ApiMode::Stream, &EXTREME_SIZES),
        ("OpenAI", ApiMode::OpenAi, &EXTREME_SIZES),
        ("OpenAI, streamed", ApiMode::OpenAiStream, &EXTREME_SIZES),
    ] {
        print_rows(&targets, row_label, sizes, async |target, size| measure_jobs(target, mode, size).await)
            .await;
    }
    print_rows(&targets, "status, running", &SIZE_STEPS[..5], measure_running_polls).await;
    print_rows(&targets, "status, terminal", &EXTREME_SIZES, measure_terminal_polls).await;

    table::print_header(&[
        "A stream at 100 tokens per second",
        "Added to the first token",
        "Storage writes per second",
    ]);
    for (row_label, target) in ["Embedded", "Azurite, across instances"].into_iter().zip(&targets) {
        let (delay, write_rate) = measure_stream_latency(target).await;
        table::print_row(&[
            row_label,
            &format_millis(delay),
            &write_rate.map_or("not counted".to_owned(), format_number),
        ]);
    }
    drop(targets);
    stored::run().await;
    bulk::run().await;
}

async fn print_rows(
    targets: &[Target],
    row_label: &str,
    sizes: &[PayloadSize],
    measure: impl AsyncFn(&Target, PayloadSize) -> Cost,
) {
    for &size in sizes {
        let mut cells =
            vec![row_label.to_owned(), table::format_size(size.bytes), format_count(size.tokens as usize)];
        for target in targets {
            cells.extend(measure(target, size).await.format_cells());
        }
        table::print_row(&cells);
    }
}

/// Builds fewer requests if they are large or must wait for the host's queue polling interval.
fn build_requests(target: &Target, mode: ApiMode, size: PayloadSize) -> Vec<TestRequest> {
    let is_large = size.bytes > 100_000 || size.tokens > 1000;
    let request_count = if is_large {
        5
    } else if target.get_hosted_app().is_some() {
        10
    } else {
        100
    };
    (0..request_count).map(|_| mode.build_request(size)).collect()
}

/// Runs `operation` on each item sequentially and returns the median duration.
pub async fn measure_median<T>(
    items: impl IntoIterator<Item = T>,
    mut operation: impl AsyncFnMut(T),
) -> Duration {
    let mut durations = Vec::new();
    for item in items {
        let started_at = Instant::now();
        operation(item).await;
        durations.push(started_at.elapsed());
    }
    compute_median(durations)
}

pub async fn measure_jobs(target: &Target, mode: ApiMode, size: PayloadSize) -> Cost {
    let requests = build_requests(target, mode, size);
    let operation =
        measure_median(&requests, async |request| _ = target.client.run_request(mode, request).await);
    target.measure_cost(requests.len(), operation).await
}

/// The cost includes running the jobs, but no polling.
async fn measure_submission(target: &Target, size: PayloadSize) -> Cost {
    let requests = build_requests(target, ApiMode::LongPoll, size);
    let expected_count = target.region.get_stats().success_count + requests.len() as u64;
    let operation = async {
        let median_time =
            measure_median(&requests, async |request| drop(target.client.submit_job(request).await)).await;
        wait_until("all jobs succeed", async || target.region.get_stats().success_count >= expected_count)
            .await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        median_time
    };
    target.measure_cost(requests.len(), operation).await
}

async fn measure_polls(target: &Target, job: &Value, expected_status: &str) -> Cost {
    let poll = async |_| assert_eq!(target.client.poll_job(job, 0).await["status"], expected_status);
    target.measure_cost(POLL_COUNT, measure_median(0..POLL_COUNT, poll)).await
}

async fn measure_running_polls(target: &Target, size: PayloadSize) -> Cost {
    target.region.set_condition(Condition::Hung);
    let job = target.client.submit_job(&TestRequest::new(size, false)).await;
    wait_until("the model receives the call", async || target.region.get_stats().open_count > 0).await;
    let cost = measure_polls(target, &job, "running").await;
    target.client.cancel_job(&job).await;
    wait_until("the call is dropped", async || target.region.get_stats().open_count == 0).await;
    target.region.set_condition(Condition::Healthy);
    cost
}

pub async fn measure_terminal_polls(target: &Target, size: PayloadSize) -> Cost {
    let job = target.client.submit_job(&TestRequest::new(size, false)).await;
    target.client.poll_job(&job, 120).await;
    measure_polls(target, &job, "succeeded").await
}

/// Returns the median first-token latency from model to client, and the storage writes per second.
async fn measure_stream_latency(target: &Target) -> (Duration, Option<f64>) {
    let (size, called_at) =
        (PayloadSize { tokens: 300, ..PayloadSize::DEFAULT }, Arc::new(Mutex::new(Instant::now())));
    target.region.set_profile(Profile { tokens_per_second: Some(100.0), ..build_instant_profile() });
    target.region.set_hook({
        let called_at = called_at.clone();
        move |_| {
            *called_at.lock() = Instant::now();
            None
        }
    });
    target.get_hosted_app().inspect(|app| app.storage_proxy.clear_calls());
    let mut delays = Vec::new();
    for _ in 0..STREAM_COUNT {
        let first_text_at =
            target.client.run_request(ApiMode::Stream, &ApiMode::Stream.build_request(size)).await;
        delays.push(first_text_at - *called_at.lock());
    }
    let stream_seconds = STREAM_COUNT as f64 * f64::from(size.tokens) / 100.0;
    let append_count = target.get_hosted_app().map(|app| {
        app.storage_proxy
            .list_calls()
            .iter()
            .filter(|call| call.method == "PUT" && call.path.contains(".stream-"))
            .count()
    });
    (compute_median(delays), append_count.map(|write_count| write_count as f64 / stream_seconds))
}
