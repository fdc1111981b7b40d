//! Submits the job of one input line and polls it to a terminal state.
//!
//! Up to `MAX_LONG_POLLS` requests wait on the server, so a fast job needs no poll. The app's waiting slots
//! are limited and shared with interactive clients, so other jobs are polled, less often as they age.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;
use reqwest::{Client, RequestBuilder};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, sleep};

use super::SubmitEndpoint;
use super::entry::{EntryError, EntryResponse, ResultEntry};
use super::progress::MessagePrinter;
use crate::job::{Code, Status};
use crate::protocol::ApiKind;
use crate::runtime::{Backoff, net};

const MAX_LONG_POLLS: usize = 32;
const LONG_POLL_SECONDS: u32 = 20;
const MAX_CONNECTIONS: usize = 2 * MAX_LONG_POLLS;
/// Bounds the total size of the request bodies that are not yet submitted.
const MAX_UNSENT_BYTES: usize = 16 << 20;
/// The time to poll every outstanding job once. Repeated polls are spread evenly over this duration.
const POLL_CYCLE_DURATION: Duration = Duration::from_secs(4);
const MAX_POLL_DELAY: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(240);
/// How long the app may be unavailable before the run fails.
const RETRY_TIMEOUT: Duration = Duration::from_mins(15);
/// Applies until the first valid response, when a wrong URL is the more likely cause.
const INITIAL_RETRY_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct ApiClient {
    endpoint: SubmitEndpoint,
    client: Client,
    printer: MessagePrinter,
    connection_slots: Semaphore,
    long_poll_slots: Semaphore,
    memory_budget: Arc<Semaphore>,
    poll_interval: tokio::sync::Mutex<Interval>,
    connectivity: Mutex<Connectivity>,
}

#[derive(Default)]
struct Connectivity {
    has_connected: bool,
    last_warning_at: Option<Instant>,
}

#[derive(Deserialize)]
struct JobResponse {
    id: String,
    status: Status,
    status_url: String,
    result: Option<Box<RawValue>>,
    error: Option<EntryError>,
    waiting: Option<IgnoredAny>,
    warnings: Vec<String>,
    degraded: Option<Value>,
    attempts: Vec<Attempt>,
}

#[derive(Deserialize)]
struct Attempt {
    outcome: String,
    request_id: Option<String>,
}

#[derive(Deserialize)]
struct ErrorResponse {
    error: EntryError,
}

struct HttpResponse {
    status: StatusCode,
    retry_after: Duration,
    body: Bytes,
}

impl ApiClient {
    pub fn new(
        endpoint: SubmitEndpoint,
        max_outstanding: u32,
        printer: MessagePrinter,
    ) -> reqwest::Result<ApiClient> {
        let tick_period = POLL_CYCLE_DURATION / max_outstanding.max(MAX_CONNECTIONS as u32);
        let mut poll_interval = interval(tick_period);
        poll_interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(ApiClient {
            endpoint,
            client: net::build_client(CONNECT_TIMEOUT)?,
            printer,
            connection_slots: Semaphore::new(MAX_CONNECTIONS),
            long_poll_slots: Semaphore::new(MAX_LONG_POLLS),
            memory_budget: Arc::new(Semaphore::new(MAX_UNSENT_BYTES)),
            poll_interval: poll_interval.into(),
            connectivity: Mutex::default(),
        })
    }

    pub async fn reserve_memory(&self, byte_count: usize) -> Option<OwnedSemaphorePermit> {
        self.memory_budget.clone().acquire_many_owned(byte_count.min(MAX_UNSENT_BYTES) as u32).await.ok()
    }

    /// Returns `entry` with the job's result. Returns `Err` only for a failure that would affect every line.
    pub async fn run_job(
        &self,
        mut entry: ResultEntry,
        idempotency_key: &str,
        api: ApiKind,
        body: Bytes,
        memory_permit: Option<OwnedSemaphorePermit>,
    ) -> anyhow::Result<ResultEntry> {
        let start_time = Instant::now();
        let mut response = self.submit_job(idempotency_key, api, body).await?;
        drop(memory_permit);
        loop {
            let job = match self.parse_job(&response, entry.job_id.is_some())? {
                Ok(job) if job.status.is_terminal() => return Ok(job.into_entry(entry)),
                Ok(job) => job,
                Err(rejection) => return Ok(ResultEntry { error: Some(rejection), ..entry }),
            };
            let has_polled = entry.job_id.replace(job.id.clone()).is_some();
            response = self.poll_job(&job, response.retry_after, start_time.elapsed(), has_polled).await?;
        }
    }

    async fn submit_job(
        &self,
        idempotency_key: &str,
        api: ApiKind,
        body: Bytes,
    ) -> anyhow::Result<HttpResponse> {
        let mut url = self.endpoint.chat_url.clone();
        url.set_query((!api.is_default()).then(|| format!("api={api}")).as_deref());
        let mut request = self.client.post(url).header(CONTENT_TYPE, "application/json");
        request =
            request.header("outlast-class", "bulk").header("idempotency-key", idempotency_key).body(body);
        if let Some(key) = &self.endpoint.key {
            request = request.header("x-functions-key", key);
        }
        let long_poll_permit = self.long_poll_slots.try_acquire();
        if long_poll_permit.is_ok() {
            request = request.header("prefer", format!("wait={LONG_POLL_SECONDS}"));
        }
        self.send_with_retry(request).await
    }

    /// The token in `status_url` authorizes the poll, so the key is never sent to a URL from a response.
    async fn poll_job(
        &self,
        job: &JobResponse,
        retry_after: Duration,
        job_age: Duration,
        has_polled: bool,
    ) -> anyhow::Result<HttpResponse> {
        let try_acquire_long_poll =
            || self.long_poll_slots.try_acquire().ok().filter(|_| job.waiting.is_none());
        sleep(retry_after.max(Duration::from_secs(1))).await;
        if try_acquire_long_poll().is_none() {
            sleep((job_age / 2).min(MAX_POLL_DELAY).saturating_sub(retry_after)).await;
        }
        // First polls are already rate-limited by the submissions.
        if has_polled {
            self.poll_interval.lock().await.tick().await;
        }
        let long_poll_permit = try_acquire_long_poll();
        let wait_seconds = if long_poll_permit.is_some() { LONG_POLL_SECONDS } else { 0 };
        self.send_with_retry(self.client.get(format!("{}&wait={wait_seconds}", job.status_url))).await
    }

    /// Retries during restarts and overload. The idempotency key makes retrying a POST safe.
    async fn send_with_retry(&self, request: RequestBuilder) -> anyhow::Result<HttpResponse> {
        let request = request.timeout(RESPONSE_TIMEOUT).build();
        let request = request.map_err(|error| anyhow!(net::format_error_chain(&error)))?;
        let (mut failure_count, mut first_failure_at) = (0, None);
        loop {
            let request_copy = request.try_clone().context("the request body cannot be cloned")?;
            let (cause, retry_after) = match self.send_once(request_copy).await {
                Ok(response) if !response.is_transient_error() => return Ok(response),
                Ok(response) => (response.describe(), response.retry_after),
                Err(error) => (net::format_error_chain(&error), Duration::ZERO),
            };
            failure_count += 1;
            let failure_duration = first_failure_at.get_or_insert_with(Instant::now).elapsed();
            let backoff = Backoff::MODEL_CALL.get_delay(failure_count, &mut rand::rng());
            if self.connectivity.lock().has_connected {
                self.report_failure(&cause, failure_duration)?;
                sleep(backoff.max(retry_after)).await;
            } else if failure_duration < INITIAL_RETRY_TIMEOUT {
                sleep(backoff.min(INITIAL_RETRY_TIMEOUT / 3)).await;
            } else {
                bail!("cannot send jobs to {}: {cause}", self.endpoint.chat_url);
            }
        }
    }

    fn report_failure(&self, cause: &str, failure_duration: Duration) -> anyhow::Result<()> {
        if failure_duration >= RETRY_TIMEOUT {
            bail!(
                "the app has been unavailable for {} minutes ({cause}): run the same command to resume",
                RETRY_TIMEOUT.as_secs() / 60
            );
        }
        let last_warning_at = &mut self.connectivity.lock().last_warning_at;
        if last_warning_at.is_none_or(|last_warning_at| last_warning_at.elapsed() >= MAX_POLL_DELAY) {
            *last_warning_at = Some(Instant::now());
            self.printer.print_message(&format!("waiting for the app: {cause}"));
        }
        Ok(())
    }

    async fn send_once(&self, request: reqwest::Request) -> reqwest::Result<HttpResponse> {
        let _connection_permit = self.connection_slots.acquire().await;
        let response = self.client.execute(request).await?;
        let retry_after = net::parse_retry_after(response.headers()).unwrap_or_default().min(MAX_POLL_DELAY);
        Ok(HttpResponse { status: response.status(), retry_after, body: response.bytes().await? })
    }

    /// The inner error fails only this line. The outer error stops the run.
    fn parse_job(
        &self,
        response: &HttpResponse,
        is_poll: bool,
    ) -> anyhow::Result<Result<JobResponse, EntryError>> {
        let chat_url = self.endpoint.chat_url.as_str();
        let result = match (response.status.as_u16(), response.parse_error()) {
            (200 | 202, _) => serde_json::from_slice(&response.body).ok().map(Ok),
            (400 | 413 | 422, Some(rejection)) => Some(Err(rejection)),
            (404, Some(rejection)) if is_poll => Some(Err(rejection)),
            (413, None) => {
                Some(Err(EntryError::new(Code::RequestTooLarge, "the request is too large: shorten it")))
            }
            (401, _) if !is_poll => {
                bail!("{chat_url} rejected the key: pass a valid key with --key or OUTLAST_KEY")
            }
            _ => None,
        };
        let result = result.with_context(|| {
            let (url_label, setting_name) = match is_poll {
                true => ("a job's status URL", "OUTLAST__PUBLIC_URL"),
                false => (chat_url, "--url"),
            };
            format!("{url_label} returned no job ({}): check {setting_name}", response.describe())
        })?;
        self.connectivity.lock().has_connected = true;
        Ok(result)
    }
}

impl HttpResponse {
    fn is_transient_error(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 429 | 500 | 502..=504)
    }

    fn parse_error(&self) -> Option<EntryError> {
        let body = (!self.status.is_success()).then_some(&self.body)?;
        serde_json::from_slice(body).ok().map(|ErrorResponse { error }| error)
    }

    fn describe(&self) -> String {
        let message = self.parse_error().map(|rejection| format!(": {}", rejection.message));
        format!("{}{}", self.status, message.unwrap_or_default())
    }
}

impl JobResponse {
    fn into_entry(self, entry: ResultEntry) -> ResultEntry {
        let successful_attempt = self.attempts.into_iter().find(|attempt| attempt.outcome == "succeeded");
        let request_id = successful_attempt.and_then(|attempt| attempt.request_id);
        ResultEntry {
            job_id: Some(self.id),
            response: self.result.map(|body| EntryResponse { status_code: 200, request_id, body }),
            error: self.error,
            warnings: self.warnings,
            degraded: self.degraded,
            ..entry
        }
    }
}
