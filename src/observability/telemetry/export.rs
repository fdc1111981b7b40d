use std::sync::OnceLock;
use std::time::Duration;

use opentelemetry::metrics::MeterProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::{
    ExporterBuildError, MetricExporter, SpanExporter, WithExportConfig, WithHttpConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider};
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracer, SdkTracerProvider,
};

use super::collector::CollectorClient;
use super::config::{ExportTarget, Variables};
use super::metrics::Metrics;
use crate::config::Mode;
use crate::runtime::net::LazyClient;

/// Shorter than the SDK's 5 s and 60 s: the host stops a handler with SIGKILL, so nothing is flushed at exit.
const SPAN_EXPORT_DELAY: Duration = Duration::from_millis(500);
const METRIC_EXPORT_INTERVAL: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

const PACKAGE_NAME: &str = env!("CARGO_PKG_NAME");
const PACKAGE_VERSION: &str = env!("CARGO_PKG_VERSION");
const ENVIRONMENT: Variables<fn(&str) -> Option<String>> = Variables(|name| std::env::var(name).ok());

static EXPORTERS: OnceLock<Exporters> = OnceLock::new();

/// At least one field is `Some`.
pub(super) struct Exporters {
    pub tracer: Option<SdkTracer>,
    pub metrics: Option<Metrics>,
}

/// Returns `None` if export is disabled; this check is then the only cost of instrumentation.
pub(super) fn get_exporters() -> Option<&'static Exporters> {
    EXPORTERS.get()
}

/// Must be called inside the tokio runtime. Performs no I/O. An invalid setting disables only its signal.
pub fn start_export(mode: Mode) {
    let (client, resource) = (LazyClient::new(CONNECT_TIMEOUT), OnceLock::new());
    let get_resource = || resource.get_or_init(build_resource).clone();
    let tracer = start_exporter("traces", &client, |url, collector| {
        build_tracer(url, collector, get_resource(), mode)
    });
    let metrics =
        start_exporter("metrics", &client, |url, collector| build_metrics(url, collector, get_resource()));
    if tracer.is_some() || metrics.is_some() {
        EXPORTERS.get_or_init(|| Exporters { tracer, metrics });
    }
}

fn start_exporter<T>(
    signal: &'static str,
    client: &LazyClient,
    build_exporter: impl FnOnce(&str, CollectorClient) -> Result<T, ExporterBuildError>,
) -> Option<T> {
    let try_start = |ExportTarget { url, timeout }| {
        let exporter = build_exporter(url.as_str(), CollectorClient::new(signal, timeout, client.clone()));
        let exporter = exporter.map_err(|error| error.to_string().replace(url.as_str(), "the endpoint"))?;
        tracing::info!(signal, collector = url.origin().ascii_serialization(), "export is on");
        Ok(exporter)
    };
    let result = ENVIRONMENT.resolve_target(signal).transpose()?.and_then(try_start);
    result.inspect_err(|problem: &String| tracing::error!(signal, problem, "export is off")).ok()
}

fn build_tracer(
    url: &str,
    collector: CollectorClient,
    resource: Resource,
    mode: Mode,
) -> Result<SdkTracer, ExporterBuildError> {
    let exporter =
        SpanExporter::builder().with_http().with_endpoint(url).with_http_client(collector).build()?;
    let delay = ENVIRONMENT.get_duration("OTEL_BSP_SCHEDULE_DELAY").unwrap_or(SPAN_EXPORT_DELAY);
    let processor = BatchSpanProcessor::builder(exporter)
        .with_batch_config(BatchConfigBuilder::default().with_scheduled_delay(delay).build());
    let mut provider =
        SdkTracerProvider::builder().with_resource(resource).with_span_processor(processor.build());
    // .NET may add an unsampled `traceparent` to requests, so parent-based sampling would drop every trace.
    if mode == Mode::Hosted && ENVIRONMENT.get("OTEL_TRACES_SAMPLER").is_none() {
        provider = provider.with_sampler(Sampler::AlwaysOn);
    }
    Ok(provider.build().tracer_with_scope(build_scope()))
}

fn build_metrics(
    url: &str,
    collector: CollectorClient,
    resource: Resource,
) -> Result<Metrics, ExporterBuildError> {
    let exporter =
        MetricExporter::builder().with_http().with_endpoint(url).with_http_client(collector).build()?;
    let interval = ENVIRONMENT.get_duration("OTEL_METRIC_EXPORT_INTERVAL").unwrap_or(METRIC_EXPORT_INTERVAL);
    let reader = PeriodicReader::builder(exporter).with_interval(interval).build();
    let provider = SdkMeterProvider::builder().with_resource(resource).with_reader(reader).build();
    let metrics = Metrics::new(&provider.meter_with_scope(build_scope()));
    // Dropping the provider would stop the export.
    opentelemetry::global::set_meter_provider(provider);
    Ok(metrics)
}

fn build_scope() -> InstrumentationScope {
    InstrumentationScope::builder(PACKAGE_NAME).with_version(PACKAGE_VERSION).build()
}

/// Later attribute sources override earlier ones.
fn build_resource() -> Resource {
    Resource::builder_empty()
        .with_service_name(ENVIRONMENT.get("WEBSITE_SITE_NAME").unwrap_or(PACKAGE_NAME.to_owned()))
        .with_attribute(KeyValue::new("service.version", PACKAGE_VERSION))
        // Each process counts from zero, so processes must not share a time series.
        .with_attribute(KeyValue::new("service.instance.id", format!("{:032x}", rand::random::<u128>())))
        .with_detectors(&[Box::new(TelemetryResourceDetector), Box::new(EnvResourceDetector::new())])
        .with_attributes(ENVIRONMENT.get("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}
