//! `outlast check`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;

use crate::cli::deploy::{FunctionApp, Plan, ValidationReport};
use crate::config::load_local_vars;

/// Validate host.json and the settings against a hosting plan, offline
#[derive(clap::Args)]
pub struct Args {
    /// The hosting plan
    #[arg(long, ignore_case = true)]
    plan: Plan,
    /// The site's HTTP perInstanceConcurrency, on Flex Consumption
    #[arg(long, value_name = "N")]
    http_concurrency: Option<usize>,
    /// The function app directory, or its host.json [default: the current directory, else the built-in app]
    path: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let app = FunctionApp::load(args.path.as_deref())?;
    let vars = load_local_vars(&app.directory).map_err(|error| anyhow!(error))?;
    let report = ValidationReport::new(&app, args.plan, vars, args.http_concurrency);
    write!(io::stdout(), "{report}")?;
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
