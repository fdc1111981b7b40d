//! Billable usage on Azure Functions: the handler's startup time, memory, CPU time and storage calls.

use std::time::{Duration, Instant};

use outlast::upstream::simulator::Condition;
use tokio::time::sleep;

use crate::child_process::{ChildProcess, find_free_ports};
use crate::client::{ApiMode, PayloadSize, TestRequest, run_concurrently};
use crate::meter::{ProcessMeter, compute_median};
use crate::support::app::{HostedApp, MODEL, REGION_KEY, create_client, wait_until};
use crate::support::serve::build_outlast_command;
use crate::table::{self, format_megabytes, format_millis, format_number};
use crate::target::{AZURITE_CONCURRENCY, Target, create_hosted_builder};

const STARTUP_RUN_COUNT: usize = 21;
const JOB_COUNT: usize = 1000;
/// The host stops fetching messages at between 168 and 200 running jobs.
const OPEN_CALL_COUNT: usize = 160;
/// Long enough for the workers to finish syncing shared state after the last job.
const SETTLE_DELAY: Duration = Duration::from_secs(5);
const SAMPLE_WINDOW: Duration = Duration::from_secs(10);

pub async fn run() {
    let target = Target::start_hosted(create_hosted_builder().with_setting("OUTLAST__RETENTION", "5s")).await;
    let app = target.get_hosted_app().unwrap();
    table::print_header(&["On the host emulator", "HTTP handler", "Worker handler"]);
    let startup_time = format_millis(measure_startup(app).await);
    table::print_row(&["Start to listening", &startup_time, &startup_time]);
    let mut call_counts = measure_handlers(&target, app).await;

    sleep(SETTLE_DELAY).await;
    let run_sweep = async || app.workers[0].fire_timer("sweep").await.unwrap();
    call_counts
        .push(("Sweep, per expired job", count_storage_calls(app, run_sweep()).await / JOB_COUNT as f64));
    call_counts.push(("Sweep, no expired jobs", count_storage_calls(app, run_sweep()).await));
    call_counts.push((
        "Idle app, per second",
        count_storage_calls(app, sleep(SAMPLE_WINDOW)).await / SAMPLE_WINDOW.as_secs_f64(),
    ));
    let single_job = async {
        run_without_polling(&target, 1).await;
        sleep(SETTLE_DELAY).await;
    };
    call_counts.insert(0, ("Non-streamed job, in isolation", count_storage_calls(app, single_job).await));
    call_counts.extend(measure_pending_job(&target, app).await);
    measure_open_calls(&target).await;

    table::print_header(&["Outlast's storage calls", "Count"]);
    call_counts
        .into_iter()
        .for_each(|(row_label, count)| table::print_row(&[row_label, &format_number(count)]));
    app.assert_no_violations();
}

/// Starts the handler as the host does, but polls its port more frequently.
async fn measure_startup(app: &HostedApp) -> Duration {
    let (client, connection_string, mut durations) =
        (create_client(), app.azurite.get_connection_string(), Vec::new());
    for _ in 0..STARTUP_RUN_COUNT {
        let [port] = find_free_ports();
        let settings = [
            ("FUNCTIONS_CUSTOMHANDLER_PORT", &*port.to_string()),
            ("AzureWebJobsStorage", &connection_string),
            ("AZURE_OPENAI_ENDPOINT", &app.get_region("east").get_endpoint()),
            ("AZURE_OPENAI_API_KEY", REGION_KEY),
            ("AZURE_OPENAI_DEPLOYMENT", MODEL),
        ];
        let started_at = Instant::now();
        let mut handler =
            ChildProcess::start(&mut build_outlast_command(env!("CARGO_MANIFEST_DIR").as_ref(), &settings));
        handler.wait_for_port(port);
        client.get(format!("http://127.0.0.1:{port}/")).send().await.unwrap();
        durations.push(started_at.elapsed());
    }
    compute_median(durations)
}

fn read_each_handler<T>(target: &Target, read: impl Fn(&ProcessMeter) -> T) -> [T; 2] {
    [0, 1].map(|index| read(&ProcessMeter(vec![target.meter.0[index]])))
}

fn print_memory_row(target: &Target, row_label: &str) {
    let [http_cell, worker_cell] = read_each_handler(target, |meter| format_megabytes(meter.get_memory()));
    table::print_row(&[row_label, &http_cell, &worker_cell]);
}

async fn count_storage_calls(app: &HostedApp, operation: impl Future<Output = ()>) -> f64 {
    app.storage_proxy.clear_calls();
    operation.await;
    app.storage_proxy.list_calls().len() as f64
}

async fn run_without_polling(target: &Target, job_count: usize) {
    let count_succeeded =
        || target.get_hosted_app().unwrap().host.get_log().get_counters("worker").success_count;
    let expected_count = count_succeeded() + job_count as u64;
    run_concurrently(job_count, AZURITE_CONCURRENCY, async |_| {
        target.client.submit_job(&TestRequest::new(PayloadSize::DEFAULT, false)).await
    })
    .await;
    while let succeeded_count = count_succeeded()
        && succeeded_count < expected_count
    {
        wait_until("another job succeeds", async || count_succeeded() > succeeded_count).await;
    }
}

async fn measure_handlers(target: &Target, app: &HostedApp) -> Vec<(&'static str, f64)> {
    target.client.run_request(ApiMode::LongPoll, &TestRequest::new(PayloadSize::DEFAULT, false)).await;
    sleep(Duration::from_secs(1)).await;
    print_memory_row(target, "Idle, after one job");

    let cpu_before = read_each_handler(target, ProcessMeter::get_cpu_time);
    let call_count = count_storage_calls(app, run_without_polling(target, JOB_COUNT)).await;
    let cpu_after = read_each_handler(target, ProcessMeter::get_cpu_time);
    let [http_cell, worker_cell] =
        [0, 1].map(|index| format_millis((cpu_after[index] - cpu_before[index]) / JOB_COUNT as u32));
    table::print_row(&["CPU per job", &http_cell, &worker_cell]);
    vec![("Non-streamed job, under load", call_count / JOB_COUNT as f64)]
}

/// Storage call rates while the model hangs. Job reads come from the long poll; writes renew the lease.
async fn measure_pending_job(target: &Target, app: &HostedApp) -> [(&'static str, f64); 3] {
    target.region.set_condition(Condition::Hung);
    let job = target.client.submit_job(&TestRequest::new(PayloadSize::DEFAULT, false)).await;
    let sample_calls = async {
        sleep(SETTLE_DELAY).await;
        count_storage_calls(app, sleep(SAMPLE_WINDOW * 2)).await;
        app.storage_proxy.list_calls()
    };
    let calls = tokio::select! {
        calls = sample_calls => calls,
        job = target.client.poll_job(&job, 120) => unreachable!("the poll returned although the model hangs: {job}"),
    };
    target.client.cancel_job(&job).await;
    let compute_rate = |count: usize| count as f64 / (SAMPLE_WINDOW * 2).as_secs_f64();
    let count_job_calls =
        |method| calls.iter().filter(|call| call.path.contains("jobs") && call.method == method).count();
    let (read_count, write_count) = (count_job_calls("GET"), count_job_calls("PUT"));
    [
        ("Pending long poll, per second", compute_rate(read_count)),
        ("Lease renewal of a running job, per second", compute_rate(write_count)),
        (
            "Shared state sync of a busy worker, per second",
            compute_rate(calls.len() - read_count - write_count),
        ),
    ]
}

async fn measure_open_calls(target: &Target) {
    let submit_job = async |_| target.client.submit_job(&TestRequest::new(PayloadSize::DEFAULT, false)).await;
    run_concurrently(OPEN_CALL_COUNT, AZURITE_CONCURRENCY, submit_job).await;
    wait_until("every call is open", async || target.region.get_stats().open_count >= OPEN_CALL_COUNT as u64)
        .await;
    sleep(Duration::from_secs(1)).await;
    print_memory_row(target, &format!("{OPEN_CALL_COUNT} calls open"));
}
