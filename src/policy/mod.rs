//! Scheduling and retry policy. No I/O or clock access: `now` and randomness are passed in.

mod adaptive_limit;
pub mod background;
mod breaker;
mod concurrency;
mod latency;
mod output_limit;
mod rate_limit;
mod replicated;
pub mod retry;
mod route;
mod samples;
mod scheduler;
mod shared_state;

pub use self::adaptive_limit::AdaptiveLimit;
pub use self::breaker::FailureCause;
pub use self::latency::CallProgress;
pub use self::route::{Route, RouteCatalog, UnknownModel};
pub use self::scheduler::{
    CallRequest, CallReservation, Deferral, DispatchDecision, FailureAttribution, ProbeResult, QueueKey,
    RouteCandidate, SYNC_TIMEOUT, Scheduler, WaitEstimate,
};
pub use self::shared_state::SharedState;
