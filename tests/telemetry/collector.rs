//! A mock OTLP/HTTP collector on loopback that decodes export requests.

use std::collections::BTreeMap;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{metric, number_data_point};
use opentelemetry_proto::tonic::trace::v1 as trace;
use prost::Message;

use crate::support::prelude::*;

#[derive(Clone, Debug)]
pub struct Span {
    pub proto: trace::Span,
    pub trace_id: String,
    pub id: String,
    pub parent_id: String,
    pub attributes: Value,
    pub resource: Value,
}

impl Span {
    pub fn has_failed(&self) -> bool {
        self.proto.status.as_ref().is_some_and(|status| status.code() == trace::status::StatusCode::Error)
    }
}

#[derive(Default)]
pub struct ReceivedData {
    pub spans: Vec<Span>,
    pub headers: Vec<HeaderMap>,
    pub body_bytes: Vec<u8>,
    /// If set, requests receive this status and their bodies are discarded.
    pub status_override: Option<StatusCode>,
    /// The latest points: metric name, attributes, and a counter's value or a histogram's count.
    points_by_instance: BTreeMap<String, Vec<(String, Value, u64)>>,
}

pub struct Collector {
    pub url: String,
    pub received_data: Arc<Mutex<ReceivedData>>,
}

impl Collector {
    pub async fn start() -> Collector {
        let received_data = Arc::<Mutex<ReceivedData>>::default();
        let url =
            start_mock_server(Router::new().fallback(handle_export).with_state(received_data.clone())).await;
        Collector { url, received_data }
    }

    /// Waits for at least `count` spans of `job` named `name`, and returns all matches sorted by start time.
    pub async fn wait_for_spans(&self, job: &Value, name: &str, count: usize) -> Vec<Span> {
        let mut spans = Vec::new();
        wait_until(&format!("{count} spans named {name} are received"), async || {
            spans = self.received_data.lock().spans.clone();
            spans.retain(|span| span.proto.name == name && span.attributes["outlast.job.id"] == job["id"]);
            spans.len() >= count
        })
        .await;
        spans.sort_by_key(|span| span.proto.start_time_unix_nano);
        spans
    }

    /// Waits until the points of `metric` that have `expected_attributes` sum to `expected_total`, across all
    /// processes.
    pub async fn wait_for_metric_total(&self, metric: &str, expected_attributes: Value, expected_total: u64) {
        wait_until(&format!("{metric} {expected_attributes} is {expected_total}"), async || {
            let received_data = self.received_data.lock();
            let points = received_data.points_by_instance.values().flatten();
            let points = points.filter(|(name, attributes, _)| {
                name == metric && has_attributes(attributes, &expected_attributes)
            });
            points.map(|(_, _, value)| value).sum::<u64>() == expected_total
        })
        .await;
    }
}

pub fn has_attributes(attributes: &Value, expected_attributes: &Value) -> bool {
    expected_attributes.as_object().unwrap().iter().all(|(key, value)| attributes[key] == *value)
}

async fn handle_export(
    State(received_data): State<Arc<Mutex<ReceivedData>>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> StatusCode {
    let mut received_data = received_data.lock();
    received_data.headers.push(headers);
    if let Some(status) = received_data.status_override {
        return status;
    }
    received_data.body_bytes.extend_from_slice(&body);
    match uri.path() {
        "/v1/traces" => received_data.record_spans(ExportTraceServiceRequest::decode(body).unwrap()),
        "/v1/metrics" => received_data.record_points(ExportMetricsServiceRequest::decode(body).unwrap()),
        _ => return StatusCode::NOT_FOUND,
    }
    StatusCode::OK
}

impl ReceivedData {
    fn record_spans(&mut self, request: ExportTraceServiceRequest) {
        for resource_spans in request.resource_spans {
            let resource = convert_attributes_to_json(&resource_spans.resource.unwrap().attributes);
            self.spans.extend(resource_spans.scope_spans.into_iter().flat_map(|scope| scope.spans).map(
                |proto| Span {
                    trace_id: encode_hex(&proto.trace_id),
                    id: encode_hex(&proto.span_id),
                    parent_id: encode_hex(&proto.parent_span_id),
                    attributes: convert_attributes_to_json(&proto.attributes),
                    resource: resource.clone(),
                    proto,
                },
            ));
        }
    }

    fn record_points(&mut self, request: ExportMetricsServiceRequest) {
        for resource_metrics in request.resource_metrics {
            let mut points = Vec::new();
            for metric in resource_metrics.scope_metrics.into_iter().flat_map(|scope| scope.metrics) {
                let mut add_point = |attributes: &[KeyValue], value| {
                    points.push((metric.name.clone(), convert_attributes_to_json(attributes), value));
                };
                match &metric.data {
                    Some(metric::Data::Histogram(histogram)) => {
                        for point in &histogram.data_points {
                            add_point(&point.attributes, point.count);
                        }
                    }
                    Some(metric::Data::Sum(sum)) => {
                        for point in &sum.data_points {
                            let Some(number_data_point::Value::AsInt(value)) = point.value else { continue };
                            add_point(&point.attributes, value as u64);
                        }
                    }
                    unexpected => panic!("unexpected metric type: {unexpected:?}"),
                }
            }
            let instance_id =
                convert_attributes_to_json(&resource_metrics.resource.unwrap().attributes)["service.instance.id"].to_string();
            self.points_by_instance.insert(instance_id, points);
        }
    }
}

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn convert_attributes_to_json(attributes: &[KeyValue]) -> Value {
    attributes
        .iter()
        .map(|pair| (pair.key.clone(), convert_value_to_json(pair.value.as_ref().unwrap())))
        .collect()
}

fn convert_value_to_json(any_value: &AnyValue) -> Value {
    match any_value.value.as_ref().unwrap() {
        any_value::Value::StringValue(text) => json!(text),
        any_value::Value::BoolValue(flag) => json!(flag),
        any_value::Value::IntValue(number) => json!(number),
        any_value::Value::DoubleValue(number) => json!(number),
        any_value::Value::ArrayValue(array) => array.values.iter().map(convert_value_to_json).collect(),
        unexpected => panic!("unexpected value type: {unexpected:?}"),
    }
}
