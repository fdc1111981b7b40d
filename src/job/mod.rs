//! The job record and its states. No I/O; `now` is passed in.

mod attempt;
mod client_timeouts;
mod error;
mod id;
mod record;
mod response;
mod segments;
mod states;
mod summary;
mod view;

pub use attempt::{Attempt, FailureSource, Outcome};
pub use error::{Code, JobError};
pub use id::JobId;
pub use record::{
    BASE_RECORD_FORMAT, ClientLease, Degraded, Job, LATEST_RECORD_FORMAT, Lease, PriorityClass, Status,
    Submission, Timing, WaitReason, Waiting, Warning, WebhookState,
};
pub use response::{BackgroundCall, ResponseContext, TurnRef, format_owner};
pub use states::{JobOutput, LEASE_DURATION, LEASE_RENEWAL_INTERVAL, RecoveryReason};
pub use summary::{AttemptSummary, JobSummary};
pub use view::{ApiTimestamp, JobView, Links};
