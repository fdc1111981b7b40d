//! Span helpers, and trace context propagation through the job record.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, Span};

use crate::job::Job;
use crate::runtime::Time;

const TRACEPARENT_HEADER: &str = "traceparent";
pub(super) const ERROR_TYPE: &str = "error.type";
pub(super) const JOB_ID: &str = "outlast.job.id";

#[derive(Clone, Default)]
pub(super) struct Attributes(pub Vec<KeyValue>);

impl Attributes {
    pub fn with(self, key: &'static str, value: impl Into<Value>) -> Attributes {
        self.with_optional(key, Some(value))
    }

    pub fn with_optional(mut self, key: &'static str, value: Option<impl Into<Value>>) -> Attributes {
        self.0.extend(value.map(|value| KeyValue::new(key, value)));
        self
    }

    pub fn with_count(self, key: &'static str, count: Option<impl Into<u64>>) -> Attributes {
        self.with_optional(key, count.map(|count| i64::try_from(count.into()).unwrap_or(i64::MAX)))
    }
}

pub(super) fn extract_context(job: &Job) -> Context {
    let header =
        job.submission.traceparent.iter().map(|value| (TRACEPARENT_HEADER.to_owned(), value.clone()));
    TraceContextPropagator::new().extract_with_context(&Context::new(), &header.collect::<HashMap<_, _>>())
}

pub(super) fn format_traceparent(span: &Span) -> Option<String> {
    let mut headers = HashMap::new();
    let context = Context::new().with_remote_span_context(span.span_context().clone());
    TraceContextPropagator::new().inject_context(&context, &mut headers);
    headers.remove(TRACEPARENT_HEADER)
}

pub(super) fn start_span(
    tracer: &SdkTracer,
    job: &Job,
    name: String,
    kind: SpanKind,
    start_time: Time,
) -> Span {
    let span = SpanBuilder::from_name(name).with_kind(kind).with_start_time(to_system_time(start_time));
    span.start_with_context(tracer, &extract_context(job))
}

/// Adds a completed span to the job's trace. Its status is error if `attributes` contains `error.type`.
pub(super) fn record_span(
    tracer: &SdkTracer,
    job: &Job,
    (name, kind): (String, SpanKind),
    (start_time, end_time): (Time, Time),
    attributes: Attributes,
) {
    let mut span = start_span(tracer, job, name, kind, start_time);
    if attributes.0.iter().any(|attribute| attribute.key.as_str() == ERROR_TYPE) {
        span.set_status(Status::error(""));
    }
    span.set_attributes(attributes.with(JOB_ID, job.id.to_string()).0);
    span.end_with_timestamp(to_system_time(end_time.max(start_time)));
}

fn to_system_time(time: Time) -> SystemTime {
    UNIX_EPOCH.checked_add(time.duration_since(Time(0))).unwrap_or(UNIX_EPOCH)
}
