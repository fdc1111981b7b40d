//! The JSON envelope of a queue trigger invocation, and the response body that the host requires.

use serde::Deserialize;
use serde_json::Value;

/// The body of a successful invocation. An empty body would hang the host until `functionTimeout`.
pub const SUCCESS_BODY: &str = r#"{"Outputs":{},"Logs":[],"ReturnValue":null}"#;

/// Contains no part of the body, so it is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EnvelopeError {
    #[error("the invocation is not the host's JSON envelope (line {line}, column {column})")]
    Malformed { line: usize, column: usize },
    #[error("the invocation has no Data.job; the queue trigger in function.json must be named \"job\"")]
    NoMessage,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Envelope {
    #[serde(default)]
    data: Value,
}

/// Extracts the message from the invocation of a queue trigger whose binding is named `job`.
///
/// The host JSON-encodes the message twice, but its documentation shows one encoding. Both are accepted.
pub fn parse_queue_message(body: &[u8]) -> Result<String, EnvelopeError> {
    let Envelope { data } = serde_json::from_slice(body)
        .map_err(|error| EnvelopeError::Malformed { line: error.line(), column: error.column() })?;
    match &data["job"] {
        Value::Null => Err(EnvelopeError::NoMessage),
        Value::String(encoded_message) => {
            Ok(serde_json::from_str(encoded_message).unwrap_or_else(|_| encoded_message.clone()))
        }
        value => Ok(value.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: &str = r#"{"jobId":"j-42"}"#;

    fn parse_body(body: &str) -> String {
        parse_queue_message(body.as_bytes()).unwrap()
    }

    #[test]
    fn double_encoded_message_is_decoded() {
        let body = r#"{
          "Data": { "job": "\"{\\\"jobId\\\":\\\"j-42\\\"}\"" },
          "Metadata": {
            "DequeueCount": "3",
            "Id": "\"0b6f3c1e-7a52-4d0c-9e11-5c2d8a94f7b3\"",
            "PopReceipt": "\"b3BhcXVlLXJlY2VpcHQ=\"",
            "InsertionTime": "2027-01-04T09:30:00+00:00",
            "jobId": "\"j-42\"",
            "sys": { "MethodName": "worker", "UtcNow": "2027-01-04T09:30:01.1234567Z" }
          }
        }"#;
        assert_eq!(parse_body(body), MESSAGE);
    }

    #[test]
    fn documented_encodings_yield_same_message() {
        for job in [r#""{\"jobId\":\"j-42\"}""#, MESSAGE] {
            let body = format!(r#"{{"Data":{{"job":{job}}},"Metadata":{{"DequeueCount":2,"Id":"0b6f"}}}}"#);
            assert_eq!(parse_body(&body), MESSAGE);
        }
    }

    #[test]
    fn plain_text_is_preserved_at_any_encoding_depth() {
        assert_eq!(parse_body(r#"{"Data":{"job":"\"j-42\""}}"#), "j-42");
        assert_eq!(parse_body(r#"{"Data":{"job":"j-42"}}"#), "j-42");
        assert_eq!(parse_body(r#"{"Data":{"job":"1e3"}}"#), "1e3");
    }

    #[test]
    fn misnamed_binding_and_malformed_body_have_distinct_errors() {
        assert_eq!(parse_queue_message(br#"{"Data":{"item":"a"}}"#), Err(EnvelopeError::NoMessage));
        for body in ["", "{", r#""private""#] {
            let error = parse_queue_message(body.as_bytes()).unwrap_err();
            assert!(matches!(error, EnvelopeError::Malformed { .. }));
            assert!(!error.to_string().contains("private"));
        }
    }

    #[test]
    fn success_body_is_json_object() {
        assert!(serde_json::from_str::<Value>(SUCCESS_BODY).unwrap().is_object());
    }
}
