//! Parses JSON as the Functions host does.

use std::io::Read;

use serde_json::Value;

/// Parses a JSON object, allowing a byte-order mark, comments and trailing commas, as .NET does.
/// The caller prefixes the error message with the file name.
pub fn parse_json(bytes: &[u8]) -> Result<Value, String> {
    let mut utf8 = Vec::new();
    encoding_rs_io::DecodeReaderBytes::new(bytes)
        .read_to_end(&mut utf8)
        .map_err(|error| format!("cannot be read: {error}"))?;
    let options = jsonc_parser::ParseOptions { allow_missing_commas: false, ..Default::default() };
    match jsonc_parser::parse_to_serde_value(&String::from_utf8_lossy(&utf8), &options) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err("must hold a JSON object".into()),
        Err(error) => Err(format!("is not valid JSON: {error}")),
    }
}

/// Looks up `name` case-insensitively. The last match takes precedence.
pub fn get_member<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object.as_object()?.iter().rev().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

/// .NET configuration stores every value as a string.
pub(super) fn to_config_string(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        // 500.0 becomes "500".
        Value::Number(number) if number.is_f64() => number.as_f64().map(|number| number.to_string()),
        other => Some(other.to_string()),
    }
}
