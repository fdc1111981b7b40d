//! Fixtures shared by the test binaries, each of which uses a subset.
#![allow(dead_code)]

pub mod app;
pub mod azurite;
pub mod fault_injection;
pub mod host;
pub mod in_process;
mod install;
pub mod jobs;
pub mod npm;
pub mod prelude;
pub mod python;
pub mod serve;
pub mod sse;
