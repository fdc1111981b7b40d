//! Errors in OpenAI's format, with the status codes that its SDKs expect.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use utoipa::{ToResponse, ToSchema};

use crate::job::{Code, Job, JobId};
use crate::server::api::ApiError;

pub(in crate::server::api) struct SdkError {
    error: ApiError,
    job_id: Option<JobId>,
    /// The `x-should-retry` header. Never true once a model call may have been billed.
    is_retryable: bool,
}

/// An error in OpenAI's format.
#[derive(ToResponse)]
#[response(headers(("x-should-retry" = bool, description = "True for a transient error with no billed model call, and at shutdown, when the retry rejoins the job")))]
#[expect(dead_code, reason = "only used in the OpenAPI document")]
pub(super) struct SdkErrorResponse {
    error: OpenAiError,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "only used in the OpenAPI document")]
pub(super) struct OpenAiError {
    message: String,
    r#type: String,
    /// The model service's error code, if it rejected the request with one.
    code: Value,
    param: Option<String>,
    job_id: Option<String>,
}

impl<E: Into<ApiError>> From<E> for SdkError {
    fn from(error: E) -> SdkError {
        let error: ApiError = error.into();
        let is_retryable =
            matches!(error.error.code, Code::Overloaded | Code::StorageUnavailable | Code::BodyTimeout);
        SdkError { error, job_id: None, is_retryable }
    }
}

impl SdkError {
    pub fn from_job(job: &Job, error: ApiError) -> SdkError {
        let is_retryable = error.error.code == Code::NotStarted && job.get_billed_call_count() == 0;
        SdkError { error, job_id: Some(job.id), is_retryable }
    }

    /// For an invalid request, keeps the upstream error fields, such as `param` and content filter results.
    pub fn build_body(&self) -> Value {
        let error = &self.error.error;
        let upstream_body = error.detail.as_ref().filter(|_| error.code.is_client_error());
        let mut fields =
            upstream_body.and_then(|detail| detail["error"].as_object()).cloned().unwrap_or_default();
        let message = match (self.job_id, upstream_body.map(format_upstream_reason)) {
            (Some(job_id), Some(upstream_reason)) => {
                format!("{upstream_reason} (job {job_id}: {})", error.message)
            }
            (Some(job_id), None) => format!("job {job_id}: {}", error.message),
            (None, _) => error.message.clone(),
        };
        let error_type =
            if self.get_status().is_client_error() { "invalid_request_error" } else { "server_error" };
        let param = (error.code == Code::PreviousResponseNotFound).then_some("previous_response_id");
        fields.insert("message".into(), message.into());
        for (name, default_value) in
            [("type", error_type.into()), ("param", param.into()), ("code", error.code.as_str().into())]
        {
            let field = fields.entry(name).or_insert(Value::Null);
            if field.is_null() {
                *field = default_value;
            }
        }
        fields.extend(self.job_id.map(|job_id| ("job_id".into(), job_id.to_string().into())));
        json!({ "error": fields })
    }

    fn get_status(&self) -> StatusCode {
        match self.error.error.code {
            Code::NotStarted | Code::DeadlineExceeded => StatusCode::SERVICE_UNAVAILABLE,
            Code::AttemptTimeout => StatusCode::GATEWAY_TIMEOUT,
            Code::UnknownModel | Code::ModelNotFound => StatusCode::NOT_FOUND,
            _ if self.error.get_status() == StatusCode::FAILED_DEPENDENCY => StatusCode::BAD_GATEWAY,
            _ => self.error.get_status(),
        }
    }
}

/// The message of an upstream error body, or the whole body if it has none.
fn format_upstream_reason(body: &Value) -> String {
    let candidates = [&body["error"]["message"], &body["message"], &body["error"], &body["detail"], body];
    candidates.into_iter().find_map(Value::as_str).map_or_else(|| body.to_string(), str::to_owned)
}

impl IntoResponse for SdkError {
    fn into_response(self) -> Response {
        let retry_header = [("x-should-retry", self.is_retryable.to_string())];
        let request_id_header = self.job_id.map(|id| [("x-request-id", id.to_string())]);
        let body = Json(self.build_body());
        (self.get_status(), self.error.build_headers(), retry_header, request_id_header, body).into_response()
    }
}
