//! Operator views: diagnosis, health, activity and the incident report. No I/O; `now` is a parameter.

mod activity;
mod diagnosis;
mod health;
mod health_status;
mod queue_lag;
mod recent;
mod report;

use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

pub use self::activity::Activity;
pub use self::diagnosis::{Diagnosis, Probe, RELATIVE_SLOW_THRESHOLD, StorageCheck};
pub use self::health::{Backlog, Health};
pub use self::health_status::{Advice, DeploymentLocation, HealthStatus};
pub use self::queue_lag::{QueueHeadTimes, get_next_job_time};
pub use self::recent::{RECENT_WINDOW, RecentCalls};
pub use self::report::{DEFAULT_SINCE, Report, ReportBuilder, Window};
use crate::config::Deployment;
use crate::job::{ApiTimestamp, JobSummary, WaitReason};
use crate::policy::{Route, RouteCatalog};
use crate::protocol::ApiKind;

/// The part of the stored history from which a view is computed. Jobs are read newest first.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct Coverage {
    pub jobs_read: u64,
    /// The creation time of the oldest job read.
    pub oldest_read: Option<ApiTimestamp>,
    /// Whether reading stopped at a limit, which excludes older jobs.
    pub truncated: bool,
    /// The number of older jobs that were also read because they are at a queue head. 0 in a report.
    #[serde(rename = "front_jobs_read")]
    pub queue_head_jobs_read: u64,
}

/// Placeholder for a deployment name that each request selects.
pub const ANY_MODEL: &str = "*";

/// Returns the route for `deployment.model` or, if that is not set, for `model`.
pub fn get_primary_route(deployment: &Deployment, model: &str, api: ApiKind) -> Option<Arc<Route>> {
    let catalog = RouteCatalog::new(std::slice::from_ref(deployment));
    catalog.list_routes(deployment.model.as_deref().unwrap_or(model), api).pop()
}

/// Whether the job is waiting for a deployment, or waited longer than normal rate-limit spacing (1 s).
fn was_delayed(job: &JobSummary) -> bool {
    job.timing.get_delay_ms() >= 1000
        || job.waiting.is_some_and(|reason| !matches!(reason, WaitReason::Worker | WaitReason::Background))
}
