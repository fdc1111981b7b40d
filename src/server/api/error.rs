//! The error response format.

use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::job::{Code, Job, JobError};
use crate::policy::UnknownModel;
use crate::protocol::RequestError;
use crate::storage::{ReadError, StoreError};

#[derive(Debug, Serialize, ToSchema)]
pub struct ApiError {
    pub error: Box<JobError>,
}

impl ApiError {
    pub fn new(code: Code, message: impl Into<String>) -> ApiError {
        ApiError { error: Box::new(JobError::new(code, message)) }
    }

    pub fn for_invalid_request(message: impl Into<String>) -> ApiError {
        ApiError::new(Code::InvalidRequest, message)
    }

    pub fn from_invalid_settings(validation_errors: &[String]) -> ApiError {
        ApiError::new(Code::BadSettings, format!("invalid app settings: {}", validation_errors.join("; ")))
    }

    /// An invalid token and an unknown id produce the same error.
    pub(super) fn for_missing_job() -> ApiError {
        ApiError::new(
            Code::NotFound,
            "job not found: use the full URL, including the token parameter; jobs expire after the retention period",
        )
    }

    pub(super) fn for_shutdown() -> ApiError {
        ApiError::new(Code::Overloaded, "this instance is shutting down: retry the request")
    }

    /// The error of a terminal job that has no result.
    pub(super) fn from_job(job: &Job) -> ApiError {
        job.error.clone().map_or_else(ApiError::for_missing_job, |error| ApiError { error: Box::new(error) })
    }

    pub(super) fn get_status(&self) -> StatusCode {
        StatusCode::from_u16(self.error.code.get_http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub(super) fn build_headers(&self) -> HeaderMap {
        let code = self.error.code;
        let mut headers = HeaderMap::new();
        headers.insert("x-ms-error-code", HeaderValue::from_static(code.as_str()));
        if self.get_status() == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(RETRY_AFTER, HeaderValue::from(if code == Code::BadSettings { 30 } else { 2 }));
        }
        headers
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.get_status(), self.build_headers(), Json(self)).into_response()
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> ApiError {
        if matches!(error, StoreError::Overloaded) {
            let message = "this instance is sending too many large results: retry shortly";
            return ApiError::new(Code::Overloaded, message);
        }
        // The cause may contain the account name, which must not be exposed to an anonymous client.
        tracing::warn!(%error, "a request failed on storage");
        let message = "storage is unavailable: retry the request; the app's log has the cause";
        ApiError::new(Code::StorageUnavailable, message)
    }
}

impl From<ReadError> for ApiError {
    fn from(error: ReadError) -> ApiError {
        match error {
            ReadError::Store(error) => error.into(),
            ReadError::Corrupt => ApiError { error: Box::new(JobError::for_corrupt_record()) },
        }
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> ApiError {
        let code = match error {
            RequestError::Empty | RequestError::NotJson(_) => Code::InvalidJson,
            RequestError::TooDeep(_) => Code::RequestTooDeep,
            RequestError::Invalid(_) => Code::InvalidRequest,
            RequestError::OutputLimitTooLarge { .. } => Code::OutputCapTooLarge,
        };
        ApiError::new(code, error.to_string())
    }
}

impl From<UnknownModel> for ApiError {
    fn from(error: UnknownModel) -> ApiError {
        ApiError::new(Code::UnknownModel, error.to_string())
    }
}
