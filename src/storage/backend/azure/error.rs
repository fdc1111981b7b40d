//! Classifies SDK errors and formats them for operators.

use azure_core::Error;
use azure_core::error::ErrorKind;
use azure_core::http::StatusCode;

use crate::storage::backend::StoreError;

pub const CONTAINER_NOT_FOUND_CODES: &[&str] = &["ContainerNotFound"];
pub const QUEUE_NOT_FOUND_CODES: &[&str] = &["QueueNotFound"];
pub const BLOB_NOT_FOUND_CODES: &[&str] = &["BlobNotFound", "ContainerNotFound"];
const CONDITION_FAILED_CODES: &[&str] =
    &["ConditionNotMet", "AppendPositionConditionNotMet", "BlobAlreadyExists", "InvalidBlobType"];

/// Matches the error code, not the status: a 404 from a wrong endpoint does not mean a missing blob.
pub fn has_error_code(error: &Error, codes: &[&str]) -> bool {
    matches!(error.kind(), ErrorKind::HttpResponse { error_code: Some(code), .. } if codes.contains(&&**code))
}

pub fn ignore_error_codes<T>(result: Result<T, Error>, codes: &[&str]) -> Result<Option<T>, Error> {
    match result {
        Err(error) if has_error_code(&error, codes) => Ok(None),
        result => result.map(Some),
    }
}

pub fn classify_write_error(error: Error) -> StoreError {
    if has_error_code(&error, CONDITION_FAILED_CODES) || has_error_code(&error, BLOB_NOT_FOUND_CODES) {
        StoreError::Conflict
    } else {
        error.into()
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> StoreError {
        StoreError::Unavailable(match error.kind() {
            // The service's message is omitted because it can include the signature.
            ErrorKind::HttpResponse { status, error_code, .. } => {
                let code = error_code.clone().unwrap_or_else(|| status.canonical_reason().into());
                let hint = get_fix_hint(*status, &code);
                format!("Azure Storage returned {} {code}{hint}", u16::from(*status))
            }
            _ => format_error_chain(&error),
        })
    }
}

fn get_fix_hint(status: StatusCode, code: &str) -> &'static str {
    match (status, code) {
        (_, "AuthenticationFailed") => {
            "; check the key or SAS in AzureWebJobsStorage, and this machine's clock"
        }
        (_, "KeyBasedAuthenticationNotPermitted") => {
            "; the account disables shared key access, so set AzureWebJobsStorage__accountName instead"
        }
        (StatusCode::Forbidden, _) => {
            "; check the credential in AzureWebJobsStorage and the account's network rules. An identity \
             needs the roles Storage Blob Data Owner and Storage Queue Data Contributor"
        }
        _ => "",
    }
}

fn format_error_chain(error: &Error) -> String {
    let mut messages = Vec::new();
    for cause in std::iter::successors(Some(error as &dyn std::error::Error), |&cause| cause.source()) {
        // The SDK's wrappers around a transport error add no information, and may include a SAS URL.
        if let Some(transport_error) = cause.downcast_ref::<reqwest::Error>() {
            let prefix = if error.kind() == &ErrorKind::Credential { "no Entra token: " } else { "" };
            return format!("{prefix}{}", crate::runtime::net::format_error_chain(transport_error));
        }
        messages.push(cause.to_string());
    }
    messages.dedup();
    messages.join(": ")
}
