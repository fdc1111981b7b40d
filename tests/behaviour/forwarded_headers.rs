//! Request headers that are forwarded upstream.

use http::{HeaderMap, HeaderValue};
use outlast::upstream::simulator::Simulator;

use crate::prelude::*;

struct HeaderRecorder {
    simulator: Simulator,
    call_headers: Mutex<Vec<HeaderMap>>,
}

#[async_trait]
impl Transport for HeaderRecorder {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        self.call_headers.lock().push(request.headers().clone());
        self.simulator.send(request).await
    }
}

/// Submits a job, and returns the sorted headers of its first upstream call, without `content-type`.
async fn list_upstream_headers(builder: TestAppBuilder, headers: Headers<'_>) -> Vec<String> {
    let cluster = builder.build_cluster();
    let recorder =
        Arc::new(HeaderRecorder { simulator: cluster.simulator.clone(), call_headers: Mutex::default() });
    let instance = TestCluster { model_transport: recorder.clone(), ..cluster }.start_worker();
    instance.submit_prompt_with("q", headers).await;
    sleep_seconds(5).await;
    let mut first_call_headers = recorder.call_headers.lock().remove(0);
    first_call_headers.remove("content-type");
    let mut header_lines: Vec<_> = first_call_headers
        .iter()
        .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
        .collect();
    header_lines.sort();
    header_lines
}

#[tokio::test(start_paused = true)]
async fn only_allow_listed_headers_are_forwarded() {
    let oversized_id = "1".repeat(513);
    let headers = [
        ("X-Policy-Id", "strict"),
        ("extra-parameters", "pass-through"),
        ("openai-beta", "a"),
        ("openai-beta", "b"),
        ("x-ms-client-request-id", "id-1"),
        ("x-client-request-id", &oversized_id),
        ("authorization", "Bearer client-secret"),
        ("api-key", "client-secret"),
        ("cookie", "a=b"),
        ("x-ms-spillover-deployment", "other"),
    ];
    let expected = [
        "api-key: key-east",
        "extra-parameters: pass-through",
        "openai-beta: a, b",
        "x-ms-client-request-id: id-1",
        "x-policy-id: strict",
    ];
    assert_eq!(list_upstream_headers(TestAppBuilder::default(), &headers).await, expected);
}

#[tokio::test(start_paused = true)]
async fn invalid_policy_id_is_rejected_rather_than_dropped() {
    let instance = TestAppBuilder::default().start();
    for value in ["p".repeat(513), "politique-é".to_owned()] {
        let mut request = build_request("POST", "/api/chat", &[], build_chat_request("q").to_string());
        request.headers_mut().insert("x-policy-id", HeaderValue::from_bytes(value.as_bytes()).unwrap());
        let response = TestResponse::read(instance.start_request(request).await).await;
        assert!(response.expect_error(400, "invalid_request").contains("x-policy-id"));
    }
}

#[tokio::test(start_paused = true)]
async fn api_key_header_replaces_the_default_header() {
    for (name, expected) in [
        (" Ocp-Apim-Subscription-Key ", "ocp-apim-subscription-key: key-east"),
        ("Authorization", "authorization: Bearer key-east"),
    ] {
        let builder = TestAppBuilder::default().with_east_setting("API_KEY_HEADER", name);
        assert_eq!(list_upstream_headers(builder, &[]).await, [expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn fingerprint_covers_only_headers_that_affect_the_response() {
    const BODY: &str = r#"{"messages":[{"role":"user","content":"q"}]}"#;
    let instance = TestAppBuilder::default().start_frontend();
    let get_fingerprint = async |headers: Headers<'_>| {
        let job = instance.post_body(BODY, headers).await.expect_status(202);
        let Ok(ReadResult::Found(record, _)) =
            instance.cluster.memory_store.get(&keys::build_job_key(get_job_id(&job)), None).await
        else {
            panic!("the job has no record")
        };
        serde_json::from_slice::<Job>(&record).unwrap().submission.fingerprint.clone()
    };
    // Stored dedup entries hold this fingerprint, so it must not change.
    assert_eq!((MODEL, &*get_fingerprint(&[]).await), ("gpt-test", "afeba8c06a015c11aebb8ae2e114e350"));
    assert_eq!(get_fingerprint(&[("x-ms-client-request-id", "1")]).await, get_fingerprint(&[]).await);

    let mut fingerprints = std::collections::HashSet::from([get_fingerprint(&[]).await]);
    for header in
        [("x-policy-id", "a"), ("x-policy-id", "b"), ("extra-parameters", "a"), ("openai-beta", "a")]
    {
        assert!(fingerprints.insert(get_fingerprint(&[header]).await), "{header:?}");
    }
}
