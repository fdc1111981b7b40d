//! Argument parsing, with one module per command.

mod check;
mod demo;
mod diagnose;
mod drill;
mod handler;
mod init;
mod package;
mod report;
mod serve;
mod storage;
mod submit;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use serde::Serialize;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Serve(serve::Args),
    Diagnose(diagnose::Args),
    Report(report::Args),
    Submit(submit::Args),
    Drill(drill::Args),
    Check(check::Args),
    Init(init::Args),
    Package(package::Args),
}

fn print_json_or_text(value: &(impl Serialize + Display), is_json: bool) -> io::Result<()> {
    let text = if is_json { serde_json::to_string_pretty(value)? + "\n" } else { value.to_string() };
    io::stdout().write_all(text.as_bytes())
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Some(Command::Drill(args)) => drill::run(args),
        Some(Command::Check(args)) => check::run(args),
        Some(Command::Demo(args)) => demo::run(args),
        Some(Command::Diagnose(args)) => diagnose::run(args),
        Some(Command::Report(args)) => report::run(args),
        Some(Command::Init(args)) => init::run(args),
        Some(Command::Package(args)) => package::run(args),
        Some(Command::Serve(args)) => serve::run(args),
        Some(Command::Submit(args)) => submit::run(args),
        None => match std::env::var(handler::PORT_ENV_VAR) {
            Ok(port) => handler::run(&port),
            Err(_) => Cli::command().print_help().map(|()| ExitCode::from(2)).map_err(Into::into),
        },
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
