//! Sends one request through async-openai and returns the unread response.
//!
//! The library's response readers hide the status, the headers and `[DONE]`, fail on most Azure error
//! formats, log bodies, and pass streams through a spawned task and an unbounded channel. A custom service
//! therefore replaces its retry layer and intercepts the request. The body is attached afterwards, because
//! the library would serialize it into another copy.

use std::sync::{Arc, LazyLock};

use async_openai::Client;
use async_openai::config::Config;
use async_openai::error::OpenAIError;
use async_openai::middleware::HttpRequestFactory;
use bytes::Bytes;
use http::HeaderMap;
use secrecy::SecretString;
use tokio::sync::mpsc;

use super::{CallParams, Operation};
use crate::runtime::Transport;

/// async-openai needs a client to build requests. This one never connects, so it loads no certificates.
static OFFLINE_CLIENT: LazyLock<reqwest::Result<reqwest::Client>> =
    LazyLock::new(|| reqwest::Client::builder().tls_certs_only([]).no_proxy().build());

/// async-openai's own configurations read `OPENAI_*` variables, and send the API key to any endpoint.
struct EndpointConfig<'a> {
    call: &'a CallParams<'a>,
    headers: HeaderMap,
    /// Required by `Config`. The credential is in `headers`.
    empty_key: SecretString,
}

impl Config for EndpointConfig<'_> {
    fn headers(&self) -> HeaderMap {
        self.headers.clone()
    }

    fn url(&self, _path: &str) -> String {
        self.call.build_url().into()
    }

    fn query(&self) -> Vec<(&str, &str)> {
        Vec::new()
    }

    fn api_base(&self) -> &str {
        self.call.deployment.endpoint.get_base_url().as_str()
    }

    fn api_key(&self) -> &SecretString {
        &self.empty_key
    }
}

pub async fn send_request(
    transport: &Arc<dyn Transport>,
    call: &CallParams<'_>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<reqwest::Response, String> {
    let http_client = OFFLINE_CLIENT.as_ref().map_err(ToString::to_string)?.clone();
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let service = tower::service_fn(move |factory: HttpRequestFactory| {
        let sender = sender.clone();
        async move {
            let _ = sender.send(factory.build().await?);
            std::future::pending::<Result<reqwest::Response, OpenAIError>>().await
        }
    });

    let config = EndpointConfig { call, headers, empty_key: SecretString::default() };
    let client = Client::build(http_client, config).with_http_service(service);
    let operation = async {
        match call.operation {
            Operation::Create(_) | Operation::Cancel(_) => client.chat().create_byot::<_, ()>(()).await,
            Operation::Retrieve { id, .. } => client.responses().retrieve_byot(id).await,
            Operation::Delete(id) => client.responses().delete_byot(id).await,
        }
    };
    let mut request = tokio::select! {
        biased;
        // The library's error would include the URL's query, which may contain a secret.
        _ = operation => return Err("the endpoint is not a valid HTTP URL".into()),
        Some(request) = receiver.recv() => request,
    };
    *request.body_mut() = (request.method() == http::Method::POST).then(|| body.into());
    transport.send(request).await
}
