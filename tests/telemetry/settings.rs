//! Export settings. An export failure is logged and does not affect jobs.

use std::fs::{self, File};

use axum::http::StatusCode;
use outlast::upstream::simulator::RegionServer;

use crate::collector::Collector;
use crate::support::prelude::*;

const ENDPOINT_SETTING: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// `outlast serve`, with its log in a file.
struct LoggedServe {
    _process: ChildGuard,
    directory: TempDir,
    _region_server: RegionServer,
}

impl LoggedServe {
    fn start(settings: &[(&str, &str)]) -> LoggedServe {
        let (directory, region) = (TempDir::new().unwrap(), Region::new("east", Profile::instant(), 1));
        let (region_server, log_file) =
            (region.listen().unwrap(), File::create(directory.path().join("log")).unwrap());
        let mut command = build_outlast_command(
            directory.path(),
            &build_azure_settings(&region_server.get_url(), settings),
        );
        let process = command
            .args(["serve", "--port", "0"])
            .stderr(log_file.try_clone().unwrap())
            .stdout(log_file)
            .spawn()
            .unwrap();
        LoggedServe { _process: ChildGuard(process), directory, _region_server: region_server }
    }

    /// Waits for a log line that contains `fragment`, and returns all such lines.
    async fn wait_for_log_lines(&self, fragment: &str) -> Vec<String> {
        let read_log = || fs::read_to_string(self.directory.path().join("log")).unwrap();
        wait_until(&format!("the log contains {fragment}"), async || read_log().contains(fragment)).await;
        read_log().lines().filter(|line| line.contains(fragment)).map(str::to_owned).collect()
    }

    async fn run_job(&self, traceparent: &str) -> Value {
        let listening_line = self.wait_for_log_lines("listening url=").await.remove(0);
        let request = create_client().post(format!("{}/chat", listening_line.split_once("url=").unwrap().1));
        let job =
            submit_job(request.header("traceparent", traceparent).json(&build_chat_request("hello"))).await;
        let job = wait_for_completion(&create_client(), &job).await;
        assert_eq!(job["status"], "succeeded");
        job
    }
}

#[tokio::test]
async fn invalid_export_setting_is_logged() {
    let collector = Collector::start().await;
    for (name, value, expected_message) in [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf"),
        (ENDPOINT_SETTING, "http://", "OTEL_EXPORTER_OTLP_ENDPOINT is not a URL"),
    ] {
        let serve = LoggedServe::start(&[(ENDPOINT_SETTING, &collector.url), (name, value)]);
        serve.run_job("").await;
        let log_lines = serve.wait_for_log_lines("export is off").await;
        assert!(
            log_lines.len() == 2 && log_lines.iter().all(|line| line.contains(expected_message)),
            "{log_lines:?}"
        );
    }
    assert_eq!(collector.received_data.lock().headers.len(), 0);
}

#[tokio::test]
async fn exports_are_compressed_when_configured() {
    let collector = Collector::start().await;
    collector.received_data.lock().status_override = Some(StatusCode::OK);
    let serve =
        LoggedServe::start(&[(ENDPOINT_SETTING, &collector.url), ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")]);
    serve.run_job("").await;
    wait_until("an export is received", async || !collector.received_data.lock().headers.is_empty()).await;
    assert_eq!(collector.received_data.lock().headers[0]["content-encoding"], "gzip");
}

#[tokio::test]
async fn unresponsive_collector_does_not_block_jobs() {
    let idle_listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/s3cret?key=s3cret", idle_listener.local_addr().unwrap());
    let serve = LoggedServe::start(&[(ENDPOINT_SETTING, &url), ("OTEL_EXPORTER_OTLP_TIMEOUT", "300")]);
    serve.run_job("").await;
    assert!(serve.wait_for_log_lines("export is failing").await[0].contains("timed out"));
    assert!(!serve.wait_for_log_lines("export").await.concat().contains("s3cret"));
}

#[tokio::test]
async fn collector_rejection_is_logged_once_and_export_resumes() {
    let collector = Collector::start().await;
    collector.received_data.lock().status_override = Some(StatusCode::UNAUTHORIZED);
    let serve = LoggedServe::start(&[(ENDPOINT_SETTING, &collector.url), ("OTEL_METRICS_EXPORTER", "none")]);
    for export_count in 1..=2 {
        serve.run_job("").await;
        wait_until("the export is rejected", async || {
            collector.received_data.lock().headers.len() >= export_count
        })
        .await;
    }
    collector.received_data.lock().status_override = None;

    let unsampled_job = serve.run_job("00-7c1e5a90b3d24f68a1c0e9d8b7f6a543-5d3c2b1a09f8e7d6-00").await;
    collector.wait_for_spans(&serve.run_job("").await, "job", 1).await;
    assert_eq!(serve.wait_for_log_lines("export works again").await.len(), 1);
    let failure_lines = serve.wait_for_log_lines("export is failing").await;
    assert!(failure_lines.len() == 1 && failure_lines[0].contains("401"), "{failure_lines:?}");
    let spans = &collector.received_data.lock().spans;
    assert!(spans.iter().all(|span| span.attributes["outlast.job.id"] != unsampled_job["id"]));
}
