//! Spans and metrics for a job's acceptance, waits and completion.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::{Span as _, SpanKind, TraceContextExt};
use opentelemetry_sdk::trace::Span;

use super::calls::record_interrupted_call;
use super::export::{self, Exporters};
use super::spans::{self, Attributes, ERROR_TYPE, JOB_ID};
use crate::job::{Code, Job, JobId, Outcome, Status, Timing};
use crate::runtime::Time;

/// The parent of all other spans of a job.
pub struct AcceptSpan {
    id: JobId,
    span: Option<Span>,
}

impl AcceptSpan {
    /// Starts a child of the client's span, and replaces the job's `traceparent` with the new span's.
    pub fn start(job: &mut Job) -> AcceptSpan {
        let span = export::get_exporters().and_then(|exporters| exporters.tracer.as_ref()).map(|tracer| {
            let created_at = job.id.get_created_at();
            let mut span = spans::start_span(tracer, job, "accept job".into(), SpanKind::Server, created_at);
            let attributes = build_labels(job).with_optional("outlast.client", job.submission.client.clone());
            span.set_attributes(attributes.0);
            Arc::make_mut(&mut job.submission).traceparent = spans::format_traceparent(&span);
            span
        });
        AcceptSpan { id: job.id, span }
    }

    /// `result` may hold an earlier job with the same idempotency key.
    pub fn end(self, result: Result<&Job, Code>) {
        let Some(Exporters { metrics, .. }) = export::get_exporters() else { return };
        if let (Some(metrics), Ok(job)) = (metrics, result)
            && job.id == self.id
        {
            metrics.jobs_accepted.add(1, &build_labels(job).0);
        }
        let Some(mut span) = self.span else { return };
        match result {
            Ok(job) => {
                span.set_attribute(KeyValue::new(JOB_ID, job.id.to_string()));
                if job.submission.traceparent != spans::format_traceparent(&span) {
                    span.add_link(spans::extract_context(job).span().span_context().clone(), Vec::new());
                }
            }
            Err(code) => {
                span.set_attribute(KeyValue::new(ERROR_TYPE, code.as_str()));
                span.set_status(opentelemetry::trace::Status::error(""));
            }
        }
    }
}

/// The job's state before an update, used to determine what changed.
#[derive(Clone, Copy)]
pub struct JobSnapshot {
    status: Status,
    timing: Timing,
    timing_updated_at: Time,
    first_running_attempt: Option<u32>,
}

impl JobSnapshot {
    pub fn from_job(job: &Job) -> JobSnapshot {
        let running_attempt = job.attempts.iter().find(|attempt| attempt.outcome == Outcome::Running);
        JobSnapshot {
            status: job.status,
            timing: job.timing,
            timing_updated_at: job.timing_updated_at,
            first_running_attempt: running_attempt.map(|attempt| attempt.number),
        }
    }

    pub fn is_terminal(&self) -> bool {
        self.status.is_terminal()
    }
}

/// Called only by the process that stored the change, so each change is recorded once.
pub fn record_job_change(previous: JobSnapshot, job: &Job) {
    let ended_at = job.ended.filter(|_| !previous.is_terminal());
    if ended_at.is_some() {
        tracing::info!(
            job = %job.id,
            status = %job.status,
            error = job.error.as_ref().map(|error| error.code.as_str()),
            calls = job.get_call_count(),
            queue_ms = job.timing.queue_ms,
            wait_ms = job.timing.get_delay_ms(),
            model_ms = job.timing.get_model_ms(),
            "job ended"
        );
    }
    let Some(exporters) = export::get_exporters() else { return };
    if let Some(first_attempt_number) = previous.first_running_attempt {
        let interrupted_attempts = job.attempts.iter().filter(|attempt| {
            attempt.number >= first_attempt_number
                && attempt.outcome == Outcome::Interrupted
                && !attempt.exempt
        });
        interrupted_attempts.for_each(|attempt| record_interrupted_call(exporters, job, attempt));
    }
    if let Some(tracer) = &exporters.tracer
        && previous.status == Status::Queued
        && job.timing_updated_at > previous.timing_updated_at
    {
        let mut attributes = Attributes::default();
        for (wait, previous_wait) in list_waits(job.timing).into_iter().zip(list_waits(previous.timing)) {
            let seconds = wait.duration.saturating_sub(previous_wait.duration).as_secs_f64();
            attributes = attributes.with_optional(wait.attribute, (seconds > 0.0).then_some(seconds));
        }
        let span_descriptor = ("wait in queue".into(), SpanKind::Internal);
        spans::record_span(
            tracer,
            job,
            span_descriptor,
            (previous.timing_updated_at, job.timing_updated_at),
            attributes,
        );
    }
    if let Some(ended_at) = ended_at {
        record_job_end(exporters, job, ended_at);
    }
}

fn record_job_end(exporters: &Exporters, job: &Job, ended_at: Time) {
    let error = job.error.as_ref().filter(|_| job.status == Status::Failed).map(|error| error.code.as_str());
    let final_labels = build_labels(job)
        .with("outlast.job.status", job.status.to_string())
        .with("outlast.job.degraded", job.degraded.is_some())
        .with_optional(ERROR_TYPE, error);
    let created_at = job.id.get_created_at();
    if let Some(metrics) = &exporters.metrics {
        metrics.job_duration.record(ended_at.duration_since(created_at).as_secs_f64(), &final_labels.0);
        for Wait { reason, duration, .. } in list_waits(job.timing) {
            let labels = build_labels(job).with("outlast.wait.reason", reason);
            metrics.job_wait.record(duration.as_secs_f64(), &labels.0);
        }
        let discarded_usage = job.sum_discarded_usage();
        let tokens = discarded_usage.prompt_tokens.saturating_add(discarded_usage.completion_tokens);
        metrics.discarded_tokens.add(tokens, &build_labels(job).0);
    }
    if let Some(tracer) = &exporters.tracer {
        let attributes = final_labels.with_count("outlast.job.calls", Some(job.get_call_count()));
        spans::record_span(
            tracer,
            job,
            ("job".into(), SpanKind::Internal),
            (created_at, ended_at),
            attributes,
        );
    }
}

fn build_labels(job: &Job) -> Attributes {
    Attributes::default()
        .with("outlast.job.model", job.submission.model.clone())
        .with("outlast.job.class", job.submission.class.to_string())
}

struct Wait {
    reason: &'static str,
    attribute: &'static str,
    duration: Duration,
}

fn list_waits(timing: Timing) -> [Wait; 3] {
    [
        ("worker", "outlast.wait.worker", timing.queue_ms),
        ("quota", "outlast.wait.quota", timing.quota_wait_ms),
        ("backoff", "outlast.wait.backoff", timing.backoff_ms),
    ]
    .map(|(reason, attribute, ms)| Wait { reason, attribute, duration: Duration::from_millis(ms) })
}
