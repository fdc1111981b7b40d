//! Spans and metrics for model calls, following the GenAI semantic conventions.

use opentelemetry::trace::SpanKind;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::export::{self, Exporters};
use super::metrics::Metrics;
use super::spans::{self, Attributes, ERROR_TYPE};
use crate::job::{Attempt, Job, Outcome};
use crate::policy::Route;
use crate::protocol::Usage;
use crate::runtime::Time;

const MAX_LABEL_BYTES: usize = 128;

/// The only fields of a model response that telemetry reads.
#[derive(Default, Deserialize)]
struct Completion {
    id: Option<String>,
    model: Option<String>,
    #[serde(default)]
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    finish_reason: Option<String>,
}

/// `now` is the end time of a call that was dropped in flight.
pub fn record_call(job: &Job, route: &Route, attempt: &Attempt, response: Option<&RawValue>, now: Time) {
    let Some(exporters) = export::get_exporters() else { return };
    let url = route.deployment.endpoint.get_base_url();
    let is_azure = route.deployment.endpoint.should_use_api_key_header();
    let service_attributes = Attributes::default()
        .with("gen_ai.provider.name", if is_azure { "azure.ai.openai" } else { "openai" })
        .with_optional("server.address", url.host_str().map(str::to_owned))
        .with_count("server.port", url.port_or_known_default());
    let completion =
        response.and_then(|response| serde_json::from_str(response.get()).ok()).unwrap_or_default();
    let call =
        Call { job, model: route.get_model(), attempt, ended_at: attempt.ended.unwrap_or(now), completion };
    let labels = call.build_labels(service_attributes);
    if let Some(metrics) = &exporters.metrics {
        call.record_metrics(metrics, &labels);
    }
    call.record_span(exporters, labels);
}

/// Records a span for a call whose worker crashed. Its duration is unknown, so no metric is recorded.
pub(super) fn record_interrupted_call(exporters: &Exporters, job: &Job, attempt: &Attempt) {
    let (model, ended_at) = (&job.submission.model, attempt.ended.unwrap_or(attempt.started));
    let call = Call { job, model, attempt, ended_at, completion: Completion::default() };
    call.record_span(exporters, call.build_labels(Attributes::default()));
}

struct Call<'a> {
    job: &'a Job,
    model: &'a str,
    attempt: &'a Attempt,
    ended_at: Time,
    completion: Completion,
}

impl Call<'_> {
    fn get_operation_name(&self) -> &'static str {
        self.job.submission.api.get_protocol().get_operation_name()
    }

    /// The low-cardinality attributes shared by the span and the metrics.
    fn build_labels(&self, service_attributes: Attributes) -> Attributes {
        let outcome = self.attempt.outcome;
        let has_failed = !matches!(
            outcome,
            Outcome::Succeeded | Outcome::Truncated | Outcome::HedgeDropped | Outcome::Canceled
        );
        service_attributes
            .with("gen_ai.operation.name", self.get_operation_name())
            .with("gen_ai.request.model", self.model.to_owned())
            .with_optional("gen_ai.response.model", sanitize_label(&self.completion.model))
            .with("outlast.deployment", self.attempt.deployment.clone())
            .with("outlast.attempt.outcome", outcome.to_string())
            .with_optional(ERROR_TYPE, has_failed.then(|| outcome.to_string()))
    }

    /// The conventions do not allow estimated usage.
    fn get_reported_usage(&self) -> Option<Usage> {
        self.attempt.usage.filter(|_| !self.attempt.usage_estimated)
    }

    fn get_first_chunk_seconds(&self) -> Option<f64> {
        self.attempt.first_token.map(|time| time.duration_since(self.attempt.started).as_secs_f64())
    }

    fn record_metrics(&self, metrics: &Metrics, labels: &Attributes) {
        let duration = self.ended_at.duration_since(self.attempt.started);
        metrics.call_duration.record(duration.as_secs_f64(), &labels.0);
        if let Some(seconds) = self.get_first_chunk_seconds() {
            metrics.time_to_first_chunk.record(seconds, &labels.0);
        }
        let usage = self.get_reported_usage().unwrap_or_default();
        metrics.call_input_tokens.record(usage.prompt_tokens, &labels.0);
        metrics.call_output_tokens.record(usage.completion_tokens, &labels.0);
        let labels = labels.clone().with("gen_ai.token.modality", "unknown");
        let token_counts = [
            (&metrics.input_tokens, usage.prompt_tokens),
            (&metrics.output_tokens, usage.completion_tokens),
            (&metrics.reasoning_tokens, usage.reasoning_tokens),
        ];
        for (counter, tokens) in token_counts.into_iter().filter(|(_, tokens)| *tokens > 0) {
            counter.add(tokens, &labels.0);
        }
    }

    fn record_span(&self, exporters: &Exporters, labels: Attributes) {
        let Some(tracer) = &exporters.tracer else { return };
        let (attempt, usage) = (self.attempt, self.get_reported_usage());
        let finish_reasons =
            self.completion.choices.iter().filter_map(|choice| sanitize_label(&choice.finish_reason));
        let finish_reasons: Vec<opentelemetry::StringValue> = finish_reasons.map(Into::into).collect();
        let finish_reasons =
            (!finish_reasons.is_empty()).then(|| opentelemetry::Value::Array(finish_reasons.into()));
        let choice_count = Some(self.job.submission.metadata.choices).filter(|count| *count > 1);
        let reasoning_tokens = usage.map(|usage| usage.reasoning_tokens).filter(|tokens| *tokens > 0);
        let attributes = labels
            .with_count("gen_ai.request.max_tokens", attempt.output_limit)
            .with_count("gen_ai.request.choice.count", choice_count)
            .with_optional("gen_ai.request.stream", attempt.first_token.map(|_| true))
            .with_optional("gen_ai.response.id", sanitize_label(&self.completion.id))
            .with_optional("gen_ai.response.finish_reasons", finish_reasons)
            .with_optional("gen_ai.response.time_to_first_chunk", self.get_first_chunk_seconds())
            .with_count("gen_ai.usage.input_tokens", usage.map(|usage| usage.prompt_tokens))
            .with_count("gen_ai.usage.output_tokens", usage.map(|usage| usage.completion_tokens))
            .with_count("gen_ai.usage.reasoning.output_tokens", reasoning_tokens)
            .with_count("http.response.status_code", attempt.http_status)
            .with_count("outlast.attempt.number", Some(attempt.number))
            .with("outlast.attempt.hedge", attempt.hedge)
            .with_optional("outlast.attempt.request_id", attempt.request_id.clone())
            .with_optional("outlast.attempt.region", attempt.region.clone())
            .with_optional("outlast.attempt.code", attempt.code.clone());
        let span_descriptor = (format!("{} {}", self.get_operation_name(), self.model), SpanKind::Client);
        spans::record_span(tracer, self.job, span_descriptor, (attempt.started, self.ended_at), attributes);
    }
}

/// Accepts only short printable ASCII without spaces, so that a server cannot put free text into a trace.
fn sanitize_label(text: &Option<String>) -> Option<String> {
    let is_valid = |text: &&String| {
        (1..=MAX_LABEL_BYTES).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
    };
    text.as_ref().filter(is_valid).cloned()
}
