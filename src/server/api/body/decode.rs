//! Decodes a request's `Content-Encoding`.

use std::convert::Infallible;
use std::future::ready;

use axum::body::Body;
use axum::http::header::CONTENT_ENCODING;
use axum::http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use tower::{ServiceExt, service_fn};
use tower_http::decompression::RequestDecompression;

use crate::job::Code;
use crate::server::api::ApiError;

/// Distinguishes a connection error from a decoder error.
#[derive(Debug, thiserror::Error)]
#[error("the connection failed")]
struct ConnectionError;

/// Rejects Brotli and Zstandard: their decoders allocate a client-specified window outside the budget.
pub async fn decode_body(headers: &HeaderMap, body: Body) -> Result<Body, ApiError> {
    let mut request = Request::new(body.map_err(|_| ConnectionError));
    let Some(encoding) = parse_encoding(headers)? else { return Ok(Body::new(request.into_body())) };
    request.headers_mut().insert(CONTENT_ENCODING, encoding);
    let echo_service =
        service_fn(|request: Request<_>| ready(Ok::<_, Infallible>(Response::new(request.into_body()))));
    let Ok(response) = RequestDecompression::new(echo_service).oneshot(request).await;
    Ok(Body::new(response.into_body()))
}

/// Maps an error from the body that [`decode_body`] returned.
pub fn convert_read_error(error: axum::Error) -> ApiError {
    if error.into_inner().is::<ConnectionError>() {
        let message = "the connection failed before the end of the request body: retry the request";
        return ApiError::new(Code::BodyTimeout, message);
    }
    ApiError::for_invalid_request(
        "the request body is corrupt or truncated, or does not match its Content-Encoding",
    )
}

fn parse_encoding(headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
    let mut encodings = headers
        .get_all(CONTENT_ENCODING)
        .iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(|name| name.trim_ascii().to_ascii_lowercase())
        .filter(|name| !name.is_empty() && name != b"identity");
    match (encodings.next().as_deref(), encodings.next()) {
        (None, _) => Ok(None),
        (Some(b"gzip" | b"x-gzip"), None) => Ok(Some(HeaderValue::from_static("gzip"))),
        (Some(b"deflate"), None) => Ok(Some(HeaderValue::from_static("deflate"))),
        _ => Err(ApiError::for_invalid_request(
            "unsupported Content-Encoding: send the body as gzip, as deflate or uncompressed",
        )),
    }
}
