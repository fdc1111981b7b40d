//! `outlast` without a subcommand: the custom handler that the Functions host starts.

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use tracing::Level;

use crate::config::{Mode, Settings};
use crate::observability::telemetry;
use crate::server::{Access, App, AppDependencies, host, listener};
use crate::storage::AzureStore;

pub const PORT_ENV_VAR: &str = "FUNCTIONS_CUSTOMHANDLER_PORT";

pub fn run(port: &str) -> anyhow::Result<ExitCode> {
    let port: u16 = port.trim().parse().with_context(|| format!("{PORT_ENV_VAR} is not a port number"))?;
    listener::build_runtime()?.block_on(async {
        let listener = listener::bind_listener((Ipv4Addr::LOCALHOST, port).into())?;
        telemetry::init_logging(Level::INFO);
        telemetry::start_export(Mode::Hosted);
        let mut settings = Settings::load(Mode::Hosted);
        let max_connections = listener::allocate_open_files(&mut settings.limits);
        listener::serve_http(listener, build_router(settings), max_connections, std::future::pending()).await;
        // The host does not restart a handler that exits with 0.
        Ok(ExitCode::FAILURE)
    })
}

fn build_router(mut settings: Settings) -> Router {
    let store = settings.storage.as_ref().map(AzureStore::new).transpose().unwrap_or_else(|error| {
        settings.validation_errors.push(format!("{error:#}"));
        None
    });
    for problem in &settings.validation_errors {
        tracing::error!(problem, "bad setting");
    }
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        deployments = settings.deployments.len(),
        "handler started"
    );
    let Some(store) = store else { return host::build_error_router(settings.validation_errors) };
    host::build_router(App::start(AppDependencies::for_production(settings, Access::Host, Arc::new(store))))
}
