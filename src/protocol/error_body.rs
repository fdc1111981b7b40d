//! Parses the error body formats of Azure, its gateways and OpenAI-compatible servers.

use serde_json::{Value, json};
use strum::VariantNames;

use super::OutputLimitField;
use super::redact::Redactor;
use crate::runtime::{Digest, compute_digest};

/// Far below `MAX_ERROR_BODY_BYTES`, so a credential split at that limit, and thus unredacted, is not stored.
const MAX_DETAIL_BYTES: usize = 8 * 1024;
pub const MAX_ERROR_BODY_BYTES: usize = 64 * 1024;
const CONTENT_FILTER_CODES: &[&str] =
    &["contentfilter", "responsibleaipolicyviolation", "contentpolicyviolation"];
const CONTEXT_LENGTH_CODES: &[&str] = &["contextlengthexceeded", "exceedcontextsizeerror"];

pub struct ErrorBody {
    /// The unmodified `code`, or else `type`.
    pub code: Option<String>,
    /// The code, type and inner code, reduced to lower-case letters and digits.
    normalized_codes: Vec<String>,
    /// The error message, in lower case.
    pub message: String,
    pub param: Option<String>,
    /// An HTTP status contained in the body.
    pub status: Option<u16>,
    body: Value,
}

impl ErrorBody {
    pub fn parse(body: &[u8]) -> ErrorBody {
        let text = String::from_utf8_lossy(&body[..body.len().min(MAX_ERROR_BODY_BYTES)]);
        let text = text.trim_start_matches('\u{feff}').trim();
        let body = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));

        let root = body.get(0).unwrap_or(&body);
        let error = ["error", "detail"]
            .into_iter()
            .map(|key| &root[key])
            .find(|value| !value.is_null())
            .unwrap_or(root);
        let codes =
            [&error["code"], &error["type"], &error["innererror"]["code"], &error["inner_error"]["code"]];
        let text = [&error["message"], &root["message"], error].into_iter().find_map(Value::as_str);
        let message = text.unwrap_or_default().to_lowercase() + &list_validation_errors(error);
        let status = [&error["code"], &error["status"], &root["statusCode"], &root["status"]]
            .into_iter()
            .filter_map(|value| scalar_to_string(value)?.parse().ok())
            .find(|status| (400..600).contains(status));
        // Some models report a filtered prompt as a completion with status 400.
        let finish_reasons =
            root["choices"].as_array().into_iter().flatten().map(|choice| &choice["finish_reason"]);
        let raw_codes: Vec<String> =
            codes.into_iter().chain(finish_reasons).filter_map(scalar_to_string).collect();
        let (code, param) = (raw_codes.first().cloned(), scalar_to_string(&error["param"]));
        ErrorBody {
            code,
            normalized_codes: raw_codes.iter().map(|code| normalize_code(code)).collect(),
            message,
            param,
            status,
            body,
        }
    }

    /// `codes` must be in lower case, without punctuation.
    pub fn has_code(&self, codes: &[&str]) -> bool {
        self.normalized_codes.iter().any(|code| codes.contains(&code.as_str()))
    }

    pub fn is_content_filtered(&self) -> bool {
        self.has_code(CONTENT_FILTER_CODES)
    }

    pub fn is_context_exceeded(&self) -> bool {
        self.has_code(CONTEXT_LENGTH_CODES)
            || self.message_contains(&["context length", "context size", "context window"])
    }

    /// Whether the code identifies an error in the request.
    pub fn has_request_error_code(&self) -> bool {
        self.is_content_filtered()
            || self.has_code(CONTEXT_LENGTH_CODES)
            || self.has_code(&["invalidrequesterror", "invalidprompt"])
    }

    /// Excludes `model`: Outlast sets it, so its rejection may concern the deployment.
    pub fn names_parameter(&self) -> bool {
        self.param.as_ref().is_some_and(|param| param != "model")
            || OutputLimitField::VARIANTS.iter().any(|field| self.mentions_field(field))
    }

    pub fn message_contains(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.message.contains(phrase))
    }

    /// Compares `field` with `param` if that is present, and otherwise with the words of `message`.
    pub fn mentions_field(&self, field: &str) -> bool {
        match &self.param {
            Some(param) => param == field,
            None => self.split_words().any(|word| word == field),
        }
    }

    /// The status of a transient downstream failure, which On Your Data and gateways report inside a 400.
    pub fn find_wrapped_status(&self) -> Option<u16> {
        let words: Vec<&str> = self.split_words().collect();
        let quoted_statuses = words.array_windows().filter_map(|&[label, number]| {
            matches!(label, "status" | "code" | "statuscode" | "http").then(|| number.parse().ok())?
        });
        let is_transient = |status: &u16| matches!(status, 408 | 429 | 500..600);
        let throttle_status = self.message_contains(&["rate limit", "too many requests"]).then_some(429);
        self.status.into_iter().chain(quoted_statuses).chain(throttle_status).find(is_transient)
    }

    /// Identifies the error apart from request ids, timestamps and other words that contain a digit.
    pub fn compute_signature(&self, status: u16) -> u64 {
        let codes = self.normalized_codes.iter().map(String::as_str);
        let words = self.split_words().filter(|word| word.len() > 4 && !word.contains(char::is_numeric));
        let status = status.to_be_bytes();
        let Digest(bytes) = compute_digest(codes.chain(words).map(str::as_bytes).chain([&status[..]]));
        u128::from_be_bytes(bytes) as u64
    }

    fn split_words(&self) -> impl Iterator<Item = &str> {
        self.message.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
    }

    /// The redacted body, truncated to `MAX_DETAIL_BYTES`.
    pub fn into_detail(self, redactor: &Redactor<'_>) -> Option<Value> {
        let truncate = |text: &str| text[..text.floor_char_boundary(MAX_DETAIL_BYTES)].to_owned();
        match redactor.redact_error_body(self.body) {
            Value::Null => None,
            Value::String(text) => (!text.is_empty()).then(|| truncate(&text).into()),
            body => {
                // A deeply nested body is stored as text, so the job record stays within the parser's limit.
                let text = body.to_string();
                let is_within_limits = text.len() <= MAX_DETAIL_BYTES && get_json_depth(&body) <= 32;
                Some(if is_within_limits { body } else { json!({ "truncated": truncate(&text) }) })
            }
        }
    }
}

fn get_json_depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(get_json_depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(get_json_depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn scalar_to_string(value: &Value) -> Option<String> {
    match value {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

fn normalize_code(code: &str) -> String {
    code.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// Formats Pydantic validation errors. Their `input` field holds client content and is skipped.
fn list_validation_errors(error: &Value) -> String {
    let error_lists = [error, &error["details"], &error["detail"], &error["message"]["detail"]];
    let items = error_lists.into_iter().filter_map(Value::as_array).flatten();
    items.map(|item| format!(" {} {}", item["loc"], item["msg"])).collect::<String>().to_lowercase()
}

/// Whether `code` is Azure's error code for an API that the deployment's model does not serve.
pub fn is_unsupported_operation(code: Option<&str>) -> bool {
    code.is_some_and(|code| code.eq_ignore_ascii_case("OperationNotSupported"))
}
