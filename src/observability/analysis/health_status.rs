//! The health status of a deployment and its advice, shared by `diagnose`, the dashboard and the report.

use serde::Serialize;
use utoipa::ToSchema;

use crate::config::Deployment;
use crate::job::{Outcome, WaitReason};
use crate::protocol::ErrorKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[schema(as = Verdict)]
pub enum HealthStatus {
    Healthy,
    Slow,
    Misconfigured,
    Quota,
    #[serde(rename = "ceiling_lowered")]
    RateLimitLowered,
    Capacity,
    /// The deployment is failing while another region is serving.
    RegionalOutage,
    /// The deployment is failing, and no other region is known to be serving.
    Outage,
    Unknown,
}

#[derive(Clone, Copy, Debug, Serialize, ToSchema)]
pub struct Advice {
    #[serde(rename = "verdict")]
    pub status: HealthStatus,
    pub headline: &'static str,
    pub next_step: &'static str,
}

/// Where a deployment runs.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
#[schema(as = Place)]
pub struct DeploymentLocation {
    /// The region that the service reported.
    pub region: Option<String>,
    /// A unique identifier of the resource, such as the endpoint's origin.
    #[serde(skip)]
    pub resource: String,
}

impl DeploymentLocation {
    pub fn from_deployment(deployment: &Deployment, region: Option<String>) -> DeploymentLocation {
        let resource = deployment.endpoint.get_base_url().origin().ascii_serialization();
        DeploymentLocation { region, resource }
    }

    fn is_different_region(&self, other: &DeploymentLocation) -> bool {
        match (&self.region, &other.region) {
            (Some(region), Some(other_region)) => !region.eq_ignore_ascii_case(other_region),
            _ => self.resource != other.resource,
        }
    }
}

impl HealthStatus {
    /// Classifies the error of a probe, which every correctly configured deployment accepts.
    pub fn from_error_kind(error_kind: ErrorKind) -> HealthStatus {
        match error_kind {
            ErrorKind::Quota(_) | ErrorKind::LargerThanQuota | ErrorKind::ProvisionedFull => {
                HealthStatus::Quota
            }
            ErrorKind::Capacity => HealthStatus::Capacity,
            ErrorKind::Unavailable
            | ErrorKind::Downstream
            | ErrorKind::Disconnected
            | ErrorKind::AmbiguousStream
            | ErrorKind::Stalled
            | ErrorKind::TimedOut
            | ErrorKind::Runaway => HealthStatus::Outage,
            ErrorKind::Misconfigured
            | ErrorKind::NoSuchDeployment
            | ErrorKind::ContextExceeded
            | ErrorKind::ContentFiltered
            | ErrorKind::ForeignState
            | ErrorKind::InvalidParameter
            | ErrorKind::Rejected { .. }
            | ErrorKind::UnsupportedOptions(_)
            | ErrorKind::StaleToken => HealthStatus::Misconfigured,
        }
    }

    /// Returns `None` if `outcome` does not indicate the deployment's health.
    pub fn from_outcome(outcome: Outcome) -> Option<HealthStatus> {
        Some(match outcome {
            Outcome::Succeeded | Outcome::Truncated => HealthStatus::Healthy,
            Outcome::Quota | Outcome::ProvisionedFull => HealthStatus::Quota,
            Outcome::CeilingLowered => HealthStatus::RateLimitLowered,
            Outcome::Capacity => HealthStatus::Capacity,
            Outcome::Outage | Outcome::Disconnected | Outcome::Stalled => HealthStatus::Outage,
            Outcome::SlowRegion | Outcome::TimedOut => HealthStatus::Slow,
            Outcome::Misconfigured => HealthStatus::Misconfigured,
            Outcome::Running
            | Outcome::TooLarge
            | Outcome::HedgeDropped
            | Outcome::BadRequest
            | Outcome::Runaway
            | Outcome::Adjusted
            | Outcome::Interrupted
            | Outcome::Canceled => return None,
        })
    }

    pub(super) fn from_cooldown_reason(reason: WaitReason) -> HealthStatus {
        match reason {
            WaitReason::Capacity => HealthStatus::Capacity,
            WaitReason::Outage => HealthStatus::Outage,
            _ => HealthStatus::Quota,
        }
    }

    /// Reports `RateLimitLowered` if `reported_tpm` is below `configured_tpm`, even before any throttling.
    pub(super) fn with_reported_limit(
        self,
        reported_tpm: Option<u64>,
        configured_tpm: Option<u64>,
    ) -> HealthStatus {
        let is_lowered =
            reported_tpm.zip(configured_tpm).is_some_and(|(reported, configured)| reported < configured);
        match self {
            HealthStatus::Healthy | HealthStatus::Quota if is_lowered => HealthStatus::RateLimitLowered,
            status => status,
        }
    }

    /// Converts `Outage` to `RegionalOutage` if a deployment in another region is serving.
    pub(super) fn with_peer_statuses(
        self,
        location: &DeploymentLocation,
        peers: &[(HealthStatus, DeploymentLocation)],
    ) -> HealthStatus {
        let is_served_elsewhere = peers.iter().any(|(status, peer_location)| {
            status.is_serving() && location.is_different_region(peer_location)
        });
        if self == HealthStatus::Outage && is_served_elsewhere { HealthStatus::RegionalOutage } else { self }
    }

    pub fn is_throttled(self) -> bool {
        matches!(self, HealthStatus::Quota | HealthStatus::RateLimitLowered | HealthStatus::Capacity)
    }

    /// Whether jobs complete on the deployment, possibly with a delay.
    pub fn is_serving(self) -> bool {
        matches!(
            self,
            HealthStatus::Healthy | HealthStatus::Slow | HealthStatus::Quota | HealthStatus::RateLimitLowered
        )
    }

    pub fn to_advice(self) -> Advice {
        let (headline, next_step) = match self {
            HealthStatus::Healthy => ("Healthy", "Nothing to do."),
            HealthStatus::Slow => (
                "Slow",
                "Jobs move to a faster deployment if there is one. If this persists, check Service Health, and \
                 send support the request ids.",
            ),
            HealthStatus::Misconfigured => (
                "Invalid settings or credentials",
                "Waiting will not help. Correct the endpoint, the deployment's name, the key or the role.",
            ),
            HealthStatus::Quota => (
                "Quota exceeded",
                "Jobs are queued. Lower their output token limits, raise the deployment's quota, or add a \
                 deployment.",
            ),
            HealthStatus::RateLimitLowered => (
                "Rate limit lowered",
                "Azure reports a lower limit than the TPM setting. If the portal still shows the higher one, \
                 send support both values; otherwise correct the setting.",
            ),
            HealthStatus::Capacity => (
                "Insufficient Azure capacity",
                "More quota will not help. Add a deployment in another region, or use provisioned throughput.",
            ),
            HealthStatus::RegionalOutage => (
                "Regional outage",
                "Another region is responding, so the failure is specific to this region. Check Service Health, and run \
                 `outlast report` for a ticket.",
            ),
            HealthStatus::Outage => (
                "Not responding",
                "No other region is known to respond. Rule out the endpoint, DNS, proxy and firewall, then \
                 check Azure's status page. Jobs wait until their deadline.",
            ),
            HealthStatus::Unknown => (
                "No recent responses",
                "There is too little traffic to determine the status. `outlast diagnose` probes the deployment.",
            ),
        };
        Advice { status: self, headline, next_step }
    }
}
