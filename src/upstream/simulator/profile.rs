//! A region's configuration and fault condition.

use std::time::Duration;

use super::responses::ResponsesProfile;

/// The default matches the drill's healthy call: 0.3 s to the first token, then 100 tokens in 1 s.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub first_token: FirstToken,
    /// `None`: the full response is sent with the first token.
    pub tokens_per_second: Option<f64>,
    pub tokens_per_chunk: usize,
    pub length: ResponseLength,
    /// Shared by all the region's deployments.
    pub quota: Option<Quota>,
    pub rate_headers: RateHeaders,
    pub retry_hint: RetryHint,
    /// `None`: authentication is disabled.
    pub api_key: Option<String>,
    /// `None`: any deployment name is accepted.
    pub deployments: Option<Vec<String>>,
    /// The value of `model` in responses.
    pub model: String,
    /// Rejects `max_tokens` with 400, as reasoning models do.
    pub rejects_max_tokens: bool,
    /// Enables the prompt cache, `Stats::prompt_tokens` and `Stats::cached_tokens`.
    pub caches_prompts: bool,
    pub responses: ResponsesProfile,
}

impl Default for Profile {
    fn default() -> Profile {
        Profile {
            first_token: FirstToken::Fixed(Duration::from_millis(300)),
            tokens_per_second: Some(100.0),
            tokens_per_chunk: 5,
            length: ResponseLength::Fixed(100),
            quota: None,
            rate_headers: RateHeaders::On,
            retry_hint: RetryHint::Exact,
            api_key: None,
            deployments: None,
            model: "simulated-2027-01-01".to_owned(),
            rejects_max_tokens: false,
            caches_prompts: false,
            responses: ResponsesProfile::default(),
        }
    }
}

impl Profile {
    /// Responds with zero latency.
    pub fn instant() -> Profile {
        Profile {
            first_token: FirstToken::Fixed(Duration::ZERO),
            tokens_per_second: None,
            ..Profile::default()
        }
    }

    pub fn reasoning(min_delay: Duration, max_delay: Duration) -> Profile {
        Profile { first_token: FirstToken::Reasoning { min_delay, max_delay }, ..Profile::default() }
    }

    pub fn with_quota(self, quota: Quota) -> Profile {
        Profile { quota: Some(quota), ..self }
    }

    /// Whether Responses output starts with a `reasoning` item.
    pub(super) fn is_reasoning(&self) -> bool {
        self.responses.emits_reasoning || matches!(self.first_token, FirstToken::Reasoning { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FirstToken {
    Fixed(Duration),
    /// Log-uniform and seeded by the prompt, so a prompt has the same delay in every region.
    /// Reasoning counts against the output token limit and also delays the response headers.
    Reasoning {
        min_delay: Duration,
        max_delay: Duration,
    },
}

/// The response length in tokens, before the output token limit is applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResponseLength {
    Fixed(u32),
    LogNormal { median: u32, sigma: f64 },
}

/// A call is charged on arrival: prompt characters / 4, plus its output token limit times `n` if it has one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    pub tpm: u64,
    pub rpm: Option<u64>,
    pub limiter: Limiter,
}

impl Quota {
    /// Azure's current limiter: token buckets that hold one minute's quota.
    pub const fn bucket(tpm: u64, rpm: Option<u64>) -> Quota {
        Quota { tpm, rpm, limiter: Limiter::Bucket { burst: Duration::from_secs(60) } }
    }

    /// Limits tokens and requests over the same sliding `window`.
    pub const fn sliding(tpm: u64, rpm: u64, window: Duration) -> Quota {
        Quota {
            tpm,
            rpm: Some(rpm),
            limiter: Limiter::Sliding { token_window: window, request_window: window },
        }
    }
}

/// Capacity is proportional to the duration: a 10 s window or burst holds 1/6 of the per-minute quota.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limiter {
    /// Azure's 2024 limiter. It never refunds, charges 640 tokens if the output token limit is absent, and
    /// returns a `retry-after` of one day for a call that exceeds the window's capacity.
    Sliding { token_window: Duration, request_window: Duration },
    /// Azure's current limiter. It refills continuously; a call larger than the burst gets `retry-after: 1`.
    Bucket { burst: Duration },
    /// Admits a call of any size unless usage exceeds capacity, and corrects the charge on completion.
    Provisioned { burst: Duration },
}

/// The `x-ratelimit-*` headers of a region that has a quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RateHeaders {
    On,
    Off,
    MinusOne,
    /// `x-ratelimit-remaining-*` is too high by half of the limit.
    Overstated,
    /// `x-ratelimit-remaining-*` is too low by half of the limit.
    Understated,
}

/// The retry headers of a rate limiter's 429.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryHint {
    /// In `retry-after-ms`, and rounded up in `retry-after`.
    Exact,
    /// Only `retry-after`.
    Seconds,
    /// `retry-after: 1` and `retry-after-ms: 0`, regardless of the actual delay.
    OneSecond,
}

/// Applies to calls that arrive while it is set. Probabilities are in `0.0..=1.0`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Healthy,
    /// 503, with `Retry-After` in seconds if given.
    Down { retry_after: Option<u64> },
    /// Accepts and charges calls, but never responds.
    Hung,
    /// Multiplies all delays by this factor.
    Slow(f64),
    /// A 429 caused by the region's capacity, not by the client's quota.
    NoCapacity,
    /// Responds with 503 with this probability.
    Flaky(f64),
    /// Truncates a response halfway with this probability: a stream ends early, a JSON body is reset.
    Truncating(f64),
    /// 401.
    InvalidApiKey,
}

impl Condition {
    pub const DOWN: Condition = Condition::Down { retry_after: None };
}

/// Clamps `seconds` to one year, so that adding the result to an `Instant` cannot overflow.
pub(super) fn to_clamped_duration(seconds: f64) -> Duration {
    const YEAR: f64 = 365.0 * 86_400.0;
    Duration::try_from_secs_f64(seconds.clamp(0.0, YEAR)).unwrap_or_default()
}
