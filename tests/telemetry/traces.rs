use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use outlast::runtime::RuntimeContext;
use outlast::storage::{AzureStore, JobRepository};

use crate::collector::{Collector, Span, has_attributes};
use crate::support::host::OutputStream;
use crate::support::prelude::*;

const PROMPT: &str = "a private question";
const COLLECTOR_KEY: &str = "collector-key-51d0";
const CLIENT_TRACE_ID: &str = "7c1e5a90b3d24f68a1c0e9d8b7f6a543";
const CLIENT_SPAN_ID: &str = "5d3c2b1a09f8e7d6";
const CALL_SPAN_NAME: &str = "chat gpt-test";

#[track_caller]
fn assert_attributes(span: &Span, expected: Value) {
    assert!(
        has_attributes(&span.attributes, &expected),
        "{:#} does not include all of {expected:#}",
        span.attributes
    );
}

#[tokio::test]
async fn job_has_one_trace_across_processes_without_private_data() {
    let collector = Collector::start().await;
    let app = HostedAppBuilder::default()
        .with_setting("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .with_setting("OTEL_EXPORTER_OTLP_HEADERS", format!("authorization=Bearer%20{COLLECTOR_KEY}"))
        .with_setting("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=staging")
        .with_setting("OTEL_METRIC_EXPORT_INTERVAL", 200)
        .start()
        .await;

    let retried_job = check_retried_job_joins_client_trace(&app, &collector).await;
    check_call_and_token_metrics(&collector, &retried_job).await;
    let rejected_job = check_rejected_job_status_and_duplicate_link(&app, &collector).await;
    check_next_worker_reports_interrupted_call(&app, &collector).await;

    let (received, log) = (collector.received_data.lock(), app.host.get_log().get_text());
    let expected_authorization = format!("Bearer {COLLECTOR_KEY}");
    assert!(received.headers.iter().all(|headers| headers["authorization"] == expected_authorization));
    let exported_text = String::from_utf8_lossy(&received.body_bytes);
    let [retried_job_token, rejected_job_token] =
        [&retried_job, &rejected_job].map(|job| get_status_url(job).split_once("token=").unwrap().1);
    let result_prefix = &get_result_text(&retried_job)[..30];
    for secret in [
        PROMPT,
        result_prefix,
        retried_job_token,
        rejected_job_token,
        REGION_KEY,
        COLLECTOR_KEY,
        app.get_host_key(),
    ] {
        assert!(!exported_text.contains(secret), "{secret} leaked into the export or the log");
        assert!(!log.contains(secret), "{secret} leaked into the export or the log");
    }
    assert!(log.lines().all(|line| line.len() < 400 && line.starts_with("20")), "{log}");
    let stderr = app.host.get_log().list_lines(OutputStream::Stderr);
    assert!(stderr.iter().all(|line| line.contains("WARN") && line.contains("job revived")), "{stderr:?}");
    app.assert_no_violations();
}

async fn check_retried_job_joins_client_trace(app: &HostedApp, collector: &Collector) -> Value {
    enqueue_error(app.get_east_region(), 500, "InternalServerError", &format!("failed to process {PROMPT}"));
    // The `traceparent` header is unsampled (flags 00), like the header that .NET adds.
    let traceparent = format!("00-{CLIENT_TRACE_ID}-{CLIENT_SPAN_ID}-00");
    let request = app.post("/api/chat").header("traceparent", traceparent);
    let job = submit_job(request.json(&build_chat_request(PROMPT))).await;
    let job = wait_for_completion(&app.client, &job).await;
    assert_outcomes(&job, &["outage", "succeeded"]);

    let [root_span] = &collector.wait_for_spans(&job, "accept job", 1).await[..] else {
        panic!("expected 1 accept span")
    };
    assert_eq!(&*root_span.trace_id, CLIENT_TRACE_ID);
    assert_eq!(&*root_span.parent_id, CLIENT_SPAN_ID);
    assert_eq!(root_span.proto.kind(), SpanKind::Server);
    assert_eq!(root_span.resource["service.name"], "outlast");
    assert_eq!(root_span.resource["deployment.environment.name"], "staging");
    let [job_span] = &collector.wait_for_spans(&job, "job", 1).await[..] else {
        panic!("expected 1 job span")
    };
    assert_attributes(
        job_span,
        json!({"outlast.job.status": "succeeded", "outlast.job.calls": 2, "error.type": null}),
    );
    let [failed_span, success_span] = &collector.wait_for_spans(&job, CALL_SPAN_NAME, 2).await[..] else {
        panic!("expected 2 call spans")
    };
    let wait_spans = collector.wait_for_spans(&job, "wait in queue", 1).await;
    for span in wait_spans.iter().chain([job_span, failed_span, success_span]) {
        assert_eq!((&span.trace_id, &span.parent_id), (&root_span.trace_id, &root_span.id));
        assert_ne!(span.resource["service.instance.id"], root_span.resource["service.instance.id"]);
    }
    assert!(wait_spans[0].proto.end_time_unix_nano <= failed_span.proto.start_time_unix_nano);
    let queue_seconds: f64 =
        wait_spans.iter().filter_map(|wait_span| wait_span.attributes["outlast.wait.worker"].as_f64()).sum();
    assert_eq!((queue_seconds * 1000.0).round(), job["timing"]["queue_ms"].as_f64().unwrap());

    assert!(failed_span.has_failed() && !success_span.has_failed());
    assert_attributes(
        failed_span,
        json!({"error.type": "outage", "http.response.status_code": 500, "gen_ai.usage.input_tokens": null}),
    );
    let result = &job["result"];
    assert_eq!(success_span.proto.kind(), SpanKind::Client);
    assert_attributes(
        success_span,
        json!({
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "azure.ai.openai",
            "gen_ai.request.model": MODEL,
            "gen_ai.response.id": result["id"],
            "gen_ai.response.model": result["model"],
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.usage.input_tokens": result["usage"]["prompt_tokens"],
            "gen_ai.usage.output_tokens": result["usage"]["completion_tokens"],
            "server.address": "127.0.0.1",
            "outlast.deployment": "east",
            "outlast.attempt.number": 2,
            "outlast.attempt.request_id": job["attempts"][1]["request_id"],
        }),
    );
    job
}

async fn check_call_and_token_metrics(collector: &Collector, job: &Value) {
    let get_token_count = |usage_field: &str| job["result"]["usage"][usage_field].as_u64().unwrap();
    let build_east_attributes = || json!({"outlast.deployment": "east", "gen_ai.request.model": MODEL});
    for (metric, attributes, expected_total) in [
        ("gen_ai.client.inference.duration", build_east_attributes(), 2),
        ("gen_ai.client.inference.duration", json!({"error.type": "outage"}), 1),
        ("gen_ai.client.inference.time_to_first_chunk", build_east_attributes(), 1),
        (
            "gen_ai.client.inference.usage.input_tokens",
            build_east_attributes(),
            get_token_count("prompt_tokens"),
        ),
        (
            "gen_ai.client.inference.usage.output_tokens",
            build_east_attributes(),
            get_token_count("completion_tokens"),
        ),
        ("outlast.job.accepted", json!({"outlast.job.class": "interactive"}), 1),
        ("outlast.job.duration", json!({"outlast.job.status": "succeeded"}), 1),
        ("outlast.job.wait", json!({"outlast.wait.reason": "worker"}), 1),
    ] {
        collector.wait_for_metric_total(metric, attributes, expected_total).await;
    }
}

async fn check_rejected_job_status_and_duplicate_link(app: &HostedApp, collector: &Collector) -> Value {
    enqueue_error(app.get_east_region(), 400, "content_filter", &format!("rejected {PROMPT}"));
    let build_request = || {
        let invalid_traceparent = format!("00-{}", "x".repeat(52));
        app.post("/api/chat")
            .header("traceparent", invalid_traceparent)
            .header("idempotency-key", "k")
            .json(&build_chat_request(PROMPT))
    };
    let job = wait_for_completion(&app.client, &submit_job(build_request()).await).await;
    build_request().send().await.unwrap().error_for_status().unwrap();

    let [root_span, duplicate_span] = &collector.wait_for_spans(&job, "accept job", 2).await[..] else {
        panic!("expected 2 accept spans")
    };
    assert_eq!((&*root_span.parent_id, root_span.proto.links.len()), ("", 0));
    assert_eq!(duplicate_span.proto.links[0].span_id, root_span.proto.span_id);
    let job_span = &collector.wait_for_spans(&job, "job", 1).await[0];
    assert!(job_span.has_failed() && job_span.trace_id == root_span.trace_id);
    assert_attributes(job_span, json!({"error.type": "content_filter", "outlast.job.status": "failed"}));
    collector.wait_for_metric_total("outlast.job.duration", json!({"error.type": "content_filter"}), 1).await;
    collector.wait_for_metric_total("outlast.job.accepted", json!({}), 2).await;
    job
}

async fn check_next_worker_reports_interrupted_call(app: &HostedApp, collector: &Collector) {
    let (east_region, initial_call_count) =
        (app.get_east_region(), app.get_east_region().get_call_log().len());
    east_region.enqueue_responses([MockResponse::new_hanging()]);
    let job = app.submit_prompt(PROMPT).await;
    let wait_span = collector.wait_for_spans(&job, "wait in queue", 1).await.remove(0);
    wait_until("the upstream call is in flight", async || {
        east_region.get_call_log().len() > initial_call_count
    })
    .await;
    app.workers[0].kill_handler().await.unwrap();

    // Expire the lease directly, instead of waiting for its expiry.
    let repository = JobRepository::new(
        Arc::new(AzureStore::new(&app.azurite.get_storage_settings()).unwrap()),
        RuntimeContext::for_production(),
    );
    let mut versioned_job =
        repository.read_job(get_string_field(&job, "id").parse().unwrap()).await.unwrap().unwrap();
    let lease_update = repository.update_job(&mut versioned_job, |job, _| {
        job.lease.as_mut().map(|lease| lease.until = Time(0)).is_some()
    });
    assert!(lease_update.await.unwrap());

    assert_outcomes(&wait_for_completion(&app.client, &job).await, &["interrupted", "succeeded"]);
    let [interrupted_span, success_span] = &collector.wait_for_spans(&job, CALL_SPAN_NAME, 2).await[..]
    else {
        panic!("expected 2 call spans")
    };
    assert_attributes(interrupted_span, json!({"error.type": "interrupted", "outlast.attempt.number": 1}));
    assert_eq!([&interrupted_span.parent_id, &success_span.parent_id], [&wait_span.parent_id; 2]);
}
