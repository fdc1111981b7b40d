//! The `outlast` command, and the code that only its subcommands use.

mod commands;
mod demo;
pub mod deploy;
pub mod diagnose;
pub mod drill;
mod submit;

pub use self::commands::main;
