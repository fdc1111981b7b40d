//! The OpenAI routes.

use super::*;

#[tokio::test(start_paused = true)]
async fn seven_minute_call_completes_after_two_redirects() {
    let (app, prompt) = (ProxiedApp::start(&[]), "[[think:420]]");
    let (response, redirect_count) =
        app.follow_redirects(build_sdk_post(0), &build_chat_request(prompt)).await;
    assert_eq!((read_content(response).await, redirect_count), (app.east.generate_text(prompt).into(), 2));

    let (response, redirect_count) =
        app.follow_redirects(build_sdk_post(0), &build_stream_request(prompt)).await;
    let events = response.read_events().await;
    assert_eq!((concat_event_text(&events), redirect_count), (app.east.generate_text(prompt), 2));
    assert_eq!(events.last().unwrap().get_field("data"), Some("[DONE]"));
}

#[tokio::test(start_paused = true)]
async fn stream_exceeds_http_wait_and_returns_the_result_url_at_the_function_timeout() {
    let app = ProxiedApp::start(&[("OUTLAST__START_WITHIN", "10m")]);
    let prompt = "400 seconds of text [[tokens:40000]]";
    let mut request = build_stream_request(prompt);
    request["max_tokens"] = 50_000.into();
    let events = app.follow_redirects(build_sdk_post(0), &request).await.0.read_events().await;
    assert_eq!(concat_event_text(&events), app.east.generate_text(prompt));

    app.east.enqueue_responses([(); 3].map(|()| build_throttle_response(60)));
    let start_time = Instant::now();
    let (response, redirect_count) = app.follow_redirects(build_sdk_post(0), &request).await;
    let error = response.read_events().await.pop().unwrap().parse_data()["error"].take();
    assert_eq!((redirect_count, &error["code"]), (0, &"stream_interrupted".into()));
    assert!(start_time.elapsed() < Duration::from_secs(580));
    sleep_seconds(300).await;
    app.assert_completion(app.get(get_job_url(&error, "result_url")).await, prompt).await;
}

#[tokio::test(start_paused = true)]
async fn call_is_canceled_a_grace_period_after_the_client_disconnects() {
    let app = ProxiedApp::start(&[]);
    let assert_canceled_after_grace_period = async || {
        sleep_seconds(10).await;
        assert_eq!(app.east.get_stats().open_count, 1);
        sleep_seconds(11).await;
        assert_eq!(app.east.get_stats().open_count, 0);
    };
    app.disconnect_after(5, build_sdk_post(0), &build_chat_request("[[think:400]]")).await;
    assert_canceled_after_grace_period().await;

    assert_eq!(app.post_sdk(&build_chat_request("[[think:400]]")).await.status, 303);
    assert_canceled_after_grace_period().await;

    let mut response = app.post_sdk(&build_stream_request("[[tokens:16000]]")).await;
    response.read_event().await.unwrap();
    drop(response);
    assert_canceled_after_grace_period().await;
    assert_eq!((app.east.get_stats().call_count, app.east.get_stats().dropped_count), (3, 3));
}

#[tokio::test(start_paused = true)]
async fn retry_reuses_the_same_clients_job_even_after_completion() {
    let (app, request) = (ProxiedApp::start(&[]), build_chat_request("[[think:64]]"));
    app.disconnect_after(30, build_sdk_post(0), &request).await;
    app.disconnect_after(30, build_sdk_post(1), &request).await;
    sleep_seconds(8).await;
    assert_eq!(app.follow_redirects(build_sdk_post(2), &request).await.0.status, 200);
    assert_eq!(app.east.get_stats().call_count, 1);

    app.disconnect_after(30, build_sdk_post(0), &request).await;
    assert_eq!(app.east.get_stats().call_count, 2, "retry count 0 must create a new job");
    app.follow_redirects(build_sdk_post_with_key(OTHER_CLIENT_KEY, 1), &request).await;
    assert_eq!(app.east.get_stats().call_count, 3, "a different client key must create a new job");
}

#[tokio::test(start_paused = true)]
async fn retry_after_an_unfollowed_redirect_reuses_the_completed_job() {
    let (app, request) = (ProxiedApp::start(&[]), build_chat_request("[[think:201]]"));
    assert_eq!(app.post_sdk(&request).await.status, 303);
    sleep_seconds(8).await;
    assert_eq!(app.send(build_sdk_post(1), &request).await.status, 200);
    assert_eq!(app.east.get_stats().call_count, 1);
}

#[tokio::test(start_paused = true)]
async fn job_runs_while_any_request_with_its_idempotency_key_is_open() {
    let (app, prompt) = (ProxiedApp::start(&[]), "[[think:100]]");
    let (request, build_idempotent_post) =
        (build_chat_request(prompt), |key| build_sdk_post(0).header("idempotency-key", key));
    let disconnect_second_client = async |key| {
        sleep_seconds(1).await;
        app.disconnect_after(5, build_idempotent_post(key), &request).await;
    };
    let ((response, _), ()) = tokio::join!(
        app.follow_redirects(build_idempotent_post("a"), &request),
        disconnect_second_client("a")
    );
    app.assert_completion(response, prompt).await;

    tokio::join!(
        app.disconnect_after(30, build_idempotent_post("b"), &request),
        disconnect_second_client("b")
    );
    sleep_seconds(21).await;
    assert_eq!((app.east.get_stats().call_count, app.east.get_stats().dropped_count), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn retries_of_identical_requests_reuse_separate_jobs() {
    let (app, request) = (ProxiedApp::start(&[]), build_chat_request("[[think:50]]"));
    let send_and_retry = async |delay_seconds| {
        sleep_seconds(delay_seconds).await;
        app.disconnect_after(30, build_sdk_post(0), &request).await;
        sleep(Duration::from_millis(400)).await;
        app.follow_redirects(build_sdk_post(1), &request).await.0
    };
    let (first_response, second_response) = tokio::join!(send_and_retry(0), send_and_retry(5));
    assert_eq!(
        (first_response.status, second_response.status, app.east.get_stats().call_count),
        (200, 200, 2)
    );
    assert_ne!(first_response.get_header("x-request-id"), second_response.get_header("x-request-id"));
}

#[tokio::test(start_paused = true)]
async fn forwarded_retry_gets_the_response_completed_during_its_backoff() {
    let (app, request) = (ProxiedApp::start(&[]), build_chat_request("[[think:30]]"));
    for (delay_seconds, retry_count, expected_call_count) in [(0, "0", 1), (8, "1", 1), (8, "1", 2)] {
        sleep_seconds(delay_seconds).await;
        let headers = [("api-key", CLIENT_KEY), ("x-stainless-retry-count", retry_count)];
        let response = app.frontend.send_request("POST", SDK_PATH, &headers, request.to_string());
        assert_eq!((response.await.status, app.east.get_stats().call_count), (200, expected_call_count));
    }
}

#[tokio::test(start_paused = true)]
async fn slow_reader_is_disconnected_at_the_function_timeout_and_its_job_completes() {
    let (app, prompt) = (ProxiedApp::start(&[]), "300 seconds of text [[tokens:30000]]");
    let mut request = build_stream_request(prompt);
    request["max_tokens"] = 50_000.into();
    let mut response = app.post_sdk(&request).await;
    response.read_event().await.unwrap();
    sleep_seconds(575).await;
    let events = response.read_events().await;
    let error = events.last().unwrap().parse_data()["error"].take();
    assert_eq!((&*concat_event_text(&events), get_string_field(&error, "code")), ("", "stream_interrupted"));
    app.assert_completion(app.get(get_job_url(&error, "result_url")).await, prompt).await;
}

#[tokio::test(start_paused = true)]
async fn redirect_url_rejects_other_clients_and_wrong_tokens() {
    let app = ProxiedApp::start(&[]);
    let redirect = app.post_sdk(&build_chat_request("[[think:205]]")).await;
    let redirect_url = redirect.get_header("location").unwrap();
    for (url, key, status) in [
        (redirect_url, OTHER_CLIENT_KEY, 404),
        (&format!("{redirect_url}0"), CLIENT_KEY, 404),
        (redirect_url, "no-client-key", 401),
        (redirect_url, CLIENT_KEY, 200),
    ] {
        assert_eq!(app.send(with_bearer_key(Request::get(url), key), &Value::Null).await.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn every_route_returns_401_when_no_client_key_is_configured() {
    let app = ProxiedApp::start(&[("OUTLAST__CLIENTS__APP__KEY", ""), ("OUTLAST__CLIENTS__DESK__KEY", "")]);
    let routes =
        [("POST", "v1/chat/completions"), ("GET", "v1/models"), ("GET", "models/m"), ("GET", "v1/jobs/1")];
    for (method, path) in routes {
        for key in ["", CLIENT_KEY] {
            let request = Request::builder().method(method).uri(format!("/api/openai/{path}"));
            let response = app.send(with_bearer_key(request, key), &build_chat_request("hello")).await;
            assert_eq!(response.status, 401);
            assert_contains(
                get_string_field(&response.read_json().await["error"], "message"),
                "OUTLAST__CLIENTS__",
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn conversations_and_batch_apis_return_a_specific_404() {
    let app = ProxiedApp::start(&[]);
    let cases = [("v1/conversations", "previous_response_id"), ("files", "Batch"), ("v1/batches", "submit")];
    for (path, expected_text) in cases {
        let request = with_bearer_key(Request::post(format!("/api/openai/{path}")), CLIENT_KEY);
        let response = app.send(request, &build_chat_request("a")).await;
        response.assert_status_and_header(404, "x-should-retry", "false");
        assert_contains(get_string_field(&response.read_json().await["error"], "message"), expected_text);
    }
}

#[tokio::test(start_paused = true)]
async fn start_timeout_returns_503_without_the_upstream_retry_after() {
    let rejections = [
        MockResponse::from_error(503, "down", "Down"),
        MockResponse::from_error(429, "429", "Rate limit exceeded"),
    ];
    for (rejection, request) in
        rejections.into_iter().zip([build_stream_request("hello"), build_chat_request("hello")])
    {
        let app = ProxiedApp::start(&[]);
        app.east.set_hook(move |_| Some(rejection.clone().with_header("retry-after", 86_400)));
        let (start_time, response) = (Instant::now(), app.post_sdk(&request).await);
        assert!(start_time.elapsed() < Duration::from_secs(35), "{:?}", start_time.elapsed());
        response.assert_status_and_header(503, "x-should-retry", "true");
        assert_eq!(response.get_header("retry-after"), None);
        let job_id = response.get_header("x-request-id").unwrap().to_owned();
        let error = response.read_json().await["error"].take();
        assert_eq!(
            (get_string_field(&error, "code"), get_string_field(&error, "job_id")),
            ("not_started", &*job_id)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn start_timeout_uses_the_fallback_model_and_sets_the_degraded_header() {
    for mut request in [build_chat_request("hello"), build_stream_request("hello")] {
        let app = ProxiedApp::from_builder(
            TestAppBuilder::default()
                .with_two_regions()
                .with_client_key()
                .with_setting("OUTLAST__DEPLOYMENTS__WEST__DEPLOYMENT", "small")
                .with_setting("OUTLAST__DEPLOYMENTS__WEST__FALLBACK_FOR", MODEL),
        );
        app.east.set_condition(Condition::DOWN);
        request["model"] = MODEL.into();
        let (start_time, response) = (Instant::now(), app.post_sdk(&request).await);
        response.assert_status_and_header(200, "outlast-degraded", "fallback_model");
        assert_in_range(start_time.elapsed(), Duration::from_secs(30)..Duration::from_secs(35));
        assert_eq!(app.frontend.get_region("west").get_stats().call_count, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn exhausted_slots_reject_sdk_calls_before_storage_but_accept_chat() {
    let app = ProxiedApp::start(&[("OUTLAST__MAX_WAITING_REQUESTS", "1")]);
    let open_stream = app.post_sdk(&build_stream_request("[[tokens:3000]]")).await;
    let rejection = app.post_sdk(&build_chat_request("hello")).await;
    rejection.assert_status_and_header(503, "x-should-retry", "true");
    app.frontend.submit_prompt("hello").await;
    open_stream.read_events().await;
    assert_eq!(app.east.get_stats().call_count, 2);
    assert_eq!(app.send(build_sdk_post(1), &build_chat_request("hello")).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn exhausted_attempts_set_x_should_retry_to_false() {
    let app = ProxiedApp::start(&[]);
    let response = app.follow_redirects(build_sdk_post(0), &build_chat_request("[[fail]]")).await.0;
    response.assert_status_and_header(502, "x-should-retry", "false");
    let error = response.read_json().await["error"].take();
    assert_eq!(get_string_field(&error, "type"), "server_error");
    assert_eq!(get_string_field(&error, "code"), "attempts_exhausted");
}

fn add_upstream_headers(response: MockResponse, request_id: &str) -> MockResponse {
    response
        .with_header("apim-request-id", request_id)
        .with_header("x-ms-region", "Sweden Central")
        .with_header("x-ms-served-model", "gpt-test-2027-01-01")
}

fn get_upstream_headers(response: &StreamingResponse) -> [&str; 3] {
    ["apim-request-id", "x-ms-region", "x-ms-served-model"]
        .map(|name| response.get_header(name).unwrap_or_default())
}

/// A stream whose first chunk follows a lease renewal, and whose last chunk follows 10 s later.
fn build_slow_stream() -> MockResponse {
    let build_chunk = |delta: Value, finish_reason: Value| json!({"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]});
    MockResponse::new_stream()
        .with_event(
            Duration::from_secs(6),
            build_chunk(json!({"role": "assistant", "content": "hi"}), Value::Null),
        )
        .with_event(Duration::from_secs(10), build_chunk(json!({}), "stop".into()))
        .with_event(Duration::ZERO, "[DONE]")
}

#[tokio::test(start_paused = true)]
async fn response_has_the_upstream_headers_of_the_successful_attempt() {
    let app = ProxiedApp::start(&[]);
    let expected = ["second", "Sweden Central", "gpt-test-2027-01-01"];
    let queue_failure_then_success = || {
        app.east.enqueue_responses([
            add_upstream_headers(MockResponse::from_error(500, "500", "Internal error"), "first"),
            add_upstream_headers(build_slow_stream(), "second"),
        ]);
    };
    for request in [build_chat_request("hello"), build_stream_request("hello")] {
        queue_failure_then_success();
        let response = app.post_sdk(&request).await;
        assert_eq!((response.status, get_upstream_headers(&response)), (200, expected));
        sleep_seconds(60).await;
    }
    queue_failure_then_success();
    let job = app.frontend.run_prompt("hello").await;
    assert_eq!(get_upstream_headers(&app.get(get_job_url(&job, "result_url")).await), expected);
}

#[tokio::test(start_paused = true)]
async fn upstream_error_has_the_upstream_headers_and_cancellation_has_none() {
    let app = ProxiedApp::start(&[]);
    let expected = ["filtered", "Sweden Central", "gpt-test-2027-01-01"];
    let rejection =
        add_upstream_headers(MockResponse::from_error(400, "content_filter", "Filtered"), "filtered");
    app.east.enqueue_responses(std::iter::repeat_n(rejection, 3));
    for request in [build_chat_request("hello"), build_stream_request("hello")] {
        let response = app.post_sdk(&request).await;
        assert_eq!((response.status, get_upstream_headers(&response)), (400, expected));
    }
    let job = app.frontend.run_prompt("hello").await;
    let response = app.get(get_job_url(&job, "result_url")).await;
    assert_eq!((response.status, get_upstream_headers(&response)), (400, expected));

    app.east.enqueue_responses([add_upstream_headers(build_slow_stream(), "canceled")]);
    let job = app.frontend.submit_prompt("hello").await;
    sleep_seconds(8).await;
    app.frontend.cancel_job(&job).await;
    let response = app.get(get_job_url(&job, "result_url")).await;
    assert_eq!((response.status, get_upstream_headers(&response)), (424, [""; 3]));
}

#[tokio::test(start_paused = true)]
async fn rejection_without_an_error_object_reports_the_upstream_reason() {
    const REASON: &str = "Roles must alternate between user and assistant";
    for body in [json!({"object": "error", "message": REASON}), json!({"detail": REASON})] {
        let app = ProxiedApp::start(&[]);
        app.east
            .set_hook(move |call| (call.prompt == "rejected").then(|| MockResponse::from_json(400, &body)));
        let response = app.post_sdk(&build_chat_request("rejected")).await;
        assert_eq!(response.status, 400);
        let error = response.read_json().await["error"].take();
        assert_eq!(get_string_field(&error, "code"), "request_rejected");
        assert!(get_string_field(&error, "message").starts_with(REASON), "{error}");
    }
}
