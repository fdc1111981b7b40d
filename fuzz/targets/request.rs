//! `parse_request` must interpret a request as a standard upstream JSON parser does.

use outlast::protocol::{ApiKind, RequestError};
use serde_json::Value;

use super::SECRET_MARKER;

const MAX_OUTPUT_LIMIT: u32 = 1000;

pub fn check_request(input: &[u8]) {
    let json = input.strip_prefix("\u{feff}".as_bytes()).unwrap_or(input);
    // serde_json treats this key specially, so it is not a valid reference for such input.
    let is_comparable = memchr::memmem::find(json, b"serde_json::private").is_none();
    let reference_json = serde_json::from_slice::<Value>(json).ok().filter(|_| is_comparable);
    let protocol = ApiKind::ChatCompletions.get_protocol();
    let request = match protocol.parse_request(input.into(), MAX_OUTPUT_LIMIT) {
        Ok(request) => request,
        Err(error) => {
            assert!(!error.to_string().contains(SECRET_MARKER), "{error}");
            let is_syntax_error = matches!(error, RequestError::NotJson(_) | RequestError::Empty);
            return assert!(!(is_syntax_error && reference_json.is_some()), "{error}");
        }
    };
    let metadata = request.metadata;
    assert_eq!(request.body.get().as_bytes(), json.trim_ascii(), "the body must be forwarded unmodified");
    assert!(
        metadata.output_limit.is_none_or(|output_limit| (1..=MAX_OUTPUT_LIMIT).contains(&output_limit))
            && (1..=128).contains(&metadata.choices)
    );
    assert!(metadata.get_quota_charge(Some(MAX_OUTPUT_LIMIT)) >= metadata.prompt_tokens);

    // The reference parser rejects lone surrogates and out-of-range numbers, which `parse_request` forwards.
    let Some(reference_json) = reference_json else { return };
    let messages = reference_json["messages"].as_array().unwrap();
    assert!(!messages.is_empty() && messages.iter().all(Value::is_object));
    let output_limits =
        ["max_tokens", "max_completion_tokens"].map(|name| reference_json[name].as_f64().map(f64::round));
    assert_eq!(output_limits[0].or(output_limits[1]), metadata.output_limit.map(f64::from));
    assert_eq!(output_limits[1].or(output_limits[0]), metadata.output_limit.map(f64::from));
    assert_eq!(reference_json["n"].as_f64().map_or(1.0, f64::round), f64::from(metadata.choices));
    assert_eq!(reference_json["stream"] == true, metadata.stream);
    let model = reference_json["model"].as_str().map(str::trim).filter(|name| !name.is_empty());
    assert_eq!(model, request.model.as_deref());

    let pretty_request =
        protocol.parse_request(format!("{reference_json:#}").into(), MAX_OUTPUT_LIMIT).unwrap();
    assert_eq!(
        (pretty_request.metadata.output_limit, pretty_request.model),
        (metadata.output_limit, request.model),
        "whitespace changed the result"
    );
}
