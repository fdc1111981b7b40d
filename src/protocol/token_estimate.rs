//! Estimates prompt tokens as Azure's rate limiter does on arrival: one token per four characters.

use serde_json::value::RawValue;

use super::raw_json::{self, Fields};

pub const CHARACTERS_PER_TOKEN: u64 = 4;
// Azure does not document the rate limit charge for media, and base64 length does not predict it.
/// The billed size of a 1024 by 1024 image in high detail.
const IMAGE_TOKENS: u64 = 765;
const AUDIO_TOKENS: u64 = 500;
const FILE_TOKENS: u64 = 1500;

/// The depth of a tool call's arguments. Each level parses its text again, so recursion is bounded.
const MAX_DEPTH: u32 = 5;

/// Counts the text and media in `text_fields`, and the whole JSON of `schema_fields`.
pub(super) fn estimate_prompt_tokens(
    request: &Fields<'_>,
    text_fields: &[&str],
    schema_fields: &[&str],
) -> u64 {
    let text_values = text_fields.iter().filter_map(|name| request.get(name));
    let text_characters: u64 = text_values.map(|value| count_text_characters(value, MAX_DEPTH)).sum();
    let schemas = schema_fields.iter().filter_map(|name| request.get(name));
    (text_characters + schemas.map(count_json_characters).sum::<u64>()).div_ceil(CHARACTERS_PER_TOKEN)
}

fn count_text_characters(value: &RawValue, remaining_depth: u32) -> u64 {
    let mut total = 0;
    match value.get().as_bytes().first() {
        Some(b'"') => total = count_string_characters(value),
        Some(b'[' | b'{') if remaining_depth == 0 => total = count_json_characters(value),
        Some(b'[') => {
            raw_json::for_each_item(value, |item| total += count_text_characters(item, remaining_depth - 1))
        }
        Some(b'{') => {
            let result = raw_json::for_each_field(value, |key, field| {
                total += match key.as_ref() {
                    _ if raw_json::is_null(field) => 0,
                    "role" | "type" | "encrypted_content" => 0,
                    "image_url" => IMAGE_TOKENS * CHARACTERS_PER_TOKEN,
                    "input_audio" | "audio_url" | "audio" => AUDIO_TOKENS * CHARACTERS_PER_TOKEN,
                    "file" | "file_data" | "file_url" | "video_url" => FILE_TOKENS * CHARACTERS_PER_TOKEN,
                    _ => count_text_characters(field, remaining_depth - 1),
                }
            });
            if result.is_err() {
                total = count_json_characters(value);
            }
        }
        _ => {}
    }
    total
}

/// Counts the characters of a JSON string after unescaping. Zero for any other value.
pub(super) fn count_string_characters(value: &RawValue) -> u64 {
    raw_json::with_text(value, |text| count_characters(text.iter())).unwrap_or(0)
}

/// Excludes whitespace, so that indentation does not change the estimate.
pub(super) fn count_json_characters(value: &RawValue) -> u64 {
    count_characters(value.get().as_bytes().iter().filter(|byte| !byte.is_ascii_whitespace()))
}

fn count_characters<'a>(utf8: impl Iterator<Item = &'a u8>) -> u64 {
    utf8.filter(|byte| !(0x80..0xC0).contains(*byte)).count() as u64
}
