//! One model call of a job, from its reservation to its `Attempt` in the job record.

mod evaluation;
mod observer;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::SetOnce;

use super::Worker;
use super::dispatcher::CallPermit;
use super::memory::MemoryReservation;
use super::stream_buffer::StreamBuffer;
use crate::config::Settings;
use crate::job::{Attempt, BackgroundCall, Job, Outcome};
use crate::policy::{
    CallProgress, CallRequest, CallReservation, FailureAttribution, Route, RouteCandidate, background, retry,
};
use crate::protocol::{
    CallError, CallOptions, ErrorKind, ModelResponse, RateHints, RequestOptions, ResponseStatus, Segment,
    Usage,
};
use crate::runtime::Time;
use crate::upstream::{CallObserver, CallParams, Operation, ResponseMetadata, UpstreamResponse};

/// A server may close a connection that has not been read for this long.
const MEMORY_WAIT_THRESHOLD: Duration = Duration::from_secs(10);

/// The state that the calls of one run share.
#[derive(Clone, Copy)]
pub(super) struct RunContext<'a> {
    pub worker: &'a Worker,
    /// The job's state before this run.
    pub job: &'a Job,
    pub call_request: &'a CallRequest,
    pub segment: Option<Segment>,
    pub stream_buffer: Option<&'a StreamBuffer>,
    pub memory: &'a MemoryReservation<'a>,
}

pub(super) struct UpstreamCall<'a> {
    run: RunContext<'a>,
    route: Arc<Route>,
    /// The other routes that can serve the job.
    pub alternatives: Vec<RouteCandidate>,
    pub attempt_number: u32,
    is_background: bool,
    /// Set once the service has reported the id of a background call.
    pub background_call: SetOnce<BackgroundCall>,
    state: Mutex<CallState>,
}

struct CallState {
    permit: CallPermit,
    attempt: Attempt,
    progress: CallProgress,
    /// The rate limit headers of a 2xx response, until the call is known to be admitted.
    pending_hints: Option<RateHints>,
    /// Since when the model has been reasoning or calling a tool.
    paused_at: Option<Time>,
    pending_chunks: Vec<u8>,
    /// This call's share of `run.memory`: first for the outgoing request body, then for the response.
    reserved_bytes: usize,
    is_waiting_for_memory: bool,
    longest_memory_wait: Duration,
    result: Option<Result<ModelResponse, (CallError, FailureAttribution)>>,
}

impl CallState {
    /// Excludes a pause from the generation time.
    fn end_pause(&mut self, now: Time) {
        if let (Some(paused_at), Some(first_token_at)) =
            (self.paused_at.take(), &mut self.progress.first_token_at)
        {
            *first_token_at = *first_token_at + now.duration_since(paused_at);
        }
    }
}

impl<'a> UpstreamCall<'a> {
    /// `run.memory` already includes the outgoing copy of the request.
    pub fn new(run: RunContext<'a>, permit: CallPermit, is_hedge: bool) -> UpstreamCall<'a> {
        let RunContext { worker, job, call_request, segment, .. } = run;
        let prompt_tokens = segment.map_or(call_request.metadata.prompt_tokens, |segment| segment.tokens);
        let (route, attempt_number) =
            (permit.reservation.route.clone(), job.get_call_count() + 1 + u32::from(is_hedge));
        let attempt = Attempt {
            number: attempt_number,
            deployment: route.key.to_string(),
            hedge: is_hedge,
            output_limit: permit.reservation.output_limit,
            segment,
            started: worker.context.now(),
            // A call is assumed to be billed unless it is rejected.
            usage: Some(Usage { prompt_tokens, ..Usage::default() }),
            usage_estimated: true,
            ..Attempt::default()
        };
        let is_background =
            !is_hedge && background::should_use_background(job, &route, permit.reservation.request_options);
        let state = CallState {
            permit,
            attempt,
            progress: CallProgress::default(),
            pending_hints: None,
            paused_at: None,
            pending_chunks: Vec::new(),
            reserved_bytes: get_request_bytes(job),
            is_waiting_for_memory: false,
            longest_memory_wait: Duration::ZERO,
            result: None,
        };
        UpstreamCall {
            run,
            alternatives: call_request.list_alternatives(&route),
            route,
            attempt_number,
            is_background,
            background_call: SetOnce::new(),
            state: Mutex::new(state),
        }
    }

    pub fn get_attempt(&self) -> Attempt {
        self.state.lock().attempt.clone()
    }

    pub fn get_progress(&self) -> CallProgress {
        self.state.lock().progress
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(self.state.lock().result, Some(Ok(_)))
    }

    pub fn is_revoked(&self) -> bool {
        let reservation = &self.state.lock().permit.reservation;
        self.run.worker.dispatcher.read_state(|scheduler, _| scheduler.is_revoked(reservation))
    }

    /// Also reports an overdue call to the scheduler.
    pub fn check_overdue(&self) -> bool {
        // Neither backpressure, a pause nor the service's queue indicates the deployment's latency.
        if self.is_background
            || matches!(
                *self.state.lock(),
                CallState { is_waiting_for_memory: true, .. } | CallState { paused_at: Some(_), .. }
            )
        {
            return false;
        }
        let CallState { permit, progress, .. } = &mut *self.state.lock();
        self.run.worker.dispatcher.update_without_dispatch(|scheduler, now, _| {
            scheduler.check_overdue(&mut permit.reservation, progress, &self.alternatives, now)
        })
    }

    pub fn build_hedge_request(&self) -> Option<CallRequest> {
        let CallState { permit, progress, .. } = &*self.state.lock();
        self.run.worker.dispatcher.update_without_dispatch(|scheduler, now, _| {
            scheduler.build_hedge_request(&permit.reservation, progress, self.run.call_request, now)
        })
    }

    /// Dropping the future closes the connection.
    pub async fn send_request(&self, request: &RawValue) {
        let Worker { dispatcher, upstream, settings, .. } = self.run.worker;
        let params = {
            let CallState { permit, attempt, progress, .. } = &mut *self.state.lock();
            permit.is_used = true;
            dispatcher.update_state(|scheduler, now, _| {
                scheduler.on_sent(&mut permit.reservation, now);
                (attempt.started, progress.started_at) = (now, now);
            });
            let CallReservation { output_limit, request_options, .. } = permit.reservation;
            let mut params = build_call_params(
                settings,
                self.run.job,
                &self.route,
                Operation::Create(request),
                request_options,
            );
            (params.options.output_limit, params.options.is_background) = (output_limit, self.is_background);
            params
        };
        let response = upstream.call(params, self).await;
        self.record_response(response);
    }

    /// Whether the call continues at the service although `result` has no finished response.
    fn is_detached(&self, result: &Result<ModelResponse, CallError>) -> bool {
        self.background_call.initialized()
            && match result {
                Ok(response) => response.status != ResponseStatus::Finished,
                Err(error) => {
                    matches!(error.kind, ErrorKind::Disconnected | ErrorKind::Stalled | ErrorKind::TimedOut)
                }
            }
    }

    fn record_response(&self, response: UpstreamResponse) {
        if let Ok(model_response) = &response.result {
            model_response.upstream_id.iter().for_each(|id| self.on_upstream_id(id));
            self.state.lock().record_acceptance(&self.run.worker.dispatcher);
        }
        self.state.lock().end_pause(self.run.worker.context.now());
        let CallState { permit, attempt, progress, result, longest_memory_wait, .. } =
            &mut *self.state.lock();
        let reservation = &permit.reservation;
        record_metadata(attempt, &response.metadata);
        if self.is_detached(&response.result) {
            return;
        }
        *result = self.run.worker.dispatcher.update_state(|scheduler, now, rng| {
            attempt.ended = Some(now);
            match response.result {
                Ok(model_response) => {
                    attempt.usage_estimated = model_response.usage.is_none();
                    attempt.usage = model_response.usage.or(attempt.usage);
                    if !self.is_background {
                        if progress.first_token_at.is_none() {
                            scheduler.on_first_token(reservation, progress, &self.alternatives, now);
                        }
                        scheduler.on_last_token(reservation, progress, &self.alternatives, now);
                    }
                    let usage = attempt.usage.unwrap_or_default();
                    scheduler.on_response(
                        reservation,
                        &usage,
                        model_response.hit_output_limit,
                        attempt.started,
                        now,
                    );
                    if model_response.stream_omitted_usage {
                        scheduler.disable_added_streaming(&self.route);
                    }
                    Some(Ok(model_response))
                }
                Err(CallError { kind: ErrorKind::Disconnected, .. })
                    if *longest_memory_wait >= MEMORY_WAIT_THRESHOLD =>
                {
                    (attempt.outcome, attempt.exempt) = (Outcome::Interrupted, true);
                    None
                }
                Err(error) => {
                    // Any server error other than 503 may follow a tool call.
                    let may_have_effects = self.run.job.submission.metadata.has_side_effects
                        && error.kind == ErrorKind::Unavailable
                        && response.metadata.is_sent
                        && response.metadata.http_status != Some(503);
                    if progress.first_token_at.is_none() && !error.kind.is_billable() && !may_have_effects {
                        (attempt.usage, attempt.usage_estimated) = (None, false);
                    }
                    attempt.code = error.code.clone();
                    let is_first_failure = retry::count_route_failures(self.run.job, &self.route) == 0;
                    let call_context = (self.run.job.id, is_first_failure, &*progress);
                    let attribution = scheduler.on_failure(reservation, &error, call_context, now, rng);
                    Some(Err((error, attribution)))
                }
            }
        });
    }

    /// Records that this call was dropped because `winner` was faster.
    pub fn cancel_in_favor_of(&self, winner: &UpstreamCall<'_>) {
        let winner_started_at = winner.get_progress().started_at;
        let CallState { permit, attempt, progress, result, .. } = &mut *self.state.lock();
        *result = None;
        self.run.worker.dispatcher.update_state(|scheduler, now, _| {
            attempt.ended = Some(now);
            attempt.outcome = if attempt.hedge { Outcome::HedgeDropped } else { Outcome::SlowRegion };
            if !attempt.hedge {
                scheduler.on_lost_to_hedge(
                    &permit.reservation,
                    progress,
                    now.duration_since(winner_started_at),
                    now,
                );
            }
        });
    }
}

/// The parameters of a foreground call without an output token limit.
pub(super) fn build_call_params<'a>(
    settings: &Settings,
    job: &'a Job,
    route: &'a Route,
    operation: Operation<'a>,
    request_options: RequestOptions,
) -> CallParams<'a> {
    CallParams {
        deployment: &route.deployment,
        api: route.api,
        operation,
        headers: &job.submission.headers,
        options: CallOptions {
            model: &route.name,
            max_output_tokens: settings.limits.max_output_tokens,
            can_stream: route.deployment.streaming,
            request_options,
            response_fields: job
                .submission
                .response
                .as_ref()
                .and_then(|context| context.overrides.as_deref()),
            ..CallOptions::default()
        },
        total_timeout: settings.timeouts.attempt,
        between_tokens_timeout: settings.timeouts.between_tokens,
    }
}

/// Zero for a request that is small enough to be stored inside its record.
pub(super) fn get_request_bytes(job: &Job) -> usize {
    job.submission.external_request_bytes.unwrap_or(0) as usize
}

fn record_metadata(attempt: &mut Attempt, metadata: &ResponseMetadata) {
    attempt.http_status = metadata.http_status;
    attempt.request_id.clone_from(&metadata.request_id);
    attempt.region.clone_from(&metadata.region);
    attempt.served_model.clone_from(&metadata.served_model);
}
