//! Outlast turns a slow or failing Azure OpenAI call into a job that finishes.
//!
//! The modules are layers. `docs/architecture.md` lists what each may import, and `tests/layers.rs` enforces it.

pub mod cli;
pub mod config;
pub mod job;
pub mod observability;
pub mod policy;
pub mod protocol;
pub mod runtime;
pub mod server;
pub mod storage;
pub mod upstream;
pub mod worker;
