//! Startup time, memory and CPU time, compared with the peers.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use outlast::upstream::simulator::{Condition, Region};
use tokio::time::sleep;

use crate::child_process::create_temp_directory;
use crate::client::{PayloadSize, TestRequest, build_instant_profile, run_concurrently};
use crate::products::Product;
use crate::support::app::wait_until;
use crate::support::peers;
use crate::table::{self, format_megabytes, format_millis};

const RUN_COUNT: usize = 2;
const JOB_COUNT: usize = 1500;
const CONCURRENCY: usize = 64;
const OPEN_CALL_COUNT: usize = 500;
/// Lets deferred work, such as a checkpoint, finish before measuring.
const SETTLE_DELAY: Duration = Duration::from_millis(1500);

struct Footprint {
    startup_time: Duration,
    idle_memory: u64,
    cpu_per_job: Duration,
    memory_under_load: u64,
}

pub async fn run(products: &[Product]) {
    if !peers::is_isolated() {
        let names = products.iter().filter_map(Product::to_possible_value);
        let name_list = names.map(|name| name.get_name().to_owned()).collect::<Vec<_>>().join(",");
        return peers::rerun_isolated(&["footprint", "--only", &name_list]);
    }
    table::print_header(&["", "Start to first response", "Idle", "CPU per job", "500 calls open", "Durable"]);
    for &product in products {
        let mut runs = Vec::new();
        for _ in 0..RUN_COUNT {
            runs.push(measure_footprint(product).await);
        }
        table::print_row(&[
            product.get_name(),
            &format_millis(runs.iter().map(|run| run.startup_time).min().unwrap()),
            &format_megabytes(runs.iter().map(|run| run.idle_memory).min().unwrap()),
            &format_millis(runs.iter().map(|run| run.cpu_per_job).min().unwrap()),
            &format_megabytes(runs.iter().map(|run| run.memory_under_load).min().unwrap()),
            if product.is_durable() { "yes" } else { "no" },
        ]);
    }
}

async fn measure_footprint(product: Product) -> Footprint {
    let (directory, region) = (create_temp_directory(), Region::new("east", build_instant_profile(), 1));
    let model_server = region.listen().unwrap();

    let started_at = Instant::now();
    let instance = product.start(directory.path(), &model_server.get_url()).await;
    let run_request = |_| instance.run_request(TestRequest::new(PayloadSize::DEFAULT, false));
    run_request(0).await;
    let (startup_time, meter) = (started_at.elapsed(), instance.create_meter());
    sleep(SETTLE_DELAY).await;
    let (idle_memory, cpu_before) = (meter.get_memory(), meter.get_cpu_time());

    run_concurrently(JOB_COUNT, CONCURRENCY, run_request).await;
    // Peers skip `SETTLE_DELAY`, which would add idle CPU time to `cpu_per_job`. This favors the peers.
    if matches!(product, Product::Outlast) {
        sleep(SETTLE_DELAY).await;
    }
    let cpu_per_job = (meter.get_cpu_time() - cpu_before) / JOB_COUNT as u32;

    region.set_condition(Condition::Hung);
    let sample_memory = async {
        wait_until("every call is open", async || region.get_stats().open_count >= OPEN_CALL_COUNT as u64)
            .await;
        sleep(SETTLE_DELAY).await;
        meter.get_memory()
    };
    tokio::select! {
        memory_under_load = sample_memory => Footprint { startup_time, idle_memory, cpu_per_job, memory_under_load },
        () = run_concurrently(OPEN_CALL_COUNT, OPEN_CALL_COUNT, run_request) => unreachable!("requests completed although the model hangs"),
    }
}
