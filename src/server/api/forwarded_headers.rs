//! The allow-list of request headers that are forwarded to the model service.
//!
//! Azure rejects a request with more than 10 custom headers. Credentials are never listed, nor are headers that
//! select another deployment, such as `x-ms-spillover-deployment`: routing belongs to the operator.

use std::collections::BTreeMap;

use axum::http::HeaderMap;

use super::ApiError;

/// Headers that can change the response, and are therefore part of the fingerprint.
const SEMANTIC_HEADERS: [&str; 3] = ["extra-parameters", "openai-beta", "x-policy-id"];
/// Headers that only identify the call in the service's logs, and can differ between retries of one request.
const CORRELATION_HEADERS: [&str; 2] = ["x-client-request-id", "x-ms-client-request-id"];
const MAX_HEADER_VALUE_BYTES: usize = 512;

/// An invalid semantic header is an error, since dropping it would change the response. An invalid
/// correlation header is dropped.
pub(super) fn select_forwarded_headers(headers: &HeaderMap) -> Result<BTreeMap<String, String>, ApiError> {
    let mut selected_headers = BTreeMap::new();
    for name in SEMANTIC_HEADERS.into_iter().chain(CORRELATION_HEADERS) {
        match join_header_values(headers, name) {
            Some(value) if !value.is_empty() => drop(selected_headers.insert(name.to_owned(), value)),
            None if SEMANTIC_HEADERS.contains(&name) => {
                let message =
                    format!("the header {name} must be ASCII, and at most {MAX_HEADER_VALUE_BYTES} bytes");
                return Err(ApiError::for_invalid_request(message));
            }
            _ => {}
        }
    }
    Ok(selected_headers)
}

/// The name and value of each semantic header in `selected_headers`, sorted by name.
pub(super) fn list_fingerprint_parts(
    selected_headers: &BTreeMap<String, String>,
) -> impl Iterator<Item = &str> {
    selected_headers
        .iter()
        .filter(|(name, _)| SEMANTIC_HEADERS.contains(&name.as_str()))
        .flat_map(|(name, value)| [name.as_str(), value.as_str()])
}

/// `None` if the value is too long or not ASCII.
fn join_header_values(headers: &HeaderMap, name: &str) -> Option<String> {
    let values: Option<Vec<_>> =
        headers.get_all(name).iter().map(|value| Some(value.to_str().ok()?.trim())).collect();
    Some(values?.join(", ")).filter(|value| value.len() <= MAX_HEADER_VALUE_BYTES)
}
