//! Formats a diagnosis for a terminal.

use std::fmt;

use indicatif::HumanCount;

use super::{DeploymentDiagnosis, Diagnosis};
use crate::observability::analysis::HealthStatus;

fn write_row(f: &mut fmt::Formatter<'_>, name: &str, value: Option<impl fmt::Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| writeln!(f, "  {name:<11} {value}"))
}

impl fmt::Display for DeploymentDiagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DeploymentDiagnosis { advice, probe } = self;
        writeln!(f, "{}: {}", probe.deployment, advice.headline)?;
        let status = probe.http_status.map_or("none".to_owned(), |status| format!("HTTP {status}"));
        let code = probe.code.as_ref().map(|code| format!(" {code}")).unwrap_or_default();
        let configured_suffix =
            probe.configured_tpm.map(|tpm| format!("; the setting is {}", HumanCount(tpm)));
        let format_limit =
            |tpm| format!("{} tokens per minute{}", HumanCount(tpm), configured_suffix.unwrap_or_default());
        write_row(f, "URL", probe.url.as_ref())?;
        let response = format!("{status}{code}, after {} ms", probe.duration_ms);
        write_row(f, "Response", probe.url.is_some().then_some(response))?;
        write_row(f, "Request id", probe.request_id.as_ref())?;
        write_row(f, "Region", probe.location.region.as_ref())?;
        write_row(f, "Model", probe.model_version.as_ref())?;
        write_row(f, "Limit", probe.reported_tpm.map(format_limit))?;
        write_row(f, "Cause", probe.cause.as_ref())?;
        write_row(f, "Next", (advice.status != HealthStatus::Healthy).then_some(advice.next_step))
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for error in &self.validation_errors {
            writeln!(f, "Settings: {error}\n")?;
        }
        for diagnosis in &self.deployments {
            writeln!(f, "{diagnosis}")?;
        }
        match &self.storage {
            None => writeln!(
                f,
                "Storage: Not tested\n  Set AzureWebJobsStorage, or pass a data directory with --data."
            )?,
            Some(storage) => {
                writeln!(f, "Storage: {}", if storage.error.is_none() { "Healthy" } else { "Not working" })?;
                write_row(f, "Location", Some(&storage.name))?;
                let check_summary =
                    format!("write, read, list, delete and queue length in {} ms", storage.duration_ms);
                write_row(f, "Checked", storage.error.is_none().then_some(check_summary))?;
                write_row(f, "Cause", storage.error.as_ref())?;
            }
        }
        self.warnings.iter().try_for_each(|warning| writeln!(f, "\nWarning: {warning}"))
    }
}
