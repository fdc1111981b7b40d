//! One model call with timeouts and size limits. Retries, routing and storage are outside this module.

#![expect(clippy::result_large_err, reason = "a call creates at most one `CallError`")]

mod call;
mod classify;
mod credential;
mod probe;
mod rate_hints;
mod read;
mod send;
pub mod simulator;
mod sse;

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::value::RawValue;
use url::Url;

use crate::config::Deployment;
use crate::protocol::{ApiKind, CallError, CallOptions, ChunkKind, ModelResponse, RateHints};

pub use call::UpstreamClient;
pub use probe::{PROBE_OUTPUT_LIMIT, ProbeParams, ProbeResponse};

pub struct CallParams<'a> {
    pub deployment: &'a Deployment,
    pub api: ApiKind,
    pub operation: Operation<'a>,
    /// The client's request headers to forward, by lower-case name.
    pub headers: &'a BTreeMap<String, String>,
    pub options: CallOptions<'a>,
    pub total_timeout: Duration,
    /// Applies only after the first output.
    pub between_tokens_timeout: Duration,
}

#[derive(Clone, Copy)]
pub enum Operation<'a> {
    /// A model call, with the client's request body.
    Create(&'a RawValue),
    /// The others contain the service's id of a background response.
    Retrieve {
        id: &'a str,
        include: &'a [&'a str],
    },
    Cancel(&'a str),
    Delete(&'a str),
}

impl CallParams<'_> {
    fn build_url(&self) -> Url {
        let protocol = self.api.get_protocol();
        let base_path = protocol.get_path();
        let path = match self.operation {
            Operation::Create(_) => base_path.to_owned(),
            Operation::Retrieve { id, .. } | Operation::Delete(id) => format!("{base_path}/{id}"),
            Operation::Cancel(id) => format!("{base_path}/{id}/cancel"),
        };
        let deployment_name = protocol.is_deployment_scoped().then_some(self.options.model);
        let mut url = self.deployment.endpoint.build_url(deployment_name, &path);
        if let Operation::Retrieve { include: include @ [_, ..], .. } = self.operation {
            url.query_pairs_mut().extend_pairs(include.iter().map(|name| ("include[]", name)));
        }
        url
    }
}

/// Receives a call's progress events. Dropping the call's future closes the connection.
#[async_trait]
pub trait CallObserver: Send + Sync {
    /// The service returned a 2xx status.
    fn on_accepted(&self, _metadata: &ResponseMetadata, _hints: RateHints) {}

    /// Called for each stream chunk in order, with single-line JSON. Not called for error events.
    fn on_chunk(&self, _json: &str, _kind: ChunkKind) {}

    /// The stream has reported the id of its background response. May be called repeatedly.
    fn on_upstream_id(&self, _id: &str) {}

    /// The call has buffered `response_bytes`, and pauses reading until this returns.
    async fn reserve_memory(&self, _response_bytes: usize) {}
}

impl CallObserver for () {}

/// Identifies a response, for example in a support ticket.
#[derive(Clone, Debug, Default)]
pub struct ResponseMetadata {
    /// False if the request cannot have reached the service.
    pub is_sent: bool,
    pub http_status: Option<u16>,
    /// `apim-request-id`, else `x-request-id`.
    pub request_id: Option<String>,
    /// `x-ms-region`.
    pub region: Option<String>,
    /// `x-ms-served-model`.
    pub served_model: Option<String>,
}

#[derive(Debug)]
pub struct UpstreamResponse {
    pub metadata: ResponseMetadata,
    pub hints: RateHints,
    pub result: Result<ModelResponse, CallError>,
}
