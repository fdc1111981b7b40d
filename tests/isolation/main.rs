//! No request, response, reader or webhook receiver degrades other jobs. In-process, on a paused clock.

#[path = "../support/mod.rs"]
mod support;

mod crashes;
mod fixture;
mod memory;
mod memory_waits;
mod readers;
mod streams;
mod webhooks;
