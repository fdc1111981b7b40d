//! Job URLs, authentication and origin checks.

use crate::prelude::*;

const INVOCATION_ID_HEADER: (&str, &str) = ("x-ms-invocation-id", "1");

async fn get_base_url(builder: TestAppBuilder, headers: Headers<'_>) -> String {
    let job = builder.start().submit_prompt_with("q", headers).await;
    get_status_url(&job).split_once("/status/").unwrap().0.to_owned()
}

#[tokio::test(start_paused = true)]
async fn job_urls_use_the_request_host() {
    let create_hosted_builder = || {
        TestAppBuilder::default().with_access(Access::Host).with_setting("WEBSITE_HOSTNAME", "app.example")
    };
    let internal_host = ("host", "127.0.0.1:40001");
    let cases: [(TestAppBuilder, Headers<'_>, &str); 8] = [
        (TestAppBuilder::default(), &[("host", "localhost:7071")], "http://localhost:7071/api"),
        (TestAppBuilder::default(), &[("host", "[::1]:7071")], "http://[::1]:7071/api"),
        (create_hosted_builder(), &[("host", "custom.example")], "https://custom.example/api"),
        (create_hosted_builder(), &[INVOCATION_ID_HEADER, internal_host], "https://app.example/api"),
        (
            create_hosted_builder(),
            &[INVOCATION_ID_HEADER, internal_host, ("x-forwarded-host", "a.example, b.example")],
            "https://a.example/api",
        ),
        (
            create_hosted_builder(),
            &[INVOCATION_ID_HEADER, ("x-forwarded-host", "pc:7071"), ("x-forwarded-proto", "http")],
            "http://pc:7071/api",
        ),
        (
            create_hosted_builder(),
            &[INVOCATION_ID_HEADER, ("x-forwarded-host", "not a host/\"")],
            "https://app.example/api",
        ),
        (
            create_hosted_builder().with_setting("OUTLAST__PUBLIC_URL", "https://gateway.example/llm/"),
            &[("x-forwarded-host", "a.example")],
            "https://gateway.example/llm/api",
        ),
    ];
    for (builder, headers, expected) in cases {
        assert_eq!(get_base_url(builder, headers).await, expected, "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn job_urls_use_the_route_prefix_and_omit_the_function_key() {
    let instance = TestAppBuilder::default()
        .with_setting("AzureFunctionsJobHost__extensions__http__routePrefix", "v2/llm")
        .start();
    instance.post_prompt("q", &[]).await.expect_error(404, "not_found");
    let response = instance
        .send_request("POST", "/V2/llm/Chat/?code=function-key", &[], build_chat_request("q").to_string())
        .await;
    let job = response.expect_status(202);
    assert!(get_status_url(&job).starts_with("http://localhost/v2/llm/status/"));
    assert!(!format!("{response:?}").contains("function-key"));
    assert_eq!(instance.wait_for_completion(&job).await["status"], "succeeded");
}

#[tokio::test(start_paused = true)]
async fn loopback_requires_no_key_and_rejects_cross_site_requests() {
    let (instance, host) = (TestAppBuilder::default().start(), ("host", "localhost:7071"));
    let same_origin_headers = [host, ("origin", "http://localhost:7071"), ("sec-fetch-site", "same-origin")];
    let job = instance.submit_prompt_with("q", &same_origin_headers).await;
    let cross_site_headers: [Headers<'_>; 5] = [
        &[host, ("origin", "https://other.example")],
        &[host, ("origin", "http://localhost:3000")],
        &[host, ("origin", "null")],
        &[host, ("sec-fetch-site", "cross-site")],
        &[("host", "other.example:7071"), ("origin", "http://other.example:7071")],
    ];
    for headers in cross_site_headers {
        instance.post_prompt("q", headers).await.expect_error(403, "forbidden_origin");
    }
    assert_eq!(instance.cluster.list_keys(keys::JOBS_PREFIX).await.len(), 1);

    // The job token authorizes requests from any origin.
    let poll_response = instance.send_request("GET", get_status_url(&job), cross_site_headers[0], ()).await;
    assert_eq!(poll_response.status, 200);
    assert_eq!(poll_response.get_header("access-control-allow-origin"), Some("*"));
}

#[tokio::test(start_paused = true)]
async fn chat_requires_a_client_key_once_any_key_is_set() {
    for access in [Access::Network, Access::Loopback] {
        let admin_only_instance = TestAppBuilder::default()
            .with_access(access)
            .with_setting("OUTLAST__ADMIN_KEY", ADMIN_KEY)
            .start();
        for key in ["", ADMIN_KEY] {
            admin_only_instance.post_prompt("q", &[("api-key", key)]).await.expect_error(401, "unauthorized");
        }

        let instance = TestAppBuilder::default().with_access(access).with_client_key().start();
        for headers in [&[][..], &[("authorization", "Bearer wrong")], &[("host", "localhost")]] {
            instance.post_prompt("q", headers).await.expect_error(401, "unauthorized");
        }
        let (bearer, proxied_host) = (format!("Bearer {CLIENT_KEY}"), ("host", "llm.example"));
        for header in [("authorization", &*bearer), ("api-key", CLIENT_KEY), ("x-functions-key", CLIENT_KEY)]
        {
            let job = instance.submit_prompt_with("q", &[header, proxied_host]).await;
            assert_eq!(instance.wait_for_completion(&job).await["status"], "succeeded");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn cors_preflight_for_job_urls_allows_any_origin() {
    let instance = TestAppBuilder::default().start();
    let job = instance.submit_prompt("q").await;
    for (url, method) in [(get_status_url(&job), "DELETE"), (get_job_url(&job, "stream_url"), "GET")] {
        let preflight_headers = [
            ("origin", "https://other.example"),
            ("access-control-request-method", method),
            ("access-control-request-headers", "last-event-id"),
        ];
        let response = instance.send_request("OPTIONS", url, &preflight_headers, ()).await;
        response.expect_status(200);
        for header_suffix in ["origin", "methods", "headers"] {
            assert_eq!(response.get_header(&format!("access-control-allow-{header_suffix}")), Some("*"));
        }
    }
    instance.send_request("PUT", get_status_url(&job), &[], ()).await.expect_error(405, "method_not_allowed");
}

#[tokio::test(start_paused = true)]
async fn request_body_is_drained_before_a_rejection() {
    let instance = TestAppBuilder::default()
        .with_access(Access::Network)
        .with_client_key()
        .with_setting("OUTLAST__MAX_REQUEST_BYTES", 1)
        .start();
    for (path, key, status) in [
        ("chat", "wrong", 401),
        ("chat", CLIENT_KEY, 413),
        ("openai/v1/chat/completions", "wrong", 401),
        ("openai/v1/files", CLIENT_KEY, 404),
    ] {
        let (end_sender, mut end_receiver) = tokio::sync::oneshot::channel();
        let body = Body::from_stream(async_stream::stream! {
            yield Ok::<_, std::io::Error>("{}");
            sleep_seconds(1).await;
            end_sender.send(()).unwrap();
        });
        instance
            .send_request("POST", &format!("/api/{path}"), &[("api-key", key)], body)
            .await
            .expect_status(status);
        assert!(end_receiver.try_recv().is_ok(), "{path} {status}");
    }
}

#[tokio::test(start_paused = true)]
async fn model_name_may_contain_slashes() {
    let instance = TestAppBuilder::default().with_client_key().with_east_setting("MODEL", "Org/M1").start();
    let get_model = async |path| {
        instance.send_request("GET", &format!("/api/openai/{path}"), &[("api-key", CLIENT_KEY)], ()).await
    };
    for path in ["v1/models/Org/M1", "v1/models/Org%2FM1", "models/Org/M1", "V1/Models/org/m1/"] {
        assert_eq!(get_model(path).await.expect_status(200)["id"], "Org/M1", "{path}");
    }
    assert!(get_model("v1/models/Org/M2").await.expect_error(404, "not_found").contains("Org/M1"));
}
