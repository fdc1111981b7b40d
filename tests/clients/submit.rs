//! `outlast submit`: the built binary, against `serve` and under the host.

use std::fs;
use std::process::Stdio;

use tokio::process::{Child, Command};

use crate::support::prelude::*;

/// A temporary working directory that contains `in.jsonl`.
struct SubmitDirectory(TempDir);

impl SubmitDirectory {
    fn with_input(input: impl AsRef<[u8]>) -> SubmitDirectory {
        let directory = SubmitDirectory(TempDir::new().unwrap());
        directory.write("in.jsonl", input);
        directory
    }

    fn write(&self, file_name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(file_name), contents).unwrap();
    }

    fn read(&self, file_name: &str) -> String {
        fs::read_to_string(self.0.path().join(file_name)).unwrap_or_default()
    }

    fn read_results(&self) -> Vec<Value> {
        self.read("out.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn build_command(&self, url: &str, arguments: &[&str]) -> Command {
        let mut command = Command::from(build_outlast_command(self.0.path(), &[]));
        command.args(["submit", "in.jsonl", "--output", "out.jsonl", "--url", url]).args(arguments);
        command.stderr(Stdio::piped()).kill_on_drop(true);
        command
    }

    fn spawn_submit(&self, url: &str, arguments: &[&str]) -> Child {
        self.build_command(url, arguments).spawn().unwrap()
    }

    async fn run_submit(&self, url: &str, arguments: &[&str]) -> (Option<i32>, String) {
        wait_for_exit(self.spawn_submit(url, arguments)).await
    }
}

/// Returns the exit code and stderr.
async fn wait_for_exit(child: Child) -> (Option<i32>, String) {
    let output = timeout(Duration::from_secs(120), child.wait_with_output()).await.unwrap().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

struct Service {
    server: ServeProcess,
    region: Region,
    fixture: ServeFixture,
}

impl Service {
    fn start() -> Service {
        let fixture = ServeFixture::new(Profile::instant());
        Service { server: fixture.start_serve(&[]), region: fixture.region.clone(), fixture }
    }

    #[track_caller]
    fn assert_contents(&self, results: &[Value], prompts: &[impl AsRef<str>]) {
        let expected: Vec<_> =
            prompts.iter().map(|prompt| self.region.generate_text(prompt.as_ref())).collect();
        assert_eq!(results.iter().map(get_content).collect::<Vec<_>>(), expected);
    }
}

fn get_content(result: &Value) -> &str {
    result["response"]["body"]["choices"][0]["message"]["content"].as_str().unwrap_or_default()
}

fn build_jsonl(prompts: &[impl AsRef<str>]) -> String {
    prompts.iter().map(|prompt| format!("{}\n", build_chat_request(prompt.as_ref()))).collect()
}

fn get_column(results: &[Value], pointer: &str) -> Value {
    results.iter().map(|result| result.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[tokio::test]
async fn results_preserve_order_and_custom_id_and_invalid_lines_fail_individually() {
    let input = [
        json!({"custom_id": "slow", "method": "POST", "url": "/v1/chat/completions", "body": build_chat_request("[[think:1]]")}),
        json!({"custom_id": 7, "messages": build_chat_request("plain")["messages"], "max_completion_tokens": 10}),
        json!({"custom_id": "other", "url": "/v1/moderations", "body": {"input": "text"}}),
        json!({"model": "gpt-other", "messages": build_chat_request("unknown")["messages"]}),
        build_chat_request("[[filter]]"),
        build_chat_request("twice"),
        build_chat_request("twice"),
    ];
    let mut input = input.map(|line| format!("{line}\n")).concat().into_bytes();
    input.extend(b"\n{\"messages\": [\n{\"messages\": [{\"content\": \"Gr\xfc\xdfe\"}]}\n{}");
    let (service, directory) = (Service::start(), SubmitDirectory::with_input(input));

    let (exit_code, stderr) = directory.run_submit(&service.server.url, &["--max-tokens", "500"]).await;
    let results = directory.read_results();
    assert_eq!(exit_code, Some(1));
    assert_eq!(get_column(&results, "/line"), json!([1, 2, 3, 4, 5, 6, 7, 9, 10, 11]));
    assert_eq!(get_column(&results[..4], "/custom_id"), json!(["slow", 7, "other", null]));
    let expected_codes =
        json!([null, null, "invalid_request", "unknown_model", "content_filter", null, null]);
    assert_eq!(get_column(&results[..7], "/error/code"), expected_codes);
    assert_eq!(
        get_column(&results[7..], "/error/code"),
        json!(["invalid_json", "invalid_json", "invalid_request"])
    );
    service.assert_contents(&results[..1], &["[[think:1]]"]);
    assert_eq!(results[1]["warnings"], json!(["cut_by_caller_cap"]));
    assert_ne!(results[5]["job_id"], results[6]["job_id"]);
    for expected in [
        "line 3: ",
        "line 9: invalid_json",
        "line 10: invalid_json: byte 30 is not UTF-8",
        "4 succeeded, 6 failed",
    ] {
        assert!(stderr.contains(expected), "{stderr}");
    }
    for call in service.region.get_call_log() {
        assert_eq!(call.request.output_limit, Some(if call.request.prompt == "plain" { 10 } else { 500 }));
        assert!(!String::from_utf8_lossy(&call.request.body).contains("custom_id"));
    }
}

#[tokio::test]
async fn input_may_use_bom_crlf_or_utf16() {
    let (service, prompts) = (Service::start(), ["Grüße", "🌊"]);
    let text = format!("\u{feff}{}", build_jsonl(&prompts).replace('\n', " \r\n\r\n"));
    let utf16_bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for input in [text.into_bytes(), utf16_bytes] {
        let directory = SubmitDirectory::with_input(input);
        assert_eq!(directory.run_submit(&service.server.url, &[]).await.0, Some(0));
        service.assert_contents(&directory.read_results(), &prompts);
    }
    let call_count = service.region.get_stats().call_count;
    assert_eq!(call_count, 4, "runs with different output files must not share jobs");
}

#[tokio::test]
async fn resumes_after_sigint_and_sigkill_without_duplicate_calls() {
    let prompts: Vec<_> = (0..120).map(|index| format!("line {index} [[think:0.{}]]", index % 4)).collect();
    let (service, directory, arguments) =
        (Service::start(), SubmitDirectory::with_input(build_jsonl(&prompts)), ["--outstanding", "8"]);
    // Throttle the last line, so that the process cannot exit before it receives `signal`.
    service.region.set_hook(|call| call.prompt.starts_with("line 119 ").then(|| build_throttle_response(1)));
    for (signal, min_call_count, expected_code) in [("-INT", 20, Some(130)), ("-KILL", 60, None)] {
        let child = directory.spawn_submit(&service.server.url, &arguments);
        wait_until("the minimum call count is reached", async || {
            let stats = service.region.get_stats();
            assert!(stats.open_count <= 2 * 8);
            stats.call_count >= min_call_count
        })
        .await;
        let kill_command = format!("kill {signal} {}", child.id().unwrap());
        Command::new("sh").args(["-c", &kill_command]).status().await.unwrap();
        assert_eq!(wait_for_exit(child).await.0, expected_code);
    }
    service.region.set_hook(|_| None);
    // Simulate a partial write by a killed process.
    for file_name in ["out.jsonl", "out.jsonl.journal"] {
        directory.write(file_name, directory.read(file_name) + r#"{"id":"12"#);
    }

    for _ in 0..2 {
        let (exit_code, stderr) = directory.run_submit(&service.server.url, &arguments).await;
        assert_eq!(exit_code, Some(0), "{stderr}");
        service.assert_contents(&directory.read_results(), &prompts);
        let stats = service.region.get_stats();
        assert_eq!(stats.call_count - stats.throttled_count, 120);
        assert_eq!(fs::read_dir(directory.0.path()).unwrap().count(), 2);
    }
}

#[tokio::test]
async fn limits_outstanding_jobs_locks_the_output_and_resumes_after_a_server_restart() {
    let prompts: Vec<_> = (0..6).map(|index| format!("line {index}")).collect();
    let (service, directory) = (Service::start(), SubmitDirectory::with_input(build_jsonl(&prompts)));
    // Only the first job succeeds; the others are throttled.
    service.region.set_hook(|call| (call.prompt != "line 0").then(|| build_throttle_response(1)));
    let child = directory.spawn_submit(&service.server.url, &["--outstanding", "1"]);
    wait_until("the first result is written", async || !directory.read("out.jsonl").is_empty()).await;
    wait_until("the second job is throttled", async || service.region.get_stats().throttled_count > 0).await;
    assert!(directory.run_submit(&service.server.url, &[]).await.1.contains("another `outlast submit`"));
    assert!(service.region.get_call_log().iter().all(|call| call.request.prompt.as_str() <= "line 1"));

    let Service { server, region, fixture } = service;
    let port = url::Url::parse(&server.url).unwrap().port().unwrap().to_string();
    drop(server);
    region.set_hook(|_| None);
    let service =
        Service { server: fixture.start_wrapped_serve(&[], &[], &["--port", &port]), region, fixture };
    let (exit_code, stderr) = wait_for_exit(child).await;
    assert!(exit_code == Some(0) && stderr.contains("waiting for the app"), "{stderr}");
    service.assert_contents(&directory.read_results(), &prompts);
    assert_eq!(service.region.get_stats().success_count, 6);
}

#[tokio::test]
async fn rerun_submits_only_changed_or_retried_lines_and_preserves_old_results() {
    let (service, directory) = (Service::start(), SubmitDirectory::with_input(build_jsonl(&["a", "b", "c"])));
    reject_prompt(&service.region, "b", MockResponse::from_error(400, "content_filter", "Refused"));
    for _ in 0..2 {
        assert_eq!(directory.run_submit(&service.server.url, &[]).await.0, Some(1));
        assert_eq!(service.region.get_stats().call_count, 3);
    }

    service.region.set_hook(|_| None);
    let prompts = ["new", "a", "b"];
    directory.write("in.jsonl", build_jsonl(&prompts));
    let (exit_code, stderr) =
        directory.run_submit(&service.server.url, &["--retry-failed", "--max-tokens", "900"]).await;
    assert_eq!((exit_code, service.region.get_stats().call_count), (Some(0), 5));
    service.assert_contents(&directory.read_results(), &prompts);
    assert_eq!(get_column(&directory.read_results(), "/line"), json!([1, 2, 3]));
    assert!(stderr.contains("out.jsonl.old"), "{stderr}");
    service.assert_contents(&[serde_json::from_str(&directory.read("out.jsonl.old")).unwrap()], &["c"]);
}

#[tokio::test]
async fn fatal_error_aborts_the_run_and_reports_the_cause() {
    let service = Service::start();
    let wrong_path = format!("{}/elsewhere", service.server.url);
    for (input, existing_output, url, expected_text) in [
        (" \n".into(), "".into(), &service.server.url, "contains no requests"),
        (build_jsonl(&["a"]), build_jsonl(&["existing"]), &service.server.url, "the file was not modified"),
        (build_jsonl(&["a"]), String::new(), &wrong_path, "check --url"),
    ] {
        let directory = SubmitDirectory::with_input(input);
        directory.write("out.jsonl", &existing_output);
        let (exit_code, stderr) = directory.run_submit(url, &[]).await;
        assert!(exit_code == Some(1) && stderr.contains(expected_text), "{stderr}");
        assert_eq!(directory.read("out.jsonl"), existing_output);
    }
    assert_eq!(service.region.get_stats().call_count, 0);
}

#[tokio::test]
async fn hosted_run_uses_outlast_key_submits_bulk_jobs_and_limits_polling() {
    let prompts: Vec<_> = (0..40).map(|index| format!("line {index} [[think:1]]")).collect();
    let (app, directory) = (HostedApp::start().await, SubmitDirectory::with_input(build_jsonl(&prompts)));
    let (exit_code, stderr) = directory.run_submit(&app.get_url(""), &["--key", "a-wrong-key"]).await;
    assert!(exit_code == Some(1), "{stderr}");
    assert!(stderr.contains("OUTLAST_KEY"), "{stderr}");
    assert!(!stderr.contains("a-wrong-key"), "{stderr}");

    let mut command = directory.build_command(&app.get_url(""), &[]);
    let child = command.env("OUTLAST_KEY", app.host.get_function_key("chat")).spawn().unwrap();
    let (exit_code, stderr) = wait_for_exit(child).await;
    assert!(exit_code == Some(0) && stderr.ends_with("40 succeeded, 0 failed\n"), "{stderr}");
    let first_result = &directory.read_results()[0];
    assert_eq!(get_content(first_result), app.get_east_region().generate_text(&prompts[0]));
    let request_id = get_string_field(&first_result["response"], "request_id");
    assert!(app.get_east_region().get_call_log().iter().any(|call| call.request_id == request_id));
    let count_invocations = |function| app.host.get_log().get_counters(function).started_count;
    assert_eq!(count_invocations("worker"), 0);
    assert!(count_invocations("status") <= 4 * 40, "{} polls", count_invocations("status"));
}
