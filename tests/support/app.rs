//! End-to-end fixture: Azurite, simulated regions, and the built binary under the host emulator.

use std::path::Path;
use std::time::Duration;

use outlast::upstream::simulator::{Profile, Region, RegionServer, Stats};
use reqwest::{Client, RequestBuilder};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::azurite::Azurite;
use super::host::storage_proxy::StorageProxy;
use super::host::{Host, HostOptions, Instance, QueueAccount, RawQueue, Role};
pub use super::jobs::MODEL;
use super::jobs::{build_chat_request, submit_job, wait_for_completion};

/// The API key of each region whose profile sets no `api_key`.
pub const REGION_KEY: &str = "region-key-7f3a9c";
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct HostedAppBuilder {
    /// The settings in `options` override the settings that the fixture generates.
    pub options: HostOptions,
    /// Deployment labels and profiles, in priority order. A profile's quota is not copied to the settings.
    pub regions: Vec<(&'static str, Profile)>,
    /// The number of instances that run `worker`, `bulk` and `sweep`.
    pub worker_count: usize,
}

/// One zero-latency region, `east`, and one worker. The app directory is `OUTLAST_TEST_APP_DIR` (an
/// unpacked zip) if set, and otherwise this repository with the binary that Cargo built.
impl Default for HostedAppBuilder {
    fn default() -> HostedAppBuilder {
        let options = match std::env::var_os("OUTLAST_TEST_APP_DIR") {
            Some(directory) => HostOptions::new(directory),
            None => HostOptions::new(env!("CARGO_MANIFEST_DIR"))
                .with_executable(Path::new(env!("CARGO_BIN_EXE_outlast"))),
        };
        HostedAppBuilder { options, regions: vec![("east", Profile::instant())], worker_count: 1 }
    }
}

impl HostedAppBuilder {
    pub fn with_regions(
        self,
        profiles: impl IntoIterator<Item = (&'static str, Profile)>,
    ) -> HostedAppBuilder {
        HostedAppBuilder { regions: profiles.into_iter().collect(), ..self }
    }

    pub fn with_workers(self, count: usize) -> HostedAppBuilder {
        HostedAppBuilder { worker_count: count, ..self }
    }

    pub fn with_setting(self, name: &str, value: impl ToString) -> HostedAppBuilder {
        self.with_options(|options| options.with_setting(name, value))
    }

    pub fn with_host_json(self, path: &str, value: impl ToString) -> HostedAppBuilder {
        self.with_options(|options| options.with_host_json(path, value))
    }

    pub fn with_options(self, configure: impl FnOnce(HostOptions) -> HostOptions) -> HostedAppBuilder {
        HostedAppBuilder { options: configure(self.options), ..self }
    }

    pub async fn start(self) -> HostedApp {
        let HostedAppBuilder { mut options, regions, worker_count } = self;
        let azurite = tokio::task::spawn_blocking(Azurite::start).await.unwrap();
        let storage_proxy = StorageProxy::start(&azurite.get_connection_string()).unwrap();
        options.host_connection_string = Some(azurite.get_connection_string());
        let connection_string = storage_proxy.get_connection_string().into();
        options.settings.entry("AzureWebJobsStorage".into()).or_insert(connection_string);

        let mut region_servers = Vec::new();
        for (priority, (name, mut profile)) in (1_u32..).zip(regions) {
            profile.api_key.get_or_insert(REGION_KEY.into());
            let region = Region::new(name, profile, 1);
            region.enable_call_log();
            let region_server = region.listen().unwrap();
            for (name, value) in region.build_settings(region_server.get_url(), MODEL, priority) {
                options.settings.entry(name).or_insert(value);
            }
            region_servers.push((region, region_server));
        }

        let host = Host::start(options).unwrap();
        let http_instance = host.start_instance(Role::Http).await.unwrap();
        let client = create_client();
        let mut app = HostedApp {
            workers: Vec::new(),
            http_instance,
            host,
            storage_proxy,
            azurite,
            client,
            regions: region_servers,
        };
        for _ in 0..worker_count {
            app.add_worker().await;
        }
        app
    }
}

pub struct HostedApp {
    pub workers: Vec<Instance>,
    pub http_instance: Instance,
    pub host: Host,
    /// Proxies the storage calls of the handlers, but not those of the host.
    pub storage_proxy: StorageProxy,
    pub azurite: Azurite,
    pub client: Client,
    regions: Vec<(Region, RegionServer)>,
}

impl HostedApp {
    pub async fn start() -> HostedApp {
        HostedAppBuilder::default().start().await
    }

    pub async fn add_worker(&mut self) {
        let role = Role::from_functions(&["worker", "bulk", "sweep"]);
        self.workers.push(self.host.start_instance(role).await.unwrap());
    }

    /// `path` includes the route prefix: `/api/chat`.
    pub fn get_url(&self, path: &str) -> String {
        self.host.get_url() + path
    }

    pub fn get_host_key(&self) -> &str {
        self.host.get_host_key()
    }

    /// Builds a GET request with the host key.
    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(self.get_url(path)).header("x-functions-key", self.get_host_key())
    }

    /// Builds a POST request with the host key.
    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(self.get_url(path)).header("x-functions-key", self.get_host_key())
    }

    pub async fn submit_prompt(&self, prompt: &str) -> Value {
        submit_job(self.post("/api/chat").json(&build_chat_request(prompt))).await
    }

    pub async fn run_prompt(&self, prompt: &str) -> Value {
        wait_for_completion(&self.client, &self.submit_prompt(prompt).await).await
    }

    pub fn get_east_region(&self) -> &Region {
        self.get_region("east")
    }

    /// Returns the statistics of the region `east`.
    pub fn get_stats(&self) -> Stats {
        self.get_east_region().get_stats()
    }

    /// The region's call log is enabled.
    pub fn get_region(&self, name: &str) -> &Region {
        let mut regions = self.regions.iter().map(|(region, _)| region);
        regions.find(|region| region.get_name() == name).unwrap_or_else(|| panic!("unknown region {name}"))
    }

    pub fn get_queue(&self, name: &str) -> RawQueue {
        QueueAccount::new(&self.azurite.get_connection_string()).unwrap().get_queue(name).unwrap()
    }

    #[track_caller]
    pub fn assert_no_violations(&self) {
        assert_eq!(self.host.get_log().list_violations(), []);
    }
}

/// A loopback client: it uses no proxy, follows no redirects and skips loading root certificates.
pub fn create_client() -> Client {
    let builder = Client::builder().no_proxy().tls_certs_only([]);
    builder.redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

/// Polls `predicate` until it returns true. Panics after [`WAIT_TIMEOUT`].
pub async fn wait_until(description: &str, mut predicate: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !predicate().await {
        assert!(Instant::now() < deadline, "timed out after {WAIT_TIMEOUT:?} waiting until {description}");
        sleep(Duration::from_millis(25)).await;
    }
}

/// Serves `router` on a free loopback port and returns its URL.
pub async fn start_mock_server(router: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}
