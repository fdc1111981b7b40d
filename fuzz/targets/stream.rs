//! Reads arbitrary bytes as the body of a 200 response.

use outlast::protocol::ApiKind;
use outlast::upstream::UpstreamResponse;
use serde_json::Value;

use super::SECRET_MARKER;
use super::mock_transport::{API_KEY, MockTransport};

pub fn check_stream(body: &[u8]) {
    let unchunked_response = MockTransport::from_chunks(body, usize::MAX).call_with_choices(1);
    let chunked_response = MockTransport::from_chunks(body, 1 + body.len() % 23).call_with_choices(1);
    assert_eq!(
        summarize_result(&unchunked_response),
        summarize_result(&chunked_response),
        "the result depends on chunk boundaries"
    );

    let completion = match unchunked_response.result {
        Ok(model_response) => model_response.body,
        Err(error) => {
            assert!(!error.summary.contains(SECRET_MARKER), "{}", error.summary);
            return assert!(!format!("{error:?}").contains(API_KEY));
        }
    };
    assert!(!completion.get().contains(API_KEY));
    assert!(completion.get().len() <= 512 + 16 * body.len());

    // Re-streaming a completion must preserve its text. Filtered completions are skipped: accumulation
    // removes filtered text, which a non-streamed body may contain.
    let is_filtered = completion.get().contains(r#""content_filter""#);
    let Some(expected_texts) = extract_texts(completion.get()).filter(|_| !is_filtered) else { return };
    let events: String = ApiKind::ChatCompletions
        .get_protocol()
        .get_streaming()
        .unwrap()
        .replay_response(&completion, true)
        .iter()
        .map(|chunk| format!("data: {chunk}\n\n"))
        .collect();
    if let Ok(replayed_response) =
        MockTransport::from_chunks(events.as_bytes(), usize::MAX).call_with_choices(1).result
    {
        assert_eq!(extract_texts(replayed_response.body.get()), Some(expected_texts), "{completion}");
    }
}

fn summarize_result(response: &UpstreamResponse) -> Result<&str, outlast::protocol::ErrorKind> {
    response.result.as_ref().map(|model_response| model_response.body.get()).map_err(|error| error.kind)
}

/// Returns each choice's text, or `None` if choice indexes are out of order or a field is duplicated.
fn extract_texts(completion: &str) -> Option<Vec<String>> {
    let completion_json: Value = serde_json::from_str(completion).ok()?;
    let canonical_json = completion_json.to_string();
    let choices = completion_json["choices"].as_array().filter(|_| canonical_json == completion)?;
    let extract_text = |(index, choice): (usize, &Value)| {
        (choice["index"] == index)
            .then(|| choice["message"]["content"].as_str().unwrap_or_default().to_owned())
    };
    choices.iter().enumerate().map(extract_text).collect()
}
