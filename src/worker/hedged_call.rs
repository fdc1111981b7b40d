//! A run's primary call and its optional concurrent hedge call.

use std::sync::OnceLock;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::sync::SetOnce;
use tokio::time::sleep;

use super::Worker;
use super::call_outcome::RunOutcome;
use super::dispatcher::CallPermit;
use super::stream_buffer::StreamBuffer;
use super::upstream_call::{RunContext, UpstreamCall, get_request_bytes};
use crate::job::{Attempt, BackgroundCall, Outcome};
use crate::policy::retry;
use crate::runtime::Time;

const PROGRESS_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct HedgedCall<'a> {
    run: RunContext<'a>,
    primary: UpstreamCall<'a>,
    hedge: OnceLock<UpstreamCall<'a>>,
}

impl<'a> HedgedCall<'a> {
    pub fn new(run: RunContext<'a>, permit: CallPermit) -> HedgedCall<'a> {
        HedgedCall { run, primary: UpstreamCall::new(run, permit, false), hedge: OnceLock::new() }
    }

    fn iter_calls(&self) -> impl Iterator<Item = &UpstreamCall<'a>> {
        std::iter::once(&self.primary).chain(self.hedge.get())
    }

    pub fn list_attempts(&self) -> Vec<Attempt> {
        self.iter_calls().map(UpstreamCall::get_attempt).collect()
    }

    /// Whether a 429 arrived while the claim was being stored, so the primary call must not be sent.
    pub fn is_revoked(&self) -> bool {
        self.primary.is_revoked()
    }

    /// A hedge never uses background mode.
    pub fn get_background_call(&self) -> &SetOnce<BackgroundCall> {
        &self.primary.background_call
    }

    pub fn abort(&self, outcome: Outcome) {
        self.iter_calls().for_each(|call| call.abort(outcome));
    }

    /// Also returns whether the successful call wrote the stream. A hedge running at `deadline` is dropped.
    pub async fn run(&self, request: &RawValue, deadline: Time) -> (RunOutcome, bool) {
        self.send_requests(request, deadline).await;
        let winner_number =
            self.iter_calls().find(|call| call.has_succeeded()).map(|call| call.attempt_number);
        let mut outcome = self.primary.evaluate_result(winner_number.is_none().then_some(deadline)).await;
        if let Some(hedge) = self.hedge.get() {
            outcome = match (outcome, hedge.evaluate_result(None).await) {
                (RunOutcome::Retry(None), outcome) | (outcome, RunOutcome::Retry(_)) => outcome,
                (outcome @ RunOutcome::Succeeded(_), _) | (_, outcome) => outcome,
            };
        }
        (outcome, winner_number.is_some() && winner_number == self.get_streaming_attempt())
    }

    async fn send_requests(&self, request: &RawValue, deadline: Time) {
        let primary = &self.primary;
        let mut primary_future = Box::pin(primary.send_request(request));
        let permit = tokio::select! {
            biased;
            () = &mut primary_future => return,
            permit = self.acquire_hedge_permit() => permit,
        };
        let hedge = self.hedge.get_or_init(|| UpstreamCall::new(self.run, permit, true));
        let mut hedge_future = Box::pin(hedge.send_request(request));

        // If one call fails, await the other.
        let (should_keep_hedge, finished_call) = tokio::select! {
            biased;
            () = &mut primary_future => (!self.has_won(primary), Some(primary)),
            () = &mut hedge_future => (self.has_won(hedge), Some(hedge)),
            is_hedge_ahead = self.wait_for_faster_call(hedge) => (is_hedge_ahead, None),
        };
        let ((winner, winner_future), (loser, loser_future)) = if should_keep_hedge {
            ((hedge, hedge_future), (primary, primary_future))
        } else {
            ((primary, primary_future), (hedge, hedge_future))
        };
        drop(loser_future);
        let has_finished = |call: &UpstreamCall<'_>| {
            finished_call.is_some_and(|finished_call| finished_call.attempt_number == call.attempt_number)
        };
        if !has_finished(loser) || loser.has_succeeded() {
            loser.cancel_in_favor_of(winner);
        }
        let winner_deadline = if should_keep_hedge { deadline } else { Time::NEVER };
        if !has_finished(winner)
            && self.run.worker.context.run_with_deadline(winner_deadline, winner_future).await.is_none()
        {
            hedge.cancel_in_favor_of(primary);
        }
    }

    fn get_streaming_attempt(&self) -> Option<u32> {
        self.run.stream_buffer.and_then(StreamBuffer::get_streaming_attempt)
    }

    fn has_won(&self, call: &UpstreamCall<'_>) -> bool {
        call.has_succeeded()
            && self.get_streaming_attempt().is_none_or(|attempt_number| attempt_number == call.attempt_number)
    }

    /// Returns once the primary call is overdue and a hedge is permitted.
    async fn acquire_hedge_permit(&self) -> CallPermit {
        let Worker { dispatcher, settings, context, .. } = self.run.worker;
        if self.primary.alternatives.is_empty() {
            return std::future::pending().await;
        }
        // A split job is limited by quota, which a hedge would only consume.
        let can_hedge = retry::can_hedge(self.run.job, settings.limits.max_attempts)
            && self.run.segment.is_none_or(|segment| segment.is_whole_request());
        // `check_overdue` also updates the scheduler, which shifts traffic away from slow deployments.
        let should_hedge = || {
            self.primary.check_overdue()
                && can_hedge
                && self.get_streaming_attempt().is_none()
                && !context.get_shutdown().is_requested()
        };
        loop {
            let elapsed = context.now().duration_since(self.primary.get_progress().started_at);
            sleep(PROGRESS_POLL_INTERVAL.max(elapsed / 20)).await;
            let Some(hedge_request) = should_hedge().then(|| self.primary.build_hedge_request()).flatten()
            else {
                continue;
            };
            let mut queue_guard = dispatcher.enqueue(hedge_request);
            while should_hedge() {
                match tokio::time::timeout(PROGRESS_POLL_INTERVAL, queue_guard.wait_for_permit()).await {
                    // A hedge sends its own copy of the request.
                    Ok(Ok(permit))
                        if should_hedge() && self.run.memory.try_grow(get_request_bytes(self.run.job)) =>
                    {
                        return permit;
                    }
                    Ok(_) => break,
                    Err(_) => {}
                }
            }
        }
    }

    /// Waits until a call writes the stream, or is not overdue and has more output. True if it is the hedge.
    async fn wait_for_faster_call(&self, hedge: &UpstreamCall<'_>) -> bool {
        let is_ahead =
            |call: &UpstreamCall<'_>, other_call: &UpstreamCall<'_>| match self.get_streaming_attempt() {
                Some(attempt_number) => attempt_number == call.attempt_number,
                None => {
                    !call.check_overdue()
                        && call.get_progress().output_bytes > other_call.get_progress().output_bytes
                }
            };
        loop {
            sleep(PROGRESS_POLL_INTERVAL).await;
            match (is_ahead(&self.primary, hedge), is_ahead(hedge, &self.primary)) {
                (false, false) => {}
                (_, is_hedge_ahead) => return is_hedge_ahead,
            }
        }
    }
}
