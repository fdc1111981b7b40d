//! A client's request: validated once on submission, and otherwise forwarded unchanged.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::raw_json::{self, Fields};

const BOM: &[u8] = "\u{feff}".as_bytes();
const MAX_NESTING_DEPTH: usize = 64;
const MAX_TOP_LEVEL_FIELDS: usize = 256;
const MAX_MODEL_NAME_BYTES: usize = 256;

/// A validated request.
#[derive(Debug)]
pub struct ParsedRequest {
    /// The client's JSON, with its key order preserved.
    pub body: Box<RawValue>,
    pub model: Option<String>,
    pub metadata: RequestMetadata,
}

/// The request properties that scheduling needs, so that a job can wait without its body in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestMetadata {
    /// Estimated as Azure's rate limiter does on arrival.
    pub prompt_tokens: u64,
    /// The client's output token limit.
    #[serde(rename = "cap")]
    pub output_limit: Option<u32>,
    /// `n`; at least 1.
    pub choices: u32,
    /// The request sets `stream: true`.
    pub stream: bool,
    /// The request sets `stream_options.include_usage`.
    pub stream_usage: bool,
    /// The request enables reasoning.
    pub reasoning: bool,
    /// The estimated tokens of the largest input, if the request can be split into segments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_segment_tokens: Option<u64>,
    /// The same for requests that share a cacheable prompt prefix.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<u64>,
    /// The service executes a tool that may change something, so the call must not be repeated.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_side_effects: bool,
    /// The request refers to files or other state that only one Azure resource has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_resource_state: bool,
    /// The response can be retrieved and continued by its id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stored: bool,
    /// The request sets `background: true`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_background: bool,
}

/// The consecutive inputs of a request that one call carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Segment {
    pub start_index: u32,
    pub input_count: u32,
    /// Estimated.
    pub tokens: u64,
    /// The estimated tokens of all later inputs. Zero for the last segment.
    pub remaining_tokens: u64,
}

impl Segment {
    pub fn is_whole_request(&self) -> bool {
        self.start_index == 0 && self.remaining_tokens == 0
    }
}

impl RequestMetadata {
    /// Whether a call with fewer tokens could make progress on the request.
    pub fn is_splittable(&self) -> bool {
        self.min_segment_tokens.is_some_and(|min_tokens| self.prompt_tokens > min_tokens)
    }

    /// The tokens that Azure charges on arrival: the prompt, plus the output token limit if the call has one.
    pub fn get_quota_charge(&self, output_limit: Option<u32>) -> u64 {
        self.prompt_tokens + u64::from(output_limit.unwrap_or(0)) * u64::from(self.choices)
    }
}

/// Why a request is rejected. Each message names the cause and the remedy, and never quotes the prompt.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("the request body is empty: send a JSON body, with a Content-Length")]
    Empty,
    #[error("the request body is not valid JSON: {0}")]
    NotJson(String),
    #[error("the request nests more than {0} levels deep: flatten it")]
    TooDeep(usize),
    #[error("{0}")]
    Invalid(String),
    #[error(
        "the output token limit of {requested} exceeds the maximum of {maximum}: lower it, or raise OUTLAST__MAX_OUTPUT_TOKENS"
    )]
    OutputLimitTooLarge { requested: u64, maximum: u32 },
}

/// Takes linear time, and keeps `body` without a copy unless it starts with whitespace.
pub(super) fn parse_json_body(mut body: Vec<u8>) -> Result<Box<RawValue>, RequestError> {
    if body.starts_with(BOM) {
        body.drain(..BOM.len());
    }
    if body.trim_ascii().is_empty() {
        return Err(RequestError::Empty);
    }
    while body.pop_if(|byte| b" \t\r\n".contains(byte)).is_some() {}
    let text = String::from_utf8(body).map_err(|error| {
        RequestError::NotJson(format!(
            "byte {} is not UTF-8; send it as UTF-8",
            error.utf8_error().valid_up_to()
        ))
    })?;
    // Parsing a raw value does not recurse, and its errors contain a position but no request text.
    let json = RawValue::from_string(text).map_err(to_json_error)?;
    if exceeds_max_depth(json.get().as_bytes()) {
        return Err(RequestError::TooDeep(MAX_NESTING_DEPTH));
    }

    Ok(json)
}

fn to_json_error(error: serde_json::Error) -> RequestError {
    RequestError::NotJson(error.to_string())
}

pub(super) fn build_invalid_error(message: impl Into<String>) -> RequestError {
    RequestError::Invalid(message.into())
}

pub(super) fn is_object(value: &RawValue) -> bool {
    value.get().starts_with('{')
}

fn exceeds_max_depth(valid_json: &[u8]) -> bool {
    let mut depth = 0_usize;
    let mut rest = valid_json;
    while let [byte, tail @ ..] = rest {
        rest = tail;
        match byte {
            b'[' | b'{' if depth == MAX_NESTING_DEPTH => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            b'"' => rest = skip_string(rest),
            _ => {}
        }
    }
    false
}

fn skip_string(mut rest: &[u8]) -> &[u8] {
    while let Some(index) = memchr::memchr2(b'"', b'\\', rest) {
        if rest[index] == b'"' {
            return &rest[index + 1..];
        }
        rest = rest.get(index + 2..).unwrap_or_default();
    }
    &[]
}

/// Rejects duplicate fields, and case variants of `reserved_fields`.
pub(super) fn parse_top_level_fields<'a>(
    json: &'a RawValue,
    reserved_fields: &[&str],
) -> Result<Fields<'a>, RequestError> {
    if !is_object(json) {
        return Err(build_invalid_error("the request body must be a JSON object"));
    }
    let mut fields = Fields::default();
    raw_json::for_each_field(json, |key, value| {
        if fields.0.len() <= MAX_TOP_LEVEL_FIELDS {
            fields.0.push((key, value));
        }
    })
    .map_err(to_json_error)?;
    if fields.0.len() > MAX_TOP_LEVEL_FIELDS {
        return Err(build_invalid_error(format!(
            "the request has more than {MAX_TOP_LEVEL_FIELDS} top-level fields: send fewer"
        )));
    }
    for (index, (key, _)) in fields.iter().enumerate() {
        let reserved_name = reserved_fields.iter().copied().find(|name| name.eq_ignore_ascii_case(key));
        if let Some(name) = reserved_name.filter(|name| *name != key) {
            return Err(build_invalid_error(format!(
                "field names are case-sensitive: write `{name}` in lower case"
            )));
        }
        if fields.iter().take(index).any(|(earlier_key, _)| earlier_key == key) {
            // Other field names are client data, which errors must not quote.
            let field =
                reserved_name.map_or(format!("top-level field {}", index + 1), |name| format!("`{name}`"));
            return Err(build_invalid_error(format!("{field} appears twice: send each field once")));
        }
    }
    Ok(fields)
}

pub(super) fn parse_model(fields: &Fields<'_>) -> Result<Option<String>, RequestError> {
    if fields.get("model").is_none() {
        return Ok(None);
    }
    let name: String = fields.read("model").ok_or_else(|| build_invalid_error("`model` must be a string"))?;
    let name = name.trim();
    if name.len() > MAX_MODEL_NAME_BYTES || name.contains(char::is_control) {
        return Err(build_invalid_error(format!(
            "`model` must be a name of at most {MAX_MODEL_NAME_BYTES} bytes, with no control characters"
        )));
    }
    Ok((!name.is_empty()).then(|| name.to_owned()))
}

pub(super) fn parse_flag(fields: &Fields<'_>, name: &str) -> Result<bool, RequestError> {
    match fields.get(name) {
        None => Ok(false),
        Some(_) => {
            fields.read(name).ok_or_else(|| build_invalid_error(format!("`{name}` must be true or false")))
        }
    }
}

/// Accepts 400.0 for 400, as low-code tools write it. Saturates at `u64::MAX`.
pub(super) fn parse_positive_integer(fields: &Fields<'_>, name: &str) -> Result<Option<u64>, RequestError> {
    let Some(value) = fields.get(name) else { return Ok(None) };
    match value.get().parse::<f64>() {
        Ok(number) if number >= 1.0 && number.floor() == number => Ok(Some(number as u64)),
        _ => Err(build_invalid_error(format!("`{name}` must be a positive integer, or be omitted"))),
    }
}
