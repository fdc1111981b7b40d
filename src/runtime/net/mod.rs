//! HTTP clients for all outbound requests.

pub mod open_files;
mod tls;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use azure_core::error::{ErrorKind, ResultExt};
use azure_core::http::{AsyncRawResponse, HttpClient, Request, Transport};
use reqwest::header::{ACCEPT_ENCODING, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, ClientBuilder};
use tokio::sync::OnceCell;

/// Azure's load balancers silently drop a connection after four idle minutes.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Prevents the load balancers' idle timeout while a reasoning model produces no output.
const TCP_KEEPALIVE_TIME: Duration = Duration::from_secs(30);
/// Leaves time for one retry within the timeout of a storage or token request.
const AZURE_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// After a failover, idle connections to the previous deployment must not exhaust the file descriptors.
const OPEN_FILES_PER_IDLE_CONNECTION: usize = 32;

/// The client neither retries nor follows redirects, and has no timeout other than `connect_timeout`.
pub fn build_client(connect_timeout: Duration) -> Result<Client, reqwest::Error> {
    create_client_builder(connect_timeout).build()
}

/// Like [`build_client`], but decodes compressed responses. It still requests `identity`, because a
/// compressing proxy would delay streamed tokens.
pub fn build_decoding_client(connect_timeout: Duration) -> Result<Client, reqwest::Error> {
    create_client_builder(connect_timeout)
        .gzip(true)
        .deflate(true)
        .brotli(true)
        .zstd(true)
        .pool_max_idle_per_host(open_files::raise_limit() / OPEN_FILES_PER_IDLE_CONNECTION)
        .default_headers(HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]))
        .build()
}

fn create_client_builder(connect_timeout: Duration) -> ClientBuilder {
    Client::builder()
        .tls_backend_preconfigured(tls::build_config())
        // A redirect would carry `api-key` and the prompt to another origin.
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        // Storage must return a blob's bytes as stored.
        .no_gzip()
        .no_deflate()
        .no_brotli()
        .no_zstd()
        .connect_timeout(connect_timeout)
        .tcp_nodelay(true)
        .tcp_keepalive(TCP_KEEPALIVE_TIME)
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
}

/// Calls [`build_client`] on first use. Clones share the client and its connection pool.
#[derive(Clone, Debug)]
pub struct LazyClient {
    connect_timeout: Duration,
    client: Arc<OnceCell<Client>>,
}

impl LazyClient {
    pub fn new(connect_timeout: Duration) -> LazyClient {
        LazyClient { connect_timeout, client: Arc::default() }
    }

    pub async fn get(&self) -> Result<&Client, reqwest::Error> {
        self.client.get_or_try_init(|| async { build_client(self.connect_timeout) }).await
    }
}

/// A transport for Azure SDK clients that uses [`build_client`].
pub fn create_azure_transport() -> Transport {
    Transport::new(Arc::new(LazyClient::new(AZURE_CONNECT_TIMEOUT)))
}

/// For the platform's local, plain-HTTP token endpoint, whose secret and tokens a proxy could read.
pub fn create_unproxied_transport() -> azure_core::Result<Transport> {
    let client = create_client_builder(AZURE_CONNECT_TIMEOUT).no_proxy().build();
    Ok(Transport::new(Arc::new(client.with_context(ErrorKind::Other, "cannot build an HTTP client")?)))
}

#[async_trait]
impl HttpClient for LazyClient {
    async fn execute_request(&self, request: &Request) -> azure_core::Result<AsyncRawResponse> {
        let client = self.get().await.with_context(ErrorKind::Other, "cannot build an HTTP client")?;
        client.execute_request(request).await
    }
}

/// Parses `Retry-After` in the only form that Outlast's own API sends: whole seconds.
pub fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok().map(Duration::from_secs)
}

/// Formats `error` and its sources on one line. Omits the URL's query, which may contain a secret.
pub fn format_error_chain(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    let message = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    match error.url().and_then(|url| url.query()) {
        Some(query) => message.replace(&format!("?{query}"), ""),
        None => message,
    }
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::response::Redirect;

    use super::*;

    #[tokio::test]
    async fn redirect_is_not_followed_and_error_omits_query() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("http://{}", listener.local_addr().unwrap());
        let router = Router::new().route("/", axum::routing::get(async || Redirect::temporary("/missing")));
        tokio::spawn(axum::serve(listener, router).into_future());
        let lazy_client = LazyClient::new(Duration::from_secs(30));
        let client = lazy_client.get().await.unwrap();

        assert_eq!(client.get(&origin).send().await.unwrap().status(), 307);

        let response = client.get(format!("{origin}/missing?sig=s3cret")).send().await.unwrap();
        let message = format_error_chain(&response.error_for_status().unwrap_err());
        assert!(message.contains("/missing") && !message.contains("s3cret"), "{message}");
    }
}
