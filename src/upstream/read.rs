//! Reads a response body under the call's timeouts and size limits.

use std::borrow::Cow;
use std::pin::pin;
use std::time::Duration;

use reqwest::Response;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::sse::SseParser;
use super::{CallObserver, CallParams};
use crate::protocol::{
    CallError, ChunkKind, ErrorKind, MAX_ERROR_BODY_BYTES, ModelResponse, ReadError, Redactor,
    StreamAccumulator, StreamPhase, UpstreamRequest,
};

/// The wait for `usage` and late filter results after every choice has finished.
const TRAILER_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait for the end of the body after `[DONE]`, which allows connection reuse.
const BODY_END_TIMEOUT: Duration = Duration::from_millis(50);
const ERROR_BODY_TIMEOUT: Duration = Duration::from_secs(5);

pub fn build_timeout_error(call: &CallParams<'_>) -> CallError {
    CallError::new(ErrorKind::TimedOut, format!("the call timed out after {:?}", call.total_timeout))
}

/// Returns a partial body on a timeout or read error, since the status suffices for classification.
pub async fn read_error_body(mut response: Response, deadline: Instant) -> Vec<u8> {
    let deadline = deadline.min(Instant::now() + ERROR_BODY_TIMEOUT);
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BODY_BYTES
        && let Ok(Ok(Some(bytes))) = timeout_at(deadline, response.chunk()).await
    {
        body.extend_from_slice(&bytes[..bytes.len().min(MAX_ERROR_BODY_BYTES)]);
    }
    body
}

pub async fn read_response(
    mut response: Response,
    call: &CallParams<'_>,
    request: UpstreamRequest,
    mut deadline: Instant,
    observer: &dyn CallObserver,
    redactor: &Redactor<'_>,
) -> Result<ModelResponse, ReadError> {
    let protocol = call.api.get_protocol();
    let max_bytes = protocol.get_max_response_bytes();
    let mut body = None;
    let mut timer = pin!(sleep_until(deadline));

    let interruption = loop {
        // Yield, so that a body that is always ready cannot starve timers and other jobs.
        tokio::task::coop::consume_budget().await;
        let bytes = tokio::select! {
            biased;
            () = &mut timer => break Some(if timer.deadline() < deadline {
                let timeout = call.between_tokens_timeout;
                CallError::new(
                    ErrorKind::Stalled,
                    format!("stream stalled: no output for {timeout:?} (OUTLAST__BETWEEN_TOKENS_TIMEOUT)"),
                )
            } else {
                build_timeout_error(call)
            }),
            read_result = response.chunk() => match read_result {
                Ok(Some(bytes)) => bytes,
                Ok(None) => break None,
                Err(_) => break Some(CallError::new(ErrorKind::Disconnected, "the connection failed during the response")),
            },
        };
        let mut bytes = &bytes[..];
        if body.is_none() {
            let is_preamble = |byte: &u8| byte.is_ascii_whitespace() || "\u{feff}".as_bytes().contains(byte);
            bytes = &bytes[bytes.iter().take_while(|byte| is_preamble(byte)).count()..];
            body = bytes.first().map(|&first_byte| match protocol.get_streaming() {
                Some(streaming) if first_byte != b'{' => BodyBuffer::Events(EventStream {
                    parser: SseParser::default(),
                    accumulator: streaming.create_accumulator(request, &call.options),
                    observer,
                    redactor,
                }),
                _ => BodyBuffer::Json(Vec::new()),
            });
        }
        let (buffered_bytes, new_phase) = match &mut body {
            None => continue,
            Some(BodyBuffer::Json(buffer)) => {
                check_response_size(buffer.len() + bytes.len(), max_bytes)?;
                buffer.extend_from_slice(bytes);
                (buffer.len(), None)
            }
            Some(BodyBuffer::Events(stream)) if stream.accumulator.get_phase() == StreamPhase::Done => {
                continue;
            }
            Some(BodyBuffer::Events(stream)) => {
                let new_phase = stream.push_bytes(bytes, max_bytes)?;
                (stream.parser.get_buffered_bytes() + stream.accumulator.get_size_bytes(), new_phase)
            }
        };
        let idle_timeout = match new_phase {
            Some(StreamPhase::MustClose) => break None,
            Some(StreamPhase::Done) => Some(BODY_END_TIMEOUT),
            Some(StreamPhase::Complete) => Some(TRAILER_TIMEOUT.min(call.between_tokens_timeout)),
            Some(StreamPhase::Generating) => Some(call.between_tokens_timeout),
            Some(StreamPhase::Paused) => Some(Duration::MAX),
            None => None,
        };
        let paused_at = Instant::now();
        observer.reserve_memory(buffered_bytes).await;
        // A wait for memory counts towards neither the total nor the idle timeout. The worker limits it.
        let wait_time = paused_at.elapsed();
        deadline += wait_time;
        let timer_deadline = match idle_timeout {
            Some(timeout) => Instant::now().checked_add(timeout).map_or(deadline, |time| time.min(deadline)),
            None => timer.deadline() + wait_time,
        };
        timer.as_mut().reset(timer_deadline);
    };
    let response = match body {
        None => Err(interruption.map_or_else(ReadError::for_invalid_body, ReadError::Failed)),
        Some(BodyBuffer::Json(bytes)) => {
            let result = protocol.parse_response(String::from_utf8(bytes).unwrap_or_default(), &call.options);
            result.map_err(|error| match (error, interruption) {
                (ReadError::Failed(_), Some(interruption)) => ReadError::Failed(interruption),
                (error, _) => error,
            })
        }
        // The last event may lack its blank line, or be truncated.
        Some(BodyBuffer::Events(mut stream)) => match stream.push_bytes(b"\n\n\n", max_bytes) {
            Ok(_) | Err(ReadError::Failed(CallError { kind: ErrorKind::Disconnected, .. })) => {
                stream.accumulator.build_response(interruption)
            }
            Err(error) => Err(error),
        },
    };
    redact_response(response?, redactor)
}

/// The credential may span several events, so a streamed response is redacted once more when it is assembled.
fn redact_response(mut response: ModelResponse, redactor: &Redactor<'_>) -> Result<ModelResponse, ReadError> {
    if let Cow::Owned(json) = redactor.redact_output(response.body.get()) {
        response.body = RawValue::from_string(json).map_err(|_| ReadError::for_invalid_body())?;
        response.model = response.model.map(|model| redactor.redact_output(&model).into_owned());
    }
    Ok(response)
}

/// Detected from the first byte: gateways drop `Content-Type`, and some return JSON to a stream request.
enum BodyBuffer<'a> {
    Json(Vec<u8>),
    Events(EventStream<'a>),
}

struct EventStream<'a> {
    parser: SseParser,
    accumulator: Box<dyn StreamAccumulator>,
    observer: &'a dyn CallObserver,
    redactor: &'a Redactor<'a>,
}

impl EventStream<'_> {
    /// Returns the stream's phase if `bytes` contained output or changed the phase.
    fn push_bytes(&mut self, bytes: &[u8], max_bytes: usize) -> Result<Option<StreamPhase>, ReadError> {
        let (previous_phase, mut has_output) = (self.accumulator.get_phase(), false);
        self.parser.push(bytes, |name, data| {
            check_response_size(data.len(), max_bytes)?;
            let json = self.redactor.redact_output(str::from_utf8(data).unwrap_or_default());
            self.accumulator.push_event(name, &json, &mut |chunk, kind| {
                has_output |= matches!(kind, ChunkKind::Output(_));
                self.observer.on_chunk(chunk, kind);
            })?;
            check_response_size(self.accumulator.get_size_bytes(), max_bytes)
        })?;
        if let Some(id) = self.accumulator.get_upstream_id() {
            self.observer.on_upstream_id(id);
        }
        check_response_size(self.parser.get_buffered_bytes(), max_bytes)?;
        Ok(Some(self.accumulator.get_phase()).filter(|&phase| has_output || phase != previous_phase))
    }
}

fn check_response_size(byte_count: usize, max_bytes: usize) -> Result<(), ReadError> {
    if byte_count > max_bytes {
        let summary = format!(
            "the response exceeds {} MiB: lower the output token limit, `n`, `top_logprobs` or the input count",
            max_bytes >> 20
        );
        return Err(ReadError::new(ErrorKind::Runaway, summary));
    }
    Ok(())
}
