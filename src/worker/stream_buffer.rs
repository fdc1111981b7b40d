//! Buffers a streamed job's chunks for publication. Only the first call with output writes the stream.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::protocol::ChunkKind;
use crate::storage::StreamWriter;

/// Keeps storage writes, including lease renewals, under five per second.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);
/// Limits the capacity of a call's `pending_chunks` between chunks.
const MAX_RETAINED_CAPACITY: usize = 4 << 10;

pub(super) struct StreamBuffer {
    include_usage: bool,
    state: Mutex<BufferState>,
    chunk_notify: Notify,
    first_output_notify: Notify,
}

#[derive(Default)]
struct BufferState {
    /// The number of the first attempt that produced output.
    streaming_attempt: Option<u32>,
    unpublished_chunks: Vec<u8>,
}

impl StreamBuffer {
    pub fn new(include_usage: bool) -> StreamBuffer {
        StreamBuffer {
            include_usage,
            state: Mutex::default(),
            chunk_notify: Notify::new(),
            first_output_notify: Notify::new(),
        }
    }

    pub fn get_streaming_attempt(&self) -> Option<u32> {
        self.state.lock().streaming_attempt
    }

    pub async fn wait_for_streaming_attempt(&self) {
        while self.get_streaming_attempt().is_none() {
            self.first_output_notify.notified().await;
        }
    }

    pub fn get_unpublished_bytes(&self) -> usize {
        self.state.lock().unpublished_chunks.len()
    }

    /// Chunks stay in `pending_chunks` until their call has output, so an earlier failure publishes nothing.
    pub fn push_chunk(&self, attempt_number: u32, pending_chunks: &mut Vec<u8>, json: &str, kind: ChunkKind) {
        let mut state = self.state.lock();
        if kind.is_from_model() && state.streaming_attempt.is_none() {
            state.streaming_attempt = Some(attempt_number);
            self.first_output_notify.notify_one();
        }
        if (kind == ChunkKind::Usage && !self.include_usage)
            || state.streaming_attempt.is_some_and(|number| number != attempt_number)
        {
            return;
        }
        pending_chunks.extend_from_slice(json.as_bytes());
        pending_chunks.push(b'\n');
        if state.streaming_attempt.is_some() {
            state.unpublished_chunks.append(pending_chunks);
            pending_chunks.shrink_to(MAX_RETAINED_CAPACITY);
            self.chunk_notify.notify_one();
        }
    }

    fn take_unpublished_chunks(&self) -> Vec<u8> {
        std::mem::take(&mut self.state.lock().unpublished_chunks)
    }

    /// Publishes the remaining chunks, retrying indefinitely. Returns the stream log's length.
    pub async fn flush(&self, writer: &mut StreamWriter<'_>) -> u64 {
        loop {
            match writer.write(|| self.take_unpublished_chunks()).await {
                Ok(length) => return length,
                Err(_) => tokio::time::sleep(WRITE_INTERVAL).await,
            }
        }
    }

    pub async fn run_publish_loop(&self, writer: &mut StreamWriter<'_>) -> std::convert::Infallible {
        loop {
            self.chunk_notify.notified().await;
            if writer.write(|| self.take_unpublished_chunks()).await.is_err() {
                self.chunk_notify.notify_one();
            }
            tokio::time::sleep(WRITE_INTERVAL).await;
        }
    }
}
