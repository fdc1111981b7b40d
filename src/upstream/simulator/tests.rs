use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::*;

const CHAT_PATH: &str = "/openai/v1/chat/completions";
const TEN_SECONDS: Duration = Duration::from_secs(10);

fn create_region(profile: Profile) -> Region {
    Region::new("east", profile, 7)
}

fn build_chat_request(prompt: &str, extra_fields: Value) -> Value {
    let mut body = json!({"model": "gpt", "messages": [{"role": "user", "content": prompt}]});
    body.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
    body
}

async fn post_json(region: &Region, path: &str, body: Value) -> reqwest::Response {
    let mut request =
        reqwest::Request::new(http::Method::POST, (region.get_endpoint() + path).parse().unwrap());
    request.headers_mut().insert("api-key", "key".parse().unwrap());
    *request.body_mut() = Some(body.to_string().into());
    Simulator::new([Region::new("west", Profile::default(), 7), region.clone()]).send(request).await.unwrap()
}

/// Sends a request that is charged exactly `tokens`.
async fn charge_tokens(region: &Region, tokens: u32) -> reqwest::Response {
    post_json(region, CHAT_PATH, build_chat_request("hi", json!({"max_tokens": tokens}))).await
}

fn get_numeric_header(response: &reqwest::Response, name: &str) -> Option<i64> {
    response.headers().get(name).map(|value| value.to_str().unwrap().parse().unwrap())
}

fn parse_chunks(stream: &str) -> Vec<Value> {
    let data = stream.split_terminator("\n\n").map(|event| event.strip_prefix("data: ").unwrap());
    data.filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
}

fn collect_text(chunks: &[Value], index: u32) -> String {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
    choices.filter_map(|choice| choice["delta"]["content"].as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn stream_matches_azure_format_and_profile_timing() {
    let (region, start) = (create_region(Profile::default()), Instant::now());
    let body = build_chat_request(
        "12345678",
        json!({"stream": true, "n": 2, "stream_options": {"include_usage": true}}),
    );
    let response = post_json(&region, CHAT_PATH, body).await;
    assert_eq!(response.headers()["x-ms-region"], "east");
    assert!(response.headers().contains_key("apim-request-id"));
    let stream = response.text().await.unwrap();
    assert_eq!(start.elapsed(), Duration::from_millis(1300));

    let chunks = parse_chunks(&stream);
    assert_eq!(chunks[0]["choices"], json!([]));
    assert_eq!(chunks[1]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(
        [collect_text(&chunks, 0), collect_text(&chunks, 1)],
        [(); 2].map(|()| region.generate_text("12345678"))
    );
    assert_eq!(chunks.last().unwrap()["usage"]["total_tokens"], 202);
    assert!(stream.ends_with("data: [DONE]\n\n"));
    assert_eq!(
        region.get_stats(),
        Stats { call_count: 1, success_count: 1, tokens_charged: 2, ..Stats::default() }
    );

    let stream_without_usage =
        post_json(&region, CHAT_PATH, build_chat_request("a", json!({"stream": true})))
            .await
            .text()
            .await
            .unwrap();
    assert!(!stream_without_usage.contains("usage"));
}

#[tokio::test(start_paused = true)]
async fn output_limit_truncates_text_and_sets_finish_reason() {
    let region = create_region(Profile::default());
    for (field, output_limit, reason) in
        [("max_tokens", 10, "length"), ("max_completion_tokens", 99, "length"), ("max_tokens", 100, "stop")]
    {
        let completion: Value =
            post_json(&region, CHAT_PATH, build_chat_request("a", json!({field: output_limit})))
                .await
                .json()
                .await
                .unwrap();
        let text = completion["choices"][0]["message"]["content"].as_str().unwrap();
        assert!(region.generate_text("a").starts_with(text));
        assert_eq!(text.split(' ').count(), output_limit);
        assert_eq!(completion["choices"][0]["finish_reason"], reason);
    }
}

#[test]
fn text_depends_on_prompt_and_length_is_log_normal() {
    let length = ResponseLength::LogNormal { median: 100, sigma: 0.8 };
    assert!(generate_text("a", length).starts_with("Simulated answer"));
    assert_ne!(generate_text("a", ResponseLength::Fixed(3)), generate_text("b", ResponseLength::Fixed(3)));
    let count_tokens =
        |prompt: &str, length| response_spec::ResponseSpec::from_prompt(prompt).get_token_count(length);
    assert_eq!(count_tokens(&format!("a {}", Marker::Tokens(7)), length), 7);
    let mut lengths: Vec<u32> = (0..2000).map(|i| count_tokens(&i.to_string(), length)).collect();
    lengths.sort_unstable();
    assert!((90..110).contains(&lengths[1000]));
    assert!((195..255).contains(&lengths[1682]), "expected about 223 tokens at +1 sigma");
}

#[tokio::test(start_paused = true)]
async fn reasoning_delays_headers_and_consumes_output_limit() {
    let region = create_region(Profile::reasoning(Duration::from_secs(1), Duration::from_secs(300)));
    let prompt = Marker::FirstTokenDelay(Duration::from_secs(100)).to_string();
    for (output_limit, seconds, reasoning_tokens, text) in
        [(16_384, 100, 4000, region.generate_text(&prompt)), (400, 10, 400, String::new())]
    {
        let start = Instant::now();
        let extra_fields = json!({"max_completion_tokens": output_limit, "stream": true, "stream_options": {"include_usage": true}});
        let response = post_json(&region, CHAT_PATH, build_chat_request(&prompt, extra_fields)).await;
        assert_eq!(start.elapsed().as_secs(), seconds);
        let chunks = parse_chunks(&response.text().await.unwrap());
        assert_eq!(collect_text(&chunks, 0), text);
        assert_eq!(
            chunks.last().unwrap()["usage"]["completion_tokens_details"]["reasoning_tokens"],
            reasoning_tokens
        );
    }
}

#[tokio::test(start_paused = true)]
async fn sliding_window_never_refunds_and_returns_exact_retry_delay() {
    let region = create_region(Profile::instant().with_quota(Quota::sliding(6000, 600, TEN_SECONDS)));
    let first_response = charge_tokens(&region, 600).await;
    assert_eq!(get_numeric_header(&first_response, "x-ratelimit-limit-tokens"), Some(6000));
    assert_eq!(get_numeric_header(&first_response, "x-ratelimit-remaining-tokens"), Some(400));
    first_response.text().await.unwrap();
    sleep(Duration::from_secs(4)).await;
    assert_eq!(charge_tokens(&region, 400).await.status(), 200);
    assert_eq!(get_numeric_header(&charge_tokens(&region, 600).await, "retry-after-ms"), Some(6000));
    assert_eq!(get_numeric_header(&charge_tokens(&region, 601).await, "retry-after-ms"), Some(10_000));
    assert_eq!(get_numeric_header(&charge_tokens(&region, 1001).await, "retry-after"), Some(86_400));
    sleep(Duration::from_secs(6)).await;
    assert_eq!(charge_tokens(&region, 600).await.status(), 200);
    assert_eq!((region.get_stats().throttled_count, region.get_stats().tokens_charged), (3, 1600));
}

#[tokio::test(start_paused = true)]
async fn lowered_request_limit_counts_earlier_calls() {
    let region = create_region(Profile::instant().with_quota(Quota::sliding(60_000, 60, TEN_SECONDS)));
    charge_tokens(&region, 1).await;
    region.set_quota(Some(Quota::sliding(60_000, 6, TEN_SECONDS)));
    assert!(charge_tokens(&region, 1).await.text().await.unwrap().contains("call rate limit"));
    for (rate_headers, limit) in [(RateHeaders::Off, None), (RateHeaders::MinusOne, Some(-1))] {
        region.set_profile(Profile { rate_headers, ..region.get_profile() });
        assert_eq!(get_numeric_header(&charge_tokens(&region, 1).await, "x-ratelimit-limit-tokens"), limit);
    }
}

#[tokio::test(start_paused = true)]
async fn bucket_refills_and_only_provisioned_limiter_refunds() {
    let create_with_limiter =
        |limiter| create_region(Profile::instant().with_quota(Quota { tpm: 6000, rpm: None, limiter }));
    let bucket = create_with_limiter(Limiter::Bucket { burst: TEN_SECONDS });
    charge_tokens(&bucket, 1000).await.text().await.unwrap();
    assert_eq!(get_numeric_header(&charge_tokens(&bucket, 200).await, "retry-after-ms"), Some(2000));
    sleep(Duration::from_secs(2)).await;
    assert_eq!(charge_tokens(&bucket, 200).await.status(), 200);

    let provisioned = create_with_limiter(Limiter::Provisioned { burst: TEN_SECONDS });
    let oversized_response = charge_tokens(&provisioned, 1500).await;
    assert_eq!(get_numeric_header(&charge_tokens(&provisioned, 1).await, "retry-after-ms"), Some(5000));
    oversized_response.text().await.unwrap();
    assert_eq!(charge_tokens(&provisioned, 1).await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn invalid_requests_and_markers_return_azure_errors() {
    let region = create_region(Profile {
        deployments: Some(vec!["gpt".into()]),
        api_key: Some("key".into()),
        ..Profile::instant()
    });
    for (path, prompt, status) in [
        ("/openai/deployments/gpt/chat/completions?api-version=2024-10-21", "a", 200),
        ("/openai/deployments/gpt/chat/completions", "a", 404),
        ("/openai/deployments/other/chat/completions?api-version=2024-10-21", "a", 404),
        (CHAT_PATH, "a [[fail]]", 500),
        (CHAT_PATH, "[[filter]] a", 400),
    ] {
        assert_eq!(
            post_json(&region, path, build_chat_request(prompt, json!({}))).await.status(),
            status,
            "{path} {prompt}"
        );
    }
    assert_eq!(post_json(&region, CHAT_PATH, json!({"messages": []})).await.status(), 400);
    region.set_profile(Profile { api_key: Some("rotated".into()), ..region.get_profile() });
    assert_eq!(charge_tokens(&region, 1).await.status(), 401);
}

#[tokio::test(start_paused = true)]
async fn each_condition_produces_expected_response() {
    let region = create_region(Profile::default());
    for (condition, status, retry_after) in [
        (Condition::Down { retry_after: Some(9) }, 503, Some(9)),
        (Condition::NoCapacity, 429, None),
        (Condition::InvalidApiKey, 401, None),
    ] {
        region.set_condition(condition);
        let response = charge_tokens(&region, 400).await;
        assert_eq!(
            (response.status().as_u16(), get_numeric_header(&response, "retry-after")),
            (status, retry_after)
        );
    }

    region.set_condition(Condition::Slow(8.0));
    let start = Instant::now();
    charge_tokens(&region, 400).await.text().await.unwrap();
    assert_eq!(start.elapsed(), Duration::from_millis(10_400));

    region.set_condition(Condition::Truncating(1.0));
    let stream = post_json(&region, CHAT_PATH, build_chat_request("a", json!({"stream": true})))
        .await
        .text()
        .await
        .unwrap();
    assert_eq!(collect_text(&parse_chunks(&stream), 0).split_whitespace().count(), 50);
    assert!(!stream.contains("[DONE]") && !stream.contains("\"stop\""));
    assert!(charge_tokens(&region, 400).await.text().await.is_err());

    region.set_condition(Condition::Hung);
    assert!(timeout(Duration::from_secs(3600), charge_tokens(&region, 400)).await.is_err());
    let Stats {
        call_count: calls,
        success_count: answered,
        throttled_count: refused,
        failure_count: failed,
        dropped_count: dropped,
        open_count: open,
        ..
    } = region.get_stats();
    assert_eq!([calls, answered, refused, failed, dropped, open], [7, 1, 1, 4, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn same_seed_fails_same_calls() {
    let run_calls = async || {
        let region = create_region(Profile::instant());
        region.set_condition(Condition::Flaky(0.25));
        region.enable_call_log();
        for _ in 0..400 {
            charge_tokens(&region, 1).await;
        }
        region.get_call_log().into_iter().map(|call| (call.status, call.request_id)).collect::<Vec<_>>()
    };
    let first_run = run_calls().await;
    assert_eq!(first_run, run_calls().await);
    assert!((70..130).contains(&first_run.iter().filter(|(status, _)| *status == Some(503)).count()));
}

#[tokio::test(start_paused = true)]
async fn queued_responses_precede_hook_and_default_response() {
    let region = create_region(Profile::instant());
    region.enqueue_responses([MockResponse::new_stream()
        .with_event(TEN_SECONDS, "{}")
        .with_body_end(BodyEnd::Hang)]);
    region.set_hook(|call| (call.output_limit == Some(1)).then(|| MockResponse::from_status(418)));
    let (start, mut queued_response) = (Instant::now(), charge_tokens(&region, 1).await);
    assert_eq!(queued_response.chunk().await.unwrap().unwrap(), "data: {}\n\n");
    assert_eq!((start.elapsed(), region.get_stats().open_count), (TEN_SECONDS, 1));
    assert_eq!(charge_tokens(&region, 1).await.status(), 418);
    assert_eq!(charge_tokens(&region, 2).await.status(), 200);
}

#[tokio::test]
async fn region_responds_over_tcp() {
    let region = create_region(Profile::instant());
    let server = region.listen().unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let send_request = async || {
        client
            .post(server.get_url() + CHAT_PATH)
            .json(&build_chat_request("a", json!({})))
            .send()
            .await
            .unwrap()
    };

    let completion: Value = send_request().await.json().await.unwrap();
    assert_eq!(completion["choices"][0]["message"]["content"], region.generate_text("a"));
    region.set_condition(Condition::DOWN);
    assert_eq!(send_request().await.status(), 503);
}
