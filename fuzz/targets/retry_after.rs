//! Parsing of a 429 response's retry delay. The input is header lines, a blank line and a body.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::SECRET_MARKER;
use super::mock_transport::{API_KEY, MockTransport};

const MAX_RETRY_DELAY: Duration = Duration::from_secs(365 * 86_400);

pub fn check_retry_after(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (header_lines, body) = text.split_once("\n\n").unwrap_or((&text, ""));
    let parse_header = |line: &str| {
        let (name, value) = line.split_once(':')?;
        Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
    };
    let headers: HeaderMap = header_lines.lines().filter_map(parse_header).collect();
    let get_numeric_header =
        |name| headers.get(name)?.to_str().ok()?.trim().parse::<u32>().ok().filter(|n| *n > 0);
    let expected_delay = match get_numeric_header("retry-after-ms") {
        Some(millis) => Some(Duration::from_millis(millis.into())),
        None if headers.keys().any(|name| name.as_str().ends_with("retry-after-ms")) => None,
        None => get_numeric_header("retry-after")
            .map(|seconds| Duration::from_secs(seconds.into()).min(MAX_RETRY_DELAY)),
    };

    let status = StatusCode::TOO_MANY_REQUESTS;
    let response =
        MockTransport { status, headers, ..MockTransport::from_chunks(body.as_bytes(), usize::MAX) }
            .call_with_choices(1);

    let hints = response.hints;
    assert!(hints.retry_after.is_none_or(|delay| !delay.is_zero() && delay <= MAX_RETRY_DELAY), "{hints:?}");
    assert!(hints.tokens_per_minute != Some(0) && hints.requests_per_minute != Some(0));
    if let Some(expected_delay) = expected_delay {
        assert!(
            hints.retry_after.unwrap().abs_diff(expected_delay) < Duration::from_micros(1),
            "expected {expected_delay:?}, got {hints:?}"
        );
    }
    assert!(!format!("{response:?}").contains(API_KEY));
    let summary = response.result.unwrap_err().summary;
    assert!(!summary.contains(char::is_control) && !summary.contains(SECRET_MARKER), "{summary}");
}
