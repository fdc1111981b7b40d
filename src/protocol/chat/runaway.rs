//! Detects a stream that will not end, although its assembled response stays below the size limit.

use super::accumulator::ChatAccumulator;
use crate::protocol::{CallOptions, ChunkKind, UpstreamRequest};

/// JSON mode can emit whitespace until the output token limit. No valid response has a run this long.
const MAX_WHITESPACE_RUN_BYTES: usize = 2048;
/// Limits chunks without output. Some servers send one for each hidden reasoning token.
const MAX_EMPTY_CHUNK_BYTES: usize = 16 << 20;
/// Each chunk with output permits this many more bytes of chunks without output, such as filter results.
const EMPTY_BYTES_PER_OUTPUT_CHUNK: usize = 1 << 10;
/// Limits the chunks that are stored for a streaming client.
const MAX_RELAYED_BYTES: usize = 256 << 20;
/// Tolerance above the output token limit: a server may exclude reasoning, or split tokens into deltas.
const MAX_EXCESS_TOKENS: u64 = 131_072;

pub struct RunawayDetector {
    /// `None`: the call has no output token limit, and `OutputLimiter` truncates it.
    output_limit: Option<u32>,
    empty_chunk_bytes: usize,
    /// `None` unless the client streams.
    relayed_bytes: Option<usize>,
}

impl RunawayDetector {
    pub fn new(options: &CallOptions<'_>, request: UpstreamRequest) -> RunawayDetector {
        RunawayDetector {
            output_limit: options.output_limit,
            empty_chunk_bytes: 0,
            relayed_bytes: request.is_client_streaming.then_some(0),
        }
    }

    /// `accumulator` already includes the chunk. The error is a `CallError` summary.
    pub fn check_chunk(
        &mut self,
        chunk_bytes: usize,
        kind: ChunkKind,
        accumulator: &ChatAccumulator,
    ) -> Result<(), String> {
        self.empty_chunk_bytes = match kind {
            ChunkKind::Output(_) => self.empty_chunk_bytes.saturating_sub(EMPTY_BYTES_PER_OUTPUT_CHUNK),
            ChunkKind::Usage | ChunkKind::Progress | ChunkKind::Other => self.empty_chunk_bytes + chunk_bytes,
        };
        self.relayed_bytes = self.relayed_bytes.map(|bytes| bytes + chunk_bytes);

        if accumulator.get_max_whitespace_run() > MAX_WHITESPACE_RUN_BYTES {
            Err(format!(
                "the output has over {MAX_WHITESPACE_RUN_BYTES} consecutive whitespace characters: in JSON mode, \
                 request JSON in the prompt"
            ))
        } else if self.empty_chunk_bytes > MAX_EMPTY_CHUNK_BYTES {
            Err(format!("the stream has over {} MiB of chunks without output", MAX_EMPTY_CHUNK_BYTES >> 20))
        } else if self.relayed_bytes.is_some_and(|bytes| bytes > MAX_RELAYED_BYTES) {
            Err(format!("the stream exceeds {} MiB", MAX_RELAYED_BYTES >> 20))
        } else if let Some(output_limit) = self.output_limit
            && accumulator.get_max_token_count() > u64::from(output_limit) + MAX_EXCESS_TOKENS
        {
            Err(format!(
                "the stream exceeds its limit of {output_limit} output tokens by over {MAX_EXCESS_TOKENS}"
            ))
        } else {
            Ok(())
        }
    }
}
