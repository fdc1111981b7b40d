//! `outlast init`

use std::env::consts::EXE_SUFFIX;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::cli::deploy::{Binary, FunctionApp, HANDLER_FILE_NAME, Plan, write_app_directory};

/// Create a function app directory, to run with `func start` or to publish with `func`
#[derive(clap::Args)]
pub struct Args {
    /// The output directory; existing files are never overwritten
    dir: PathBuf,
    /// A static Linux x86-64 build of outlast, for Azure [default: the current executable]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Configure host.json for this plan [default: values that are valid on every plan]
    #[arg(long, ignore_case = true)]
    plan: Option<Plan>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let binary = Binary::read(args.binary.as_deref())?;
    let compatibility_error = match binary.check_azure_compatibility() {
        Err(error) if args.binary.is_some() => return Err(error),
        result => result.err(),
    };
    let executable_name = if compatibility_error.is_none() {
        HANDLER_FILE_NAME.to_owned()
    } else {
        format!("outlast{EXE_SUFFIX}")
    };
    let app = FunctionApp::load_built_in().configure_host_json(args.plan, &executable_name)?;
    let files = app.into_files(&executable_name, binary);
    write_app_directory(&args.dir, files, compatibility_error.is_none())?;

    let mut stdout = io::stdout();
    writeln!(stdout, "Wrote a function app to {}.", args.dir.display())?;
    match compatibility_error {
        None => {
            writeln!(stdout, "To deploy, run in that directory: func azure functionapp publish APP_NAME")?
        }
        Some(error) => writeln!(
            stdout,
            "To run the app, set AZURE_OPENAI_ENDPOINT in the environment or in its local.settings.json, which its \
             .gitignore excludes. Then start Azurite, and run in that directory: \
             func start\n\nThis directory is for local use only, and its .funcignore excludes all files: {error}"
        )?,
    }
    Ok(ExitCode::SUCCESS)
}
