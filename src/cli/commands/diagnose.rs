//! `outlast diagnose`

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use super::storage::{SelectedStore, StorageArgs};
use crate::cli::diagnose::{check_storage, probe_deployments};
use crate::config::{Mode, Settings, parse_duration};
use crate::observability::analysis::{Diagnosis, StorageCheck};
use crate::runtime::{Clock, NetworkTransport};
use crate::server::listener;
use crate::upstream::UpstreamClient;

/// Send a minimal request to every deployment, check storage, and report the cause of each failure
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The deployment name for endpoints that have none configured
    #[arg(long)]
    model: Option<String>,
    /// The timeout for each model call
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    storage_args: StorageArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let settings = Settings::load(Mode::Standalone);
    let diagnosis = listener::build_runtime()?.block_on(async {
        let transport = Arc::new(NetworkTransport::new(settings.timeouts.connect));
        let upstream = UpstreamClient::new(transport, settings.identity.clone());
        let storage_check = async {
            let SelectedStore { name, store } = args.storage_args.open_store(&settings)?;
            Some(match store {
                Ok(store) => check_storage(&*store, name).await,
                Err(error) => StorageCheck { name, duration_ms: 0, error: Some(format!("{error:#}")) },
            })
        };
        let probes = probe_deployments(&upstream, &settings.deployments, args.model.as_deref(), args.timeout);
        let (probes, storage_check) = tokio::join!(probes, storage_check);
        Diagnosis::new(probes, storage_check, settings.validation_errors.clone(), Clock::System.now())
    });
    super::print_json_or_text(&diagnosis, args.json)?;
    Ok(if diagnosis.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
