//! Requests with a file in base64, through the built binary and real storage.

use reqwest::RequestBuilder;

use crate::support::prelude::*;

/// A model service that records the size of the last request body.
struct MockService {
    url: String,
    received_bytes: Arc<AtomicUsize>,
}

impl MockService {
    async fn start() -> MockService {
        let received_bytes = Arc::<AtomicUsize>::default();
        let byte_counter = received_bytes.clone();
        let router = Router::new().fallback(async move |body: Body| {
            byte_counter.store(axum::body::to_bytes(body, usize::MAX).await.unwrap().len(), Ordering::SeqCst);
            let choice = json!({"index": 0, "message": {"role": "assistant", "content": "read"}, "finish_reason": "stop"});
            Json(json!({"object": "chat.completion", "choices": [choice]}))
        });
        MockService { url: start_mock_server(router).await, received_bytes }
    }

    async fn run_file_job(&self, request_builder: RequestBuilder, file_bytes: usize) {
        let file_part = json!({"type": "file", "file": {"filename": "a.pdf", "file_data": "DATA"}});
        let request = json!({"messages": [{"role": "user", "content": [file_part]}]}).to_string();
        let job = submit_job(request_builder.body(request.replace("DATA", &"A".repeat(file_bytes)))).await;
        assert_eq!(get_result_text(&wait_for_completion(&create_client(), &job).await), "read");
        assert_eq!(self.received_bytes.load(Ordering::SeqCst) / 1000, file_bytes / 1000);
    }
}

/// Returns the peak resident memory of process `pid`, or `None` if the OS is not Linux.
pub fn read_peak_memory_mib(pid: u32) -> Option<u64> {
    let process_status =
        cfg!(target_os = "linux").then(|| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap())?;
    let peak_kib =
        process_status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    Some(peak_kib.trim().parse::<u64>().unwrap() / 1024)
}

async fn run_file_job_under_serve(file_bytes: usize) {
    let (service, directory) = (MockService::start().await, tempfile::tempdir().unwrap());
    let settings = build_azure_settings(&service.url, &[]);
    let serve = ServeProcess::start(directory.path(), &[], &settings);
    service.run_file_job(create_client().post(format!("{}/chat", serve.url)), file_bytes).await;
    println!("peak MiB: serve {:?}", read_peak_memory_mib(serve.get_pid()));
}

async fn run_file_job_under_host(file_bytes: usize) {
    let service = MockService::start().await;
    let app = HostedAppBuilder::default()
        .with_setting("OUTLAST__DEPLOYMENTS__EAST__ENDPOINT", &service.url)
        .start()
        .await;
    service.run_file_job(app.post("/api/chat"), file_bytes).await;
    for (role, instance) in [("HTTP handler", &app.http_instance), ("worker", &app.workers[0])] {
        println!("peak MiB: {role} {:?}", read_peak_memory_mib(instance.get_handler_pid().await.unwrap()));
    }
    app.assert_no_violations();
}

#[tokio::test(flavor = "multi_thread")]
async fn request_of_12_mb_succeeds_by_default() {
    run_file_job_under_serve(12_000_000).await;
    run_file_job_under_host(12_000_000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement of peak memory"]
async fn request_of_70_mb_succeeds_by_default() {
    run_file_job_under_serve(70_000_000).await;
    run_file_job_under_host(70_000_000).await;
}
