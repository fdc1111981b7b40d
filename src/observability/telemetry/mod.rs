//! Logging to stdout and stderr, and OpenTelemetry traces and metrics if `OTEL_*` variables enable them.
//!
//! Each span is built from the job record's timestamps when it ends, as a child of the `accept job` span.
//! No span stays open across processes, so a killed process leaves no orphaned spans.

mod calls;
mod collector;
mod config;
mod export;
mod jobs;
mod metrics;
mod spans;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub use self::calls::record_call;
pub use self::export::start_export;
pub use self::jobs::{AcceptSpan, JobSnapshot, record_job_change};

/// Logs one line per event. Warnings and errors go to stderr, since the host logs stdout as Information.
/// Events from dependencies are filtered out, because some include URLs, headers or bodies.
pub fn init_logging(min_level: Level) {
    let writer = std::io::stderr.with_max_level(Level::WARN).or_else(std::io::stdout);
    let format_layer =
        tracing_subscriber::fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    tracing_subscriber::registry()
        .with(format_layer)
        .with(Targets::new().with_target("outlast", min_level))
        .init();
}
