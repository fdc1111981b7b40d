//! Identifies requests that share a prompt prefix, so that they can go to the deployment that has cached it.

use serde_json::value::RawValue;

use super::raw_json::{self, Fields};
use crate::runtime::compute_digest;

/// Azure caches no shorter prefix.
const MIN_CACHED_TOKENS: u64 = 1024;
/// Bounds the hashing cost of a large message.
const MAX_HASHED_BYTES: usize = 4096;

/// Hashes `prompt_cache_key`, or else the items of `input_field` up to the first user message. Those are the
/// same in every turn of a conversation, and differ between conversations that share a system prompt.
pub fn compute_affinity(request: &Fields<'_>, input_field: &str, prompt_tokens: u64) -> Option<u64> {
    let mut parts = Vec::new();
    match (request.get("prompt_cache_key"), request.get(input_field)) {
        (Some(key), _) if !raw_json::is_blank(key) => parts.push(key),
        _ if prompt_tokens < MIN_CACHED_TOKENS => return None,
        (_, Some(text)) if text.get().starts_with('"') => parts.push(text),
        (_, input) => {
            let mut is_prefix = true;
            raw_json::for_each_item(input?, |item| {
                if is_prefix {
                    let fields = Fields::from_raw(item);
                    parts.push(fields.get("content").unwrap_or(RawValue::NULL));
                    is_prefix = fields.read::<&str>("role") != Some("user");
                }
            });
        }
    }
    let prefixes = parts.iter().map(|part| &part.get().as_bytes()[..part.get().len().min(MAX_HASHED_BYTES)]);
    Some(u128::from_be_bytes(compute_digest(prefixes).0) as u64)
}
