//! A region's prompt cache. It matches prefixes at message boundaries.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::request::ReceivedRequest;
use super::responses::{count_characters, get_elements};

const MIN_PREFIX_TOKENS: u64 = 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_PREFIX_COUNT: usize = 100_000;

#[derive(Default)]
pub(super) struct PromptCache {
    last_use_by_prefix: HashMap<u64, Instant>,
}

impl PromptCache {
    /// Caches the prefixes of `request` and returns the token count of the longest one already cached.
    pub fn record_prompt(&mut self, request: &ReceivedRequest, now: Instant) -> u64 {
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let messages = request.responses.as_ref().map_or(get_elements(&body["messages"]), |call| &call.items);
        let mut hasher = DefaultHasher::new();
        (&request.deployment, body["tools"].to_string()).hash(&mut hasher);
        let (mut character_count, mut cached_tokens) = (0, 0);
        for message in std::iter::once(&body["instructions"]).chain(messages) {
            message.to_string().hash(&mut hasher);
            character_count += count_characters(message);
            if character_count / 4 >= MIN_PREFIX_TOKENS
                && let Some(last_use) = self.last_use_by_prefix.insert(hasher.finish(), now)
                && now - last_use < IDLE_TIMEOUT
            {
                cached_tokens = character_count / 4;
            }
        }
        let mut max_age = IDLE_TIMEOUT;
        if self.last_use_by_prefix.len() > MAX_PREFIX_COUNT {
            while self.last_use_by_prefix.len() > MAX_PREFIX_COUNT / 2 {
                self.last_use_by_prefix.retain(|_, last_use| now - *last_use < max_age);
                max_age /= 2;
            }
        }
        cached_tokens.min(request.prompt_tokens)
    }
}
