//! A conformance suite that runs on every backend, plus backend-specific tests.

mod azure;
mod conformance;
mod embedded;
mod memory;
#[path = "../support/mod.rs"]
mod support;
