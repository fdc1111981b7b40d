//! When a call uses the service's background mode, and how its failure is attributed.

use super::rate_limit::MINUTE;
use super::route::Route;
use super::scheduler::{FailureAttribution, get_retry_delay};
use crate::job::{FailureSource, Job, Outcome};
use crate::protocol::{CallError, ErrorKind, RequestOptions};
use crate::runtime::Time;

/// Background mode stores the response at the service, so it is never used for `store: false`.
pub fn should_use_background(job: &Job, route: &Route, options: RequestOptions) -> bool {
    let metadata = job.submission.metadata;
    let has_timed_out = job.attempts.iter().any(|attempt| {
        (attempt.outcome, attempt.failure_source) == (Outcome::TimedOut, Some(FailureSource::Job))
    });
    metadata.is_stored
        && !options.no_background
        && (metadata.is_background || route.deployment.background || has_timed_out)
}

/// A poll reports a failure long after its cause, so the failure says nothing about the deployment's state.
pub fn attribute_failure(error: &CallError, now: Time) -> FailureAttribution {
    use ErrorKind::*;
    let retry_at = now + get_retry_delay(error).unwrap_or(MINUTE);
    match error.kind {
        Quota(_) => FailureAttribution::Throttled { outcome: Outcome::Quota, retry_at },
        Capacity | ProvisionedFull => FailureAttribution::Throttled { outcome: Outcome::Capacity, retry_at },
        LargerThanQuota => FailureAttribution::TooLarge,
        Unavailable | Disconnected | Misconfigured | NoSuchDeployment => {
            FailureAttribution::Attributed(FailureSource::Job)
        }
        _ => FailureAttribution::RequestSpecific,
    }
}
