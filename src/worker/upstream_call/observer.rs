//! Records a call's progress: its acceptance, its chunks and its memory use.

use async_trait::async_trait;

use super::{CallState, UpstreamCall, record_metadata};
use crate::job::BackgroundCall;
use crate::protocol::{CHARACTERS_PER_TOKEN, ChunkKind, RateHints};
use crate::upstream::{CallObserver, ResponseMetadata};
use crate::worker::dispatcher::Dispatcher;
use crate::worker::stream_buffer::StreamBuffer;

/// Response memory is reserved in multiples of this size. A smaller response needs no reservation.
const RESERVATION_STEP_BYTES: usize = 128 << 10;
/// A response is held twice while it is saved: as the result, and inside the encoded record.
const RESPONSE_COPY_COUNT: usize = 2;

impl CallState {
    /// Reports `pending_hints` to the scheduler, once the call is known to be admitted.
    pub(super) fn record_acceptance(&mut self, dispatcher: &Dispatcher) {
        if let Some(hints) = self.pending_hints.take() {
            dispatcher.update_state(|scheduler, now, _| {
                scheduler.on_accepted(&mut self.permit.reservation, &hints, now)
            });
        }
    }
}

#[async_trait]
impl CallObserver for UpstreamCall<'_> {
    async fn reserve_memory(&self, response_bytes: usize) {
        let (required_bytes, reserved_bytes) = {
            let state = self.state.lock();
            let chunk_bytes = state.pending_chunks.len()
                + self.run.stream_buffer.map_or(0, StreamBuffer::get_unpublished_bytes);
            let bytes = RESPONSE_COPY_COUNT * (response_bytes + chunk_bytes);
            (bytes - bytes % RESERVATION_STEP_BYTES, state.reserved_bytes)
        };
        if required_bytes <= reserved_bytes {
            self.run.memory.shrink(reserved_bytes - required_bytes);
        } else {
            self.state.lock().is_waiting_for_memory = true;
            let wait_started_at = self.run.worker.context.now();
            self.run.memory.grow(required_bytes - reserved_bytes).await;
            let wait_time = self.run.worker.context.now().duration_since(wait_started_at);
            let CallState { progress, longest_memory_wait, .. } = &mut *self.state.lock();
            *longest_memory_wait = wait_time.max(*longest_memory_wait);
            // Exclude the wait from the deployment's latency.
            progress.started_at = progress.started_at + wait_time;
            progress.first_token_at = progress.first_token_at.map(|time| time + wait_time);
        }
        let state = &mut *self.state.lock();
        (state.reserved_bytes, state.is_waiting_for_memory) = (required_bytes, false);
    }

    fn on_accepted(&self, metadata: &ResponseMetadata, hints: RateHints) {
        let state = &mut *self.state.lock();
        record_metadata(&mut state.attempt, metadata);
        state.pending_hints = Some(hints);
        if self.route.api.get_protocol().is_accepted_with_headers() {
            state.record_acceptance(&self.run.worker.dispatcher);
        }
    }

    fn on_upstream_id(&self, id: &str) {
        if self.background_call.initialized() {
            return;
        }
        let state = &mut *self.state.lock();
        state.record_acceptance(&self.run.worker.dispatcher);
        let CallState { permit, attempt, .. } = &*state;
        self.run.worker.dispatcher.update_state(|scheduler, now, _| {
            scheduler.on_background_call(&permit.reservation, attempt.started, now);
            let _ = self.background_call.set(BackgroundCall {
                attempt_number: attempt.number,
                upstream_id: id.to_owned(),
                request_options: permit.reservation.request_options,
                failing_since: None,
                delete_at: now,
            });
        });
    }

    fn on_chunk(&self, json: &str, kind: ChunkKind) {
        let (state, context) = (&mut *self.state.lock(), &self.run.worker.context);
        if kind.is_from_model() {
            state.record_acceptance(&self.run.worker.dispatcher);
        }
        match (kind, state.paused_at) {
            (ChunkKind::Progress, None) => state.paused_at = Some(context.now()),
            (ChunkKind::Output(_), Some(_)) => state.end_pause(context.now()),
            _ => {}
        }
        let CallState { permit, attempt, progress, pending_chunks, .. } = state;
        if kind.is_from_model() && progress.first_token_at.is_none() {
            self.run.worker.dispatcher.update_without_dispatch(|scheduler, now, _| {
                if !self.is_background {
                    scheduler.on_first_token(&permit.reservation, progress, &self.alternatives, now);
                }
                (progress.first_token_at, attempt.first_token) = (Some(now), Some(now));
            });
        }
        if let ChunkKind::Output(output_bytes) = kind {
            progress.output_bytes += output_bytes as u64;
            if let Some(usage) = &mut attempt.usage {
                usage.completion_tokens = progress.output_bytes.div_ceil(CHARACTERS_PER_TOKEN);
            }
        }
        if let Some(stream_buffer) = self.run.stream_buffer {
            stream_buffer.push_chunk(self.attempt_number, pending_chunks, json, kind);
        }
    }
}
