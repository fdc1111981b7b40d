//! Ends a call's attempt, and decides its effect on the job.

use serde_json::value::RawValue;

use super::{CallState, UpstreamCall};
use crate::job::Outcome;
use crate::policy::retry::{self, FailedCall};
use crate::policy::{CallReservation, FailureAttribution};
use crate::protocol::{CallError, ErrorKind, ModelResponse};
use crate::runtime::Time;
use crate::worker::call_outcome::{RunOutcome, build_output, report_attempt};
use crate::worker::{Worker, segments};

impl UpstreamCall<'_> {
    /// Finalizes the attempt. `probe_deadline` is the deadline for calls, or `None` to skip any probe.
    pub async fn evaluate_result(&self, probe_deadline: Option<Time>) -> RunOutcome {
        let result = self.state.lock().result.take();
        let (outcome, cause) = match result {
            None if self.background_call.initialized() => return RunOutcome::Detached,
            None => (RunOutcome::Retry(None), None),
            Some(Ok(model_response)) => (self.evaluate_response(model_response), None),
            Some(Err((error, attribution))) => {
                (self.evaluate_failure(&error, attribution, probe_deadline).await, Some(error.summary))
            }
        };
        let completion =
            if let RunOutcome::Succeeded(output) = &outcome { Some(&*output.result) } else { None };
        self.report_attempt(completion, cause.as_deref());
        outcome
    }

    /// Ends the attempt of a dropped call. `outcome` is `Interrupted` at the shutdown timeout or if a memory
    /// wait exhausted the invocation, and `Canceled` if the job is terminal or leased by another worker.
    pub fn abort(&self, outcome: Outcome) {
        {
            let attempt = &mut self.state.lock().attempt;
            (attempt.outcome, attempt.exempt) = (outcome, outcome == Outcome::Interrupted);
            attempt.ended.get_or_insert(self.run.worker.context.now());
        }
        self.report_attempt(None, None);
    }

    fn evaluate_response(&self, model_response: ModelResponse) -> RunOutcome {
        let CallState { permit, attempt, .. } = &mut *self.state.lock();
        let dispatcher = &self.run.worker.dispatcher;
        if dispatcher.read_state(|scheduler, now| scheduler.needs_verification(&permit.reservation, now)) {
            drop(self.run.worker.prober.start_probe(&self.route));
        }
        if model_response.hit_output_limit
            && permit.reservation.output_limit < permit.reservation.full_output_limit
        {
            attempt.outcome = Outcome::Truncated;
            return RunOutcome::Retry(None);
        }
        attempt.outcome = Outcome::Succeeded;
        if attempt.get_completed_segment().is_some() {
            return match segments::check_response(self.run.job, attempt, &model_response) {
                Ok(()) => RunOutcome::SegmentSucceeded(model_response.body.into()),
                Err(error) => RunOutcome::Retry(Some(error)),
            };
        }
        RunOutcome::Succeeded(build_output(
            self.run.job,
            &self.route,
            attempt,
            permit.reservation.request_options,
            model_response,
        ))
    }

    async fn evaluate_failure(
        &self,
        error: &CallError,
        attribution: FailureAttribution,
        probe_deadline: Option<Time>,
    ) -> RunOutcome {
        let Worker { dispatcher, prober, settings, context, .. } = self.run.worker;
        let should_probe = retry::should_probe(
            self.run.job,
            &self.state.lock().permit.reservation,
            attribution,
            error.kind,
            settings.limits.max_attempts,
        );
        let probe_result = match probe_deadline.filter(|_| should_probe) {
            Some(deadline) => Some(prober.wait_for_probe(&self.route, deadline).await),
            None => None,
        };
        let attribution = match (error.kind, probe_result) {
            (ErrorKind::Rejected { .. }, Some(probe_result)) => {
                dispatcher.update_state(|scheduler, now, _| {
                    scheduler.attribute_rejection(&self.route, error, probe_result, now)
                })
            }
            _ => attribution,
        };

        let CallState { permit, attempt, .. } = &mut *self.state.lock();
        let CallReservation { output_limit, request_options, metadata, .. } = permit.reservation;
        let call = FailedCall {
            route: &self.route,
            output_limit,
            request_options,
            prompt_tokens: metadata.prompt_tokens,
        };
        let (now, rng) = (context.now(), &mut *context.lock_rng());
        let decision = retry::decide_retry(self.run.job, call, error, (attribution, probe_result), now, rng);
        RunOutcome::from_decision(decision, &self.route, attempt, error)
    }

    fn report_attempt(&self, completion: Option<&RawValue>, cause: Option<&str>) {
        report_attempt(
            self.run.worker,
            self.run.job,
            &self.route,
            &self.state.lock().attempt,
            completion,
            cause,
        );
    }
}
