//! The two jobs that every smoke test runs.

use reqwest::Client;

use crate::support::prelude::*;

pub const PROMPT: &str = "What is the capital of France? Answer in one sentence.";
/// High enough for a reasoning model's reasoning tokens.
const MAX_TOKENS: u32 = 2000;

/// Prints the result texts of both jobs under `heading`, and returns those texts.
pub async fn run_plain_and_streamed_jobs(
    heading: &str,
    client: &Client,
    chat_url: &str,
    key: &str,
) -> [String; 2] {
    let post_job = async |is_streamed: bool| {
        let mut request = build_chat_request(PROMPT);
        (request["max_tokens"], request["stream"]) = (json!(MAX_TOKENS), json!(is_streamed));
        // With this deadline, an unavailable endpoint fails the job with its cause before the test times out.
        let request_builder =
            client.post(chat_url).header("x-functions-key", key).header("outlast-deadline", 100);
        submit_job(request_builder.json(&request)).await
    };

    let plain_job = wait_for_completion(client, &post_job(false).await).await;
    let result = fetch_json(client.get(get_job_url(&plain_job, "result_url"))).await;
    assert!(!get_result_text(&plain_job).trim().is_empty(), "{plain_job}");
    assert_eq!(result, plain_job["result"]);

    let (chunk_texts, streamed_job) = read_stream(client, &post_job(true).await).await;
    assert!(!get_result_text(&streamed_job).trim().is_empty(), "{streamed_job}");
    assert_eq!(chunk_texts.concat(), get_result_text(&streamed_job));

    println!("{heading}, plain: {:?}", get_result_text(&plain_job));
    println!("{heading}, streamed in {} chunks: {:?}", chunk_texts.len(), get_result_text(&streamed_job));
    [&plain_job, &streamed_job].map(|job| get_result_text(job).to_owned())
}

/// Returns the text of each chunk and the finished job. Reconnects as `EventSource` does.
async fn read_stream(client: &Client, job: &Value) -> (Vec<String>, Value) {
    let (mut chunk_texts, mut last_event_id) = (Vec::new(), None::<String>);
    loop {
        let mut request = client.get(get_job_url(job, "stream_url"));
        if let Some(id) = &last_event_id {
            request = request.header("last-event-id", id);
        }
        let events = request.send().await.unwrap().error_for_status().unwrap().text().await.unwrap();
        for event in events.split("\n\n").map(Event::new) {
            last_event_id = event.get_field("id").map(str::to_owned).or(last_event_id);
            match event.get_field("event") {
                Some("done") => return (chunk_texts, event.parse_data()),
                Some("restart") => chunk_texts.clear(),
                _ => chunk_texts.extend(Some(event.get_text()).filter(|text| !text.is_empty())),
            }
        }
    }
}
