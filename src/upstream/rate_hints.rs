//! Parses rate limits and retry delays from a response.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use jiff::SignedDuration;

use crate::protocol::{ErrorKind, QuotaDimension, RateHints};

/// The reset headers' unit is undocumented, and no quota window is longer than this.
const MAX_RESET_DELAY: Duration = Duration::from_secs(60);
/// Exceeds every deadline, but cannot overflow an instant.
const MAX_RETRY_DELAY_SECONDS: f64 = 365.0 * 86_400.0;

pub fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

/// Returns `None` for -1, which Azure sends for an unknown value.
pub fn parse_count_header(headers: &HeaderMap, name: &str) -> Option<u64> {
    get_header(headers, name)?.parse().ok()
}

pub fn parse_rate_limits(headers: &HeaderMap) -> RateHints {
    // The headers of a spillover response describe another deployment.
    let is_spillover = headers.contains_key("x-ms-spillover-from-deployment")
        || get_header(headers, "x-ms-is-spilled-over")
            .is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_spillover {
        return RateHints::default();
    }
    let parse_limit = |name| parse_count_header(headers, name).filter(|count| *count > 0);
    RateHints {
        tokens_per_minute: parse_limit("x-ratelimit-limit-tokens"),
        requests_per_minute: parse_limit("x-ratelimit-limit-requests"),
        remaining_tokens: parse_count_header(headers, "x-ratelimit-remaining-tokens"),
        remaining_requests: parse_count_header(headers, "x-ratelimit-remaining-requests"),
        retry_after: None,
    }
}

/// Returns the first valid delay, trying the sources in order of precision.
pub fn parse_retry_delay(headers: &HeaderMap, message: &str, error_kind: ErrorKind) -> Option<Duration> {
    let parse_millis = |name| seconds_to_delay(get_header(headers, name)?.parse::<f64>().ok()? / 1000.0);
    parse_millis("retry-after-ms")
        .or_else(|| parse_millis("x-ms-retry-after-ms"))
        .or_else(|| parse_retry_after(headers))
        .or_else(|| parse_message_delay(message))
        .or_else(|| parse_reset_delay(headers, error_kind))
}

fn seconds_to_delay(seconds: f64) -> Option<Duration> {
    let finite_seconds = Some(seconds).filter(|seconds| seconds.is_finite())?;
    Duration::try_from_secs_f64(finite_seconds.min(MAX_RETRY_DELAY_SECONDS))
        .ok()
        .filter(|delay| !delay.is_zero())
}

/// Accepts formats such as `1.5s`, `6m0s` and `20 seconds`.
fn parse_duration(text: &str) -> Option<Duration> {
    seconds_to_delay(text.parse::<SignedDuration>().ok()?.as_secs_f64())
}

fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = get_header(headers, "retry-after")?;
    if let Ok(seconds) = value.parse() {
        return seconds_to_delay(seconds);
    }
    // Prefer the `Date` header to the local clock, which may be skewed.
    let now = get_header(headers, "date").and_then(|date| httpdate::parse_http_date(date).ok());
    let retry_at = httpdate::parse_http_date(value).ok()?;
    seconds_to_delay(retry_at.duration_since(now.unwrap_or_else(SystemTime::now)).ok()?.as_secs_f64())
}

fn parse_message_delay(message: &str) -> Option<Duration> {
    ["retry after ", "again after ", "again in ", "retry in ", "please wait "].into_iter().find_map(
        |phrase| {
            let (_, rest) = message.split_once(phrase)?;
            let mut words = rest.split_whitespace().map(|word| word.trim_end_matches(['.', ',', ';', ')']));
            let first_word = words.next()?;
            parse_duration(first_word).or_else(|| parse_duration(&format!("{first_word} {}", words.next()?)))
        },
    )
}

/// Every response has the reset headers, so they imply a delay only for a quota error.
fn parse_reset_delay(headers: &HeaderMap, error_kind: ErrorKind) -> Option<Duration> {
    let dimensions = match error_kind {
        ErrorKind::Quota(Some(QuotaDimension::Requests)) => ["requests", "tokens"],
        ErrorKind::Quota(_) | ErrorKind::ProvisionedFull => ["tokens", "requests"],
        _ => return None,
    };
    let mut header_names = dimensions.into_iter().flat_map(|dimension| {
        [format!("x-ratelimit-reset-{dimension}"), format!("x-rate-limit-reset-{dimension}")]
    });
    header_names.find_map(|name| {
        let value = get_header(headers, &name)?;
        Some(value.parse().map_or_else(|_| parse_duration(value), seconds_to_delay)?.min(MAX_RESET_DELAY))
    })
}
