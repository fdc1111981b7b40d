//! Interprets the probe results of `outlast diagnose`.

mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use super::{Advice, DeploymentLocation, HealthStatus};
use crate::job::ApiTimestamp;
use crate::protocol::ErrorKind;
use crate::runtime::{Time, to_millis};

/// A probe that takes longer than this is slow.
pub const SLOW_PROBE_THRESHOLD: Duration = Duration::from_secs(5);
/// Replaces `SLOW_PROBE_THRESHOLD` if another deployment of the same model was `RELATIVE_SLOW_FACTOR` times
/// as fast.
pub const RELATIVE_SLOW_THRESHOLD: Duration = Duration::from_secs(2);
const RELATIVE_SLOW_FACTOR: u64 = 5;

/// The result of the last call to one deployment.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Probe {
    pub deployment: String,
    pub model: String,
    /// `None` if no call was sent.
    pub url: Option<String>,
    #[serde(flatten)]
    pub location: DeploymentLocation,
    pub http_status: Option<u16>,
    pub request_id: Option<String>,
    pub duration_ms: u64,
    pub model_version: Option<String>,
    pub configured_tpm: Option<u64>,
    pub reported_tpm: Option<u64>,
    /// The upstream error code.
    pub code: Option<String>,
    pub cause: Option<String>,
    #[serde(rename = "earlier_failure")]
    pub previous_failure: Option<String>,
    #[serde(skip)]
    pub error_kind: Option<ErrorKind>,
}

#[derive(Debug, Serialize)]
pub struct DeploymentDiagnosis {
    #[serde(flatten)]
    pub advice: Advice,
    #[serde(flatten)]
    pub probe: Probe,
}

#[derive(Debug, Serialize)]
pub struct StorageCheck {
    pub name: String,
    pub duration_ms: u64,
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub at: ApiTimestamp,
    pub healthy: bool,
    #[serde(rename = "problems")]
    pub validation_errors: Vec<String>,
    pub deployments: Vec<DeploymentDiagnosis>,
    /// `None` if no store is configured.
    pub storage: Option<StorageCheck>,
    pub warnings: Vec<String>,
}

impl Diagnosis {
    pub fn new(
        probes: Vec<Probe>,
        storage: Option<StorageCheck>,
        validation_errors: Vec<String>,
        now: Time,
    ) -> Self {
        let individual_statuses: Vec<_> =
            probes.iter().map(|probe| (probe.get_status(&probes), probe.location.clone())).collect();
        let mut warnings = list_version_warnings(&probes);
        warnings.extend(probes.iter().filter(|probe| probe.is_successful()).filter_map(|probe| {
            let failure = probe.previous_failure.as_ref()?;
            Some(format!("{} succeeded only on retry. The first call failed: {failure}", probe.deployment))
        }));
        let diagnose_probe = |(probe, (status, location)): (Probe, &(HealthStatus, DeploymentLocation))| {
            let mut advice = status.with_peer_statuses(location, &individual_statuses).to_advice();
            if probe.url.is_none() {
                (advice.headline, advice.next_step) =
                    ("Not tested", "Specify a deployment name with --model.");
            }
            DeploymentDiagnosis { advice, probe }
        };
        let deployments: Vec<_> = probes.into_iter().zip(&individual_statuses).map(diagnose_probe).collect();
        let healthy = validation_errors.is_empty()
            && deployments.iter().all(|diagnosis| diagnosis.advice.status == HealthStatus::Healthy)
            && storage.as_ref().is_none_or(|storage| storage.error.is_none());
        Diagnosis { at: ApiTimestamp(now), healthy, validation_errors, deployments, storage, warnings }
    }
}

impl Probe {
    fn is_successful(&self) -> bool {
        self.url.is_some() && self.error_kind.is_none()
    }

    fn get_status(&self, probes: &[Probe]) -> HealthStatus {
        let is_much_faster = |peer: &Probe| {
            peer.is_successful()
                && peer.model.eq_ignore_ascii_case(&self.model)
                && self.duration_ms
                    > to_millis(RELATIVE_SLOW_THRESHOLD).max(peer.duration_ms * RELATIVE_SLOW_FACTOR)
        };
        let is_dns_error = self.cause.as_ref().is_some_and(|cause| cause.contains("dns error"));
        let status = match self.error_kind {
            _ if self.url.is_none() => HealthStatus::Unknown,
            // DNS works, because another deployment responded, so this hostname is wrong.
            Some(_) if is_dns_error && probes.iter().any(|peer| peer.http_status.is_some()) => {
                HealthStatus::Misconfigured
            }
            Some(error_kind) => HealthStatus::from_error_kind(error_kind),
            None if self.duration_ms > to_millis(SLOW_PROBE_THRESHOLD)
                || probes.iter().any(is_much_faster) =>
            {
                HealthStatus::Slow
            }
            None => HealthStatus::Healthy,
        };
        status.with_reported_limit(self.reported_tpm, self.configured_tpm)
    }
}

fn list_version_warnings(probes: &[Probe]) -> Vec<String> {
    let mut versions_by_model: BTreeMap<String, Vec<(&str, &str)>> = BTreeMap::new();
    for probe in probes {
        let version = probe.model_version.as_deref().map(|version| (probe.deployment.as_str(), version));
        versions_by_model.entry(probe.model.to_ascii_lowercase()).or_default().extend(version);
    }
    versions_by_model
        .retain(|_, versions| versions.iter().map(|(_, version)| version).collect::<BTreeSet<_>>().len() > 1);
    let format_warning = |(model, versions): (String, Vec<(&str, &str)>)| {
        let versions: Vec<_> =
            versions.iter().map(|(label, version)| format!("{label} runs {version}")).collect();
        format!(
            "The deployments of {model} run different versions, so a failover changes its responses: {}",
            versions.join(", ")
        )
    };
    versions_by_model.into_iter().map(format_warning).collect()
}
