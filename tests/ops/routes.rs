use crate::support::prelude::*;

const OPS_ROUTES: [&str; 5] = [
    "/api/ops",
    "/api/ops/health",
    "/api/ops/overview",
    "/api/ops/report",
    "/api/ops/report?format=markdown",
];

#[tokio::test(start_paused = true)]
async fn no_route_exposes_prompts_responses_keys_or_tokens() {
    let instance =
        TestAppBuilder::default().with_client_key().with_setting("OUTLAST__ADMIN_KEY", ADMIN_KEY).start();
    let accepted_job = instance.submit_prompt_with("a private question", &[("api-key", CLIENT_KEY)]).await;
    let job = instance.wait_for_completion(&accepted_job).await;
    enqueue_error(instance.get_east_region(), 400, "Bad", "in: a private question");
    instance.run_prompt_with("a private question", &[("api-key", CLIENT_KEY)]).await;
    let get_as_admin = async |route| instance.send_request("GET", route, &[("api-key", ADMIN_KEY)], ()).await;

    let token = get_status_url(&job).split_once("token=").unwrap().1;
    for route in OPS_ROUTES {
        let response = get_as_admin(route).await;
        assert_eq!((response.status, response.get_header("cache-control")), (200, Some("no-store")));
        let body = std::str::from_utf8(&response.body).unwrap();
        for secret in ["private question", get_result_text(&job), token, CLIENT_KEY, ADMIN_KEY, "key-east"] {
            assert!(!body.contains(secret), "{route} exposes {secret}");
        }
    }
    assert_eq!(get_as_admin("/api/ops/overview").await.parse_json()["activity"]["jobs"][1]["id"], job["id"]);
}

#[tokio::test(start_paused = true)]
async fn every_route_requires_the_admin_key_once_any_key_is_set() {
    for access in [Access::Network, Access::Loopback] {
        let create_builder = || TestAppBuilder::default().with_access(access).with_client_key();
        let no_admin_instance = create_builder().start();
        let admin_instance = create_builder().with_setting("OUTLAST__ADMIN_KEY", ADMIN_KEY).start();
        for route in OPS_ROUTES {
            for (instance, key) in [
                (&no_admin_instance, ""),
                (&no_admin_instance, CLIENT_KEY),
                (&admin_instance, ""),
                (&admin_instance, CLIENT_KEY),
            ] {
                let response = instance.send_request("GET", route, &[("x-functions-key", key)], ()).await;
                assert!(response.expect_error(401, "unauthorized").contains("OUTLAST__ADMIN_KEY"));
            }
            assert_eq!(
                admin_instance.send_request("GET", route, &[("x-functions-key", ADMIN_KEY)], ()).await.status,
                200
            );
        }
        assert_eq!(admin_instance.get(&format!("/API/Ops/?code={ADMIN_KEY}")).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn without_keys_every_route_rejects_cross_site_requests() {
    let instance = TestAppBuilder::default().start();
    for route in OPS_ROUTES {
        let response = instance.send_request("GET", route, &[("origin", "https://other.example")], ()).await;
        response.expect_error(403, "forbidden_origin");
    }
}

#[tokio::test(start_paused = true)]
async fn region_controls_exist_only_in_the_demo() {
    let instance = TestAppBuilder::default().start();
    instance.get("/api/ops/regions").await.expect_error(404, "not_found");
    instance.send_request("PUT", "/api/ops/regions/east/down", &[], ()).await.expect_error(404, "not_found");
    assert!(!String::from_utf8_lossy(&instance.get("/api/ops").await.body).contains("regions/"));
}

#[tokio::test(start_paused = true)]
async fn invalid_query_and_unavailable_storage_are_reported() {
    let instance = TestAppBuilder::default().start_frontend();
    for (query, parameter_name) in [
        ("report?since=soon", "since"),
        ("report?since=1h&until=2h", "until"),
        ("report?format=pdf", "format"),
        ("overview?since=0", "since"),
        ("overview?since=99999999999d", "since"),
    ] {
        let response = instance.get(&format!("/api/ops/{query}")).await;
        assert_contains(&response.expect_error(400, "invalid_request"), parameter_name);
    }
    instance.store.set_fault_rule(|_| StoreFault::REJECTED);
    for route in &OPS_ROUTES[1..] {
        instance.get(route).await.expect_error(503, "storage_unavailable");
    }
    assert_eq!(instance.get(OPS_ROUTES[0]).await.status, 200);
}
