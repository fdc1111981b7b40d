//! `outlast submit`

use std::path::PathBuf;
use std::process::ExitCode;

use clap::value_parser;

use crate::cli::submit::{self, SubmitEndpoint, SubmitOptions};
use crate::protocol::ApiKind;
use crate::server::listener;

const SIGINT_EXIT_CODE: i32 = 130;

/// Run a file of chat requests as bulk jobs, and write their results in order
///
/// After an interruption, run the same command to resume: no line is billed twice.
#[derive(clap::Args)]
pub struct Args {
    /// A JSON Lines file in which each line is a chat request or an OpenAI batch request
    file: PathBuf,
    /// The URL of the app, such as https://NAME.azurewebsites.net or http://localhost:7071
    #[arg(long)]
    url: String,
    /// The output file for the results
    #[arg(long, short)]
    output: PathBuf,
    /// The function key of `chat`, or a client key of `serve`
    #[arg(long, env = "OUTLAST_KEY", hide_env_values = true)]
    key: Option<String>,
    /// The API of the lines that have no `url`: chat_completions, embeddings or responses
    #[arg(long, default_value_t)]
    api: ApiKind,
    /// The output token limit for requests that set none
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_tokens: Option<u32>,
    /// Resubmit the lines that failed in a previous run
    #[arg(long)]
    retry_failed: bool,
    /// The maximum number of unfinished jobs
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=100_000))]
    outstanding: u32,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let options = SubmitOptions {
        endpoint: SubmitEndpoint::new(&args.url, args.key.as_deref())?,
        input: args.file,
        output: args.output,
        api: args.api,
        max_tokens: args.max_tokens,
        retry_failed: args.retry_failed,
        max_outstanding: args.outstanding,
    };
    let runtime = listener::build_runtime()?;
    // A run can resume after being killed at any point, so Ctrl-C needs no cleanup.
    runtime.spawn(async {
        if tokio::signal::ctrl_c().await.is_ok() {
            eprintln!(
                "\nInterrupted. Submitted jobs keep running; run the same command to collect their results and resume."
            );
            std::process::exit(SIGINT_EXIT_CODE);
        }
    });
    let summary = runtime.block_on(submit::run(&options))?;
    eprintln!("{summary}");
    Ok(if summary.failed_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
