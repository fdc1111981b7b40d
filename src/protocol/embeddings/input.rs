//! Validates, measures and splits the `input` of an embeddings request.

use serde_json::value::{RawValue, to_raw_value};

use crate::protocol::raw_json::{self, Fields};
use crate::protocol::request::{build_invalid_error, parse_json_body, parse_model, parse_top_level_fields};
use crate::protocol::token_estimate::{CHARACTERS_PER_TOKEN, count_json_characters, count_string_characters};
use crate::protocol::{ParsedRequest, RequestError, RequestMetadata, Segment};

/// Azure's limit. A request with more inputs is forwarded unsplit, which bounds the merged response.
const MAX_SPLIT_INPUTS: usize = 2048;

pub fn parse_request(body: Vec<u8>) -> Result<ParsedRequest, RequestError> {
    let json = parse_json_body(body)?;
    let fields = parse_top_level_fields(&json, &["model", "input"])?;
    let input =
        fields.get("input").filter(|input| input.get().starts_with(['"', '[']) && !is_empty_array(input));
    let input = input.ok_or_else(|| {
        build_invalid_error(
            "`input` must be a string, or a non-empty array of strings, tokens or token arrays",
        )
    })?;
    let (mut input_count, mut prompt_tokens, mut max_item_tokens) = (0, 0, 0);
    for_each_input(input, |_, tokens| {
        input_count += 1;
        prompt_tokens += tokens;
        max_item_tokens = tokens.max(max_item_tokens);
    });
    let metadata = RequestMetadata {
        prompt_tokens,
        choices: 1,
        min_segment_tokens: (input_count <= MAX_SPLIT_INPUTS).then_some(max_item_tokens),
        ..RequestMetadata::default()
    };
    let model = parse_model(&fields)?;
    Ok(ParsedRequest { body: json, model, metadata })
}

pub fn select_segment(
    body: &RawValue,
    start_index: u32,
    max_tokens: u64,
) -> serde_json::Result<(Segment, Option<Box<RawValue>>)> {
    let mut fields = Fields::from_raw(body);
    let (mut segment, mut visited_count, mut items) =
        (Segment { start_index, ..Segment::default() }, 0, Vec::new());
    for_each_input(fields.get("input").unwrap_or(RawValue::NULL), |item, tokens| {
        visited_count += 1;
        if visited_count <= start_index {
            return;
        }
        if segment.remaining_tokens == 0 && (items.is_empty() || segment.tokens + tokens <= max_tokens) {
            (segment.tokens, segment.input_count) = (segment.tokens + tokens, segment.input_count + 1);
            items.push(item);
        } else {
            segment.remaining_tokens += tokens;
        }
    });
    if segment.is_whole_request() {
        return Ok((segment, None));
    }
    let input = to_raw_value(&items)?;
    fields.set("input", &input);
    Ok((segment, Some(to_raw_value(&fields)?)))
}

fn is_empty_array(value: &RawValue) -> bool {
    value.get().starts_with('[') && raw_json::is_blank(value)
}

/// Visits each value that gets a vector, with its estimated token count.
fn for_each_input<'a>(input: &'a RawValue, mut visit: impl FnMut(&'a RawValue, u64)) {
    let first_item = input.get().strip_prefix('[').map(str::trim_start);
    // A string, or one array of tokens.
    if first_item.is_none_or(|item| item.starts_with(|c: char| c.is_ascii_digit() || c == '-')) {
        visit(input, estimate_tokens(input));
    } else {
        raw_json::for_each_item(input, |item| visit(item, estimate_tokens(item)));
    }
}

/// At least 1, so that a segment is the last one exactly if no tokens remain.
fn estimate_tokens(item: &RawValue) -> u64 {
    let mut tokens = 0;
    match item.get().as_bytes().first() {
        Some(b'"') => tokens = count_string_characters(item).div_ceil(CHARACTERS_PER_TOKEN),
        Some(b'[') => raw_json::for_each_item(item, |_| tokens += 1),
        _ => tokens = count_json_characters(item).div_ceil(CHARACTERS_PER_TOKEN),
    }
    tokens.max(1)
}
