//! Tests a deployment with a minimal request, and discovers the request options that it needs.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::classify::get_redacted_url;
use super::{CallParams, Operation, UpstreamClient, UpstreamResponse};
use crate::config::Deployment;
use crate::protocol::{ApiKind, CallError, CallOptions, ErrorKind, RequestOptions};

pub const PROBE_OUTPUT_LIMIT: u32 = 16;
/// One call for each `RequestOptions` that a rejection can lead to, and one with a new Entra token.
const MAX_PROBE_CALLS: usize = 6;

#[derive(Clone, Copy)]
pub struct ProbeParams<'a> {
    pub deployment: &'a Deployment,
    /// The deployment's name at the service.
    pub name: &'a str,
    pub api: ApiKind,
    pub output_limit: u32,
    /// The timeout of each call.
    pub timeout: Duration,
}

/// The call that determined a probe's result.
pub struct ProbeResponse {
    pub response: UpstreamResponse,
    pub request_options: RequestOptions,
    /// Present if only unstreamed calls succeed.
    pub stream_error: Option<CallError>,
    /// The call's URL, without secrets.
    pub url: String,
    pub duration: Duration,
}

impl UpstreamClient {
    /// Starts with `options`. `has_succeeded`: the deployment has completed a call before, so it can stream.
    pub async fn probe(
        &self,
        params: ProbeParams<'_>,
        mut options: RequestOptions,
        has_succeeded: bool,
    ) -> ProbeResponse {
        let get_error_kind =
            |probe: &ProbeResponse| probe.response.result.as_ref().err().map(|error| error.kind);
        let mut probe = self.send_probe(params, options).await;
        for _ in 1..MAX_PROBE_CALLS {
            match get_error_kind(&probe) {
                Some(ErrorKind::UnsupportedOptions(next_options)) => options = next_options,
                Some(ErrorKind::AmbiguousStream) => options.no_added_streaming = true,
                Some(ErrorKind::StaleToken) => {}
                _ => break,
            }
            probe = self.send_probe(params, options).await;
        }
        if matches!(get_error_kind(&probe), Some(ErrorKind::Unavailable | ErrorKind::Disconnected))
            && probe.response.metadata.http_status.is_some_and(|status| status != 503)
            && params.api.get_protocol().get_streaming().is_some()
            && !(options.no_added_streaming || has_succeeded)
            && let unstreamed_probe =
                self.send_probe(params, RequestOptions { no_added_streaming: true, ..options }).await
            && unstreamed_probe.response.result.is_ok()
        {
            // Either the deployment cannot stream or it has just recovered. Another streamed call decides.
            let stream_error = self.send_probe(params, options).await.response.result.err();
            options.no_added_streaming = stream_error.is_some();
            return ProbeResponse { request_options: options, stream_error, ..unstreamed_probe };
        }
        probe
    }

    async fn send_probe(&self, params: ProbeParams<'_>, request_options: RequestOptions) -> ProbeResponse {
        let ProbeParams { deployment, name, api, output_limit, timeout } = params;
        let request = api.get_protocol().build_probe().expect("a probe request serializes");
        let call = CallParams {
            deployment,
            api,
            operation: Operation::Create(&request),
            headers: &BTreeMap::new(),
            options: CallOptions {
                model: name,
                output_limit: Some(output_limit),
                max_output_tokens: output_limit,
                can_stream: deployment.streaming,
                request_options,
                ..CallOptions::default()
            },
            total_timeout: timeout,
            between_tokens_timeout: timeout,
        };
        let (url, start_time) = (get_redacted_url(&call), Instant::now());
        let response = self.call(call, &()).await;
        ProbeResponse { response, request_options, stream_error: None, url, duration: start_time.elapsed() }
    }
}
