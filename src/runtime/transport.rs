//! The interface for outgoing HTTP requests, and its network implementation.

use std::time::Duration;

use async_trait::async_trait;
use reqwest::Client;
use tokio::sync::OnceCell;

use super::net::{self, open_files};

/// The error message prefix for a request that was not sent, because no connection could be opened.
pub const CONNECT_ERROR_PREFIX: &str = "could not connect: ";
const EXHAUSTION_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Sends one HTTP request, over the network or to the in-process simulator.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// The error describes the cause and contains no credential.
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String>;
}

/// Has one connection pool, created on first use.
pub struct NetworkTransport {
    connect_timeout: Duration,
    client: OnceCell<Client>,
}

impl NetworkTransport {
    pub fn new(connect_timeout: Duration) -> NetworkTransport {
        NetworkTransport { connect_timeout, client: OnceCell::new() }
    }

    /// Retries on file descriptor exhaustion: nothing has been sent, and the deployment has not failed.
    async fn execute_request(&self, mut request: reqwest::Request) -> reqwest::Result<reqwest::Response> {
        let client =
            self.client.get_or_try_init(async || net::build_decoding_client(self.connect_timeout)).await?;
        let mut has_warned = false;
        loop {
            let request_copy = request.try_clone();
            match (client.execute(request).await, request_copy) {
                (Err(error), Some(request_copy)) if open_files::is_exhausted(&error) => {
                    request = request_copy
                }
                (result, _) => return result,
            }
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("waiting for a file descriptor");
            }
            tokio::time::sleep(EXHAUSTION_RETRY_INTERVAL).await;
        }
    }
}

#[async_trait]
impl Transport for NetworkTransport {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        self.execute_request(request).await.map_err(|error| {
            let prefix = if error.is_connect() { CONNECT_ERROR_PREFIX } else { "" };
            format!("{prefix}{}", net::format_error_chain(&error))
        })
    }
}
