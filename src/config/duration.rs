//! Parses and formats durations, including .NET's `TimeSpan` format.

use std::time::Duration;

const MINUTE_SECS: u64 = 60;
const HOUR_SECS: u64 = 60 * MINUTE_SECS;
const DAY_SECS: u64 = 24 * HOUR_SECS;

/// Accepts seconds (`90`, `0.5`), units (`250ms`, `90s`, `5m`, `6h`, `7d`, `1h30m`) or `[d.]hh:mm:ss`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let duration = match text.matches(':').count() {
        0 => parse_seconds(&text).or_else(|| parse_with_units(&text)),
        1 => return Err("could mean minutes or hours; write it as 90s, 5m, 6h or hh:mm:ss".into()),
        _ => parse_hms(&text),
    };
    duration.ok_or_else(|| "is not a duration; write it as seconds, 90s, 5m, 6h, 7d or hh:mm:ss".into())
}

/// Formats with millisecond precision, in a form that [`parse_duration`] accepts.
pub fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match duration.subsec_millis() {
        0 if seconds >= DAY_SECS && seconds.is_multiple_of(DAY_SECS) => format!("{}d", seconds / DAY_SECS),
        0 if seconds >= HOUR_SECS && seconds.is_multiple_of(HOUR_SECS) => format!("{}h", seconds / HOUR_SECS),
        0 => format!("{seconds}s"),
        _ => format!("{}s", duration.as_millis() as f64 / 1000.0),
    }
}

/// Parses a `TimeSpan` as the host does: `10` is 10 days, `10:00` is 10 hours, and `24:00:00` is 24 days.
pub(super) fn parse_time_span(text: &str) -> Option<Duration> {
    match text.split(':').collect::<Vec<_>>()[..] {
        [days] => parse_hms(&format!("{days}.0:0:0")),
        [hours, minutes] => parse_hms(&format!("{hours}:{minutes}:0")),
        [days, hours, minutes] if parse_integer(days).is_some_and(|days| days > 23) => {
            parse_hms(&format!("{days}.{hours}:{minutes}:0"))
        }
        [days, hours, minutes, seconds] => parse_hms(&format!("{days}.{hours}:{minutes}:{seconds}")),
        _ => parse_hms(text),
    }
}

fn parse_hms(text: &str) -> Option<Duration> {
    let [hours, minutes, seconds] = text.split(':').collect::<Vec<_>>()[..] else { return None };
    let (days, hours) = hours.split_once('.').unwrap_or(("0", hours));
    let minutes = parse_integer(minutes).filter(|minutes| *minutes < 60)?;
    let seconds = parse_seconds(seconds).filter(|seconds| seconds.as_secs() < 60)?;
    let (days, hours) = (parse_integer(days)?, parse_integer(hours)?);
    Some(Duration::from_secs(days * DAY_SECS + hours * HOUR_SECS + minutes * MINUTE_SECS) + seconds)
}

fn parse_with_units(mut text: &str) -> Option<Duration> {
    let mut total = Duration::ZERO;
    loop {
        let (number, rest) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
        let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        let number = parse_seconds(number.trim())?;
        let component = match unit {
            "ms" => number / 1000,
            "s" | "sec" | "secs" | "second" | "seconds" => number,
            "m" | "min" | "mins" | "minute" | "minutes" => number.checked_mul(MINUTE_SECS as u32)?,
            "h" | "hr" | "hrs" | "hour" | "hours" => number.checked_mul(HOUR_SECS as u32)?,
            "d" | "day" | "days" => number.checked_mul(DAY_SECS as u32)?,
            _ => return None,
        };
        total = total.checked_add(component)?;
        if rest.is_empty() {
            return Some(total);
        }
        text = rest;
    }
}

fn parse_integer(text: &str) -> Option<u64> {
    text.parse::<u32>().ok().map(u64::from)
}

fn parse_seconds(text: &str) -> Option<Duration> {
    let is_decimal = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    Duration::try_from_secs_f64(text.parse().ok().filter(|_| is_decimal)?).ok()
}
