//! One output line: OpenAI's batch result format with additional fields.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::runtime::Digest;

#[derive(Serialize, Deserialize)]
pub(super) struct ResultEntry {
    /// A digest of the input line's content, so that a result stays valid when other lines are edited.
    pub id: Digest,
    pub custom_id: Option<Box<RawValue>>,
    pub line: u64,
    pub job_id: Option<String>,
    pub response: Option<EntryResponse>,
    pub error: Option<EntryError>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub degraded: Option<Value>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct EntryResponse {
    pub status_code: u16,
    /// The upstream request ID.
    pub request_id: Option<String>,
    pub body: Box<RawValue>,
}

/// `code` is a string because a newer version of the app may return unknown codes.
#[derive(Serialize, Deserialize)]
pub(super) struct EntryError {
    pub code: String,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<Value>,
}

impl EntryError {
    pub fn new(code: crate::job::Code, message: impl Into<String>) -> EntryError {
        EntryError { code: code.as_str().into(), message: message.into(), detail: None }
    }
}

impl ResultEntry {
    pub fn new(id: Digest, line: u64, custom_id: Option<Box<RawValue>>) -> ResultEntry {
        let (job_id, response, error, warnings, degraded) = Default::default();
        ResultEntry { id, custom_id, line, job_id, response, error, warnings, degraded }
    }

    pub fn has_entry_prefix(text: &[u8]) -> bool {
        text.iter().zip(br#"{"id":""#).all(|(byte, expected)| byte == expected)
    }

    pub fn to_line(&self) -> serde_json::Result<Vec<u8>> {
        let mut line = serde_json::to_vec(self)?;
        // In JSON, a raw line break can only be insignificant whitespace.
        if memchr::memchr2(b'\n', b'\r', &line).is_some() {
            line.retain(|byte| !matches!(byte, b'\n' | b'\r'));
        }
        line.push(b'\n');
        Ok(line)
    }
}
