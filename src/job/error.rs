//! Error codes and their HTTP statuses.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Code {
    // Rejected before a job is created.
    InvalidJson,
    InvalidRequest,
    RequestTooDeep,
    OutputCapTooLarge,
    UnknownModel,
    Unauthorized,
    ForbiddenOrigin,
    NotFound,
    NotSupported,
    MethodNotAllowed,
    BodyTimeout,
    RequestTooLarge,
    IdempotencyConflict,
    Overloaded,
    StorageUnavailable,
    BadSettings,
    PreviousResponseNotFound,
    // Client errors that the model service detects.
    ContentFilter,
    ContextLengthExceeded,
    RequestRejected,
    ModelNotFound,
    RequestExceedsQuota,
    RunawayOutput,
    // Not caused by the request.
    DeploymentMisconfigured,
    InsufficientQuota,
    AttemptsExhausted,
    AttemptTimeout,
    WorkerCrashed,
    RequestLost,
    RecordCorrupt,
    DeadlineExceeded,
    NotStarted,
    Canceled,
    StreamInterrupted,
    SideEffectsUncertain,
}

impl Code {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// A failed job maps to 400 or 424, which clients do not retry.
    pub fn get_http_status(self) -> u16 {
        match self {
            Code::InvalidJson
            | Code::InvalidRequest
            | Code::RequestTooDeep
            | Code::OutputCapTooLarge
            | Code::UnknownModel
            | Code::PreviousResponseNotFound
            | Code::ContentFilter
            | Code::ContextLengthExceeded
            | Code::RequestRejected
            | Code::ModelNotFound
            | Code::RequestExceedsQuota
            | Code::RunawayOutput => 400,
            Code::Unauthorized => 401,
            Code::ForbiddenOrigin => 403,
            Code::NotFound | Code::NotSupported => 404,
            Code::MethodNotAllowed => 405,
            Code::BodyTimeout => 408,
            Code::RequestTooLarge => 413,
            Code::IdempotencyConflict => 422,
            Code::DeploymentMisconfigured
            | Code::InsufficientQuota
            | Code::AttemptsExhausted
            | Code::AttemptTimeout
            | Code::WorkerCrashed
            | Code::RequestLost
            | Code::RecordCorrupt
            | Code::DeadlineExceeded
            | Code::NotStarted
            | Code::Canceled
            | Code::StreamInterrupted
            | Code::SideEffectsUncertain => 424,
            Code::Overloaded | Code::StorageUnavailable | Code::BadSettings => 503,
        }
    }

    /// Whether the same request would fail again.
    pub fn is_client_error(self) -> bool {
        self.get_http_status() == 400
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct JobError {
    pub code: Code,
    /// The cause and the remedy.
    pub message: String,
    /// The model service's error body.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<serde_json::Value>,
}

impl JobError {
    pub fn new(code: Code, message: impl Into<String>) -> JobError {
        JobError { code, message: message.into(), detail: None }
    }

    pub fn for_corrupt_record() -> JobError {
        JobError::new(Code::RecordCorrupt, "the job's record in storage is corrupt: send the request again")
    }
}
