//! Response text and timing as a pure function of the prompt, so that tests can compute the expected text.

use std::f64::consts::TAU;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use sha2::{Digest, Sha256};

use super::profile::{FirstToken, ResponseLength, to_clamped_duration};

const MAX_TOKENS: u32 = 1_000_000;
const WORDS: [&str; 16] = [
    "the", "tide", "turns", "and", "every", "ship", "waits", "for", "calm", "water", "under", "slow", "grey",
    "skies", "until", "dawn",
];

/// A directive anywhere in the last user message. It overrides the behavior for that prompt only.
#[derive(Clone, Copy, Debug, PartialEq, derive_more::Display)]
pub enum Marker {
    /// Always responds with 500.
    #[display("[[fail]]")]
    Fail,
    /// Rejected by the content filter.
    #[display("[[filter]]")]
    Filter,
    /// The response length in tokens.
    #[display("[[tokens:{_0}]]")]
    Tokens(u32),
    /// The time to first token.
    #[display("[[think:{}]]", _0.as_secs_f64())]
    FirstTokenDelay(Duration),
}

pub(super) fn parse_markers(prompt: &str) -> impl Iterator<Item = Marker> {
    prompt.split("[[").skip(1).filter_map(|rest| {
        let (marker, _) = rest.split_once("]]")?;
        match marker.split_once(':').unwrap_or((marker, "")) {
            ("fail", "") => Some(Marker::Fail),
            ("filter", "") => Some(Marker::Filter),
            ("tokens", count) => count.parse().ok().map(Marker::Tokens),
            ("think", seconds) => seconds.parse().ok().map(to_clamped_duration).map(Marker::FirstTokenDelay),
            _ => None,
        }
    })
}

/// The full response text for a request whose last user message is `prompt`. One word counts as one token.
pub fn generate_text(prompt: &str, length: ResponseLength) -> String {
    let spec = ResponseSpec::from_prompt(prompt);
    spec.build_text(spec.get_token_count(length))
}

/// The response properties that are derived from a prompt.
pub(super) struct ResponseSpec {
    fingerprint: u64,
    token_count_override: Option<u32>,
    first_token_override: Option<Duration>,
}

impl ResponseSpec {
    pub fn from_prompt(prompt: &str) -> ResponseSpec {
        let fingerprint =
            Sha256::digest(prompt).iter().take(8).fold(0, |hash, byte| hash << 8 | u64::from(*byte));
        let mut spec = ResponseSpec { fingerprint, token_count_override: None, first_token_override: None };
        for marker in parse_markers(prompt) {
            match marker {
                Marker::Tokens(count) => spec.token_count_override = Some(count),
                Marker::FirstTokenDelay(delay) => spec.first_token_override = Some(delay),
                Marker::Fail | Marker::Filter => {}
            }
        }
        spec
    }

    pub fn get_token_count(&self, length: ResponseLength) -> u32 {
        let sample_count = || match length {
            ResponseLength::Fixed(count) => count,
            ResponseLength::LogNormal { median, sigma } => {
                let (radius, angle): (f64, f64) = self.create_rng(1).random();
                let normal = (-2.0 * (1.0 - radius).ln()).sqrt() * (TAU * angle).cos();
                (f64::from(median) * (sigma * normal).exp()).round().max(1.0) as u32
            }
        };
        self.token_count_override.unwrap_or_else(sample_count).min(MAX_TOKENS)
    }

    pub fn get_first_token_seconds(&self, first_token: FirstToken) -> f64 {
        match (self.first_token_override, first_token) {
            (Some(delay), _) | (None, FirstToken::Fixed(delay)) => delay.as_secs_f64(),
            (None, FirstToken::Reasoning { min_delay, max_delay }) => {
                let min_seconds = min_delay.as_secs_f64().max(0.001);
                min_seconds * (max_delay.as_secs_f64() / min_seconds).powf(self.create_rng(2).random())
            }
        }
    }

    /// The first `token_count` words of the response. They need no JSON escaping.
    pub fn build_text(&self, token_count: u32) -> String {
        let label = format!("{:016x}:", self.fingerprint);
        let mut rng = self.create_rng(3);
        let filler = std::iter::repeat_with(|| WORDS[rng.next_u32() as usize % WORDS.len()]);
        let words = ["Simulated", "answer", &label].into_iter().chain(filler);
        words.take(token_count as usize).collect::<Vec<_>>().join(" ")
    }

    fn create_rng(&self, salt: u64) -> SmallRng {
        SmallRng::seed_from_u64(self.fingerprint ^ salt)
    }
}
