//! Resource usage of `outlast submit` by input file size.

use std::fs;
use std::time::Instant;

use crate::child_process::{ChildProcess, create_temp_directory};
use crate::client::{PayloadSize, TestRequest};
use crate::support::serve::build_outlast_command;
use crate::table::{self, format_count, format_megabytes, format_millis, format_number};
use crate::target::{Target, create_hosted_builder};

pub async fn run() {
    table::print_header(&[
        "`submit`",
        "Lines",
        "Time",
        "CLI CPU per line",
        "CLI peak memory",
        "App CPU per line",
        "Storage calls per line",
    ]);
    for line_count in [1000, 10_000] {
        measure_submit("Embedded", &Target::start_embedded(), line_count).await;
    }
    for line_count in [100, 1000] {
        measure_submit("Azurite", &Target::start_hosted(create_hosted_builder()).await, line_count).await;
    }
}

async fn measure_submit(store_label: &str, target: &Target, line_count: usize) {
    let directory = create_temp_directory();
    let requests: Vec<_> = (0..line_count).map(|_| TestRequest::new(PayloadSize::DEFAULT, false)).collect();
    let input_text: String = requests.iter().map(|request| format!("{}\n", request.body)).collect();
    fs::write(directory.path().join("in.jsonl"), input_text).unwrap();
    let key_var = target.client.function_key.as_deref().map(|key_var| ("OUTLAST_KEY", key_var));
    let mut command = build_outlast_command(directory.path(), key_var.as_slice());
    command.args(["submit", "in.jsonl", "--output", "out.jsonl", "--url", &target.client.base_url]);

    let mut usage = None;
    let submit_run = async {
        let started_at = Instant::now();
        usage = Some(ChildProcess::start(&mut command).wait_for_success().await);
        started_at.elapsed()
    };
    let (cost, usage) = (target.measure_cost(line_count, submit_run).await, usage.unwrap());

    let output_text = fs::read_to_string(directory.path().join("out.jsonl")).unwrap();
    assert_eq!(output_text.lines().count(), line_count);
    for (request, line) in requests.iter().zip(output_text.lines()) {
        request
            .assert_completion(&serde_json::from_str::<serde_json::Value>(line).unwrap()["response"]["body"]);
    }
    table::print_row(&[
        store_label,
        &format_count(line_count),
        &format_millis(cost.duration),
        &format_millis(usage.cpu_time / line_count as u32),
        &format_megabytes(usage.peak_memory),
        &format_millis(cost.cpu_time),
        &cost.storage_calls.map(format_number).unwrap_or_default(),
    ]);
}
