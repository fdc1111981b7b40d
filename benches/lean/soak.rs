//! Checks that memory and CPU time per job stay constant as stored jobs accumulate.

use outlast::upstream::simulator::Profile;

use crate::client::{ApiMode, PayloadSize, build_instant_profile, run_concurrently};
use crate::table::{self, format_count, format_megabytes, format_millis};
use crate::target::Target;

const JOB_COUNT: usize = 200_000;
const JOBS_PER_ROW: usize = 25_000;
const CONCURRENCY: usize = 64;
/// Used round-robin, to detect a leak on any code path.
const API_MODES: [ApiMode; 5] =
    [ApiMode::LongPoll, ApiMode::PreferWait, ApiMode::Stream, ApiMode::OpenAi, ApiMode::OpenAiStream];

pub async fn run() {
    let target = Target::start_embedded();
    // Larger chunks reduce the CPU load of the simulator and client, which run on the same machine.
    target.region.set_profile(Profile { tokens_per_chunk: 20, ..build_instant_profile() });
    let run_request = async |index: usize| {
        let mode = API_MODES[index % API_MODES.len()];
        target.client.run_request(mode, &mode.build_request(PayloadSize::DEFAULT)).await
    };
    table::print_header(&["Jobs done", "Memory", "Peak so far", "CPU per job"]);
    for completed_count in (JOBS_PER_ROW..=JOB_COUNT).step_by(JOBS_PER_ROW) {
        let cpu_before = target.meter.get_cpu_time();
        run_concurrently(JOBS_PER_ROW, CONCURRENCY, run_request).await;
        let (meter, cpu_per_job) =
            (&target.meter, (target.meter.get_cpu_time() - cpu_before) / JOBS_PER_ROW as u32);
        table::print_row(&[
            format_count(completed_count),
            format_megabytes(meter.get_memory()),
            format_megabytes(meter.get_peak_memory()),
            format_millis(cpu_per_job),
        ]);
    }
}
