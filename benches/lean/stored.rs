//! How the cost of each interface scales with the number of stored jobs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Method;
use outlast::job::{Job, JobId, JobSummary};
use outlast::runtime::{Clock, RuntimeContext, Time};
use outlast::storage::{JobRepository, MAX_METADATA_BYTES, Precondition, Store, encode_json, keys};

use crate::child_process::ChildProcess;
use crate::client::{ApiMode, PayloadSize, TestRequest, run_concurrently, send_expecting_success};
use crate::interfaces::{COST_COLUMNS, measure_jobs, measure_median, measure_terminal_polls};
use crate::meter::ProcessMeter;
use crate::table::{self, format_count, format_millis};
use crate::target::{ADMIN_KEY, AZURITE_CONCURRENCY, Cost, Target, create_hosted_builder};

const JOB_COUNTS: [usize; 3] = [1000, 10_000, 100_000];
/// Azurite's latency grows with the blob count; a larger count would take many minutes.
const MAX_AZURITE_JOBS: usize = 10_000;
/// Job creation times are spread evenly over this period, which ends now.
const CREATION_WINDOW: Duration = Duration::from_secs(50 * 60);
const DASHBOARD_REFRESH_COUNT: usize = 3;
const EXPIRY_CLOCK_OFFSET: Duration = Duration::from_secs(30 * 86_400);

type LabeledRows = Vec<(&'static str, Vec<String>)>;

pub async fn run() {
    let mut rows = Vec::new();
    for job_count in JOB_COUNTS {
        let embedded_rows = measure_interfaces(&Target::start_embedded(), job_count).await;
        let azure_rows = if job_count <= MAX_AZURITE_JOBS {
            measure_interfaces(&Target::start_hosted(create_hosted_builder()).await, job_count).await
        } else {
            LabeledRows::new()
        };
        for (index, (name, cells)) in embedded_rows.into_iter().enumerate() {
            let azure_cells = azure_rows.get(index).into_iter().flat_map(|(_, cells)| cells.clone());
            let mut row: Vec<_> = [name.to_owned(), format_count(job_count)]
                .into_iter()
                .chain(cells)
                .chain(azure_cells)
                .collect();
            row.resize(2 + COST_COLUMNS.len(), String::new());
            rows.push((index, row));
        }
    }
    rows.sort_by_key(|(index, _)| *index);
    table::print_header(&[&["Interface", "Jobs"][..], &COST_COLUMNS].concat());
    rows.iter().for_each(|(_, row)| table::print_row(row));
}

async fn measure_interfaces(target: &Target, job_count: usize) -> LabeledRows {
    let store = insert_jobs(target, job_count).await;
    vec![
        (
            "`chat`, long poll",
            measure_jobs(target, ApiMode::LongPoll, PayloadSize::DEFAULT).await.format_cells(),
        ),
        ("status", measure_terminal_polls(target, PayloadSize::DEFAULT).await.format_cells()),
        ("dashboard", measure_dashboard(target).await.format_cells()),
        ("`report`", measure_report(target).await.format_cells()),
        ("sweep, none expired", measure_sweep(&store, Duration::ZERO, 0).await),
        ("sweep, all expired", measure_sweep(&store, EXPIRY_CLOCK_OFFSET, job_count).await),
    ]
}

/// Measures the request that the dashboard sends on each refresh.
async fn measure_dashboard(target: &Target) -> Cost {
    // Send both keys: the host checks the function key, and `serve` checks the admin key.
    let build_request =
        || target.client.build_keyed_request(Method::GET, "/ops/overview").bearer_auth(ADMIN_KEY);
    let refresh = async |_| drop(send_expecting_success(build_request()).await.bytes().await);
    target.measure_cost(DASHBOARD_REFRESH_COUNT, measure_median(0..DASHBOARD_REFRESH_COUNT, refresh)).await
}

async fn measure_report(target: &Target) -> Cost {
    let mut report_cpu_time = Duration::ZERO;
    let run_report = async |_| {
        report_cpu_time = ChildProcess::start(target.build_command().args(["report", "--since", "2h"]))
            .wait_for_success()
            .await
            .cpu_time
    };
    let cost = target.measure_cost(1, measure_median(0..1, run_report)).await;
    Cost { cpu_time: report_cpu_time, ..cost }
}

/// Runs one job and stores `job_count` copies of its record.
async fn insert_jobs(target: &Target, job_count: usize) -> Arc<dyn Store> {
    let job = target.client.submit_job(&TestRequest::new(PayloadSize::DEFAULT, false)).await;
    let id: JobId = target.client.poll_job(&job, 120).await["id"].as_str().unwrap().parse().unwrap();
    let store = target.open_store();
    let template_job = &JobRepository::new(store.clone(), RuntimeContext::for_production())
        .read_job(id)
        .await
        .unwrap()
        .unwrap()
        .job;
    run_concurrently(
        job_count,
        if target.get_hosted_app().is_some() { AZURITE_CONCURRENCY } else { 256 },
        async |index| {
            let job =
                backdate_job(template_job, CREATION_WINDOW.mul_f64(1.0 - index as f64 / job_count as f64));
            let metadata = JobSummary::from_job(&job).into_metadata(MAX_METADATA_BYTES);
            store
                .put(&keys::build_job_key(job.id), encode_json(&job), &metadata, Precondition::Absent)
                .await
                .unwrap();
        },
    )
    .await;
    store
}

fn backdate_job(job: &Job, offset: Duration) -> Job {
    let mut backdated_job =
        Job { id: JobId::new(job.id.get_created_at() - offset, rand::random()), ..job.clone() };
    backdated_job.ended = job.ended.map(|time| time - offset);
    for attempt in &mut backdated_job.attempts {
        attempt.started = attempt.started - offset;
        attempt.first_token = attempt.first_token.map(|time| time - offset);
        attempt.ended = attempt.ended.map(|time| time - offset);
    }
    backdated_job
}

/// Runs in the benchmark process, so that the sweep's clock can be advanced by `clock_offset`.
async fn measure_sweep(store: &Arc<dyn Store>, clock_offset: Duration, expired_count: usize) -> Vec<String> {
    // Deleting the saved sweep state forces a full listing.
    store.delete(keys::SWEEP_STATE).await.unwrap();
    let clock = Clock::from_epoch(Clock::System.now() + clock_offset);
    let repository = JobRepository::new(store.clone(), RuntimeContext::for_simulation(clock, 1));
    let meter = ProcessMeter(vec![std::process::id()]);
    let (started_at, cpu_before) = (Instant::now(), meter.get_cpu_time());
    let sweep_stats = repository.run_sweep(Time::NEVER).await.unwrap();
    assert!(
        sweep_stats.failed_count == 0 && sweep_stats.deleted_count >= expired_count as u64,
        "{sweep_stats:?}"
    );
    vec![format_millis(started_at.elapsed()), format_millis(meter.get_cpu_time().saturating_sub(cpu_before))]
}
