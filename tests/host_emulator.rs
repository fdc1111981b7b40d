//! Checks the host emulator against the real host's rules, with this app's host.json and a fake handler.

mod support;

use base64::prelude::{BASE64_STANDARD, Engine};
use outlast::config::Storage;
use outlast::storage::AzureStore;
use reqwest::{Method, RequestBuilder};
use support::azurite::Azurite;
use support::host::storage_proxy::{StorageFault, StorageProxy};
use support::host::{
    Host, HostOptions, HttpMode, Instance, LogLevel, OutputStream, QueueAccount, Role, Violation,
};
use support::prelude::*;

fn build_fake_handler_options() -> HostOptions {
    HostOptions::new(env!("CARGO_MANIFEST_DIR"))
        .with_executable("node".as_ref())
        .with_host_json("customHandler.description.arguments.0", "tests/support/host/fake-handler.mjs")
}

async fn start_http_instance(options: HostOptions) -> (Host, Instance) {
    let host = Host::start(options).unwrap();
    let instance = host.start_instance(Role::Http).await.unwrap();
    (host, instance)
}

async fn start_with_worker(options: HostOptions) -> HostedApp {
    let options = options.with_host_json("extensions.queues.maxPollingInterval", "00:00:00.1");
    HostedAppBuilder { options, ..HostedAppBuilder::default() }.start().await
}

fn build_action_request(host: &Host, action: &str) -> RequestBuilder {
    create_client().get(host.get_url() + "/api/status/1").header("x-action", action)
}

async fn wait_for_log(host: &Host, fragment: &str) {
    wait_until(fragment, async || host.get_log().get_text().contains(fragment)).await;
}

async fn enqueue_message(app: &HostedApp, text: &str) {
    app.get_queue("chat-jobs").send(&BASE64_STANDARD.encode(text)).await.unwrap();
}

fn list_envelopes(app: &HostedApp, substring: &str) -> Vec<String> {
    let lines = app.host.get_log().list_lines(OutputStream::Stdout);
    let envelopes = lines.iter().filter_map(|line| line.strip_prefix("envelope "));
    envelopes.filter(|envelope| envelope.contains(substring)).map(str::to_owned).collect()
}

fn list_dequeue_counts(app: &HostedApp, substring: &str) -> Vec<u32> {
    list_envelopes(app, substring)
        .iter()
        .map(|body| serde_json::from_str::<Value>(body).unwrap())
        .map(|envelope| envelope["Metadata"]["DequeueCount"].as_str().unwrap().parse().unwrap())
        .collect()
}

#[tokio::test]
async fn routes_methods_and_keys_follow_function_json() {
    let (host, _instance) = start_http_instance(build_fake_handler_options()).await;
    let (chat_key, path_with_query_key) =
        (host.get_function_key("chat"), format!("/api/chat?code={}", host.get_host_key()));
    for (method, path, key, expected_status) in [
        (Method::POST, "/api/chat", Some(host.get_host_key()), 200),
        (Method::POST, "/API/Chat/", Some(&chat_key), 200),
        (Method::POST, &path_with_query_key, None, 200),
        (Method::POST, &path_with_query_key, Some("wrong"), 401),
        (Method::POST, "/api/chat", None, 401),
        (Method::GET, "/api/ops/health", Some(&chat_key), 401),
        (Method::GET, "/api/ops", Some(host.get_host_key()), 200),
        (Method::GET, "/api/status/1/result", None, 200),
        (Method::GET, "/api/chat", Some(host.get_host_key()), 404),
        (Method::POST, "/api/chat/more", Some(host.get_host_key()), 404),
        (Method::POST, "/worker", Some(host.get_host_key()), 404),
    ] {
        let request = create_client().request(method, host.get_url() + path);
        let request = key.into_iter().fold(request, |request, key| request.header("x-functions-key", key));
        assert_eq!(fetch_status_code(request).await, expected_status, "{path}");
    }
    assert_eq!(host.get_log().list_lines(OutputStream::Stderr), ["listening"]);
}

#[tokio::test]
async fn headers_depend_on_mode_and_only_proxying_preserves_chunked_body() {
    for (mode, expected_url, expected_chunked_body) in [
        (HttpMode::Proxied, "/api/Status/1?a=1&a=2", "hello"),
        (HttpMode::Forwarded, "/api/Status/1?a=1%2C2", ""),
    ] {
        let options = HostOptions { mode, ..build_fake_handler_options().with_setting("GREETING", "hi") };
        let (host, _instance) = start_http_instance(options).await;
        let send_echo_request = async |body: reqwest::Body| {
            let request = create_client().post(host.get_url() + "/api/Status/1?a=1&a=2").body(body);
            fetch_json(request.header("x-azure-functions-invocationid", "client-value")).await
        };
        let chunked_response =
            send_echo_request(reqwest::Body::wrap_stream(futures::stream::iter([anyhow::Ok("hello")]))).await;
        assert_eq!(chunked_response["body"], expected_chunked_body);

        let echo_response = send_echo_request("hello".into()).await;
        assert_eq!(
            [&echo_response["url"], &echo_response["body"], &echo_response["env"]["GREETING"]],
            [expected_url, "hello", "hi"]
        );
        assert!(echo_response["env"].get("CARGO").is_none());
        let get_header = |name| echo_response["headers"][name].as_str().unwrap_or_default();
        let is_proxied = mode == HttpMode::Proxied;
        assert_eq!(host.get_url().ends_with(get_header("host")), !is_proxied);
        assert_eq!(host.get_url() == format!("http://{}", get_header("x-forwarded-host")), is_proxied);
        assert_eq!(get_header("x-azure-functions-invocationid").starts_with("client-value, "), !is_proxied);
    }
}

#[tokio::test]
async fn only_proxying_streams_and_propagates_disconnects() {
    let (host, _instance) = start_http_instance(build_fake_handler_options()).await;
    let mut stream = build_action_request(&host, "stall").send().await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "first");
    drop(stream);
    wait_for_log(&host, "aborted stall").await;

    let (host, _instance) =
        start_http_instance(HostOptions { mode: HttpMode::Forwarded, ..build_fake_handler_options() }).await;
    let request_task = tokio::spawn(build_action_request(&host, "slow").send());
    wait_for_log(&host, "started slow").await;
    request_task.abort();
    wait_for_log(&host, "finished slow").await;
    assert_eq!(build_action_request(&host, "slow").send().await.unwrap().content_length(), Some(12));
}

#[tokio::test]
async fn stream_holds_its_permit_and_excess_requests_get_empty_429() {
    let options = build_fake_handler_options()
        .with_host_json("extensions.http.maxConcurrentRequests", 1)
        .with_host_json("extensions.http.maxOutstandingRequests", 2);
    let (host, _instance) = start_http_instance(options).await;
    let open_stream = build_action_request(&host, "stall").send().await.unwrap();
    let request_tasks = [(); 2].map(|()| tokio::spawn(build_action_request(&host, "echo").send()));
    let (rejection, _, mut pending_requests) = futures::future::select_all(request_tasks).await;
    let rejection = rejection.unwrap().unwrap();
    assert_eq!((rejection.status().as_u16(), rejection.content_length()), (429, Some(0)));
    assert_eq!(host.get_log().get_counters("status").started_count, 1);
    drop(open_stream);
    assert_eq!(pending_requests.remove(0).await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn idle_timeout_closes_connection_before_or_after_headers() {
    let options = HostOptions { idle_timeout: Duration::from_secs(1), ..build_fake_handler_options() };
    let (host, _instance) = start_http_instance(options).await;
    assert!(build_action_request(&host, "hang").send().await.is_err());
    assert!(async { build_action_request(&host, "stall").send().await?.text().await }.await.is_err());
    let expected = vec![Violation::IdleTimeout { path: "/api/status/1".into() }; 2];
    assert_eq!(host.get_log().list_violations(), expected);
}

#[tokio::test]
async fn stream_exceeding_function_timeout_restarts_handler() {
    let (host, instance) =
        start_http_instance(build_fake_handler_options().with_host_json("functionTimeout", "00:00:05")).await;
    let original_pid = instance.get_handler_pid().await.unwrap();
    assert!(build_action_request(&host, "stall").send().await.unwrap().text().await.is_err());
    assert_ne!(instance.get_handler_pid().await.unwrap(), original_pid);
    assert_eq!(host.get_log().list_violations(), [Violation::FunctionTimeout { function: "status".into() }]);
}

#[tokio::test]
async fn handler_restarts_unless_it_exits_with_0_or_fails_three_times() {
    let (host, instance) = start_http_instance(build_fake_handler_options()).await;
    for (exit_code, should_restart) in [(1, true), (200, true), (1, true), (1, false)] {
        let previous_pid = instance.get_handler_pid().await.ok();
        let _ = build_action_request(&host, &format!("exit {exit_code}")).send().await;
        wait_until("the handler pid changes", async || instance.get_handler_pid().await.ok() != previous_pid)
            .await;
        let expected_status = if should_restart { 200 } else { 503 };
        assert_eq!(fetch_status_code(build_action_request(&host, "echo")).await, expected_status);
    }

    let _replacement = host.start_instance(Role::Http).await.unwrap();
    assert_eq!(fetch_status_code(build_action_request(&host, "exit 0")).await, 500);
    // The connection closes before the host reaps the handler process.
    let exit_violation = Violation::HandlerExited { code: Some(0) };
    wait_until("the exit is recorded", async || {
        host.get_log().list_violations().last() == Some(&exit_violation)
    })
    .await;
    assert_eq!(fetch_status_code(build_action_request(&host, "echo")).await, 500);
}

#[tokio::test]
async fn launch_error_names_the_executable() {
    let host = Host::start(build_fake_handler_options().with_executable("no-such-handler".as_ref())).unwrap();
    let error = host.start_instance(Role::Http).await.err().unwrap();
    assert!(error.to_string().contains("cannot launch no-such-handler"), "{error}");
}

#[tokio::test]
async fn messages_are_double_encoded_retried_and_poisoned() {
    let options = build_fake_handler_options()
        .with_host_json("extensions.queues.maxDequeueCount", 2)
        .with_host_json("extensions.queues.visibilityTimeout", "00:00:00");
    let app = start_with_worker(options).await;
    for text in [r#"{"jobId":"j-42"}"#, "do-fail", "do-text"] {
        enqueue_message(&app, text).await;
    }
    app.get_queue("chat-jobs").send("not base64!").await.unwrap();
    let queue = app.get_queue("chat-jobs");
    wait_until("the queue is empty", async || queue.get_depth().await.unwrap() == 0).await;
    app.workers[0].fire_timer("sweep").await.unwrap();
    wait_for_log(&app.host, "IsPastDue").await;

    let envelope: Value = serde_json::from_str(&list_envelopes(&app, "j-42")[0]).unwrap();
    assert_eq!(envelope["Data"], json!({"job": r#""{\"jobId\":\"j-42\"}""#}));
    assert_eq!([&envelope["Metadata"]["DequeueCount"], &envelope["Metadata"]["jobId"]], ["1", "\"j-42\""]);
    assert_eq!(list_dequeue_counts(&app, "do-fail"), [1, 2]);
    assert_eq!(list_dequeue_counts(&app, "do-text"), [1, 2]);
    assert_eq!(app.host.get_log().get_counters("worker").started_count, 5);
    assert_eq!(app.get_queue("chat-jobs-poison").get_depth().await.unwrap(), 3);
    assert!(app.http_instance.fire_timer("sweep").await.is_err());
    assert_eq!(app.storage_proxy.list_calls(), [], "the host's own storage calls must bypass the proxy");
    app.assert_no_violations();
}

#[tokio::test]
async fn empty_response_hangs_until_function_timeout_and_blocks_next_batch() {
    let options = build_fake_handler_options()
        .with_host_json("functionTimeout", "00:00:05")
        .with_host_json("extensions.queues.maxDequeueCount", 1)
        .with_host_json("extensions.queues.batchSize", 1)
        .with_host_json("extensions.queues.newBatchThreshold", 0);
    let app = start_with_worker(options).await;
    enqueue_message(&app, "do-empty").await;
    enqueue_message(&app, "second").await;
    wait_for_log(&app.host, "second").await;
    let get_function_name = || "worker".to_owned();
    let expected = [
        Violation::EmptyResponse { function: get_function_name() },
        Violation::FunctionTimeout { function: get_function_name() },
    ];
    assert_eq!(app.host.get_log().list_violations()[..2], expected);
    assert_eq!(app.host.get_log().get_counters("worker").poisoned_count, 1);
}

#[tokio::test]
async fn message_is_released_after_handler_kill_but_not_after_instance_kill() {
    let options =
        build_fake_handler_options().with_host_json("extensions.queues.visibilityTimeout", "00:00:00");
    let mut app = start_with_worker(options).await;
    enqueue_message(&app, "do-hang").await;
    wait_for_log(&app.host, "do-hang").await;
    app.workers[0].kill_handler().await.unwrap();
    wait_until("the message is redelivered", async || list_dequeue_counts(&app, "do-hang") == [1, 2]).await;

    app.workers[0].kill_instance().await;
    app.add_worker().await;
    enqueue_message(&app, "later").await;
    wait_for_log(&app.host, "later").await;
    assert_eq!(list_dequeue_counts(&app, "do-hang"), [1, 2]);
    app.assert_no_violations();
}

#[tokio::test]
async fn visibility_timeout_is_renewed_until_instance_is_killed() {
    let visibility_timeout = Duration::from_secs(8);
    let mut app = start_with_worker(HostOptions { visibility_timeout, ..build_fake_handler_options() }).await;
    enqueue_message(&app, "do-hang").await;
    wait_for_log(&app.host, "do-hang").await;
    sleep(visibility_timeout + Duration::from_secs(1)).await;
    assert_eq!(list_dequeue_counts(&app, "do-hang"), [1]);
    app.workers[0].kill_instance().await;
    app.add_worker().await;
    wait_until("the message is redelivered", async || list_dequeue_counts(&app, "do-hang") == [1, 2]).await;
}

#[tokio::test]
async fn first_queued_job_causes_scale_out_only_with_default_batch_size() {
    let build_default_options =
        || build_fake_handler_options().with_host_json("extensions.queues.newBatchThreshold", 2);
    for (options, expected_target) in [
        (build_default_options(), 2),
        (build_default_options().with_host_json("extensions.queues.batchSize", 2), 1),
    ] {
        let app = start_with_worker(options).await;
        for job_count in 1..=3 {
            enqueue_message(&app, "do-hang").await;
            wait_until("the job is running", async || list_envelopes(&app, "do-hang").len() == job_count)
                .await;
        }
        let queue = app.get_queue("chat-jobs");
        assert_eq!(app.host.get_queue_instance_target(&queue).await.unwrap(), 0);
        enqueue_message(&app, "do-hang").await;
        assert_eq!(app.host.get_queue_instance_target(&queue).await.unwrap(), expected_target);
    }
}

#[tokio::test]
async fn host_enforces_body_limit_and_handles_preflights() {
    let options = build_fake_handler_options().with_setting("FUNCTIONS_REQUEST_BODY_SIZE_LIMIT", 5);
    let options = HostOptions { allowed_origins: Some(vec!["https://a.example".into()]), ..options };
    let (host, _instance) = start_http_instance(options).await;
    let url = host.get_url() + "/api/status/1";
    assert_eq!(fetch_status_code(create_client().post(&url).body("123456")).await, 413);
    for (origin, is_allowed) in [("https://a.example", true), ("https://b.example", false)] {
        let preflight = create_client().request(Method::OPTIONS, &url).header("origin", origin);
        let response = preflight.header("access-control-request-method", "DELETE").send().await.unwrap();
        assert_eq!(response.headers().contains_key("access-control-allow-origin"), is_allowed);
    }
    assert_eq!(host.get_log().get_counters("status").started_count, 0);
    assert_eq!(fetch_status_code(create_client().post(&url).body("12345")).await, 200);
}

#[tokio::test]
async fn default_host_json_excludes_traces_from_sampling() {
    let sampling_options = build_fake_handler_options()
        .with_host_json("logging.applicationInsights.samplingSettings.excludedTypes", "Request");
    for (options, expects_all_traces) in [(build_fake_handler_options(), true), (sampling_options, false)] {
        let (host, _instance) =
            start_http_instance(HostOptions { should_echo_output: false, ..options }).await;
        fetch_status_code(build_action_request(&host, "log")).await;
        wait_for_log(&host, "last line").await;
        let traces = host.get_log().list_traces(LogLevel::Information);
        assert_eq!(traces.iter().filter(|line| *line == "line").count() == 500, expects_all_traces);
    }
}

#[tokio::test]
async fn storage_proxy_counts_calls_and_can_drop_a_response() {
    let app = HostedAppBuilder { options: build_fake_handler_options(), ..HostedAppBuilder::default() }
        .with_workers(0)
        .start()
        .await;
    let proxied_queue =
        QueueAccount::new(app.storage_proxy.get_connection_string()).unwrap().get_queue("counted").unwrap();
    proxied_queue.send("a").await.unwrap();
    assert_eq!(json!(app.storage_proxy.count_calls()), json!({"POST message": 1, "PUT queue": 1}));
    app.storage_proxy.clear_calls();

    let mut pending_fault = Some(StorageFault::ResponseLost);
    app.storage_proxy.set_fault_rule(move |call| pending_fault.take_if(|_| call.kind == "message"));
    proxied_queue.send("b").await.unwrap();
    assert_eq!(app.storage_proxy.count_calls()["POST message"], 2, "the SDK must retry the request");
    let depth = app.get_queue("counted").get_depth().await.unwrap();
    assert_eq!(depth, 3, "the first attempt must have been applied");
}

#[tokio::test]
async fn storage_proxy_forwards_signed_blob_calls_unless_a_fault_is_injected() {
    let azurite = Azurite::start();
    let proxy = StorageProxy::start(&azurite.get_connection_string()).unwrap();
    let get_endpoint =
        |name| proxy.get_connection_string().split(';').find_map(|field| field.strip_prefix(name)).unwrap();
    let storage_settings = Storage {
        blob_endpoint: get_endpoint("BlobEndpoint=").parse().unwrap(),
        ..azurite.get_storage_settings()
    };
    let store = AzureStore::new(&storage_settings).unwrap();
    store.put("jobs/1", "a".into(), "", Precondition::Absent).await.unwrap();

    proxy.clear_calls();
    store.put("jobs/2", "b".into(), "", Precondition::Absent).await.unwrap();
    assert!(matches!(store.get("jobs/2", None).await, Ok(ReadResult::Found(body, _)) if body == "b"));
    assert_eq!(store.list("jobs/", None, 10).await.unwrap().entries.len(), 2);
    assert_eq!(json!(proxy.count_calls()), json!({"GET blob": 1, "GET container:list": 1, "PUT blob": 1}));

    for fault in [StorageFault::Busy, StorageFault::Reset] {
        proxy.inject_fault(fault);
        assert!(store.delete("jobs/1").await.is_err());
    }
    proxy.clear_faults();
    assert!(matches!(store.get("jobs/1", None).await, Ok(ReadResult::Found(..))));
}
