//! Determines a function call's `arguments` from the fragments that were streamed.

use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::text::StreamedText;
use crate::protocol::raw_json;

pub enum Arguments {
    /// The concatenated fragments are the model's output.
    Concatenated,
    /// The model's output, as a JSON string.
    Replaced(String),
    Ambiguous,
}

/// `is_truncated`: the choice reached the output token limit, so incomplete JSON is expected.
pub fn resolve_arguments(text: &StreamedText, is_truncated: bool) -> Arguments {
    let concatenated_json = unescape(&text.escaped);
    let Err(error) = serde_json::from_slice::<IgnoredAny>(&concatenated_json) else {
        return Arguments::Concatenated;
    };
    let snapshot = text.get_snapshot();
    if text.fragment_count > 1 {
        if let Some(value) = find_single_value(&concatenated_json).or(find_single_value(&unescape(snapshot)))
        {
            return Arguments::Replaced(Value::from(value).to_string());
        }
        if text.is_restated() {
            return Arguments::Ambiguous;
        }
    }
    let trimmed_json = concatenated_json.trim_ascii();
    let is_model_output = if error.is_eof() {
        is_truncated
    } else {
        // A syntax error inside one object, such as a trailing comma, is in the unstreamed response too.
        let first_value = serde_json::Deserializer::from_slice(trimmed_json).into_iter::<IgnoredAny>().next();
        let is_one_object = trimmed_json.starts_with(b"{") && (is_truncated || trimmed_json.ends_with(b"}"));
        text.fragment_count == 1 || (is_one_object && matches!(first_value, Some(Err(_))))
    };
    if is_model_output { Arguments::Concatenated } else { Arguments::Ambiguous }
}

/// Whether the fragments so far form a complete JSON object or array.
pub fn is_complete_json(text: &StreamedText) -> bool {
    let is_json = |escaped_text| serde_json::from_slice::<IgnoredAny>(&unescape(escaped_text)).is_ok();
    text.escaped.trim_end().ends_with(['}', ']']) && (is_json(&text.escaped) || is_json(text.get_snapshot()))
}

/// The only value in a sequence of JSON values, ignoring duplicates and `{}` placeholders.
fn find_single_value(json: &[u8]) -> Option<String> {
    let parse_value = |value: &RawValue| serde_json::from_str::<Value>(value.get()).ok();
    let mut single_value: Option<&RawValue> = None;
    for value in serde_json::Deserializer::from_slice(json).into_iter::<&RawValue>() {
        let value = value.ok().filter(|value| value.get().starts_with(['{', '[']))?;
        match single_value.filter(|single_value| !raw_json::is_blank(single_value)) {
            None => single_value = Some(value),
            Some(single_value)
                if raw_json::is_blank(value) || parse_value(single_value)? == parse_value(value)? => {}
            Some(_) => return None,
        }
    }
    single_value.map(|value| value.get().to_owned())
}

fn unescape(escaped_text: &str) -> Vec<u8> {
    let json_string = RawValue::from_string(format!("\"{escaped_text}\"")).ok();
    json_string.and_then(|json_string| raw_json::with_text(&json_string, <[u8]>::to_vec)).unwrap_or_default()
}
