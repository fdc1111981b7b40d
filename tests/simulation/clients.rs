//! Simulated clients. Each submits one unique prompt, through an SDK or to `chat`, and then polls, streams,
//! cancels, deletes or abandons the job.

use http_body_util::BodyExt;
use outlast::config::HTTP_IDLE_TIMEOUT;
use outlast::job::LEASE_RENEWAL_INTERVAL;
use outlast::upstream::simulator::{Marker, generate_text};

use crate::instances::{self, Role};
use crate::runner::Simulation;
use crate::scenario::{FAULT_PHASE_DURATION, MAX_CLOCK_SKEW, RESPONSE_LENGTH};
use crate::support::prelude::*;
use crate::{corruption, sdk};

const PROMPT_PREFIX: &str = "I am caller ";

/// The instance that responds, the response with an unread body, and the request's start time.
pub type PendingResponse = (Arc<instances::Instance>, axum::response::Response, Instant);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientBehavior {
    Polls,
    LongPolls,
    Streams,
    Cancels,
    Deletes,
    Abandons,
    /// Calls the OpenAI routes.
    UsesSdk,
    /// The job record and its dedup entry are corrupted in storage.
    HasCorruptRecord,
}

#[derive(Debug)]
pub struct SimulatedClient {
    pub index: usize,
    pub behavior: ClientBehavior,
    pub has_idempotency_key: bool,
    /// The model service fails or filters every call that has this client's prompt.
    pub always_fails: bool,
    pub deadline: Option<Duration>,
    pub expected_text: String,
    pub is_streamed: bool,
    /// The id in the 202 response or in the latest SDK response.
    pub job_id: Option<JobId>,
    /// The storage key of the corrupted dedup entry.
    pub corrupt_dedup_key: Option<String>,
    /// The number of requests that may each have created a job.
    pub submission_count: u32,
}

/// Extracts the client index from the prompt in a request body or a job record.
pub fn parse_client_index(json: &[u8]) -> Option<usize> {
    let index_offset = memchr::memmem::find(json, PROMPT_PREFIX.as_bytes())? + PROMPT_PREFIX.len();
    str::from_utf8(json[index_offset..].split(|&byte| byte == b'.').next()?).ok()?.parse().ok()
}

pub async fn run_client(simulation: Arc<Simulation>, index: usize) -> SimulatedClient {
    use ClientBehavior::*;
    let simulation = &*simulation;
    sleep(simulation.sample_uniform(FAULT_PHASE_DURATION / 2)).await;
    let failure_marker =
        simulation.sample_bool(0.06).then(|| simulation.choose(&[Marker::Fail, Marker::Filter]));
    let max_think_time = simulation.cluster.settings.timeouts.attempt.min(Duration::from_secs(90)) / 2;
    let think_time = if simulation.sample_bool(0.5) {
        simulation.sample_uniform(max_think_time)
    } else {
        simulation.sample_log_uniform(max_think_time)
    };
    // A large request is stored in a separate blob.
    let padding = " ".repeat(if simulation.sample_bool(0.1) { 17_000 } else { 0 });
    let marker = failure_marker.unwrap_or(Marker::FirstTokenDelay(think_time));
    let prompt = format!("{PROMPT_PREFIX}{index}. {marker}{padding}");
    let behavior = if simulation.sample_bool(0.35) {
        UsesSdk
    } else if simulation.sample_bool(0.05) {
        HasCorruptRecord
    } else {
        simulation.choose(&[Polls, Polls, LongPolls, Streams, Streams, Cancels, Deletes, Abandons, Abandons])
    };
    // A corrupt record is kept until its deadline plus the retention, so a short deadline shortens the run.
    let has_deadline = behavior == HasCorruptRecord || simulation.sample_bool(0.2);
    let mut client = SimulatedClient {
        index,
        behavior,
        has_idempotency_key: simulation.sample_bool(0.5),
        always_fails: failure_marker.is_some(),
        deadline: has_deadline.then(|| Duration::from_secs(simulation.choose(&[2, 15, 45, 200]))),
        expected_text: generate_text(&prompt, RESPONSE_LENGTH),
        is_streamed: simulation.sample_bool(if behavior == Streams { 0.8 } else { 0.3 }),
        job_id: None,
        corrupt_dedup_key: None,
        submission_count: 0,
    };
    let body =
        json!({"messages": [{"role": "user", "content": prompt}], "stream": client.is_streamed, "max_tokens": 100}).to_string();
    let (idempotency_key, deadline) =
        (format!("key-{index}"), client.deadline.map(|deadline| deadline.as_secs().to_string()));
    let class = simulation.choose(&["interactive", "interactive", "bulk"]);
    let mut headers = vec![("api-key", CLIENT_KEY), ("outlast-class", class)];
    headers.extend(client.has_idempotency_key.then_some(("idempotency-key", &*idempotency_key)));
    headers.extend(deadline.as_deref().map(|seconds| ("outlast-deadline", seconds)));
    if behavior == UsesSdk {
        if sdk::run_sdk_call(simulation, &mut client, &headers, &body).await || !client.has_idempotency_key {
            simulation.checker.log_event(format_args!("{client:?}"));
            return client;
        }
        // The client retries on `chat` with the same idempotency key, before or after client lease expiry.
        simulation.checker.count_event("SDK call resent to chat");
        sleep(simulation.sample_log_uniform(Duration::from_secs(60))).await;
        client.behavior = simulation.choose(&[Polls, Abandons]);
    }
    let job = client.submit_job(simulation, &headers, &body).await;
    simulation.checker.log_event(format_args!("{client:?}"));

    match client.behavior {
        Polls => client.poll_job(simulation, &job, "").await,
        LongPolls => client.poll_job(simulation, &job, "&wait=600").await,
        Streams => client.read_stream(simulation, &job).await,
        Cancels => {
            sleep(simulation.sample_log_uniform(Duration::from_secs(60))).await;
            let observed_job = send_with_retry(simulation, "POST", &get_cancel_url(&job)).await.parse_json();
            check!(simulation, is_terminal(&observed_job), "non-terminal job after cancel: {observed_job}");
            client.check_terminal_state(simulation, &observed_job);
        }
        Deletes => {
            sleep(simulation.sample_log_uniform(Duration::from_secs(60))).await;
            let delete_status = send_with_retry(simulation, "DELETE", get_status_url(&job)).await.status;
            let status_after_delete = send_with_retry(simulation, "GET", get_status_url(&job)).await.status;
            let is_deleted = matches!((delete_status, status_after_delete), (204 | 404, 404));
            check!(simulation, is_deleted, "DELETE, GET returned {delete_status}, {status_after_delete}");
            simulation.checker.count_event("job deleted");
        }
        HasCorruptRecord => {
            sleep(simulation.sample_log_uniform(Duration::from_secs(60))).await;
            client.corrupt_dedup_key =
                corruption::corrupt_job(simulation, client.job_id.unwrap(), &job).await;
        }
        Abandons | UsesSdk => {}
    }
    client
}

impl SimulatedClient {
    async fn submit_job(&mut self, simulation: &Simulation, headers: Headers<'_>, body: &str) -> Value {
        let post_job = async || {
            let client_timeout = if simulation.should_inject_fault(0.15) {
                simulation.sample_log_uniform(Duration::from_millis(200))
            } else {
                HTTP_IDLE_TIMEOUT * 2
            };
            let request = build_request("POST", "/api/chat", headers, body.to_owned());
            let response = timeout(client_timeout, send_request(simulation, request)).await;
            response.inspect_err(|_| simulation.checker.count_event("client disconnected")).ok().flatten()
        };
        let (mut jobs, mut should_resubmit) =
            (Vec::<Value>::new(), self.has_idempotency_key && simulation.sample_bool(0.5));
        while jobs.is_empty() || std::mem::take(&mut should_resubmit) {
            let request_count = if self.has_idempotency_key { simulation.choose(&[1, 1, 3]) } else { 1 };
            self.submission_count += request_count;
            let responses = join_all((0..request_count).map(|_| post_job())).await;
            for response in responses.into_iter().flatten() {
                match response.status {
                    202 => jobs.push(response.parse_json()),
                    503 if response.get_header("retry-after").is_some() => {}
                    _ => simulation.record_violation(format!("POST /api/chat returned {response:?}")),
                }
            }
            sleep(simulation.sample_log_uniform(Duration::from_secs(5))).await;
        }
        for duplicate_job in &jobs[1..] {
            simulation.checker.count_event("idempotency key reused");
            let is_same_job = duplicate_job["status_url"] == jobs[0]["status_url"];
            check!(
                simulation,
                is_same_job,
                "one key created jobs {} and {}",
                jobs[0]["id"],
                duplicate_job["id"]
            );
        }
        simulation.checker.count_event("job accepted");
        self.job_id = jobs[0]["id"].as_str().unwrap().parse().ok();
        jobs.swap_remove(0)
    }

    async fn poll_job(&self, simulation: &Simulation, job: &Value, wait_query: &str) {
        // A live worker has one lease renewal interval to expire the job, and both clocks may be skewed.
        let overdue_at = self
            .deadline
            .map(|deadline| Instant::now() + deadline + LEASE_RENEWAL_INTERVAL + MAX_CLOCK_SKEW * 2);
        loop {
            let is_overdue = overdue_at.is_some_and(|overdue_at| Instant::now() > overdue_at);
            let response =
                send_with_retry(simulation, "GET", &format!("{}{wait_query}", get_status_url(job))).await;
            let observed_job = response.parse_json();
            if response.status != 200 {
                return simulation
                    .record_violation(format!("polling accepted job {} returned {response:?}", job["id"]));
            } else if is_terminal(&observed_job) {
                return self.check_terminal_state(simulation, &observed_job);
            }
            let has_storage_faults = simulation.scenario.storage_fault_rate > 0.0;
            check!(simulation, !is_overdue || has_storage_faults, "overdue job: {observed_job}");
            sleep(Duration::from_secs(response.get_header("retry-after").unwrap().parse().unwrap())).await;
        }
    }

    /// Like a browser's `EventSource`, reconnects with `last-event-id` whenever the connection closes.
    async fn read_stream(&self, simulation: &Simulation, job: &Value) {
        let (url, mut text, mut last_event_id) =
            (job["stream_url"].as_str().unwrap(), String::new(), String::new());
        loop {
            let (instance, started_at) =
                (instances::choose_instance(simulation, Role::Http).await, Instant::now());
            let response = instance
                .handle_request(build_request("GET", url, &[("last-event-id", &last_event_id)], ()))
                .await;
            let mut body =
                response.filter(|response| response.status() == 200).unwrap_or_default().into_body();
            while let Some(Some(Ok(frame))) = instance.run_until_killed(body.frame()).await {
                let event = Event::from_frame(frame);
                let data = event.parse_data();
                last_event_id = event.get_field("id").unwrap_or(&last_event_id).to_owned();
                match event.get_field("event") {
                    Some("restart") => text.clear(),
                    Some(_) if data["status"] == "succeeded" => {
                        simulation.checker.count_event("stream completed");
                        self.check_text(simulation, &text, true);
                        return self.check_terminal_state(simulation, &data);
                    }
                    Some(_) => return self.check_terminal_state(simulation, &data),
                    None => text += &event.get_text(),
                }
                self.check_text(simulation, &text, false);
                if simulation.should_inject_fault(0.05) {
                    break;
                }
            }
            simulation.check_function_timeout(started_at, url);
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Streamed `text` must be a prefix of `expected_text`, and equal to `expected_text` if `is_complete`.
    pub fn check_text(&self, simulation: &Simulation, text: &str, is_complete: bool) {
        let is_valid =
            if is_complete { self.expected_text == text } else { self.expected_text.starts_with(text) };
        check!(simulation, is_valid, "{self:?} received {text:?}, complete: {is_complete}");
    }

    /// The terminal state in `observed_job` must equal the stored terminal state.
    fn check_terminal_state(&self, simulation: &Simulation, observed_job: &Value) {
        let record = self.job_id.and_then(|id| simulation.checker.get_terminal_record(id));
        let expected = record.map(|job| json!([job.status, job.result]));
        let actual = json!([observed_job["status"], observed_job["result"]]);
        check!(simulation, expected.as_ref() == Some(&actual), "received {actual}, stored {expected:?}");
    }
}

/// Returns `None` if the instance is killed before it responds.
pub async fn start_request(simulation: &Simulation, request: http::Request<Body>) -> Option<PendingResponse> {
    let (instance, started_at) = (instances::choose_instance(simulation, Role::Http).await, Instant::now());
    let request_line = format!("{} {}", request.method(), request.uri());
    let response = instance.handle_request(request).await;
    let time_limit = simulation.scenario.function_timeout.min(HTTP_IDLE_TIMEOUT);
    check!(simulation, started_at.elapsed() < time_limit, "{request_line} exceeded {time_limit:?}");
    Some((instance, response?, started_at))
}

async fn send_request(simulation: &Simulation, request: http::Request<Body>) -> Option<TestResponse> {
    Some(TestResponse::read(start_request(simulation, request).await?.1).await)
}

pub async fn send_with_retry(simulation: &Simulation, method: &str, url: &str) -> TestResponse {
    send_with_headers(simulation, method, url, &[]).await
}

/// Retries after 503 and after a lost connection.
pub async fn send_with_headers(
    simulation: &Simulation,
    method: &str,
    url: &str,
    headers: Headers<'_>,
) -> TestResponse {
    loop {
        match send_request(simulation, build_request(method, url, headers, "")).await {
            Some(response) if response.status != 503 => return response,
            _ => sleep(Duration::from_secs(2)).await,
        }
    }
}
