//! The whole app in the test process, for use with `#[tokio::test(start_paused = true)]`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use outlast::config::Settings;
use outlast::runtime::{Clock, RuntimeContext, Time, Transport};
use outlast::server::{Access, App, AppDependencies};
use outlast::storage::{MAX_PAGE_SIZE, MemoryStore, Precondition, Queue, Store};
use outlast::upstream::simulator::{Profile, Region, Simulator, Stats};
use parking_lot::Mutex;
use serde_json::Value;
use tower::ServiceExt;

use super::fault_injection::FaultInjectingStore;
use super::jobs::{CLIENT_KEY, build_chat_request, get_result_text};
pub use super::jobs::{MODEL, get_cancel_url, get_status_url, is_terminal};
use super::sse::Event;

/// 2027-01-15T08:00:00Z
pub const TEST_EPOCH: Time = Time(1_800_000_000_000);

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub struct TestAppBuilder {
    /// Deployment labels and profiles, in priority order. The default API key is `key-LABEL`.
    pub regions: Vec<(&'static str, Profile)>,
    /// Overrides the settings generated from `regions`.
    pub settings: BTreeMap<String, String>,
    pub access: Access,
    pub seed: u64,
}

/// One healthy region, `east`, and the repository's host.json.
impl Default for TestAppBuilder {
    fn default() -> TestAppBuilder {
        let regions = vec![("east", Profile::default())];
        TestAppBuilder { regions, settings: BTreeMap::new(), access: Access::Loopback, seed: 1 }
    }
}

impl TestAppBuilder {
    pub fn with_regions(self, profiles: impl IntoIterator<Item = (&'static str, Profile)>) -> TestAppBuilder {
        TestAppBuilder { regions: profiles.into_iter().collect(), ..self }
    }

    /// Configures one region, `east`, with `profile`.
    pub fn with_profile(self, profile: Profile) -> TestAppBuilder {
        self.with_regions([("east", profile)])
    }

    /// Configures two healthy regions, `east` and `west`.
    pub fn with_two_regions(self) -> TestAppBuilder {
        self.with_regions([("east", Profile::default()), ("west", Profile::default())])
    }

    /// Sets `OUTLAST__DEPLOYMENTS__EAST__{field}`.
    pub fn with_east_setting(self, field: &str, value: impl ToString) -> TestAppBuilder {
        self.with_setting(&format!("OUTLAST__DEPLOYMENTS__EAST__{field}"), value)
    }

    pub fn with_function_timeout(self, timeout: &str) -> TestAppBuilder {
        self.with_setting("AzureFunctionsJobHost__functionTimeout", timeout)
    }

    /// Configures the client `app` with [`CLIENT_KEY`].
    pub fn with_client_key(self) -> TestAppBuilder {
        self.with_setting("OUTLAST__CLIENTS__APP__KEY", CLIENT_KEY)
    }

    pub fn with_setting(mut self, name: &str, value: impl ToString) -> TestAppBuilder {
        self.settings.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn with_access(self, access: Access) -> TestAppBuilder {
        TestAppBuilder { access, ..self }
    }

    /// Sends webhooks to [`TestCluster::webhook_receiver`].
    pub fn with_webhook(self) -> TestAppBuilder {
        self.with_setting("OUTLAST__WEBHOOK__URL", "https://hook.simulated/in")
            .with_setting("OUTLAST__WEBHOOK__SECRET", "whsec_c2VjcmV0IGZvciB0ZXN0cyBhbG9uZQ==")
    }

    pub fn build_cluster(self) -> TestCluster {
        let TestAppBuilder { regions, mut settings, access, seed } = self;
        let regions = (1_u32..).zip(regions).map(|(priority, (name, mut profile))| {
            profile.api_key.get_or_insert(format!("key-{name}"));
            let region = Region::new(name, profile, seed);
            region.enable_call_log();
            for (name, value) in region.build_settings(region.get_endpoint(), MODEL, priority) {
                settings.entry(name).or_insert(value);
            }
            region
        });
        let (simulator, clock) = (Simulator::new(regions), Clock::from_epoch(TEST_EPOCH));
        TestCluster {
            settings: Settings::from_vars(settings, None),
            access,
            clock,
            memory_store: MemoryStore::new(clock),
            model_transport: Arc::new(simulator.clone()),
            simulator,
            webhook_receiver: Arc::default(),
            request_template: Value::Null,
            poll_interval: Duration::from_millis(100),
            next_seed: Arc::new(AtomicU64::new(seed << 20)),
        }
    }

    /// Starts one instance that also consumes the queues and sweeps, as `serve` does.
    pub fn start(self) -> TestInstance {
        self.build_cluster().start_worker()
    }

    /// Starts one instance that consumes no messages.
    pub fn start_frontend(self) -> TestInstance {
        self.build_cluster().start_instance()
    }

    /// Starts a frontend and a worker that share only the store.
    pub fn start_frontend_and_worker(self) -> (TestInstance, TestInstance) {
        let cluster = self.build_cluster();
        (cluster.start_instance(), cluster.start_worker())
    }
}

/// State shared by instances. Modify a clone to start an instance with a different configuration.
#[derive(Clone)]
pub struct TestCluster {
    pub settings: Settings,
    pub access: Access,
    /// The reference clock, without skew.
    pub clock: Clock,
    /// The underlying store, without fault injection.
    pub memory_store: MemoryStore,
    pub simulator: Simulator,
    /// Defaults to `simulator`.
    pub model_transport: Arc<dyn Transport>,
    pub webhook_receiver: Arc<WebhookReceiver>,
    /// The request body into which the `*_prompt` methods insert `messages`.
    pub request_template: Value,
    /// The delay between the long polls of [`TestInstance::wait_for_completion`].
    pub poll_interval: Duration,
    pub next_seed: Arc<AtomicU64>,
}

impl TestCluster {
    /// The instance consumes no messages until [`TestInstance::with_triggers`] is called.
    pub fn start_instance(&self) -> TestInstance {
        self.start_skewed_instance(0)
    }

    pub fn start_skewed_instance(&self, clock_skew_ms: i64) -> TestInstance {
        let clock = Clock::from_epoch(Time(self.clock.now().0.saturating_add_signed(clock_skew_ms)));
        self.start_instance_with(clock, FaultInjectingStore::new(self.memory_store.clone()))
    }

    pub fn start_worker(&self) -> TestInstance {
        self.start_instance().with_triggers()
    }

    pub fn start_instance_with(&self, clock: Clock, store: FaultInjectingStore) -> TestInstance {
        let app = App::start(AppDependencies {
            settings: self.settings.clone(),
            access: self.access,
            context: RuntimeContext::for_simulation(clock, self.next_seed.fetch_add(1, Ordering::Relaxed)),
            store: Arc::new(store.clone()),
            model_transport: self.model_transport.clone(),
            webhook_transport: self.webhook_receiver.clone(),
        });
        TestInstance { cluster: self.clone(), app, store }
    }

    /// The region's call log is enabled.
    pub fn get_region(&self, name: &str) -> &Region {
        self.simulator.find_region(name).unwrap_or_else(|| panic!("unknown region {name}"))
    }

    /// Returns the statistics of the region `east`.
    pub fn get_stats(&self) -> Stats {
        self.get_region("east").get_stats()
    }

    pub async fn put_blob(&self, key: &str, body: impl Into<Bytes>, metadata: &str) {
        self.memory_store.put(key, body.into(), metadata, Precondition::Unconditional).await.unwrap();
    }

    pub async fn send_message(&self, queue: Queue, text: &str) {
        self.memory_store.send_message(queue, text, Duration::ZERO).await.unwrap();
    }

    /// Returns only the first page of keys.
    pub async fn list_keys(&self, prefix: &str) -> Vec<String> {
        let page = self.memory_store.list(prefix, None, MAX_PAGE_SIZE).await.unwrap();
        page.entries.into_iter().map(|entry| entry.key).collect()
    }
}

#[derive(Clone)]
pub struct TestInstance {
    pub cluster: TestCluster,
    pub app: App,
    pub store: FaultInjectingStore,
}

impl TestInstance {
    pub fn with_triggers(self) -> TestInstance {
        outlast::server::start_triggers(&self.app);
        self
    }

    pub fn get_region(&self, name: &str) -> &Region {
        self.cluster.get_region(name)
    }

    pub fn get_east_region(&self) -> &Region {
        self.get_region("east")
    }

    /// Returns the statistics of the region `east`.
    pub fn get_stats(&self) -> Stats {
        self.cluster.get_stats()
    }

    /// Returns the number of calls to the region `east`.
    pub fn get_call_count(&self) -> u64 {
        self.get_stats().call_count
    }

    /// Asserts that the result of `job` is the response of the region `east` to `prompt`.
    #[track_caller]
    pub fn assert_result(&self, job: &Value, prompt: &str) {
        assert_eq!(get_result_text(job), self.get_east_region().generate_text(prompt));
    }

    pub fn kill(&self) {
        self.app.context.stop();
    }

    /// Returns when the response headers are available, without reading the body.
    pub async fn start_request(&self, request: Request<Body>) -> Response {
        self.app.router.clone().oneshot(request).await.unwrap()
    }

    pub async fn send_request(
        &self,
        method: &str,
        url: &str,
        headers: Headers<'_>,
        body: impl Into<Body>,
    ) -> TestResponse {
        TestResponse::read(self.start_request(build_request(method, url, headers, body)).await).await
    }

    pub async fn get(&self, url: &str) -> TestResponse {
        self.send_request("GET", url, &[], ()).await
    }

    pub async fn post_body(&self, body: impl Into<Body>, headers: Headers<'_>) -> TestResponse {
        self.send_request("POST", "/api/chat", headers, body).await
    }

    pub async fn post_chat(&self, body: &Value, headers: Headers<'_>) -> TestResponse {
        self.post_body(body.to_string(), headers).await
    }

    /// Asserts status 202 and returns the job.
    pub async fn submit_job(&self, body: &Value) -> Value {
        self.submit_job_with(body, &[]).await
    }

    pub async fn submit_job_with(&self, body: &Value, headers: Headers<'_>) -> Value {
        self.post_chat(body, headers).await.expect_status(202)
    }

    pub async fn post_prompt(&self, prompt: impl ToString, headers: Headers<'_>) -> TestResponse {
        let mut body = self.cluster.request_template.clone();
        body["messages"] = build_chat_request(&prompt.to_string())["messages"].take();
        self.post_chat(&body, headers).await
    }

    pub async fn submit_prompt(&self, prompt: impl ToString) -> Value {
        self.submit_prompt_with(prompt, &[]).await
    }

    pub async fn submit_prompt_with(&self, prompt: impl ToString, headers: Headers<'_>) -> Value {
        self.post_prompt(prompt, headers).await.expect_status(202)
    }

    pub async fn poll_job(&self, job: &Value) -> Value {
        self.get(get_status_url(job)).await.expect_status(200)
    }

    /// Long-polls until `job` is in a terminal state. Panics after 72 hours of virtual time.
    pub async fn wait_for_completion(&self, job: &Value) -> Value {
        let (url, started_at) = (format!("{}&wait=200", get_status_url(job)), tokio::time::Instant::now());
        loop {
            let job = self.get(&url).await.expect_status(200);
            if is_terminal(&job) {
                return job;
            }
            assert!(started_at.elapsed() < Duration::from_hours(72), "not terminal after 72 h: {job}");
            tokio::time::sleep(self.cluster.poll_interval).await;
        }
    }

    pub async fn run_job(&self, body: &Value) -> Value {
        self.wait_for_completion(&self.submit_job(body).await).await
    }

    pub async fn run_job_with(&self, body: &Value, headers: Headers<'_>) -> Value {
        self.wait_for_completion(&self.submit_job_with(body, headers).await).await
    }

    pub async fn run_prompt(&self, prompt: impl ToString) -> Value {
        self.run_prompt_with(prompt, &[]).await
    }

    pub async fn run_prompt_with(&self, prompt: impl ToString, headers: Headers<'_>) -> Value {
        self.wait_for_completion(&self.submit_prompt_with(prompt, headers).await).await
    }

    pub async fn cancel_job(&self, job: &Value) -> TestResponse {
        self.send_request("POST", &get_cancel_url(job), &[], ()).await
    }

    pub async fn delete_job(&self, job: &Value) -> TestResponse {
        self.send_request("DELETE", get_status_url(job), &[], ()).await
    }
}

pub fn build_request(method: &str, url: &str, headers: Headers<'_>, body: impl Into<Body>) -> Request<Body> {
    let builder = Request::builder().method(method).uri(url);
    let builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(*name, *value));
    builder.body(body.into()).unwrap()
}

#[derive(Debug)]
pub struct TestResponse<B = Bytes> {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: B,
}

/// A response whose body has not been read.
pub type StreamingResponse = TestResponse<Body>;

impl<B> TestResponse<B> {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn assert_status_and_header(&self, status: u16, name: &str, value: &str) {
        assert_eq!((self.status, self.get_header(name)), (status, Some(value)));
    }
}

impl StreamingResponse {
    pub fn new(response: Response) -> StreamingResponse {
        let (response_parts, body) = response.into_parts();
        TestResponse { status: response_parts.status.as_u16(), headers: response_parts.headers, body }
    }

    pub async fn read_json(self) -> Value {
        serde_json::from_slice(&self.body.collect().await.unwrap().to_bytes()).unwrap()
    }

    pub async fn read_event(&mut self) -> Option<Event> {
        Some(Event::from_frame(self.body.frame().await?.unwrap()))
    }

    pub async fn read_events(mut self) -> Vec<Event> {
        self.assert_status_and_header(200, "content-type", "text/event-stream");
        let mut events = Vec::new();
        while let Some(event) = self.read_event().await {
            events.push(event);
        }
        events
    }
}

impl TestResponse {
    pub async fn read(response: Response) -> TestResponse {
        let TestResponse { status, headers, body } = StreamingResponse::new(response);
        TestResponse { status, headers, body: body.collect().await.unwrap().to_bytes() }
    }

    /// Returns `Value::Null` if the body is not JSON.
    pub fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    #[track_caller]
    pub fn expect_status(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{:?}", self.body);
        self.parse_json()
    }

    /// Returns the error message.
    #[track_caller]
    pub fn expect_error(&self, status: u16, code: &str) -> String {
        let error = &self.expect_status(status)["error"];
        assert_eq!((error["code"].as_str(), self.get_header("x-ms-error-code")), (Some(code), Some(code)));
        error["message"].as_str().unwrap().to_owned()
    }
}

#[derive(Default)]
pub struct WebhookReceiver {
    /// If set, deliveries are rejected with this HTTP status.
    pub rejection_status: Mutex<Option<u16>>,
    /// The accepted events.
    pub events: Mutex<Vec<Value>>,
}

#[async_trait]
impl Transport for WebhookReceiver {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        let rejection_status = *self.rejection_status.lock();
        if rejection_status.is_none() {
            let body = request.body().and_then(reqwest::Body::as_bytes).unwrap();
            self.events.lock().push(serde_json::from_slice(body).unwrap());
        }
        Ok(http::Response::builder().status(rejection_status.unwrap_or(204)).body("").unwrap().into())
    }
}
