//! Embeddings latency through `outlast serve`, compared with direct calls to the same zero-latency
//! deployment. Linux only: the benchmark reads `/proc`.

#[allow(dead_code)]
#[path = "lean/meter.rs"]
mod meter;
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
#[path = "lean/table.rs"]
mod table;

use std::time::{Duration, Instant};

use outlast::upstream::simulator::{Profile, Region};
use serde_json::{Value, json};

use self::meter::{ProcessMeter, compute_median};
use self::support::app::create_client;
use self::support::jobs::CLIENT_KEY;
use self::support::serve::ServeProcess;
use self::table::{format_count, format_megabytes, format_millis, format_size, print_header, print_row};

const MODEL: &str = "text-embedding-3-large";

/// Returns the time until the last byte of the response, and the response's size in bytes.
async fn measure_call(client: &reqwest::Client, base_url: &str, body: &Value) -> (Duration, usize) {
    let request = client.post(format!("{base_url}/openai/v1/embeddings")).bearer_auth(CLIENT_KEY).json(body);
    let started_at = Instant::now();
    let mut response = request.send().await.unwrap();
    assert_eq!(response.status(), 200, "{base_url}: {:?}", response.text().await);
    let mut byte_count = 0;
    while let Some(chunk) = response.chunk().await.unwrap() {
        byte_count += chunk.len();
    }
    (started_at.elapsed(), byte_count)
}

/// Starts a new server, so that the peak RSS belongs to this case alone.
async fn measure_case(input_count: usize, dimensions: usize, encoding: &str, run_count: usize) {
    let model_server = Region::new("east", Profile::instant(), 1).listen().unwrap();
    let model_url = model_server.get_url();
    let ((_directory, server), client) = (ServeProcess::start_on_disk(&model_url, MODEL), create_client());

    // About 100 tokens per input.
    let inputs: Vec<_> = (0..input_count).map(|index| format!("{index:04} ").repeat(80)).collect();
    let body =
        json!({"model": MODEL, "input": inputs, "dimensions": dimensions, "encoding_format": encoding});
    let (mut direct_times, mut proxied_times, mut response_bytes) = (Vec::new(), Vec::new(), 0);
    for _ in 0..run_count {
        let (direct_time, direct_bytes) = measure_call(&client, &model_url, &body).await;
        let (proxied_time, proxied_bytes) = measure_call(&client, &server.url, &body).await;
        assert_eq!(proxied_bytes, direct_bytes, "the response sizes differ");
        direct_times.push(direct_time);
        proxied_times.push(proxied_time);
        response_bytes = direct_bytes;
    }
    print_row(&[
        format!("{} × {}, {encoding}", format_count(input_count), format_count(dimensions)),
        format_size(response_bytes),
        run_count.to_string(),
        format_millis(compute_median(direct_times)),
        format_millis(compute_median(proxied_times)),
        format_megabytes(ProcessMeter(vec![server.get_pid()]).get_peak_memory()),
    ]);
}

#[tokio::main]
async fn main() {
    // Passed by `cargo bench`, but not by `cargo test`.
    if !std::env::args().any(|argument| argument == "--bench") {
        return eprintln!("this benchmark requires a release build; run cargo bench --bench embeddings");
    }
    print_header(&["Inputs × dimensions", "Response", "Runs", "Direct median", "Outlast median", "Peak RSS"]);
    for (input_count, run_count) in [(1, 201), (2048, 9)] {
        for encoding in ["base64", "float"] {
            measure_case(input_count, 1536, encoding, run_count).await;
        }
    }
    measure_case(2048, 3072, "float", 1).await;
}
