//! Request validation.

use crate::prelude::*;

#[tokio::test(start_paused = true)]
async fn invalid_input_returns_4xx_with_the_cause_and_no_storage_or_upstream_call() {
    let instance = TestAppBuilder::default().start_frontend();
    let (storage_calls, start_time) = (instance.store.record_calls(), Instant::now());
    let build_body_with = |field, value: Value| with_field(build_chat_request("q"), field, value).to_string();
    let nested_body = format!(r#"{{"messages":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let cases = [
        ("hello".to_owned(), 400, "invalid_json", "not valid JSON"),
        (String::new(), 400, "invalid_json", "empty"),
        ("{}".to_owned(), 400, "invalid_request", "messages"),
        (build_body_with("messages", json!([])), 400, "invalid_request", "messages"),
        (build_body_with("model", json!("gpt-other")), 400, "unknown_model", "gpt-test"),
        (build_chat_request("x").to_string() + &" ".repeat(72 << 20), 413, "request_too_large", "75497472"),
        (nested_body, 400, "request_too_deep", "levels"),
        (build_body_with("max_tokens", json!(131_073)), 400, "output_cap_too_large", "131072"),
    ];
    for (body, status, code, expected_text) in cases {
        let message = instance.post_body(body, &[]).await.expect_error(status, code);
        assert!(message.contains(expected_text), "{message}");
    }
    let long_key = "k".repeat(513);
    let headers = ["0", "-5", "soon", "604801", "1e400"].map(|value| ("Outlast-Deadline", value));
    for header in headers.into_iter().chain([("Outlast-Class", "urgent"), ("Idempotency-Key", &long_key)]) {
        let message = instance.post_prompt("q", &[header]).await.expect_error(400, "invalid_request");
        assert!(message.contains(header.0), "{message}");
    }
    assert_eq!(storage_calls.lock().len(), 0);
    assert_eq!(instance.get_call_count(), 0);
    assert_eq!(start_time.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn body_of_unknown_length_is_rejected_above_the_size_limit() {
    let instance = TestAppBuilder::default().with_setting("OUTLAST__MAX_REQUEST_BYTES", 1000).start();
    let endless_body = async_stream::stream! {
        loop {
            yield Ok::<_, std::io::Error>(" ".repeat(400));
            sleep(Duration::from_millis(10)).await;
        }
    };
    let response = instance.post_body(Body::from_stream(endless_body), &[]).await;
    response.expect_error(413, "request_too_large");

    let max_size_body = format!("{:1000}", build_chat_request("q").to_string());
    instance.post_body(max_size_body, &[]).await.expect_status(202);
}

#[tokio::test(start_paused = true)]
async fn bom_and_missing_or_wrong_content_type_are_accepted() {
    let instance = TestAppBuilder::default().start();
    for headers in [&[][..], &[("content-type", "application/x-www-form-urlencoded")]] {
        let body = format!("\u{feff}{:#}\r\n", build_chat_request("q"));
        let job = instance.post_body(body, headers).await.expect_status(202);
        instance.assert_result(&instance.wait_for_completion(&job).await, "q");
    }
}

#[tokio::test(start_paused = true)]
async fn wrong_token_and_unknown_id_return_the_same_404() {
    let instance = TestAppBuilder::default().start();
    let job = instance.run_prompt("q").await;
    let (path, token_query) = get_status_url(&job).split_once('?').unwrap();
    let unknown_id_response =
        instance.get(&format!("/api/status/01a3185c-fcf1-7028-a467-19f1d530a896?{token_query}")).await;
    unknown_id_response.expect_error(404, "not_found");
    let cases = [("GET", ""), ("GET", "/result"), ("GET", "/stream"), ("POST", "/cancel"), ("DELETE", "")];
    for (method, path_suffix) in cases {
        for query in ["", "?token=", "?token=0123"] {
            let response =
                instance.send_request(method, &format!("{path}{path_suffix}{query}"), &[], ()).await;
            assert_eq!(response.status, 404, "{method} {path_suffix}{query}");
            assert_eq!(response.body, unknown_id_response.body, "{method} {path_suffix}{query}");
        }
    }
    assert_eq!(instance.poll_job(&job).await, job);
}

#[tokio::test(start_paused = true)]
async fn invalid_route_method_or_wait_returns_the_standard_error_body() {
    let instance = TestAppBuilder::default().start();
    instance.get("/api/chat").await.expect_error(405, "method_not_allowed");
    instance.get("/api/chats").await.expect_error(404, "not_found");
    let job = instance.submit_prompt("q").await;
    instance.get(&format!("{}&wait=long", get_status_url(&job))).await.expect_error(400, "invalid_request");
}

#[tokio::test(start_paused = true)]
async fn prefer_wait_returns_200_on_completion_and_202_on_timeout() {
    let (instance, prefer_header) =
        (TestAppBuilder::default().start(), [("prefer", "respond-async, wait=5")]);
    instance.assert_result(&instance.post_prompt("q", &prefer_header).await.expect_status(200), "q");
    assert_eq!(instance.submit_prompt_with("[[think:9]]", &prefer_header).await["status"], "running");
}
