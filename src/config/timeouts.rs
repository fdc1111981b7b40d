//! Timeouts, derived from the host's `functionTimeout`.

use std::time::Duration;

use super::Timeouts;
use super::duration::{format_duration, parse_duration};
use super::vars::Vars;

/// Azure's load balancer closes a connection that is idle for this long.
pub const HTTP_IDLE_TIMEOUT: Duration = Duration::from_secs(230);
/// The maximum delay of a queue message.
pub const MAX_DEADLINE: Duration = Duration::from_hours(7 * 24);

/// With a shorter `functionTimeout`, the `*_MARGIN` and `*_INLINE_WAIT` durations shrink proportionally.
const REFERENCE_FUNCTION_TIMEOUT: Duration = Duration::from_mins(10);
/// The time between the end of an invocation and `functionTimeout`.
const FUNCTION_TIMEOUT_MARGIN: Duration = Duration::from_secs(30);
/// Reserved for storing the outcome of an attempt that runs until its timeout.
const OUTCOME_WRITE_MARGIN: Duration = Duration::from_secs(30);
const MAX_INLINE_WAIT: Duration = Duration::from_secs(60);
/// The inline wait that remains with a long attempt timeout, to acquire the lease and read the request.
const MIN_INLINE_WAIT: Duration = Duration::from_secs(10);

const MAX_RETENTION: Duration = Duration::from_hours(365 * 24);
const MAX_HTTP_WAIT: Duration = HTTP_IDLE_TIMEOUT.saturating_sub(Duration::from_secs(10));

/// `time_budget` is `functionTimeout` if `is_enforced`; otherwise it only determines the defaults.
pub(super) fn read_timeouts(vars: &mut Vars, time_budget: Duration, is_enforced: bool) -> Timeouts {
    let scale = time_budget.div_duration_f64(REFERENCE_FUNCTION_TIMEOUT).min(1.0);
    let [timeout_margin, write_margin, inline_wait, min_inline_wait] =
        [FUNCTION_TIMEOUT_MARGIN, OUTCOME_WRITE_MARGIN, MAX_INLINE_WAIT, MIN_INLINE_WAIT]
            .map(|duration| duration.mul_f64(scale));
    let work_budget = time_budget - timeout_margin - write_margin;

    let attempt_timeout = if is_enforced {
        let reason = format!(
            "the limit with a functionTimeout of {}; lower it or raise functionTimeout",
            format_duration(time_budget)
        );
        read_timeout(vars, "OUTLAST__ATTEMPT_TIMEOUT", work_budget - min_inline_wait, &reason)
    } else {
        read_timeout(vars, "OUTLAST__ATTEMPT_TIMEOUT", MAX_DEADLINE, "the maximum deadline")
    };
    let attempt_timeout = attempt_timeout.unwrap_or(work_budget - inline_wait);
    let work_budget = if is_enforced { work_budget } else { work_budget.max(attempt_timeout + inline_wait) };

    let attempt_reason = "the attempt timeout; decrease it or increase OUTLAST__ATTEMPT_TIMEOUT";
    let connect_timeout = read_timeout(vars, "OUTLAST__CONNECT_TIMEOUT", attempt_timeout, attempt_reason);
    let between_tokens_timeout =
        read_timeout(vars, "OUTLAST__BETWEEN_TOKENS_TIMEOUT", attempt_timeout, attempt_reason);

    let http_reason = "to respond within both functionTimeout and Azure's 230s idle timeout";
    let http_wait = read_timeout(vars, "OUTLAST__HTTP_WAIT", MAX_HTTP_WAIT.min(work_budget), http_reason)
        .unwrap_or(Duration::from_secs(200).min(work_budget));

    let queue_reason = "the maximum delay of a queue message";
    Timeouts {
        invocation: work_budget + write_margin,
        attempt: attempt_timeout,
        inline_wait: inline_wait.min(work_budget - attempt_timeout),
        connect: connect_timeout.unwrap_or(Duration::from_secs(10).min(attempt_timeout / 2)),
        between_tokens: between_tokens_timeout.unwrap_or(Duration::from_secs(60).min(attempt_timeout / 2)),
        http_wait,
        start_within: read_timeout(vars, "OUTLAST__START_WITHIN", MAX_DEADLINE, queue_reason)
            .unwrap_or(Duration::from_secs(30)),
        shutdown: vars
            .parse("OUTLAST__SHUTDOWN_TIMEOUT", parse_duration)
            .map_or(Duration::from_secs(25), |timeout| timeout.min(MAX_DEADLINE)),
        deadline: read_timeout(vars, "OUTLAST__DEADLINE", MAX_DEADLINE, queue_reason)
            .unwrap_or(Duration::from_hours(6)),
        bulk_deadline: read_timeout(vars, "OUTLAST__BULK_DEADLINE", MAX_DEADLINE, queue_reason)
            .unwrap_or(Duration::from_hours(48)),
        retention: read_timeout(vars, "OUTLAST__RETENTION", MAX_RETENTION, "the maximum retention")
            .unwrap_or(Duration::from_hours(72)),
        response_retention: read_timeout(
            vars,
            "OUTLAST__RESPONSE_RETENTION",
            MAX_RETENTION,
            "the maximum retention",
        )
        .unwrap_or(Duration::from_hours(30 * 24)),
        fallback_after: vars
            .parse("OUTLAST__FALLBACK_AFTER", parse_duration)
            .map_or(Duration::from_secs(60), |wait| wait.min(MAX_DEADLINE)),
    }
}

/// Reads a duration from 1 ms to `max_timeout`. `reason` explains the maximum in the error message.
fn read_timeout(vars: &mut Vars, name: &str, max_timeout: Duration, reason: &str) -> Option<Duration> {
    vars.parse(name, |text| match parse_duration(text)? {
        timeout if timeout < Duration::from_millis(1) => Err("must be more than zero".into()),
        timeout if timeout > max_timeout => Err(format!(
            "is {}, but can be at most {}, {reason}",
            format_duration(timeout),
            format_duration(max_timeout)
        )),
        timeout => Ok(timeout),
    })
}
