//! The rate limiter. Usage is stored separately from the limits, so a quota can be lowered during a run.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::mock_response::MockResponse;
use super::profile::{Limiter, Quota, RateHeaders, RetryHint, to_clamped_duration};

/// The delay that Azure returns for a call that exceeds the total capacity.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(super) struct RateLimiter {
    tokens: UsageCounter,
    requests: UsageCounter,
}

impl RateLimiter {
    /// Charges the call, or returns its 429 response.
    pub fn check_and_charge(
        &mut self,
        quota: Quota,
        token_count: u64,
        hint: RetryHint,
        now: Instant,
    ) -> Option<MockResponse> {
        let (tokens, requests) = build_limits(quota);
        let token_delay = self.tokens.get_retry_delay(tokens, token_count, now);
        let request_delay =
            requests.map_or(Duration::ZERO, |limit| self.requests.get_retry_delay(limit, 1, now));
        if !token_delay.is_zero() || !request_delay.is_zero() {
            let unit = if token_delay >= request_delay { "token" } else { "call" };
            let exceeds_capacity =
                token_delay == MAX_RETRY_DELAY && tokens.algorithm == Algorithm::LeakyBucket;
            let hint = if exceeds_capacity { RetryHint::OneSecond } else { hint };
            return Some(build_rejection(quota, unit, token_delay.max(request_delay), hint));
        }
        self.charge(quota, token_count, now);
        None
    }

    pub fn charge(&mut self, quota: Quota, charge: u64, now: Instant) {
        let (tokens, requests) = build_limits(quota);
        self.tokens.charge(tokens, charge, now);
        if let Some(limit) = requests {
            self.requests.charge(limit, 1, now);
        }
    }

    /// Replaces `charged_tokens` with `actual_tokens`. Only provisioned deployments do this.
    pub fn correct_charge(&mut self, quota: Quota, charged_tokens: u64, actual_tokens: u64, now: Instant) {
        let (limit, _) = build_limits(quota);
        if limit.algorithm == Algorithm::OverdraftBucket {
            self.tokens.expire_usage(limit, now);
            self.tokens.usage = (self.tokens.usage + actual_tokens as f64 - charged_tokens as f64).max(0.0);
        }
    }

    pub fn add_headers(
        &mut self,
        mut response: MockResponse,
        quota: Quota,
        style: RateHeaders,
        now: Instant,
    ) -> MockResponse {
        let (tokens, requests) = build_limits(quota);
        for (unit, counter, limit) in
            [("tokens", &mut self.tokens, Some(tokens)), ("requests", &mut self.requests, requests)]
        {
            let (limit, remaining) = match (style, limit) {
                (RateHeaders::Off, _) | (_, None) => continue,
                (RateHeaders::MinusOne, _) => ("-1".to_owned(), "-1".to_owned()),
                (_, Some(limit)) => {
                    counter.expire_usage(limit, now);
                    let remaining = (limit.get_capacity() - counter.usage) as u64;
                    let remaining = match style {
                        RateHeaders::Overstated => remaining + limit.per_minute / 2,
                        RateHeaders::Understated => remaining.saturating_sub(limit.per_minute / 2),
                        _ => remaining,
                    };
                    (limit.per_minute.to_string(), remaining.min(limit.per_minute).to_string())
                }
            };
            response = response
                .with_header(&format!("x-ratelimit-limit-{unit}"), limit)
                .with_header(&format!("x-ratelimit-remaining-{unit}"), remaining);
        }
        response
    }
}

fn build_rejection(quota: Quota, unit: &str, delay: Duration, hint: RetryHint) -> MockResponse {
    let millis = if hint == RetryHint::OneSecond { 0 } else { delay.as_nanos().div_ceil(1_000_000) };
    let seconds = millis.div_ceil(1000).max(1);
    let limit_description = match quota.limiter {
        Limiter::Provisioned { .. } => "the provisioned throughput of your deployment".to_owned(),
        _ => format!("{unit} rate limit of your current OpenAI S0 pricing tier"),
    };
    let message = format!(
        "Requests to the ChatCompletions_Create Operation have exceeded {limit_description}. Please retry after {seconds} seconds."
    );
    let response = MockResponse::from_error(429, "429", &message).with_header("retry-after", seconds);
    if hint == RetryHint::Seconds { response } else { response.with_header("retry-after-ms", millis) }
}

#[derive(Clone, Copy, PartialEq)]
enum Algorithm {
    SlidingWindow,
    LeakyBucket,
    /// A leaky bucket that lets the last admitted call exceed the capacity.
    OverdraftBucket,
}

#[derive(Clone, Copy)]
struct Limit {
    algorithm: Algorithm,
    per_minute: u64,
    window: Duration,
    /// Lets a short `window` still admit one request.
    min_capacity: f64,
}

impl Limit {
    fn get_capacity(self) -> f64 {
        (self.per_minute as f64 * self.window.as_secs_f64() / 60.0).max(self.min_capacity)
    }

    fn get_rate_per_second(self) -> f64 {
        self.per_minute as f64 / 60.0
    }
}

fn build_limits(quota: Quota) -> (Limit, Option<Limit>) {
    let ((token_algorithm, token_window), (request_algorithm, request_window)) = match quota.limiter {
        Limiter::Sliding { token_window, request_window } => {
            ((Algorithm::SlidingWindow, token_window), (Algorithm::SlidingWindow, request_window))
        }
        Limiter::Bucket { burst } => ((Algorithm::LeakyBucket, burst), (Algorithm::LeakyBucket, burst)),
        Limiter::Provisioned { burst } => {
            ((Algorithm::OverdraftBucket, burst), (Algorithm::LeakyBucket, burst))
        }
    };
    let tokens =
        Limit { algorithm: token_algorithm, per_minute: quota.tpm, window: token_window, min_capacity: 0.0 };
    let requests = quota.rpm.map(|rpm| Limit {
        algorithm: request_algorithm,
        per_minute: rpm,
        window: request_window,
        min_capacity: 1.0,
    });
    (tokens, requests)
}

#[derive(Default)]
struct UsageCounter {
    usage: f64,
    /// The charges inside a sliding window, oldest first.
    charges: VecDeque<(Instant, f64)>,
    drained_at: Option<Instant>,
}

impl UsageCounter {
    fn expire_usage(&mut self, limit: Limit, now: Instant) {
        if limit.algorithm == Algorithm::SlidingWindow {
            // Usage left by a previous bucket limiter has no timestamps and would never expire.
            if self.drained_at.take().is_some() {
                self.usage = 0.0;
            }
            while let Some((_, amount)) =
                self.charges.pop_front_if(|(charged_at, _)| now - *charged_at >= limit.window)
            {
                self.usage -= amount;
            }
        } else {
            let last_drained_at = self.drained_at.replace(now).unwrap_or(now);
            self.usage =
                (self.usage - (now - last_drained_at).as_secs_f64() * limit.get_rate_per_second()).max(0.0);
            self.charges.clear();
        }
    }

    /// The time until `amount` fits within `limit`; zero if it fits now.
    fn get_retry_delay(&mut self, limit: Limit, amount: u64, now: Instant) -> Duration {
        self.expire_usage(limit, now);
        let required_capacity =
            if limit.algorithm == Algorithm::OverdraftBucket { 0.0 } else { amount as f64 };
        let mut excess = self.usage + required_capacity - limit.get_capacity();
        if required_capacity > limit.get_capacity() {
            return MAX_RETRY_DELAY;
        }
        // A rounding error must not reject a client that waited for the returned delay.
        if excess < 1e-6 {
            return Duration::ZERO;
        }
        if limit.algorithm != Algorithm::SlidingWindow {
            return to_clamped_duration(excess / limit.get_rate_per_second()).min(MAX_RETRY_DELAY);
        }
        let last_to_expire = self.charges.iter().find(|(_, amount)| {
            excess -= amount;
            excess <= 0.0
        });
        last_to_expire.map_or(limit.window, |(charged_at, _)| limit.window.saturating_sub(now - *charged_at))
    }

    fn charge(&mut self, limit: Limit, amount: u64, now: Instant) {
        self.expire_usage(limit, now);
        self.usage += amount as f64;
        if limit.algorithm == Algorithm::SlidingWindow {
            self.charges.push_back((now, amount as f64));
        }
    }
}
