//! Logs, traces and metrics, and the views that operators read.

pub mod analysis;
pub mod telemetry;
