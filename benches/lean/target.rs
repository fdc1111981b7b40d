//! Runs Outlast on either store and measures the cost of operations.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use outlast::storage::{AzureStore, EmbeddedStore, Store};
use outlast::upstream::simulator::{Region, RegionServer};
use tempfile::TempDir;

use crate::child_process::{ChildProcess, create_temp_directory, find_free_ports};
use crate::client::{BenchClient, CLIENT_KEY, build_instant_profile};
use crate::meter::ProcessMeter;
use crate::support::app::{HostedApp, HostedAppBuilder, MODEL, REGION_KEY};
use crate::support::host::HostOptions;
use crate::support::serve::build_outlast_command;
use crate::table::{format_millis, format_number};

/// Azurite is single-threaded and delays new connections under load.
pub const AZURITE_CONCURRENCY: usize = 4;
const CLIENT_KEY_SETTING: &str = "OUTLAST__CLIENTS__BENCH__KEY";
pub const ADMIN_KEY: &str = "bench-admin-key-90c4e1b7a3d25f68";
const DATA_DIRECTORY: &str = "outlast-data";

/// Returns once the server is listening. `model_url` is the origin of the model service.
pub fn start_server(directory: &Path, model_url: &str) -> (ChildProcess, BenchClient) {
    let [port] = find_free_ports();
    let settings = [
        ("AZURE_OPENAI_ENDPOINT", model_url),
        ("AZURE_OPENAI_API_KEY", REGION_KEY),
        ("AZURE_OPENAI_DEPLOYMENT", MODEL),
        (CLIENT_KEY_SETTING, CLIENT_KEY),
        ("OUTLAST__ADMIN_KEY", ADMIN_KEY),
    ];
    let mut process = ChildProcess::start(build_outlast_command(directory, &settings).args([
        "serve",
        "--data",
        DATA_DIRECTORY,
        "--port",
        &port.to_string(),
    ]));
    process.wait_for_port(port);
    (process, BenchClient::new(format!("http://127.0.0.1:{port}/api"), Some(CLIENT_KEY)))
}

/// One HTTP instance and one worker instance on the host emulator, with Azurite.
pub fn create_hosted_builder() -> HostedAppBuilder {
    HostedAppBuilder::default()
        .with_regions([("east", build_instant_profile())])
        .with_setting(CLIENT_KEY_SETTING, CLIENT_KEY)
        .with_options(|options| HostOptions { should_echo_output: false, ..options })
}

pub struct Target {
    pub client: BenchClient,
    pub region: Region,
    /// Measures only Outlast's processes.
    pub meter: ProcessMeter,
    pub backend: Backend,
}

pub enum Backend {
    Embedded { _server: ChildProcess, _model_server: RegionServer, directory: TempDir },
    Hosted(Box<HostedApp>),
}

/// The cost of one operation.
pub struct Cost {
    pub duration: Duration,
    pub cpu_time: Duration,
    /// `None` for the embedded store.
    pub storage_calls: Option<f64>,
}

impl Cost {
    pub fn format_cells(&self) -> Vec<String> {
        [format_millis(self.duration), format_millis(self.cpu_time)]
            .into_iter()
            .chain(self.storage_calls.map(format_number))
            .collect()
    }
}

/// On panic, prints the handlers' non-INFO log lines.
impl Drop for Target {
    fn drop(&mut self) {
        if let Some(app) = self.get_hosted_app().filter(|_| std::thread::panicking()) {
            let log = app.host.get_log().get_text();
            log.lines().filter(|line| !line.contains("INFO")).for_each(|line| eprintln!("{line}"));
        }
    }
}

impl Target {
    pub fn start_embedded() -> Target {
        let (directory, region) = (create_temp_directory(), Region::new("east", build_instant_profile(), 1));
        let model_server = region.listen().unwrap();
        let (server, client) = start_server(directory.path(), &model_server.get_url());
        Target {
            client,
            region,
            meter: server.create_meter(),
            backend: Backend::Embedded { _server: server, _model_server: model_server, directory },
        }
    }

    /// `meter` lists the HTTP handler first, then the worker.
    pub async fn start_hosted(builder: HostedAppBuilder) -> Target {
        let app = builder.start().await;
        let pids = vec![
            app.http_instance.get_handler_pid().await.unwrap(),
            app.workers[0].get_handler_pid().await.unwrap(),
        ];
        Target {
            client: BenchClient::new(app.get_url("/api"), Some(app.get_host_key())),
            region: app.get_region("east").clone(),
            meter: ProcessMeter(pids),
            backend: Backend::Hosted(Box::new(app)),
        }
    }

    pub fn get_hosted_app(&self) -> Option<&HostedApp> {
        match &self.backend {
            Backend::Embedded { .. } => None,
            Backend::Hosted(app) => Some(app),
        }
    }

    /// Opens the target's storage from the benchmark process.
    pub fn open_store(&self) -> Arc<dyn Store> {
        match &self.backend {
            Backend::Embedded { directory, .. } => {
                Arc::new(EmbeddedStore::open_shared(&directory.path().join(DATA_DIRECTORY)).unwrap())
            }
            Backend::Hosted(app) => Arc::new(AzureStore::new(&app.azurite.get_storage_settings()).unwrap()),
        }
    }

    /// A command for the `outlast` binary, configured with the target's storage.
    pub fn build_command(&self) -> Command {
        match &self.backend {
            Backend::Embedded { directory, .. } => build_outlast_command(directory.path(), &[]),
            Backend::Hosted(app) => build_outlast_command(
                env!("CARGO_TARGET_TMPDIR").as_ref(),
                &[("AzureWebJobsStorage", app.storage_proxy.get_connection_string())],
            ),
        }
    }

    /// `workload` runs `operation_count` operations and returns the duration of one operation.
    pub async fn measure_cost(
        &self,
        operation_count: usize,
        workload: impl Future<Output = Duration>,
    ) -> Cost {
        self.get_hosted_app().inspect(|app| app.storage_proxy.clear_calls());
        let cpu_before = self.meter.get_cpu_time();
        let duration = workload.await;
        Cost {
            duration,
            cpu_time: self.meter.get_cpu_time().saturating_sub(cpu_before) / operation_count as u32,
            storage_calls: self
                .get_hosted_app()
                .map(|app| app.storage_proxy.list_calls().len() as f64 / operation_count as f64),
        }
    }
}
