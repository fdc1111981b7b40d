//! `outlast demo`

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;

use crate::cli::demo::{Demo, run_walkthrough};
use crate::runtime::net::open_files;
use crate::server::listener;
use crate::storage::EmbeddedStore;

/// Run the app against two simulated regions, without an Azure account
#[derive(clap::Args)]
pub struct Args {
    /// The port to listen on; 0 selects a free port
    #[arg(long, default_value_t = 7071)]
    port: u16,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Declared before the runtime, so that the directory is removed after the store has closed.
    let data_directory = tempfile::Builder::new().prefix("outlast-demo-").tempdir()?;
    listener::build_runtime()?.block_on(async {
        let mut signals = listener::ShutdownSignals::register()?;
        let listener = listener::bind_listener((Ipv4Addr::LOCALHOST, args.port).into())
            .context("the demo needs a free port; choose another with --port")?;
        let demo = Demo::start(Arc::new(EmbeddedStore::open(data_directory.path())?));
        // The walkthrough's client runs in this process, so each connection uses two file descriptors.
        let max_connections = open_files::raise_limit() / 2;
        let base_url = format!("http://{}/api", listener.local_addr()?);
        let walkthrough = async {
            run_walkthrough(&base_url, &demo.simulator).await?;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = signals.receive_next() => Ok(ExitCode::SUCCESS),
            () = listener::serve_http(listener, demo.router.clone(), max_connections, std::future::pending()) => Ok(ExitCode::FAILURE),
            error = walkthrough => error,
        }
    })
}
