//! The demo's walkthrough: submits jobs to the demo over HTTP and prints the responses.

use std::time::Instant;

use anyhow::{Context, ensure};
use reqwest::Client;
use serde_json::{Value, json};

use super::{CLIENT_KEY, MODEL, worker_restart};
use crate::runtime::net;
use crate::upstream::simulator::{InjectedFault, Marker, Simulator};

const PREVIEW_WORD_COUNT: usize = 12;

/// Like `println!`, but ignores write errors so that a closed stdout does not stop the server.
macro_rules! print_line {
    ($($text:tt)*) => {{
        use std::io::Write;
        drop(writeln!(std::io::stdout(), $($text)*))
    }};
}
pub(super) use print_line;

/// `base_url` is the demo's own URL, including the route prefix.
pub async fn run_walkthrough(base_url: &str, simulator: &Simulator) -> anyhow::Result<()> {
    let client = Client::builder().no_proxy().tls_certs_only([]).build()?;
    let preferred_region = simulator.list_regions().first().context("the demo has no region")?;
    print_line!("Outlast is listening at {base_url}, with two simulated regions. No real model is called.");

    print_line!("\n1. A job is accepted immediately, and polled for its result.\n");
    submit_and_poll_job(&client, base_url, "Why is the sky blue?").await?;

    print_line!("\n2. A conversation starts on the Responses API.\n");
    let response_id = create_response(&client, base_url, "My name is Ada.", None).await?;

    let region_name = preferred_region.get_name();
    print_line!("\n3. The region {region_name} goes down. The client sends another job.\n");
    InjectedFault::Down.inject_fault(preferred_region);
    submit_and_poll_job(&client, base_url, "Is anybody there?").await?;

    print_line!(
        "\n4. The conversation continues by previous_response_id, although {region_name} is still down.\n"
    );
    create_response(&client, base_url, "What is my name?", Some(&response_id)).await?;
    InjectedFault::Healthy.inject_fault(preferred_region);

    print_line!("\n5. A background call outlives its worker, and is not repeated.\n");
    worker_restart::run_background_call().await?;

    let body = r#"{"messages": [{"role": "user", "content": "Hello"}]}"#;
    print_line!("\n6. Both regions are up again. Send your own request:\n");
    print_line!("   curl {base_url}/chat -H 'Prefer: wait=30' -d '{body}'\n");
    print_line!("   OpenAI SDKs:  base URL {base_url}/openai/v1, key {CLIENT_KEY}, model {MODEL}");
    print_line!("   Dashboard:    {base_url}/ops  (inject and clear region faults there)\n");
    print_line!("Ctrl-C stops the demo and deletes its jobs.");
    Ok(())
}

async fn submit_and_poll_job(client: &Client, base_url: &str, prompt: &str) -> anyhow::Result<()> {
    let start_time = Instant::now();
    let body = json!({"messages": [{"role": "user", "content": prompt}]});
    let mut response = client.post(format!("{base_url}/chat")).json(&body).send().await?;
    let mut request_label = "POST /api/chat";
    let job = loop {
        // `Retry-After` is present only while the job is unfinished.
        let (status, poll_delay) = (response.status(), net::parse_retry_after(response.headers()));
        let job: Value = response.json().await?;
        ensure!(status.is_success(), "{request_label} returned {status}: {job}");
        let (elapsed_seconds, status) = (start_time.elapsed().as_secs_f64(), status.to_string());
        print_line!(
            "   {elapsed_seconds:>4.1} s  {request_label:<15} {status:<13} {}",
            get_str_or_empty(&job["status"])
        );
        let Some(poll_delay) = poll_delay else { break job };
        tokio::time::sleep(poll_delay).await;
        (request_label, response) =
            ("GET status_url", client.get(get_str_or_empty(&job["status_url"])).send().await?);
    };

    for attempt in job["attempts"].as_array().into_iter().flatten() {
        let (deployment, outcome) =
            (get_str_or_empty(&attempt["deployment"]), get_str_or_empty(&attempt["outcome"]));
        let (attempt_number, status, duration_ms) =
            (&attempt["number"], &attempt["http_status"], &attempt["duration_ms"]);
        print_line!("   Call {attempt_number}  {deployment}: {outcome} (HTTP {status}, {duration_ms} ms)");
    }
    let content = job["result"]["choices"][0]["message"]["content"].as_str();
    let content = content.with_context(|| format!("the demo job has no result: {}", job["error"]))?;
    let preview_words: Vec<_> = content.split(' ').take(PREVIEW_WORD_COUNT).collect();
    print_line!("   Result  {} ...", preview_words.join(" "));
    Ok(())
}

/// Returns the id of the response.
async fn create_response(
    client: &Client,
    base_url: &str,
    prompt: &str,
    previous_id: Option<&str>,
) -> anyhow::Result<String> {
    let input = format!("{prompt} {}", Marker::Tokens(20));
    let body = json!({"model": MODEL, "input": input, "previous_response_id": previous_id});
    let request = client.post(format!("{base_url}/openai/v1/responses")).bearer_auth(CLIENT_KEY);
    let response = request.json(&body).send().await?.error_for_status()?;
    let region_name = response
        .headers()
        .get("x-ms-region")
        .context("the response has no x-ms-region")?
        .to_str()?
        .to_owned();
    let response: Value = response.json().await?;
    let (status, input_tokens) = (get_str_or_empty(&response["status"]), &response["usage"]["input_tokens"]);
    print_line!("   {prompt:?}  {status} in {region_name}, with {input_tokens} input tokens");
    Ok(get_str_or_empty(&response["id"]).to_owned())
}

pub(super) fn get_str_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
