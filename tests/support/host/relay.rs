//! The host's two modes of passing an HTTP request to the handler: proxying and forwarding.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::{Body, to_bytes};
use futures::{StreamExt, stream};
use http::header::{CONTENT_LENGTH, HOST, USER_AGENT};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use indexmap::IndexMap;
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;
use url::form_urlencoded;

use super::instance::InstanceState;
use super::invocation::{self, Invocation};
use super::{HttpMode, transport};

const MAX_CONNECT_ATTEMPTS: u64 = 10;

/// `permits` are held until the invocation ends.
pub async fn relay_request(
    mode: HttpMode,
    instance: Arc<InstanceState>,
    function: &str,
    mut request: Request<Incoming>,
    permits: [OwnedSemaphorePermit; 2],
) -> Result<Response<Body>> {
    if request.body().size_hint().lower() > instance.host.config.max_body_bytes as u64 {
        return Ok(transport::build_empty_response(StatusCode::PAYLOAD_TOO_LARGE));
    }
    transport::remove_hop_by_hop_headers(request.headers_mut());
    let invocation = Invocation::start(&instance, function).await?;
    let mut response = match mode {
        HttpMode::Proxied => proxy_request(&instance, invocation, request, permits).await?,
        // Spawned, because a forwarded request continues after its client disconnects.
        HttpMode::Forwarded => {
            let task = instance.spawn(forward_request(instance.clone(), invocation, request, permits));
            task.await?.context("the instance has stopped")??
        }
    };
    transport::remove_hop_by_hop_headers(response.headers_mut());
    Ok(response)
}

/// Streams in both directions. A client disconnect cancels the request to the handler.
async fn proxy_request(
    instance: &InstanceState,
    mut invocation: Invocation,
    request: Request<Incoming>,
    permits: [OwnedSemaphorePermit; 2],
) -> Result<Response<Body>> {
    let (mut request_parts, body) = request.into_parts();
    let path_and_query = request_parts.uri.path_and_query().context("the request URI has no path")?;
    request_parts.uri = format!("http://{}{path_and_query}", instance.handler.address).parse()?;
    let public_host = request_parts.headers.remove(HOST).context("the Host header is missing")?;
    let forwarded_headers = [
        ("x-forwarded-for", "127.0.0.1"),
        ("x-forwarded-host", public_host.to_str()?),
        ("x-forwarded-proto", "http"),
    ];
    for (name, value) in forwarded_headers
        .into_iter()
        .chain(invocation.get_headers())
        .chain([("x-ms-invocation-id", &*invocation.id)])
    {
        request_parts.headers.insert(name, value.parse()?);
    }

    // `unread_body` is taken on the first read, so a retry after a connect error can still send it.
    let has_body = !body.is_end_stream();
    let unread_body = Arc::new(Mutex::new(Some(body)));
    let mut attempt_number = 1;
    let response = loop {
        let unread_body = unread_body.clone();
        let lazy_body = stream::once(async move { stream::iter(unread_body.lock().take()) }).flatten();
        let body = if has_body {
            Body::from_stream(lazy_body.flat_map(BodyExt::into_data_stream))
        } else {
            Body::empty()
        };
        match invocation.process.client.request(Request::from_parts(request_parts.clone(), body)).await {
            Err(error) if error.is_connect() && attempt_number < MAX_CONNECT_ATTEMPTS => {
                sleep(Duration::from_millis((50 * attempt_number).min(250))).await;
                attempt_number += 1;
            }
            result => break result?,
        }
    };
    ensure!(invocation.is_within_timeout(), "the invocation exceeded functionTimeout");
    invocation.has_succeeded = true;
    let guards = (invocation, permits);
    Ok(response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _held_until_body_drop = &guards;
            frame
        }))
    }))
}

/// Buffers in both directions. Discards a request body that has no `Content-Length`.
async fn forward_request(
    instance: Arc<InstanceState>,
    mut invocation: Invocation,
    request: Request<Incoming>,
    _permits: [OwnedSemaphorePermit; 2],
) -> Result<Response<Body>> {
    let (mut request_parts, body) = request.into_parts();
    let body = to_bytes(Body::new(body), instance.host.config.max_body_bytes).await?;
    let body = if request_parts.headers.contains_key(CONTENT_LENGTH) { body.into() } else { Body::empty() };
    let query = request_parts
        .uri
        .query()
        .map(|query| format!("?{}", merge_query_parameters(query)))
        .unwrap_or_default();
    // The host parses the decoded path again, which resolves backslashes and dot segments.
    let path = percent_decode_str(request_parts.uri.path()).decode_utf8_lossy();
    request_parts.uri =
        url::Url::parse(&format!("http://{}{path}{query}", instance.handler.address))?.as_str().parse()?;
    for (name, value) in
        invocation.get_headers().into_iter().chain([(USER_AGENT.as_str(), &*invocation::get_user_agent())])
    {
        let separator = if name == USER_AGENT { " " } else { ", " };
        let mut values: Vec<&[u8]> =
            request_parts.headers.get_all(name).iter().map(|value| value.as_bytes()).collect();
        values.push(value.as_bytes());
        let joined_value = values.join(separator.as_bytes());
        request_parts.headers.insert(http::HeaderName::try_from(name)?, joined_value.try_into()?);
    }

    let (response_parts, body) =
        invocation.process.client.request(Request::from_parts(request_parts, body)).await?.into_parts();
    let body = to_bytes(Body::new(body), usize::MAX).await?;
    ensure!(invocation.is_within_timeout(), "the invocation exceeded functionTimeout");
    invocation.has_succeeded = true;
    Ok(Response::from_parts(response_parts, body.into()))
}

/// Joins the values of a repeated parameter with commas.
fn merge_query_parameters(query: &str) -> String {
    let mut values_by_name: IndexMap<_, Vec<_>> = IndexMap::new();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        values_by_name.entry(name).or_default().push(value);
    }
    let pairs = values_by_name.iter().map(|(name, values)| (name, values.join(",")));
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}
