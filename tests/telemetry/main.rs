//! Tests the OTLP data that the built binary exports.

#[path = "../support/mod.rs"]
mod support;

mod collector;
mod settings;
mod traces;
