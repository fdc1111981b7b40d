//! A simulated region. It selects each response when the call arrives, then sends it with its delays.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::Stream;
use http::request::Parts;
use http::{Response, StatusCode};
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use super::completion::Completion;
use super::mock_response::{self, BodyEnd, MockResponse};
use super::profile::{Condition, Profile, Quota};
use super::prompt_cache::PromptCache;
use super::rate_limit::RateLimiter;
use super::record::{CallRecord, Stats};
use super::request::{ReceivedRequest, get_api_key};
use super::response_spec::{self, Marker, ResponseSpec};
use super::responses::{self, ResponseStore, StoreOperation};
use crate::protocol::OutputLimitField;

pub(super) const DOMAIN: &str = ".simulated";

type Hook = Arc<dyn Fn(&ReceivedRequest) -> Option<MockResponse> + Send + Sync>;

/// Clones share the same state.
#[derive(Clone)]
pub struct Region {
    name: Arc<str>,
    state: Arc<Mutex<State>>,
}

struct State {
    profile: Profile,
    condition: Condition,
    rng: SmallRng,
    rate_limiter: RateLimiter,
    queued_responses: VecDeque<MockResponse>,
    hook: Option<Hook>,
    stats: Stats,
    call_log: Option<Vec<CallRecord>>,
    created_at: Instant,
    response_store: ResponseStore,
    prompt_cache: PromptCache,
}

impl Region {
    /// `seed` determines the request IDs and which calls a probabilistic fault affects.
    pub fn new(name: &str, profile: Profile, seed: u64) -> Region {
        // Mix in `name`, so that regions with the same `seed` get different random sequences.
        let seed = name.bytes().fold(seed, |seed, byte| seed.wrapping_mul(257) ^ u64::from(byte));
        let state = State {
            profile,
            condition: Condition::Healthy,
            rng: SmallRng::seed_from_u64(seed),
            rate_limiter: RateLimiter::default(),
            queued_responses: VecDeque::new(),
            hook: None,
            stats: Stats::default(),
            call_log: None,
            created_at: Instant::now(),
            response_store: ResponseStore::default(),
            prompt_cache: PromptCache::default(),
        };
        Region { name: name.into(), state: Arc::new(Mutex::new(state)) }
    }

    pub fn get_name(&self) -> &str {
        &self.name
    }

    /// The origin at which a [`Simulator`](super::Simulator) reaches this region.
    pub fn get_endpoint(&self) -> String {
        format!("http://{}{DOMAIN}", self.name)
    }

    /// The name of the `field` setting for the deployment in this region.
    pub fn get_setting_name(&self, field: &str) -> String {
        format!("OUTLAST__DEPLOYMENTS__{}__{field}", self.name.to_uppercase())
    }

    /// Settings for a deployment of `model` at `endpoint`. The quota is omitted, so Outlast must learn it.
    pub fn build_settings(&self, endpoint: String, model: &str, priority: u32) -> [(String, String); 4] {
        let key = self.get_profile().api_key.unwrap_or_else(|| "no-key-needed".into());
        [
            ("ENDPOINT", endpoint),
            ("API_KEY", key),
            ("DEPLOYMENT", model.into()),
            ("PRIORITY", priority.to_string()),
        ]
        .map(|(field, value)| (self.get_setting_name(field), value))
    }

    pub fn get_profile(&self) -> Profile {
        self.state.lock().profile.clone()
    }

    /// Applies to subsequent calls.
    pub fn set_profile(&self, profile: Profile) {
        self.state.lock().profile = profile;
    }

    /// Existing usage counts against the new quota.
    pub fn set_quota(&self, quota: Option<Quota>) {
        self.state.lock().profile.quota = quota;
    }

    /// Simulates another application's call. The charge may exceed the quota.
    pub fn consume_quota(&self, tokens: u64) {
        let State { profile, rate_limiter, .. } = &mut *self.state.lock();
        if let Some(quota) = profile.quota {
            rate_limiter.charge(quota, tokens, Instant::now());
        }
    }

    pub fn get_condition(&self) -> Condition {
        self.state.lock().condition
    }

    pub fn set_condition(&self, condition: Condition) {
        self.state.lock().condition = condition;
    }

    /// Queues responses for the next calls. They are sent unmodified and consume no quota.
    pub fn enqueue_responses(&self, responses: impl IntoIterator<Item = MockResponse>) {
        self.state.lock().queued_responses.extend(responses);
    }

    /// `hook` runs for each call that has no queued response. Returning `Some` overrides the response.
    pub fn set_hook(&self, hook: impl Fn(&ReceivedRequest) -> Option<MockResponse> + Send + Sync + 'static) {
        self.state.lock().hook = Some(Arc::new(hook));
    }

    /// The full response text that this region returns for `prompt`.
    pub fn generate_text(&self, prompt: &str) -> String {
        response_spec::generate_text(prompt, self.state.lock().profile.length)
    }

    pub fn get_stats(&self) -> Stats {
        let mut state = self.state.lock();
        state.record_elapsed_work();
        state.stats
    }

    /// Includes responses that are still running.
    pub fn count_stored_responses(&self) -> usize {
        self.state.lock().response_store.count_responses()
    }

    /// Records subsequent calls for [`Region::get_call_log`].
    pub fn enable_call_log(&self) {
        self.state.lock().call_log.get_or_insert_default();
    }

    pub fn get_call_log(&self) -> Vec<CallRecord> {
        self.state.lock().call_log.clone().unwrap_or_default()
    }

    pub(super) async fn serve(
        &self,
        request_parts: Parts,
        body: Bytes,
    ) -> Response<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let mut deadline = Instant::now();
        let (MockResponse { status, headers, delay, chunks, body_end }, mut call) =
            self.select_response(request_parts, body);
        match delay {
            Some(delay) => sleep_after_deadline(&mut deadline, delay).await,
            None => std::future::pending().await,
        }
        // Record the outcome early: a client may disconnect right after an error status or the last chunk.
        if !status.is_success() || chunks.is_empty() {
            call.record_outcome(status, body_end);
        }
        let mut response = Response::new(async_stream::stream! {
            let chunk_count = chunks.len();
            for (index, (delay, chunk)) in chunks.into_iter().enumerate() {
                sleep_after_deadline(&mut deadline, delay).await;
                if index + 1 == chunk_count {
                    call.record_outcome(status, body_end);
                }
                yield Ok(chunk);
            }
            match body_end {
                BodyEnd::Complete | BodyEnd::Truncated => {}
                BodyEnd::Hang => std::future::pending().await,
                BodyEnd::Reset => {
                    // Let the HTTP server flush the chunks before the reset.
                    tokio::task::yield_now().await;
                    yield Err(io::ErrorKind::ConnectionReset.into());
                }
            }
        });
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response
    }

    /// Serves retrieve, cancel and delete. They are not calls and do not use the RNG.
    fn serve_store_route(&self, request_parts: &Parts) -> Option<MockResponse> {
        let (operation, id) = responses::parse_store_route(&request_parts.method, &request_parts.uri)?;
        let State { profile, condition, stats, response_store, .. } = &mut *self.state.lock();
        match operation {
            StoreOperation::Retrieve => stats.poll_count += 1,
            StoreOperation::Cancel => stats.cancel_count += 1,
            StoreOperation::Delete => stats.delete_count += 1,
        }
        let response = match *condition {
            Condition::Down { retry_after } => mock_response::build_unavailable_error(retry_after),
            Condition::InvalidApiKey => mock_response::build_invalid_key_error(),
            _ if profile.api_key.is_some()
                && profile.api_key.as_deref() != get_api_key(&request_parts.headers) =>
            {
                mock_response::build_invalid_key_error()
            }
            _ if profile.responses.rejects_polled_include
                && request_parts.uri.query().is_some_and(|query| query.contains("encrypted_content")) =>
            {
                MockResponse::from_error(
                    400,
                    "invalid_value",
                    "Encrypted content cannot be requested for persisted responses.",
                )
            }
            _ => response_store.apply_operation(operation, id, &request_parts.uri),
        };
        Some(response.with_header("x-ms-region", &self.name))
    }

    fn select_response(&self, request_parts: Parts, body: Bytes) -> (MockResponse, OpenCall) {
        if let Some(response) = self.serve_store_route(&request_parts) {
            return (
                response,
                OpenCall { state: None, charge: None, response_id: None, is_throttled: false },
            );
        }
        let (mut request, validation_error) = ReceivedRequest::parse(request_parts, body);
        let (mock_response, hook) = {
            let mut state = self.state.lock();
            (state.queued_responses.pop_front(), state.hook.clone())
        };
        // Run the hook without the lock, so that it can call `Region` methods.
        let mock_response = mock_response.or_else(|| hook?(&request));

        let mut state = self.state.lock();
        let request_id = uuid::Builder::from_random_bytes(state.rng.random()).into_uuid().to_string();
        state.record_elapsed_work();
        let response_id =
            request.responses.as_ref().map(|_| responses::build_response_id(&self.name, &request_id));
        let is_mocked = mock_response.is_some();
        let rejection =
            mock_response.or(validation_error).or_else(|| state.find_rejection(&request)).or_else(|| {
                responses::resolve_input(&mut request, &state.profile, &self.name, &state.response_store)
            });
        let (mut response, charge) = match rejection {
            Some(response) => (response, None),
            None => state.rate_limit_and_respond(&request, &request_id, response_id.as_deref()),
        };
        let is_throttled = response.status == StatusCode::TOO_MANY_REQUESTS;
        if let Some(id) = &response_id
            && is_throttled
            && !is_mocked
            && request.stream
            && state.profile.responses.throttles_in_stream
        {
            response = responses::convert_to_stream_rejection(response, &request, id);
        }
        let metadata = MockResponse::from_status(200)
            .with_header("apim-request-id", &request_id)
            .with_header("x-ms-region", &self.name);
        let mut headers = metadata.headers;
        headers.extend(response.headers);

        state.stats.call_count += 1;
        state.stats.open_count += 1;
        let arrival_offset = state.created_at.elapsed();
        if let Some(log) = &mut state.call_log {
            let status = response.delay.and(Some(response.status.as_u16()));
            log.push(CallRecord { arrival_offset, request, request_id, status });
        }
        // A background call outlives its connection, so `record_elapsed_work` records its outcome.
        let is_background =
            response_id.as_ref().is_some_and(|id| state.response_store.has_background_call(id));
        let call = OpenCall {
            state: (!is_background).then(|| self.state.clone()),
            charge,
            response_id,
            is_throttled,
        };
        (MockResponse { headers, ..response }, call)
    }
}

/// Advances `deadline` by `delay` and sleeps until then, so that timer lateness does not accumulate.
async fn sleep_after_deadline(deadline: &mut Instant, delay: Duration) {
    if !delay.is_zero() {
        match deadline.checked_add(delay) {
            Some(next_deadline) => *deadline = next_deadline,
            None => std::future::pending().await,
        }
        tokio::time::sleep_until(*deadline).await;
    }
}

impl State {
    /// Counts the background calls that have ended and the hosted tool calls that have started.
    fn record_elapsed_work(&mut self) {
        let now = Instant::now();
        self.stats.hosted_tool_count += self.response_store.take_started_tool_count(now);
        for call in self.response_store.take_ended_calls(now) {
            self.stats.open_count -= 1;
            if call.is_cancelled {
                self.stats.dropped_count += 1;
            } else if call.is_throttled {
                self.stats.throttled_count += 1;
            } else {
                self.stats.success_count += 1;
                self.correct_charge(call.charge);
            }
        }
    }

    fn correct_charge(&mut self, TokenCharge { charged_tokens, actual_tokens }: TokenCharge) {
        if let Some(quota) = self.profile.quota {
            self.rate_limiter.correct_charge(quota, charged_tokens, actual_tokens, Instant::now());
        }
    }

    /// Rejections that precede the rate limiter and therefore consume no quota.
    fn find_rejection(&mut self, request: &ReceivedRequest) -> Option<MockResponse> {
        let Profile { api_key, deployments, rejects_max_tokens, .. } = &self.profile;
        Some(match self.condition {
            Condition::Down { retry_after } => mock_response::build_unavailable_error(retry_after),
            Condition::Flaky(probability) if self.rng.random::<f64>() < probability => {
                mock_response::build_unavailable_error(None)
            }
            Condition::InvalidApiKey => mock_response::build_invalid_key_error(),
            _ if api_key.is_some() && api_key.as_deref() != get_api_key(&request.headers) => {
                mock_response::build_invalid_key_error()
            }
            _ if deployments.as_ref().is_some_and(|names| !names.contains(&request.deployment)) => {
                mock_response::build_no_deployment_error()
            }
            Condition::NoCapacity => mock_response::build_no_capacity_error(),
            _ if *rejects_max_tokens && request.output_limit_field == Some(OutputLimitField::MaxTokens) => {
                mock_response::build_max_tokens_error()
            }
            _ => return None,
        })
    }

    fn rate_limit_and_respond(
        &mut self,
        request: &ReceivedRequest,
        request_id: &str,
        response_id: Option<&str>,
    ) -> (MockResponse, Option<TokenCharge>) {
        let Some(quota) = self.profile.quota else {
            return self.build_response(request, request_id, response_id);
        };
        let now = Instant::now();
        let tokens = request.get_charge(Some(quota));
        let rejection = self.rate_limiter.check_and_charge(quota, tokens, self.profile.retry_hint, now);
        let (response, charge) = match rejection {
            Some(rejection) => (rejection, None),
            None => self.build_response(request, request_id, response_id),
        };
        (self.rate_limiter.add_headers(response, quota, self.profile.rate_headers, now), charge)
    }

    fn build_response(
        &mut self,
        request: &ReceivedRequest,
        request_id: &str,
        response_id: Option<&str>,
    ) -> (MockResponse, Option<TokenCharge>) {
        let charged_tokens = request.get_charge(self.profile.quota);
        self.stats.tokens_charged += charged_tokens;
        let (slowdown, is_truncated) = match self.condition {
            Condition::Hung => return (MockResponse::new_hanging(), None),
            Condition::Slow(factor) => (factor, false),
            Condition::Truncating(probability) => (1.0, self.rng.random::<f64>() < probability),
            _ => (1.0, false),
        };
        for marker in response_spec::parse_markers(&request.prompt) {
            match marker {
                Marker::Fail => return (mock_response::build_server_error(), None),
                Marker::Filter => return (mock_response::build_content_filter_error(), None),
                Marker::Tokens(_) | Marker::FirstTokenDelay(_) => {}
            }
        }
        if let Some(embeddings) = &request.embeddings {
            let seconds =
                ResponseSpec::from_prompt("").get_first_token_seconds(self.profile.first_token) * slowdown;
            let response =
                embeddings.build_response(&self.profile.model).with_delay(Duration::from_secs_f64(seconds));
            return (response, Some(TokenCharge { charged_tokens, actual_tokens: request.prompt_tokens }));
        }
        let mut cached_tokens = 0;
        if self.profile.caches_prompts {
            cached_tokens = self.prompt_cache.record_prompt(request, Instant::now());
            self.stats.prompt_tokens += request.prompt_tokens;
            self.stats.cached_tokens += cached_tokens;
        }
        let completion = Completion::new(request, &self.profile, request_id, slowdown, cached_tokens);
        if let (Some(call), Some(id)) = (&request.responses, response_id) {
            let store = &mut self.response_store;
            let (response, charge) =
                responses::generate_response(call, &completion, &self.profile, id, is_truncated, store);
            return (response.with_header("x-request-id", format!("req-{request_id}")), Some(charge));
        }
        let response =
            completion.build_response(is_truncated).with_header("x-request-id", format!("req-{request_id}"));
        (response, Some(TokenCharge { charged_tokens, actual_tokens: completion.count_total_tokens() }))
    }
}

#[derive(Clone, Copy)]
pub(super) struct TokenCharge {
    pub charged_tokens: u64,
    pub actual_tokens: u64,
}

/// Counts a call exactly once: in `record_outcome`, or as dropped.
struct OpenCall {
    state: Option<Arc<Mutex<State>>>,
    charge: Option<TokenCharge>,
    /// Identifies the stored response, which is removed unless the call succeeds.
    response_id: Option<String>,
    is_throttled: bool,
}

impl OpenCall {
    fn record_outcome(&mut self, status: StatusCode, body_end: BodyEnd) {
        let Some(state) = self.state.take_if(|_| body_end != BodyEnd::Hang) else { return };
        let mut state = state.lock();
        state.stats.open_count -= 1;
        if self.is_throttled {
            state.stats.throttled_count += 1;
        } else if status.is_success() && body_end == BodyEnd::Complete {
            state.stats.success_count += 1;
        } else {
            state.stats.failure_count += 1;
            self.remove_stored_response(&mut state);
        }
        if let Some(charge) = self.charge {
            state.correct_charge(charge);
        }
    }

    fn remove_stored_response(&self, state: &mut State) {
        if let Some(id) = &self.response_id {
            state.response_store.remove_response(id);
        }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if let Some(state) = &self.state {
            let mut state = state.lock();
            state.stats.open_count -= 1;
            state.stats.dropped_count += 1;
            self.remove_stored_response(&mut state);
        }
    }
}
