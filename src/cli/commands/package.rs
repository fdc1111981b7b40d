//! `outlast package`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;

use crate::cli::deploy::{Binary, FunctionApp, HANDLER_FILE_NAME, Plan, ValidationReport, build_zip};
use crate::config::format_duration;

/// Create a zip package to deploy to a Linux Function App
#[derive(clap::Args)]
pub struct Args {
    /// The hosting plan
    #[arg(long, ignore_case = true, default_value = "flex")]
    plan: Plan,
    /// A static Linux x86-64 build of outlast [default: the current executable]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The path of the zip package
    #[arg(long, short, value_name = "FILE", default_value = "outlast.zip")]
    output: PathBuf,
    /// The function app directory, or its host.json [default: the current directory, else the built-in app]
    path: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let output_path = args.output.display();
    ensure!(
        args.output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zip")),
        "--output must name a .zip file, not {output_path}"
    );
    let binary = Binary::read(args.binary.as_deref())?;
    binary.check_azure_compatibility()?;
    let app =
        FunctionApp::load(args.path.as_deref())?.configure_host_json(Some(args.plan), HANDLER_FILE_NAME)?;
    // Validates only the files, because local environment variables do not apply to the deployed app.
    let report = ValidationReport::new(&app, args.plan, Vec::new(), None);
    let (plan, source, validation_errors) = (args.plan, app.source.clone(), &report.errors);
    ensure!(
        validation_errors.is_empty(),
        "{source} is not valid for {plan}:\n{}",
        validation_errors.join("\n")
    );
    fs_err::write(&args.output, build_zip(&app.into_files(HANDLER_FILE_NAME, binary))?)?;
    let timeout = report.get_function_timeout().map_or("none".to_owned(), format_duration);
    writeln!(
        io::stdout(),
        "Wrote {output_path} for {plan}, from {source}, with a functionTimeout of {timeout}."
    )?;
    Ok(ExitCode::SUCCESS)
}
