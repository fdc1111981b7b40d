//! Enforces `CallOptions::max_output_tokens` on the stream of a call without an output token limit.

use std::collections::BTreeSet;

use serde_json::json;
use serde_json::value::to_raw_value;

use super::accumulator::{ChatAccumulator, Chunk, get_choice_index};
use crate::protocol::raw_json::{self, Fields};

pub struct OutputLimiter {
    max_tokens: u64,
    truncated_indexes: BTreeSet<u64>,
}

impl OutputLimiter {
    pub fn new(max_tokens: u32) -> OutputLimiter {
        OutputLimiter { max_tokens: max_tokens.into(), truncated_indexes: BTreeSet::new() }
    }

    pub fn has_truncated(&self) -> bool {
        !self.truncated_indexes.is_empty()
    }

    /// Returns the chunk's replacement if it has output beyond the limit. A choice's first such delta becomes
    /// `finish_reason: length`, and its later ones are removed.
    pub fn rewrite_chunk(&mut self, chunk: &Chunk<'_>, accumulator: &ChatAccumulator) -> Option<String> {
        let exceeds_limit = |choice: &Fields<'_>| {
            let index = get_choice_index(choice);
            accumulator.get_token_count(index) >= self.max_tokens
                && (has_output(choice) || self.truncated_indexes.contains(&index))
        };
        if !chunk.get_choices().iter().any(exceeds_limit) {
            return None;
        }
        let (excess_choices, retained_choices): (Vec<_>, Vec<_>) =
            chunk.get_choices().iter().partition(|choice| exceeds_limit(choice));
        let finish_choices = excess_choices
            .into_iter()
            .map(get_choice_index)
            .filter(|&index| self.truncated_indexes.insert(index))
            .map(|index| to_raw_value(&json!({"index": index, "delta": {}, "finish_reason": "length"})));
        let choices: Result<Vec<_>, _> =
            retained_choices.into_iter().map(to_raw_value).chain(finish_choices).collect();
        chunk.replace_choices(&to_raw_value(&choices.ok()?).ok()?).ok()
    }
}

fn has_output(choice: &Fields<'_>) -> bool {
    let delta = choice.get("delta").or(choice.get("message")).map(Fields::from_raw).unwrap_or_default();
    delta.iter().any(|(key, value)| !matches!(key, "role" | "obfuscation") && !raw_json::is_blank(value))
}
