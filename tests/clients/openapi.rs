//! `docs/openapi.json` is up to date and matches the server's responses.

use std::fs;

use reqwest::RequestBuilder;

use crate::fixture::{headers_to_json, run_script};
use crate::support::prelude::*;

const OPENAPI_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");

#[tokio::test]
async fn committed_document_is_up_to_date() {
    let instance = TestAppBuilder::default().build_cluster().start_instance();
    let response =
        instance.send_request("GET", "/api/status/openapi.json", &[("host", "localhost:7071")], ());
    let document = response.await.expect_status(200);
    let generated_text = format!("{document:#}\n");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(OPENAPI_PATH, &generated_text).unwrap();
    }
    let committed_text = fs::read_to_string(OPENAPI_PATH).unwrap();
    assert!(
        committed_text.lines().eq(generated_text.lines()),
        "run: UPDATE_OPENAPI=1 cargo test --test clients openapi"
    );
}

#[derive(Default)]
struct ResponseRecorder(Vec<Value>);

impl ResponseRecorder {
    /// Records the response. Returns its JSON body, or the `location` header of a redirect.
    async fn send_request(&mut self, request: RequestBuilder) -> Value {
        let (client, request) = request.build_split();
        let request = request.unwrap();
        let (method, path) =
            (request.method().as_str().to_lowercase(), request.url().path().replacen("/api", "", 1));
        let response = client.execute(request).await.unwrap();
        let (status, headers) = (response.status().as_u16(), headers_to_json(response.headers()));
        let body = response.text().await.unwrap();
        self.0.push(
            json!({"method": method, "path": path, "status": status, "headers": headers, "body": body}),
        );
        serde_json::from_str(&body).unwrap_or(headers["location"].clone())
    }
}

#[tokio::test]
async fn server_responses_match_the_document_and_cover_every_success_status() {
    let region = Region::new("east", Profile::instant(), 1);
    region.set_hook(|request| match request.embeddings.as_ref()?.list_inputs()[0].as_str() {
        Some("slow") => Some(MockResponse::new_hanging()),
        _ => Some(MockResponse::from_json(200, &json!({"data": [{"index": 0, "embedding": [0.5]}]}))),
    });
    let (region, directory) = (region.listen().unwrap(), TempDir::new().unwrap());
    let start_server = |http_wait| {
        let endpoint = region.get_url();
        let settings = build_azure_settings(
            &endpoint,
            &[
                ("OUTLAST__CLIENTS__SHOP__KEY", CLIENT_KEY),
                ("OUTLAST__ADMIN_KEY", ADMIN_KEY),
                ("OUTLAST__HTTP_WAIT", http_wait),
            ],
        );
        ServeProcess::start(directory.path(), &["--data", http_wait], &settings)
    };
    let (long_wait_server, short_wait_server, client, mut recorder) =
        (start_server("60s"), start_server("200ms"), create_client(), ResponseRecorder::default());
    let build_get =
        |path: &str| client.get(format!("{}{path}", long_wait_server.url)).bearer_auth(CLIENT_KEY);
    let build_post = |server: &ServeProcess, path: &str| {
        client.post(format!("{}{path}", server.url)).bearer_auth(CLIENT_KEY)
    };
    let slow_request = build_chat_request("[[think:400]]");

    let build_waiting_post = || build_post(&long_wait_server, "/chat").header("prefer", "wait=60");
    let jobs = [
        recorder.send_request(build_waiting_post().json(&build_stream_request("hello"))).await,
        recorder.send_request(build_waiting_post().json(&build_chat_request("[[filter]]"))).await,
        recorder.send_request(build_post(&short_wait_server, "/chat").json(&slow_request)).await,
    ];
    for job in &jobs {
        for _ in ["before", "after deletion"] {
            for link_name in ["stream_url", "status_url", "result_url"] {
                recorder.send_request(client.get(get_job_url(job, link_name))).await;
            }
            recorder
                .send_request(client.get(get_job_url(job, "stream_url")).header("last-event-id", "done"))
                .await;
            recorder.send_request(client.post(get_cancel_url(job))).await;
            recorder.send_request(client.get(get_job_url(job, "result_url"))).await;
            recorder.send_request(client.delete(get_status_url(job))).await;
        }
    }
    recorder.send_request(build_post(&long_wait_server, "/chat").body("not JSON")).await;

    for path in ["/openai/v1/chat/completions", "/openai/deployments/gpt-test/chat/completions"] {
        for request in [
            build_chat_request("hello"),
            build_stream_request("hello"),
            build_chat_request("[[filter]]"),
            json!({}),
        ] {
            recorder.send_request(build_post(&long_wait_server, path).json(&request)).await;
        }
        let redirect_url =
            recorder.send_request(build_post(&short_wait_server, path).json(&slow_request)).await;
        recorder.send_request(client.get(redirect_url.as_str().unwrap())).await;
    }
    for path in ["/openai/v1/embeddings", "/openai/deployments/gpt-test/embeddings"] {
        for (server, input) in [(&long_wait_server, "hello"), (&short_wait_server, "slow")] {
            recorder.send_request(build_post(server, path).json(&json!({"input": input}))).await;
        }
    }
    for path in ["/openai/v1/responses", "/openai/v1/responses/compact"] {
        for (server, input) in [(&long_wait_server, "hello"), (&short_wait_server, "[[think:400]]")] {
            recorder.send_request(build_post(server, path).json(&json!({"input": input}))).await;
        }
    }
    let request = build_post(&long_wait_server, "/openai/v1/responses")
        .json(&json!({"input": "[[think:400]]", "background": true}));
    let path =
        format!("/openai/v1/responses/{}", get_string_field(&recorder.send_request(request).await, "id"));
    for request in [
        build_get(&path),
        build_get(&format!("{path}/input_items")),
        build_post(&long_wait_server, &format!("{path}/cancel")),
        build_get(&format!("{path}?stream=true")),
        client.delete(format!("{}{path}", long_wait_server.url)).bearer_auth(CLIENT_KEY),
        build_get(&path),
    ] {
        recorder.send_request(request).await;
    }
    let request = build_post(&short_wait_server, "/openai/v1/chat/completions");
    let mut response = recorder.send_request(request.json(&build_chat_request("[[think:1]]"))).await;
    while let Some(redirect_url) = response.as_str() {
        response = recorder.send_request(client.get(redirect_url)).await;
    }
    for path in ["/openai/v1/models", "/openai/v1/models/gpt-test", "/openai/v1/models/other"] {
        recorder.send_request(build_get(path)).await;
    }
    for path in ["", "/health", "/overview", "/overview?since=never", "/report", "/report?format=markdown"] {
        recorder.send_request(build_get(&format!("/ops{path}")).header("x-functions-key", ADMIN_KEY)).await;
    }
    let document = recorder.send_request(build_get("/status/openapi.json")).await;
    assert_eq!(document["servers"][0]["url"], long_wait_server.url);

    let mut invalid_response = recorder.0[0].clone();
    invalid_response["body"] =
        get_string_field(&invalid_response, "body").replacen("succeeded", "completed", 1).into();
    recorder.0.push(invalid_response);
    let violations = run_script("conformance.py", json!({"document": document, "replies": recorder.0})).await;
    assert!(violations.len() == 1, "{violations:#?}");
    assert!(violations[0].to_string().contains("'completed' is not one of"), "{violations:#?}");
}
