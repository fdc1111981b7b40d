//! Real clients against the built binary. Scenarios that take minutes run in-process on a paused clock.

#[path = "../support/mod.rs"]
mod support;

mod browser;
mod fixture;
mod openapi;
mod paused;
mod sdk;
mod submit;
mod webhooks;
