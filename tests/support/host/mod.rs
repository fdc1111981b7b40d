//! An emulator of the Azure Functions host and its platform, including their undocumented behavior.
//!
//! A [`Host`] is one function app: its settings, keys and public address. Each [`Instance`] runs its own
//! handler process and, as on Flex Consumption, runs either the HTTP functions or queue and timer functions.

mod config;
mod frontend;
mod handler;
mod host_log;
mod instance;
mod invocation;
mod listener;
mod queue;
mod relay;
mod route;
mod scaler;
pub mod storage_proxy;
mod transport;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use self::config::HostConfig;
#[allow(unused_imports, reason = "each test binary uses a subset")]
pub use self::host_log::{HostLog, InvocationCounters, LogLevel, OutputStream, Violation};
pub use self::instance::{Instance, Role};
pub use self::queue::{QueueAccount, RawQueue};

/// The newest HTTP pass-through mode that the host supports. host.json must also enable it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HttpMode {
    Proxied,
    Forwarded,
}

#[derive(Clone, Debug)]
pub struct HostOptions {
    /// Contains host.json and the function directories.
    pub app_directory: PathBuf,
    /// The app settings, which are passed to the handler as environment variables.
    pub settings: BTreeMap<String, String>,
    pub mode: HttpMode,
    /// Overrides `AzureWebJobsStorage` for the host, but not for the handler.
    pub host_connection_string: Option<String>,
    /// The platform closes a client connection that is idle for this long.
    pub idle_timeout: Duration,
    /// How long a received message stays invisible, in whole seconds. Not configurable on the real host.
    pub visibility_timeout: Duration,
    /// The CORS origins, on a plan where the host handles preflights. If `None`, the handler gets preflights.
    pub allowed_origins: Option<Vec<String>>,
    /// Copies handler output to stderr, which the test runner shows on failure.
    pub should_echo_output: bool,
}

impl HostOptions {
    pub fn new(app_directory: impl Into<PathBuf>) -> HostOptions {
        HostOptions {
            app_directory: app_directory.into(),
            settings: BTreeMap::new(),
            mode: HttpMode::Proxied,
            host_connection_string: None,
            idle_timeout: Duration::from_secs(230),
            visibility_timeout: Duration::from_mins(10),
            allowed_origins: None,
            should_echo_output: true,
        }
    }

    pub fn with_setting(mut self, name: &str, value: impl ToString) -> HostOptions {
        self.settings.insert(name.to_owned(), value.to_string());
        self
    }

    /// Overrides a dotted path in host.json, such as `extensions.queues.batchSize`.
    pub fn with_host_json(self, path: &str, value: impl ToString) -> HostOptions {
        self.with_setting(&config::build_override_name(path), value)
    }

    pub fn with_executable(self, path: &Path) -> HostOptions {
        self.with_host_json(config::EXECUTABLE_PATH_KEY, path.display())
    }
}

/// Stops accepting connections when dropped. Each instance runs until its own handle is dropped.
pub struct Host {
    state: Arc<HostState>,
    _frontend_task: JoinSet<()>,
}

/// State shared by all instances.
struct HostState {
    options: HostOptions,
    config: HostConfig,
    address: SocketAddr,
    host_key: String,
    log: HostLog,
    http_instances: Mutex<frontend::InstancePool>,
}

impl HostState {
    fn get_function_key(&self, function: &str) -> String {
        format!("{function}-{}", self.host_key.chars().rev().collect::<String>())
    }
}

impl Host {
    /// Binds the public address, which returns 503 until an HTTP instance starts.
    pub fn start(mut options: HostOptions) -> Result<Host> {
        let listener = transport::bind_loopback()?;
        let address = listener.local_addr()?;
        options.app_directory = std::path::absolute(&options.app_directory)?;
        options.settings.entry("WEBSITE_HOSTNAME".to_owned()).or_insert(address.to_string());
        let config = HostConfig::load(&options)?;
        let state = Arc::new(HostState {
            log: HostLog::new(options.should_echo_output, config.should_sample_traces),
            config,
            options,
            address,
            host_key: transport::generate_guid(),
            http_instances: Mutex::default(),
        });
        let server_state = state.clone();
        let frontend_task = transport::serve_connections(listener, move |request| {
            frontend::dispatch_request(server_state.clone(), request)
        });
        Ok(Host { state, _frontend_task: JoinSet::from_iter([frontend_task]) })
    }

    /// Returns when the instance's handler responds to the readiness probe.
    pub async fn start_instance(&self, role: Role) -> Result<Instance> {
        Instance::start(self.state.clone(), role).await
    }

    /// Returns the origin, without the route prefix. The URL is stable across instance restarts.
    pub fn get_url(&self) -> String {
        format!("http://{}", self.state.address)
    }

    /// The host key authorizes every function.
    pub fn get_host_key(&self) -> &str {
        &self.state.host_key
    }

    /// Returns a key that authorizes only `function`.
    pub fn get_function_key(&self, function: &str) -> String {
        self.state.get_function_key(function)
    }

    pub fn get_log(&self) -> &HostLog {
        &self.state.log
    }
}
