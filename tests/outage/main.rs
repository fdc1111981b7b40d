//! Failover, circuit breakers and rate limiting, in-process on a paused clock.

#[path = "../support/mod.rs"]
mod support;

mod attribution;
mod breakers;
mod cluster;
mod degraded;
mod differential;
mod drills;
mod latency_store;
mod long;
mod rate_limiting;
mod recovery;
mod routing;
mod throttling;
