//! The exporters' HTTP client. It logs export failures, which the SDK does not.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use opentelemetry_http::{HttpClient, HttpError};
use tokio::runtime::Handle;

use crate::runtime::net::{self, LazyClient};

const MAX_RESPONSE_BYTES: usize = 64 * 1024;

#[derive(Debug)]
pub(super) struct CollectorClient {
    signal: &'static str,
    timeout: Duration,
    client: LazyClient,
    runtime: Handle,
    is_failing: AtomicBool,
}

impl CollectorClient {
    pub fn new(signal: &'static str, timeout: Duration, client: LazyClient) -> CollectorClient {
        CollectorClient { signal, timeout, client, runtime: Handle::current(), is_failing: false.into() }
    }

    async fn send_request(&self, request: Request<Bytes>) -> Result<Response<Bytes>, reqwest::Error> {
        let mut request = reqwest::Request::try_from(request)?;
        *request.timeout_mut() = Some(self.timeout);
        let (parts, body) = Response::from(self.client.get().await?.execute(request).await?).into_parts();
        // The status indicates whether the export was accepted, so body errors are ignored.
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map(|body| body.to_bytes());
        Ok(Response::from_parts(parts, body.unwrap_or_default()))
    }

    /// Logs once when exports start failing, and once when they recover.
    fn log_state_change(&self, failure: Option<String>) {
        let was_failing = self.is_failing.swap(failure.is_some(), Ordering::Relaxed);
        match failure {
            Some(cause) if !was_failing => tracing::warn!(signal = self.signal, cause, "export is failing"),
            None if was_failing => tracing::info!(signal = self.signal, "export works again"),
            _ => {}
        }
    }
}

#[async_trait]
impl HttpClient for CollectorClient {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        // Runs on the exporter's thread, so neither the request nor building the client blocks a job.
        let response = self.runtime.block_on(self.send_request(request)).map_err(reqwest::Error::without_url);
        self.log_state_change(match &response {
            Ok(response) if response.status().is_success() => None,
            Ok(response) => Some(format!("the collector returned HTTP {}", response.status())),
            Err(error) => Some(net::format_error_chain(error)),
        });
        Ok(response?)
    }
}
