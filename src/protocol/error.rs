//! The classified failures of model calls, which keep the policy modules independent of HTTP.

use std::time::Duration;

use super::RequestOptions;

/// Why a model call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A rate limit was exceeded. Contains the limit's dimension, if the service reported it.
    Quota(Option<QuotaDimension>),
    /// The service reports that this request exceeds the whole quota.
    LargerThanQuota,
    /// The service has insufficient capacity, regardless of the quota.
    Capacity,
    /// A provisioned deployment is fully utilized. This is flow control, not a failure.
    ProvisionedFull,
    /// 408, 409, 424, 499, 5xx, a connection failure, a transient token failure, or a 200 with a bad body.
    Unavailable,
    /// A 400 that quotes a transient failure of a downstream call, such as to a search index or an image URL.
    Downstream,
    /// The connection failed mid-stream, or the stream ended before every choice had finished.
    Disconnected,
    /// The stream ended normally, but its chunks do not determine one valid unstreamed response.
    AmbiguousStream,
    /// Output began and then stopped for longer than the between-tokens timeout.
    Stalled,
    /// The call exceeded the attempt timeout.
    TimedOut,
    /// Unbounded whitespace, or a response over the size limit.
    Runaway,
    /// An invalid key, role, path or version, a retired model, or no credit.
    Misconfigured,
    NoSuchDeployment,
    /// The prompt plus the output token limit exceeds the model's context length.
    ContextExceeded,
    ContentFiltered,
    /// A rejection that names a request parameter, so the request is its cause.
    InvalidParameter,
    /// A rejection, such as 400 or 403, whose cause is either the request or the deployment's configuration.
    /// Rejections with the same status, code and message have the same `signature`.
    Rejected {
        signature: u64,
    },
    /// The deployment rejected this form of the request, and may accept it with the given options.
    UnsupportedOptions(RequestOptions),
    /// An Entra token was rejected and evicted from the cache; the next call fetches a new one.
    StaleToken,
    /// The request refers to a file, a conversation or other state that this resource does not have.
    ForeignState,
}

impl ErrorKind {
    /// Whether the call may have been billed even if no output was received.
    pub fn is_billable(self) -> bool {
        matches!(
            self,
            ErrorKind::Disconnected
                | ErrorKind::AmbiguousStream
                | ErrorKind::Stalled
                | ErrorKind::TimedOut
                | ErrorKind::Runaway
        )
    }
}

/// In the order of the stored `ServiceLimits::per_minute`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, enum_map::Enum)]
pub enum QuotaDimension {
    Tokens,
    Requests,
}

/// A response's rate limit information. A limit that is zero, negative or missing is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateHints {
    pub tokens_per_minute: Option<u64>,
    pub requests_per_minute: Option<u64>,
    /// The service's counters after this call.
    pub remaining_tokens: Option<u64>,
    pub remaining_requests: Option<u64>,
    /// The requested retry delay: positive, with no upper bound.
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Debug)]
pub struct CallError {
    pub kind: ErrorKind,
    /// The service's error code, truncated and safe to log.
    pub code: Option<String>,
    /// Outlast's description of the cause, safe to log. Includes the URL if that may be wrong.
    pub summary: String,
    /// The service's size-limited error body. It may quote the prompt, so only the client may see it.
    pub detail: Option<serde_json::Value>,
    pub hints: RateHints,
}

impl CallError {
    pub fn new(kind: ErrorKind, summary: impl Into<String>) -> CallError {
        CallError { kind, code: None, summary: summary.into(), detail: None, hints: RateHints::default() }
    }
}

/// Why a 2xx response yielded no model response.
pub enum ReadError {
    Failed(CallError),
    /// The body is an error object.
    ErrorResponse(Vec<u8>),
}

impl ReadError {
    pub fn new(kind: ErrorKind, summary: impl Into<String>) -> ReadError {
        ReadError::Failed(CallError::new(kind, summary))
    }

    pub fn for_invalid_body() -> ReadError {
        ReadError::new(
            ErrorKind::Unavailable,
            "the response body is not a valid response of the requested API",
        )
    }
}

/// An error kind and a summary that is safe to log.
pub type Classification = (ErrorKind, String);
