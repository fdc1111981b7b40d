//! `outlast serve`

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::ensure;
use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tracing::Level;

use super::storage;
use crate::config::{Mode, Settings};
use crate::observability::telemetry;
use crate::runtime::to_millis;
use crate::server::listener::{self, ShutdownSignals};
use crate::server::{Access, App, AppDependencies, start_triggers};
use crate::storage::{EmbeddedStore, Store};

/// Run the app without the Functions host
#[derive(clap::Args)]
pub struct Args {
    /// The port to listen on; 0 selects a free port
    #[arg(long, default_value_t = 7071)]
    port: u16,
    /// The address to listen on. A non-loopback address requires a client key, OUTLAST__CLIENTS__<NAME>__KEY.
    /// Configured keys also apply on loopback
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    bind: IpAddr,
    /// The data directory in which jobs are stored
    #[arg(long, default_value = storage::DEFAULT_DATA_DIRECTORY)]
    data: PathBuf,
    /// Store jobs in the AzureWebJobsStorage account instead of the data directory
    #[arg(long, conflicts_with = "data")]
    azure_storage: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut settings = Settings::load(Mode::Standalone);
    ensure!(
        settings.validation_errors.is_empty(),
        "invalid settings:\n- {}",
        settings.validation_errors.join("\n- ")
    );
    let access = if args.bind.is_loopback() { Access::Loopback } else { Access::Network };
    ensure!(
        access == Access::Loopback || !settings.clients.is_empty(),
        "--bind {} accepts remote connections and requires a client key: OUTLAST__CLIENTS__<NAME>__KEY",
        args.bind
    );
    ensure!(
        !args.bind.is_unspecified() || settings.webhook.is_none() || settings.public_url.is_some(),
        "--bind {} is a wildcard address, which webhook URLs cannot use; set OUTLAST__PUBLIC_URL",
        args.bind
    );
    listener::build_runtime()?.block_on(async {
        let signals = ShutdownSignals::register()?;
        let listener = listener::bind_listener((args.bind, args.port).into())?;
        // Webhook URLs must not be derived from client-controlled headers.
        settings.website_hostname = Some(listener.local_addr()?.to_string());
        let store: Arc<dyn Store> = if args.azure_storage {
            storage::open_azure_store(&settings)?.into()
        } else {
            Arc::new(EmbeddedStore::open(&args.data)?)
        };
        telemetry::init_logging(Level::INFO);
        telemetry::start_export(Mode::Standalone);
        let url = format!("http://{}/{}", listener.local_addr()?, settings.route_prefix);
        tracing::info!(url = %url.trim_end_matches('/'), "listening");
        let max_connections = listener::allocate_open_files(&mut settings.limits);
        let app = App::start(AppDependencies::for_production(settings, access, store));
        serve_until_stopped(app, listener, max_connections, signals).await;
        Ok(ExitCode::SUCCESS)
    })
}

/// The first signal starts a graceful shutdown. A second signal expires the shutdown timeout immediately.
async fn serve_until_stopped(
    app: App,
    listener: TcpListener,
    max_connections: usize,
    mut signals: ShutdownSignals,
) {
    let shutdown = start_triggers(&app);
    let server =
        listener::serve_http(listener, app.router.clone(), max_connections, shutdown.wait_until_requested());
    tokio::spawn(shutdown.track_future(server));
    signals.receive_next().await;

    let shutdown_timeout = app.settings.timeouts.shutdown;
    tracing::info!(timeout_ms = to_millis(shutdown_timeout), "shutting down");
    shutdown.drain(timeout(shutdown_timeout, signals.receive_next()).map(drop)).await;
}
