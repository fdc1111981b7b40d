//! Decides, event by event, whether a chat completion stream is valid and complete.

use super::accumulator::{AssembledCompletion, ChatAccumulator, Chunk};
use super::model_response::parse_response;
use super::output_limit::OutputLimiter;
use super::runaway::RunawayDetector;
use crate::protocol::{
    CallError, CallOptions, ChunkKind, ChunkSink, ErrorBody, ErrorKind, EventName, ModelResponse, ReadError,
    StreamAccumulator, StreamPhase, UpstreamRequest,
};

/// The accumulated size above which restated text fails the call before the stream ends.
const MAX_RESTATED_BYTES: usize = 16 << 20;

pub struct ChatStream {
    accumulator: ChatAccumulator,
    output_limiter: Option<OutputLimiter>,
    runaway_detector: RunawayDetector,
    /// Outlast added `stream`, so it can retry without that field. If false, an ambiguous result is returned.
    can_retry_unstreamed: bool,
    /// `[DONE]` was received.
    is_done: bool,
    /// See [`StreamPhase::MustClose`].
    must_close: bool,
    /// The last chunk had `usage` and no choices, which a server sends only after all output.
    ends_with_usage: bool,
}

impl ChatStream {
    pub fn new(request: UpstreamRequest, options: &CallOptions<'_>) -> ChatStream {
        ChatStream {
            accumulator: ChatAccumulator::new(request.choice_count),
            output_limiter: options
                .output_limit
                .is_none()
                .then(|| OutputLimiter::new(options.max_output_tokens)),
            runaway_detector: RunawayDetector::new(options, request),
            can_retry_unstreamed: request.stream && !request.is_client_streaming,
            is_done: false,
            must_close: false,
            ends_with_usage: false,
        }
    }

    fn has_truncated(&self) -> bool {
        self.output_limiter.as_ref().is_some_and(OutputLimiter::has_truncated)
    }

    fn add_chunk(&mut self, json: &str, chunk: &Chunk<'_>, sink: ChunkSink<'_>) -> Result<(), ReadError> {
        let was_complete = self.accumulator.is_complete();
        let kind = self.accumulator.add_chunk(chunk);
        self.ends_with_usage = kind == ChunkKind::Usage;
        self.must_close = self.has_truncated() && self.accumulator.is_complete();
        // The concatenation of cumulative deltas grows quadratically.
        if self.can_retry_unstreamed
            && self.get_size_bytes() > MAX_RESTATED_BYTES
            && self.accumulator.has_restated_text()
        {
            return Err(build_ambiguity_error("its deltas are cumulative"));
        }
        if let Err(summary) = self.runaway_detector.check_chunk(json.len(), kind, &self.accumulator) {
            if !was_complete || matches!(kind, ChunkKind::Output(_)) {
                return Err(ReadError::new(ErrorKind::Runaway, summary));
            }
            self.must_close = true;
        }
        sink(json, kind);
        Ok(())
    }
}

impl StreamAccumulator for ChatStream {
    fn push_event(&mut self, name: EventName, json: &str, sink: ChunkSink<'_>) -> Result<(), ReadError> {
        if self.is_done || self.must_close || json == super::DONE_EVENT {
            self.is_done = true;
            return Ok(());
        }
        let (chunk, is_complete) = (Chunk::parse(json), self.accumulator.is_complete());
        if name == EventName::Error || chunk.as_ref().is_some_and(Chunk::is_error) {
            // Only a content filter error invalidates a complete response.
            let can_ignore_error = is_complete && !ErrorBody::parse(json.as_bytes()).is_content_filtered();
            return if can_ignore_error { Ok(()) } else { Err(ReadError::ErrorResponse(json.into())) };
        }
        let chunk = match chunk {
            Some(chunk) if name == EventName::Message || chunk.has_choices() => chunk,
            // A gateway event, such as a ping.
            _ if name == EventName::Other && !json.contains("\"choices\"") => return Ok(()),
            _ if is_complete => return Ok(()),
            // Skipping the event could lose output.
            _ => return Err(ReadError::new(ErrorKind::Disconnected, "a stream event is not a valid chunk")),
        };
        let rewritten_json =
            self.output_limiter.as_mut().and_then(|limiter| limiter.rewrite_chunk(&chunk, &self.accumulator));
        let Some(json) = rewritten_json else { return self.add_chunk(json, &chunk, sink) };
        match Chunk::parse(&json) {
            Some(chunk) if !chunk.get_choices().is_empty() => self.add_chunk(&json, &chunk, sink),
            // Every choice in the chunk is already truncated. Any other choice has finished or not started.
            _ => {
                self.must_close = self.accumulator.are_started_choices_finished();
                Ok(())
            }
        }
    }

    fn get_phase(&self) -> StreamPhase {
        match (self.must_close, self.is_done, self.accumulator.is_complete()) {
            (true, _, _) => StreamPhase::MustClose,
            (_, true, _) => StreamPhase::Done,
            (_, _, true) => StreamPhase::Complete,
            _ => StreamPhase::Generating,
        }
    }

    fn get_size_bytes(&self) -> usize {
        self.accumulator.get_size_bytes()
    }

    /// Once every choice has finished, the response is valid regardless of `interruption`.
    fn build_response(self: Box<Self>, interruption: Option<CallError>) -> Result<ModelResponse, ReadError> {
        let has_ended = self.is_done || self.must_close || (interruption.is_none() && self.ends_with_usage);
        let has_output = self.accumulator.get_max_token_count() > 0;
        let are_choices_finished = self.accumulator.are_started_choices_finished();
        if self.accumulator.is_complete()
            || (has_ended && (are_choices_finished || (has_output && !self.accumulator.has_failed_choice())))
        {
            let is_truncated = self.has_truncated();
            let AssembledCompletion { json, ambiguity } = self.accumulator.finish();
            // An unstreamed call cannot be closed at `max_output_tokens`.
            if let Some(reason) = ambiguity.filter(|_| self.can_retry_unstreamed && !is_truncated) {
                return Err(build_ambiguity_error(reason));
            }
            let response = parse_response(json).ok_or_else(ReadError::for_invalid_body)?;
            let stream_omitted_usage =
                self.can_retry_unstreamed && self.is_done && !is_truncated && response.usage.is_none();
            return Ok(ModelResponse { is_truncated, stream_omitted_usage, ..response });
        }
        Err(match interruption.filter(|_| !self.is_done) {
            Some(error) => ReadError::Failed(error),
            None if self.get_size_bytes() == 0 => ReadError::for_invalid_body(),
            None if are_choices_finished && self.can_retry_unstreamed => {
                build_ambiguity_error("it has fewer than `n` choices and no [DONE]")
            }
            None => {
                ReadError::new(ErrorKind::Disconnected, "the stream ended before the response was complete")
            }
        })
    }
}

fn build_ambiguity_error(reason: &str) -> ReadError {
    ReadError::new(ErrorKind::AmbiguousStream, format!("the stream cannot be reassembled: {reason}"))
}
