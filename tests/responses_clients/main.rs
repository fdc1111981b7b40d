//! The Responses API with unmodified clients, through the host emulator.
//!
//! The slow clients have their own packages, and run with `cargo test --test responses_clients -- --ignored`.

#[allow(dead_code)]
#[path = "../clients/fixture.rs"]
mod fixture;
#[path = "../support/mod.rs"]
mod support;

mod codex;
mod conversations;
mod operations;
mod scenario;
mod submit;
