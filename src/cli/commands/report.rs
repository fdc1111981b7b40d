//! `outlast report`

use std::process::ExitCode;

use anyhow::{Context, anyhow};

use super::storage::{SelectedStore, StorageArgs};
use crate::config::{Mode, Settings};
use crate::observability::analysis::{DEFAULT_SINCE, Window};
use crate::runtime::Clock;
use crate::server::{listener, reporting};

/// Generate a report for a support ticket from stored jobs: incidents, request IDs, delays and tokens
#[derive(clap::Args)]
pub struct Args {
    /// The start of the window: a duration before now (30m, 2h, 3d) or a timestamp (2027-01-04T09:30Z)
    #[arg(long, default_value = DEFAULT_SINCE)]
    since: String,
    /// The end of the window, in the same format as --since [default: now]
    #[arg(long)]
    until: Option<String>,
    /// Print JSON rather than Markdown
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    storage: StorageArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let window = Window::parse(&args.since, args.until.as_deref(), Clock::System.now())
        .map_err(|error| anyhow!(error))?;
    let settings = Settings::load(Mode::Standalone);
    let report = listener::build_runtime()?.block_on(async {
        let SelectedStore { name, store } = args.storage.open_store(&settings).with_context(|| {
            let storage_errors = settings.validation_errors.iter().filter(|error| {
                error.to_ascii_lowercase().starts_with("azurewebjobsstorage")
                    || error.starts_with("local.")
            });
            let hint =
                "no store is configured: pass the data directory of `serve` with --data, or set AzureWebJobsStorage";
            storage_errors.fold(hint.to_owned(), |text, cause| format!("{text}\n- {cause}"))
        })?;
        eprintln!("Reading jobs from {name}");
        anyhow::Ok(reporting::build_report(&*store?, window, u64::MAX).await?)
    })?;
    super::print_json_or_text(&report, args.json)?;
    Ok(ExitCode::SUCCESS)
}
