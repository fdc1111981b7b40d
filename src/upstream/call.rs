//! Executes one model call: gets the credential, sends the request and reads the response.

use std::sync::Arc;
use std::time::Duration;

use azure_core::credentials::TokenCredential;
use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, timeout_at};

use super::classify::{self, ErrorClassifier};
use super::credential::CredentialProvider;
use super::{
    CallObserver, CallParams, Operation, ResponseMetadata, UpstreamResponse, rate_hints, read, send,
};
use crate::config::Identity;
use crate::protocol::{
    CallError, ErrorBody, ErrorKind, ModelResponse, RateHints, ReadError, Redactor, to_single_line,
};
use crate::runtime::{CONNECT_ERROR_PREFIX, Transport};

/// Prevents overflow of the deadline when `total_timeout` is effectively unlimited.
const MAX_CALL_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

/// Makes model calls. All jobs share one instance and its Entra token cache.
pub struct UpstreamClient {
    transport: Arc<dyn Transport>,
    credentials: CredentialProvider,
}

impl UpstreamClient {
    /// Does no I/O.
    pub fn new(transport: Arc<dyn Transport>, identity: Identity) -> UpstreamClient {
        let error_kind = match identity {
            // Managed identity errors are transient. A missing developer login is permanent.
            Identity::Managed { .. } => ErrorKind::Unavailable,
            Identity::DeveloperTools => ErrorKind::Misconfigured,
        };
        let source_factory = Box::new(move || crate::config::create_credential(&identity));
        UpstreamClient { transport, credentials: CredentialProvider::new(source_factory, error_kind) }
    }

    pub fn with_token_source(
        transport: Arc<dyn Transport>,
        source: Arc<dyn TokenCredential>,
    ) -> UpstreamClient {
        let source_factory = Box::new(move || Ok(source.clone()));
        UpstreamClient {
            transport,
            credentials: CredentialProvider::new(source_factory, ErrorKind::Unavailable),
        }
    }

    /// Sends at most one request. Returns within `call.total_timeout` plus the time in `reserve_memory`.
    pub async fn call(&self, call: CallParams<'_>, observer: &dyn CallObserver) -> UpstreamResponse {
        let (mut metadata, mut hints) = (ResponseMetadata::default(), RateHints::default());
        let result = self.execute_call(&call, observer, &mut metadata, &mut hints).await;
        UpstreamResponse { metadata, hints, result: result.map_err(|error| CallError { hints, ..error }) }
    }

    async fn execute_call(
        &self,
        call: &CallParams<'_>,
        observer: &dyn CallObserver,
        metadata: &mut ResponseMetadata,
        rate_hints: &mut RateHints,
    ) -> Result<ModelResponse, CallError> {
        let deadline = Instant::now() + call.total_timeout.min(MAX_CALL_TIMEOUT);
        let (body, upstream_request) = match call.operation {
            Operation::Create(request) => {
                call.api.get_protocol().build_request(request, &call.options).map_err(|_| {
                    CallError::new(ErrorKind::InvalidParameter, "the request is not a JSON object")
                })?
            }
            _ => Default::default(),
        };
        let credential = timeout_at(deadline, self.credentials.get_credential(call.deployment))
            .await
            .map_err(|_| CallError::new(ErrorKind::Unavailable, "the Entra token request timed out"))??;
        let redactor = Redactor::new(credential.get_secret());

        let parse_header =
            |(name, value): (&String, &String)| Some((name.parse().ok()?, value.parse().ok()?));
        let mut headers: HeaderMap = call.headers.iter().filter_map(parse_header).collect();
        headers.extend(credential.build_headers(call.deployment)?);
        metadata.is_sent = true;
        let send_future = send::send_request(&self.transport, call, headers, body);
        let mut response = timeout_at(deadline, send_future)
            .await
            .map_err(|_| read::build_timeout_error(call))?
            .map_err(|cause| {
                metadata.is_sent = !cause.starts_with(CONNECT_ERROR_PREFIX);
                let (url, cause) =
                    (classify::get_redacted_url(call), to_single_line(&redactor.redact_error(&cause), 400));
                CallError::new(ErrorKind::Unavailable, format!("no response from {url}: {cause}"))
            })?;

        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        let get_safe_header = |name| redactor.redact_identifier(rate_hints::get_header(&headers, name)?);
        *metadata = ResponseMetadata {
            is_sent: true,
            http_status: Some(status.as_u16()),
            request_id: get_safe_header("apim-request-id").or_else(|| get_safe_header("x-request-id")),
            region: get_safe_header("x-ms-region"),
            served_model: get_safe_header("x-ms-served-model"),
        };
        *rate_hints = rate_hints::parse_rate_limits(&headers);
        let is_stale_token = self.credentials.record_auth_result(
            call.deployment,
            &credential,
            status == StatusCode::UNAUTHORIZED,
        );

        let body = if status.is_success() {
            observer.on_accepted(metadata, *rate_hints);
            match read::read_response(response, call, upstream_request, deadline, observer, &redactor).await {
                Ok(model_response) => return Ok(model_response),
                Err(ReadError::Failed(error)) => return Err(error),
                Err(ReadError::ErrorResponse(body)) => body,
            }
        } else {
            read::read_error_body(response, deadline).await
        };
        let error_body = ErrorBody::parse(&body);
        let classifier = ErrorClassifier {
            call,
            request: upstream_request,
            status,
            headers: &headers,
            body: &error_body,
            is_stale_token,
        };
        let (error_kind, summary) = classifier.classify();
        rate_hints.retry_after = rate_hints::parse_retry_delay(&headers, &error_body.message, error_kind);
        let code = error_body.code.as_deref().and_then(|code| redactor.redact_identifier(code));
        Err(CallError {
            code,
            detail: error_body.into_detail(&redactor),
            ..CallError::new(error_kind, summary)
        })
    }
}
