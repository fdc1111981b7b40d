use outlast::server::host::envelope::parse_queue_message;
use outlast::storage::parse_job_id;
use serde_json::json;

use super::SECRET_MARKER;

pub fn check_envelope(input: &[u8]) {
    match parse_queue_message(input) {
        Ok(message) => {
            if let Some(id) = parse_job_id(&message) {
                assert_eq!(parse_job_id(&json!({"jobId": id}).to_string()), Some(id));
            }
        }
        Err(error) => assert!(!error.to_string().contains(SECRET_MARKER)),
    }

    // Any message must round-trip through the host's double JSON encoding.
    let message = String::from_utf8_lossy(input).into_owned();
    let envelope = json!({"Data": {"job": json!(message).to_string()}});
    assert_eq!(parse_queue_message(envelope.to_string().as_bytes()), Ok(message));
}
