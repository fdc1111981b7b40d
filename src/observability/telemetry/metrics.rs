//! Metric instruments. Those prefixed `gen_ai.` follow the GenAI semantic conventions.

use opentelemetry::metrics::{Counter, Histogram, Meter};

pub(super) struct Metrics {
    pub call_duration: Histogram<f64>,
    pub time_to_first_chunk: Histogram<f64>,
    pub input_tokens: Counter<u64>,
    pub output_tokens: Counter<u64>,
    pub reasoning_tokens: Counter<u64>,
    pub call_input_tokens: Histogram<u64>,
    pub call_output_tokens: Histogram<u64>,
    pub jobs_accepted: Counter<u64>,
    pub job_duration: Histogram<f64>,
    pub job_wait: Histogram<f64>,
    pub discarded_tokens: Counter<u64>,
}

impl Metrics {
    pub fn new(meter: &Meter) -> Metrics {
        let build_seconds_histogram = |name: &'static str, bounds| {
            meter.f64_histogram(name).with_unit("s").with_boundaries(bounds).build()
        };
        // The conventions' bucket bounds end at 82 s. These extend to 44 minutes (calls) and 47 hours (jobs).
        let (call_bounds, job_bounds) =
            (|| build_exponential_bounds(0.01, 2.0, 19), || build_exponential_bounds(0.01, 4.0, 13));
        let build_token_counter = |name: &'static str| meter.u64_counter(name).with_unit("{token}").build();
        let build_token_histogram = |name: &'static str| {
            let bounds = build_exponential_bounds(1.0, 4.0, 14);
            meter.u64_histogram(name).with_unit("{token}").with_boundaries(bounds).build()
        };
        Metrics {
            call_duration: build_seconds_histogram("gen_ai.client.inference.duration", call_bounds()),
            time_to_first_chunk: build_seconds_histogram(
                "gen_ai.client.inference.time_to_first_chunk",
                call_bounds(),
            ),
            input_tokens: build_token_counter("gen_ai.client.inference.usage.input_tokens"),
            output_tokens: build_token_counter("gen_ai.client.inference.usage.output_tokens"),
            reasoning_tokens: build_token_counter("gen_ai.client.inference.usage.reasoning.output_tokens"),
            call_input_tokens: build_token_histogram("gen_ai.client.inference.operation.input_tokens"),
            call_output_tokens: build_token_histogram("gen_ai.client.inference.operation.output_tokens"),
            jobs_accepted: meter.u64_counter("outlast.job.accepted").with_unit("{job}").build(),
            job_duration: build_seconds_histogram("outlast.job.duration", job_bounds()),
            job_wait: build_seconds_histogram("outlast.job.wait", job_bounds()),
            discarded_tokens: build_token_counter("outlast.job.discarded_tokens"),
        }
    }
}

fn build_exponential_bounds(first_bound: f64, factor: f64, count: i32) -> Vec<f64> {
    (0..count).map(|exponent| first_bound * factor.powi(exponent)).collect()
}
