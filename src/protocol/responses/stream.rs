//! Reads a Responses event stream. Its last event has the whole response, so nothing is assembled.

use serde_json::value::RawValue;

use super::output::{apply_overrides, get_upstream_id, parse_response};
use crate::protocol::raw_json::Fields;
use crate::protocol::{
    CallError, CallOptions, ChunkKind, ChunkSink, ErrorKind, EventName, ModelResponse, ReadError,
    StreamAccumulator, StreamPhase,
};

/// Ends a stream that does not terminate.
const MAX_STREAM_BYTES: usize = 256 << 20;

pub struct ResponseStream {
    overrides: Option<Box<RawValue>>,
    is_background: bool,
    upstream_id: Option<String>,
    phase: StreamPhase,
    stream_bytes: usize,
    result: Option<Result<ModelResponse, ReadError>>,
}

impl ResponseStream {
    pub fn new(options: &CallOptions<'_>) -> ResponseStream {
        ResponseStream {
            overrides: options.response_fields.map(ToOwned::to_owned),
            is_background: options.is_background,
            upstream_id: None,
            phase: StreamPhase::Paused,
            stream_bytes: 0,
            result: None,
        }
    }
}

impl StreamAccumulator for ResponseStream {
    /// The terminal event is withheld, so that a client sees it only once the response is stored.
    fn push_event(&mut self, name: EventName, data: &str, sink: ChunkSink<'_>) -> Result<(), ReadError> {
        if self.phase == StreamPhase::Done || data == "[DONE]" {
            self.phase = StreamPhase::Done;
            return Ok(());
        }
        self.stream_bytes += data.len();
        if self.stream_bytes > MAX_STREAM_BYTES {
            return Err(ReadError::new(
                ErrorKind::Runaway,
                format!("the stream exceeds {} MiB", MAX_STREAM_BYTES >> 20),
            ));
        }
        let mut event: Fields<'_> = serde_json::from_str(data).unwrap_or_default();
        let event_type = event.read::<&str>("type");
        if name == EventName::Error
            || event_type == Some("error")
            || (event_type.is_none() && event.get("error").is_some())
        {
            return Err(ReadError::ErrorResponse(data.into()));
        }
        let kind = match event_type {
            Some("response.completed" | "response.incomplete" | "response.failed") => {
                let response = event.get("response").map_or("", RawValue::get);
                self.result = Some(match parse_response(response, self.overrides.as_deref(), false) {
                    Err(error @ ReadError::ErrorResponse(_)) => return Err(error),
                    result => result,
                });
                // On Azure, the cause of a failure may follow in an `error` event.
                self.phase = if matches!(self.result, Some(Ok(_))) {
                    StreamPhase::Done
                } else {
                    StreamPhase::Complete
                };
                return Ok(());
            }
            // None of these shows that the service has admitted the call: a 429 may still follow.
            Some("response.created" | "response.queued" | "response.in_progress") => ChunkKind::Other,
            Some(name) if !name.starts_with("response.") => ChunkKind::Other,
            Some(name) if name.ends_with(".delta") => ChunkKind::Output(
                event.get("delta").map_or(0, |delta| delta.get().len().saturating_sub(2)).max(1),
            ),
            Some(_) => ChunkKind::Progress,
            // A gateway's own event.
            None if name == EventName::Other && !data.contains("\"response.") => return Ok(()),
            None => {
                return Err(ReadError::new(
                    ErrorKind::Disconnected,
                    "a stream event is not a valid Responses event",
                ));
            }
        };
        self.phase = match kind {
            ChunkKind::Output(_) => StreamPhase::Generating,
            ChunkKind::Progress => StreamPhase::Paused,
            _ => self.phase,
        };
        let Some(response) = event.get("response").map(Fields::from_raw) else {
            sink(data, kind);
            return Ok(());
        };
        if self.is_background && self.upstream_id.is_none() {
            self.upstream_id = get_upstream_id(&response);
        }
        let response = apply_overrides(response, self.overrides.as_deref())
            .map_err(|_| ReadError::for_invalid_body())?;
        event.set("response", &response);
        sink(&serde_json::to_string(&event).map_err(|_| ReadError::for_invalid_body())?, kind);
        Ok(())
    }

    fn get_phase(&self) -> StreamPhase {
        self.phase
    }

    fn get_size_bytes(&self) -> usize {
        self.result.iter().flatten().map(|response| response.body.get().len()).sum()
    }

    fn get_upstream_id(&self) -> Option<&str> {
        self.upstream_id.as_deref()
    }

    fn build_response(self: Box<Self>, interruption: Option<CallError>) -> Result<ModelResponse, ReadError> {
        self.result.unwrap_or_else(|| {
            Err(match interruption {
                Some(error) => ReadError::Failed(error),
                None if self.stream_bytes == 0 => ReadError::for_invalid_body(),
                None => ReadError::new(ErrorKind::Disconnected, "the stream ended without a terminal event"),
            })
        })
    }
}
