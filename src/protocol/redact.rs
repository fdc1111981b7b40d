//! Sanitizes upstream text for storage and logs. Gateways may echo credentials.

use std::borrow::Cow;

use memchr::memmem::Finder;
use serde_json::Value;

const SECRET_MASK: &str = "[redacted]";
/// Masking a shorter secret would corrupt error messages without protecting anything.
const MIN_ERROR_SECRET_LENGTH: usize = 4;
/// Local servers accept keys such as `test`, which must not be masked in model output.
const MIN_OUTPUT_SECRET_LENGTH: usize = 20;
const MAX_LOG_CHARACTERS: usize = 128;

/// Removes one call's credential.
pub struct Redactor<'a> {
    secret: &'a str,
    finder: Finder<'a>,
}

impl<'a> Redactor<'a> {
    pub fn new(secret: &'a str) -> Redactor<'a> {
        Redactor { secret, finder: Finder::new(secret) }
    }

    pub fn redact_output<'t>(&self, text: &'t str) -> Cow<'t, str> {
        self.mask_secret(text, MIN_OUTPUT_SECRET_LENGTH)
    }

    pub fn redact_error<'t>(&self, text: &'t str) -> Cow<'t, str> {
        self.mask_secret(text, MIN_ERROR_SECRET_LENGTH)
    }

    /// Operates on decoded strings, so JSON escapes cannot hide the credential.
    pub fn redact_error_body(&self, body: Value) -> Value {
        match body {
            Value::String(text) => self.redact_error(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.redact_error_body(item)).collect(),
            Value::Object(fields) => fields
                .into_iter()
                .map(|(key, value)| (self.redact_output(&key).into_owned(), self.redact_error_body(value)))
                .collect(),
            other => other,
        }
    }

    /// For an error code, request id or region.
    pub fn redact_identifier(&self, text: &str) -> Option<String> {
        sanitize_for_log(&self.redact_error(text))
    }

    fn mask_secret<'t>(&self, text: &'t str, min_secret_length: usize) -> Cow<'t, str> {
        if self.secret.len() >= min_secret_length && self.finder.find(text.as_bytes()).is_some() {
            text.replace(self.secret, SECRET_MASK).into()
        } else {
            text.into()
        }
    }
}

/// Returns `text` as a truncated single line, or `None` if that line is empty.
pub fn sanitize_for_log(text: &str) -> Option<String> {
    Some(to_single_line(text, MAX_LOG_CHARACTERS)).filter(|line| !line.is_empty())
}

pub fn to_single_line(text: &str, max_characters: usize) -> String {
    let is_line_break = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    let line: String =
        text.chars().map(|c| if is_line_break(c) { ' ' } else { c }).take(max_characters).collect();
    line.trim().to_owned()
}
