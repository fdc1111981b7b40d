//! The routes' contracts: objects, ownership, erasure and validation.

use super::*;

#[tokio::test(start_paused = true)]
async fn response_has_its_own_id_and_is_not_stored_upstream() {
    let instance = start_app();
    let response = create_response(&instance, json!({"input": "hello", "future_field": {"a": [1]}})).await;
    assert_eq!(get_output_text(&response), instance.get_east_region().generate_text("hello"));
    assert_eq!((&response["store"], &response["background"]), (&json!(true), &json!(false)));
    assert!(JobId::from_response_id(get_string_field(&response, "id")).is_some(), "{response}");
    assert_eq!(call_route(&instance, "GET", &response, "").await, (200, response));

    let request = get_last_request(instance.get_east_region());
    assert_eq!(request.body["future_field"], json!({"a": [1]}));
    assert!(request.includes_encrypted_content && !request.is_stored);
    assert_eq!(instance.get_east_region().count_stored_responses(), 0);
}

#[tokio::test(start_paused = true)]
async fn another_client_cannot_read_continue_or_change_a_response() {
    let instance = start_app();
    let response = create_response(&instance, json!({"input": "secret", "background": true})).await;
    let response = wait_for_response(&instance, &response).await;
    let (url, headers) =
        (format!("{BASE_URL}/{}", get_string_field(&response, "id")), &[("api-key", OTHER_CLIENT_KEY)]);
    for (method, suffix) in
        [("GET", ""), ("GET", "?stream=true"), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")]
    {
        instance
            .send_request(method, &format!("{url}{suffix}"), headers, ())
            .await
            .expect_error(404, "not_found");
        instance
            .send_request(method, &format!("{url}{suffix}"), &[], ())
            .await
            .expect_error(401, "unauthorized");
    }
    let reference = json!({"type": "item_reference", "id": response["output"][1]["id"]});
    for (body, code) in [
        (json!({"input": "next", "previous_response_id": response["id"]}), "previous_response_not_found"),
        (json!({"input": [reference]}), "invalid_request"),
    ] {
        instance.send_request("POST", BASE_URL, headers, body.to_string()).await.expect_error(400, code);
    }
    assert_eq!(instance.get_call_count(), 1);
    assert_eq!(call_route(&instance, "GET", &response, "").await, (200, response));
}

#[tokio::test(start_paused = true)]
async fn delete_erases_input_and_output_from_storage() {
    let instance = start_app();
    let first = create_response(&instance, json!({"input": "first question"})).await;
    let body = json!({"input": "second question", "previous_response_id": first["id"], "metadata": {"a": "private label"}});
    let second = create_stream(&instance, body).await.pop().unwrap()["response"].take();
    let private_texts = ["second question", "private label", get_output_text(&second)];
    for text in private_texts {
        assert!(is_in_storage(&instance, text).await, "{text}");
    }
    let expected = json!({"id": second["id"], "object": "response", "deleted": true});
    assert_eq!(call_route(&instance, "DELETE", &second, "").await, (200, expected));
    for text in private_texts {
        assert!(!is_in_storage(&instance, text).await, "{text}");
    }
    assert_eq!(call_route(&instance, "GET", &second, "").await.0, 404);
    continue_conversation(&instance, &first, "third question").await;
    assert_eq!(get_last_request(instance.get_east_region()).items.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn unstored_response_is_unreadable_and_erased_after_five_minutes() {
    let instance = build_app(ResponsesProfile::default()).with_east_setting("BACKGROUND", true).start();
    let events = create_stream(&instance, json!({"input": "private question", "store": false})).await;
    let response = &events.last().unwrap()["response"];
    assert!(!get_last_request(instance.get_east_region()).is_background);
    assert_eq!(call_route(&instance, "GET", response, "").await.0, 404);
    assert!(!is_in_storage(&instance, "private question").await);
    assert!(is_in_storage(&instance, get_output_text(response)).await);
    sleep_seconds(305).await;
    assert!(!is_in_storage(&instance, get_output_text(response)).await);
}

#[tokio::test(start_paused = true)]
async fn input_items_pages_through_the_whole_conversation() {
    let instance = start_app();
    let first = create_response(&instance, json!({"input": "one"})).await;
    let second = continue_conversation(&instance, &first, "two").await;
    let (_, page) = call_route(&instance, "GET", &second, "/input_items?order=asc&limit=3").await;
    assert_eq!(page["data"][0]["content"], json!([{"type": "input_text", "text": "one"}]));
    assert_eq!((&page["data"][2], &page["has_more"]), (&first["output"][1], &json!(true)));
    let query = format!("/input_items?order=asc&after={}", get_string_field(&page, "last_id"));
    let (_, last_page) = call_route(&instance, "GET", &second, &query).await;
    assert_eq!(
        (&last_page["data"][0]["content"][0]["text"], &last_page["has_more"]),
        (&json!("two"), &json!(false))
    );
    assert_eq!(
        call_route(&instance, "GET", &second, "/input_items").await.1["data"][0],
        last_page["data"][0]
    );
    for query in ["limit=0", "limit=101", "order=newest", "after=unknown"] {
        assert_eq!(
            call_route(&instance, "GET", &second, &format!("/input_items?{query}")).await.0,
            400,
            "{query}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_requests_name_their_cause_and_reach_no_model() {
    let instance = start_app();
    for (body, cause) in [
        (json!({}), "no `input`"),
        (json!({"input": 7}), "`input` must be"),
        (json!({"input": "a", "Store": false}), "write `store` in lower case"),
        (json!({"input": "a", "store": false, "background": true}), "requires `store`"),
        (
            json!({"input": "a", "previous_response_id": "resp_1", "conversation": "conv_1"}),
            "exclude each other",
        ),
        (json!({"input": "a", "previous_response_id": "resp_from_azure"}), "was not found"),
        (json!({"input": "a", "max_output_tokens": 1_u64 << 40}), "exceeds the maximum"),
    ] {
        let (status, error) = send_request(&instance, "POST", "", &body).await;
        assert_eq!(status, 400, "{body}");
        assert_contains(get_string_field(&error["error"], "message"), cause);
    }
    assert_eq!(instance.get_call_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn job_api_accepts_responses_and_shares_them_with_the_openai_routes() {
    let instance = start_app();
    let body = json!({"input": "hello"}).to_string();
    let job =
        instance.send_request("POST", "/api/chat?api=responses", &[("api-key", CLIENT_KEY)], body).await;
    let job = instance.wait_for_completion(&job.expect_status(202)).await;
    assert_eq!(job["api"], "responses");
    assert_eq!(job["attempts"][0]["usage"]["completion_tokens"], job["result"]["usage"]["output_tokens"]);
    continue_conversation(&instance, &job["result"], "next").await;
    assert_eq!(get_last_request(instance.get_east_region()).items.len(), 4);
}

#[tokio::test(start_paused = true)]
async fn classic_endpoint_is_called_without_a_deployment_path() {
    let endpoint = Region::new("east", Profile::default(), 1).get_endpoint();
    let url = format!(
        "{}/openai/deployments/{MODEL}/chat/completions?api-version=2024-10-21",
        endpoint.trim_end_matches("/openai/v1")
    );
    let instance = build_app(ResponsesProfile::default()).with_east_setting("ENDPOINT", url).start();
    let response = create_response(&instance, json!({"input": "hello", "background": true})).await;
    assert_eq!(wait_for_response(&instance, &response).await["status"], "completed");
    assert_eq!((instance.get_call_count(), instance.get_region("west").get_stats().call_count), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn model_without_encrypted_reasoning_rejects_only_the_first_call() {
    let profile = Profile {
        responses: ResponsesProfile { rejects_include: true, ..Default::default() },
        ..Profile::default()
    };
    let instance = TestAppBuilder::default().with_profile(profile).with_client_key().start();
    for _ in 0..3 {
        create_response(&instance, json!({"input": "hello"})).await;
    }
    assert_eq!((instance.get_stats().failure_count, instance.get_stats().success_count), (1, 3));
}

#[tokio::test(start_paused = true)]
async fn worker_completes_an_interrupted_delete() {
    let (frontend, _worker) = build_app(ResponsesProfile::default()).start_frontend_and_worker();
    let response = create_response(&frontend, json!({"input": "private question"})).await;
    frontend.store.set_fault_rule(|call| match call.key.starts_with(keys::THREADS_PREFIX) {
        true => StoreFault::Rejected(Duration::ZERO),
        false => StoreFault::NONE,
    });
    assert_eq!(call_route(&frontend, "DELETE", &response, "").await.0, 503);
    sleep_seconds(130).await;
    assert!(!is_in_storage(&frontend, "private question").await);
}

#[tokio::test(start_paused = true)]
async fn retry_of_an_interrupted_submission_returns_a_readable_id() {
    let instance = start_app();
    let headers = &[("api-key", CLIENT_KEY), ("idempotency-key", "order-17")];
    let body = json!({"input": "hello", "background": true}).to_string();
    instance.store.set_fault_rule(|call| match call.key.starts_with(keys::JOBS_PREFIX) {
        true => StoreFault::Rejected(Duration::ZERO),
        false => StoreFault::NONE,
    });
    instance.send_request("POST", BASE_URL, headers, body.clone()).await.expect_status(503);
    instance.store.clear_faults();
    let response = instance.send_request("POST", BASE_URL, headers, body).await.expect_status(200);
    assert_eq!(wait_for_response(&instance, &response).await["id"], response["id"]);
}
