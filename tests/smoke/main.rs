//! Smoke tests. Ignored by default, because the suite cannot install their dependencies. See
//! `docs/testing.md`.

#[path = "../support/mod.rs"]
mod support;

mod endpoint;
#[cfg(unix)]
mod func;
mod jobs;
