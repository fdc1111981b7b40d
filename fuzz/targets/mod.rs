//! Invariants that each parser must satisfy for any input. Targets use only the public API.

mod assembly;
mod envelope;
mod mock_transport;
mod request;
mod retry_after;
mod settings;
mod stream;

/// The target's name (also its directory in `inputs/`) and a function that panics on a violation.
type Target = (&'static str, fn(&[u8]));

pub const ALL_TARGETS: &[Target] = &[
    ("assembly", assembly::check_accumulation),
    ("connection-string", settings::check_connection_string),
    ("endpoint", settings::check_endpoint),
    ("envelope", envelope::check_envelope),
    ("request", request::check_request),
    ("stream", stream::check_stream),
    ("time-span", settings::check_duration),
    ("wait", retry_after::check_retry_after),
];

/// Occurs in the dictionary and corpus only, so an error message that contains it has leaked its input.
const SECRET_MARKER: &str = "s3cret";
