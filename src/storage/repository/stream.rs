//! Passes a streaming job's chunks from its worker to readers on any instance.
//!
//! Each run of a job has its own log with one chunk per line, so output of two attempts is never mixed.

use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;

use super::watch::{DEFAULT_POLL_INTERVAL, FAST_POLL_INTERVAL};
use super::{JobRepository, JobWatcher, keys};
use crate::job::{Job, JobId, Outcome, Status};
use crate::runtime::Time;
use crate::storage::StoreError;

/// Well below Azure's size limit for one append.
const MAX_APPEND_BYTES: usize = 2 << 20;
/// After this long without a chunk, a reader doubles its poll interval.
const STREAM_IDLE_THRESHOLD: Duration = Duration::from_secs(3);
/// The maximum size of one log read, unless a single chunk is longer.
const READ_RANGE_BYTES: u32 = 64 << 10;
/// How long a reader that has returned chunks retries a failing log before restarting from the stored result.
const LOG_READ_TIMEOUT: Duration = Duration::from_secs(60);

pub struct StreamWriter<'a> {
    repository: &'a JobRepository,
    id: JobId,
    key: String,
    written_bytes: u64,
    buffer: Bytes,
}

impl<'a> StreamWriter<'a> {
    pub fn new(repository: &'a JobRepository, job: &Job) -> StreamWriter<'a> {
        let key = keys::build_stream_key(job.id, job.runs);
        StreamWriter { repository, id: job.id, key, written_bytes: 0, buffer: Bytes::new() }
    }

    /// Appends any bytes left by an earlier call, then those from `take_chunks`. Returns the log's length.
    /// Cancel-safe.
    pub async fn write(&mut self, take_chunks: impl FnOnce() -> Vec<u8>) -> Result<u64, StoreError> {
        self.flush_buffer().await?;
        self.buffer = take_chunks().into();
        self.flush_buffer().await?;
        Ok(self.written_bytes)
    }

    async fn flush_buffer(&mut self) -> Result<(), StoreError> {
        while !self.buffer.is_empty() {
            let length = self.buffer.len().min(MAX_APPEND_BYTES);
            let bytes = self.buffer.slice(..length);
            match self.repository.store.append_log(&self.key, self.written_bytes, bytes).await {
                // This is the log's only writer, so a conflict means that these bytes were already appended.
                Ok(()) | Err(StoreError::Conflict) => {}
                Err(error) => return Err(error),
            }
            self.written_bytes += self.buffer.split_to(length).len() as u64;
            self.repository.notifier.notify_subscribers(self.id);
        }
        Ok(())
    }
}

/// A reader's position: a byte offset in a run's log, or for run 0 the number of replayed chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, derive_more::Display)]
#[display("{run_number}-{offset}")]
pub struct Cursor {
    run_number: u32,
    offset: u64,
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Cursor, ()> {
        let (run_number, offset) = text.split_once('-').ok_or(())?;
        Ok(Cursor { run_number: run_number.parse().map_err(drop)?, offset: offset.parse().map_err(drop)? })
    }
}

#[derive(Debug)]
pub enum StreamEvent {
    /// Each with the cursor from which to resume after it.
    Chunks(Vec<(Cursor, String)>),
    /// All earlier chunks are invalid. Resume from the default cursor.
    Restart,
    /// The job is terminal. If it succeeded, all chunks have been returned.
    End,
}

pub struct StreamReader {
    pub watcher: JobWatcher,
    cursor: Cursor,
    is_replayed: bool,
    last_chunk_time: Time,
    last_refresh_time: Time,
    /// The last read reached the end of the log, so the next read should wait.
    is_caught_up: bool,
    /// Read the log of a background call to its end before the restart; see [`Job::has_partial_stream`].
    pub reads_partial_stream: bool,
}

impl StreamReader {
    pub fn new(watcher: JobWatcher, cursor: Cursor) -> StreamReader {
        let now = watcher.repository.context.now();
        StreamReader {
            watcher,
            cursor,
            is_replayed: false,
            last_chunk_time: now,
            last_refresh_time: now,
            is_caught_up: false,
            reads_partial_stream: false,
        }
    }

    /// `None` if the job is unfinished at `deadline` or at shutdown. A terminal job is read to its end.
    pub async fn read_event_until(&mut self, deadline: Time) -> Option<StreamEvent> {
        let context = self.watcher.repository.context.clone();
        let event = if context.now() < deadline {
            context.run_with_deadline(deadline, self.read_event()).await.flatten()
        } else {
            None
        };
        match event {
            None if self.watcher.get_job().status.is_terminal() => self.read_event().await,
            event => event,
        }
    }

    /// Cancel-safe.
    async fn read_event(&mut self) -> Option<StreamEvent> {
        loop {
            if self.is_caught_up && !self.watcher.get_job().status.is_terminal() {
                if !self.can_wait() {
                    return None;
                }
                self.wait_for_update().await;
            }
            let job = self.watcher.get_job();
            let (is_terminal, log_length) = (job.status.is_terminal(), job.streamed_bytes);
            let has_log = (job.submission.metadata.stream
                && (job.status == Status::Running || log_length.is_some()))
                || (self.reads_partial_stream && job.has_partial_stream());
            let run_number = if has_log { job.runs } else { 0 };

            if is_terminal && (job.result.is_none() || self.is_replayed) {
                return Some(StreamEvent::End);
            }
            if self.cursor.run_number != run_number
                && std::mem::replace(&mut self.cursor, Cursor { run_number, offset: 0 }).offset > 0
            {
                return Some(StreamEvent::Restart);
            }
            if log_length.is_some_and(|log_length| self.cursor.offset >= log_length) {
                return Some(StreamEvent::End);
            }
            let (chunks, has_more) = match (has_log, is_terminal) {
                (true, _) => match self.read_range().await {
                    Ok(range) => range,
                    // A replay would renumber the events of a stream that a client may be resuming.
                    Err(_)
                        if is_terminal
                            && self.reads_partial_stream
                            && job.submission.metadata.is_background =>
                    {
                        return None;
                    }
                    Err(_) => (Vec::new(), false),
                },
                (false, true) => (self.replay_result(), false),
                (false, false) => (Vec::new(), false),
            };
            if !chunks.is_empty() && self.is_attempt_metadata_stale() {
                self.watcher.refresh_job().await;
            }
            self.is_caught_up = !has_more;
            if let Some(&(cursor, _)) = chunks.last() {
                (self.cursor, self.last_chunk_time) = (cursor, self.watcher.repository.context.now());
                return Some(StreamEvent::Chunks(chunks));
            }
            // The log is shorter than `streamed_bytes`, so fall back to the result in the record.
            self.watcher.record.job.streamed_bytes = None;
            self.reads_partial_stream &= !is_terminal;
        }
    }

    /// An SDK cannot resume a stream, so a started stream runs until the shutdown timeout, on any instance.
    fn can_wait(&self) -> bool {
        let is_expired = self.watcher.repository.context.get_shutdown().is_expired();
        self.watcher.can_progress() || (self.cursor.offset > 0 && !is_expired)
    }

    async fn wait_for_update(&mut self) {
        let context = self.watcher.repository.context.clone();
        let job = self.watcher.get_job();
        let (is_streaming, is_running) = (job.submission.metadata.stream, job.status == Status::Running);
        let fast_interval = if context.now() < self.last_chunk_time + STREAM_IDLE_THRESHOLD {
            FAST_POLL_INTERVAL
        } else {
            FAST_POLL_INTERVAL * 2
        };
        let poll_interval = match (is_streaming, is_running) {
            (true, true) => fast_interval,
            (true, false) => self.watcher.get_poll_interval(fast_interval),
            (false, _) => self.watcher.get_poll_interval(DEFAULT_POLL_INTERVAL),
        };
        self.watcher.wait_for_change(poll_interval).await;
        // While chunks are arriving, the log is more current than the record.
        let is_fresh = context.now() < self.last_refresh_time + DEFAULT_POLL_INTERVAL / 2;
        if !(is_streaming && is_running && is_fresh && self.watcher.repository.store.is_shared()) {
            self.watcher.refresh_job().await;
            self.last_refresh_time = context.now();
        }
    }

    /// The worker records a call's response headers before it publishes the first chunk for a waiting client.
    fn is_attempt_metadata_stale(&self) -> bool {
        let job = self.watcher.get_job();
        let mut running_attempts = job.attempts.iter().filter(|attempt| attempt.outcome == Outcome::Running);
        self.cursor.offset == 0
            && job.status == Status::Running
            && job.client_lease.is_some()
            && running_attempts.all(|attempt| attempt.first_token.is_none())
    }

    /// Returns the complete lines of the log's next range, and whether the log may continue beyond that range.
    async fn read_range(&self) -> Result<(Vec<(Cursor, String)>, bool), StoreError> {
        let (repository, job) = (&self.watcher.repository, self.watcher.get_job());
        let key = keys::build_stream_key(job.id, self.cursor.run_number);
        // A running job's reader polls again anyway, and a reader at offset 0 can replay without a restart.
        let would_restart = job.status.is_terminal() && self.cursor.offset > 0;
        let deadline =
            repository.context.now() + if would_restart { LOG_READ_TIMEOUT } else { STREAM_IDLE_THRESHOLD };
        let mut max_bytes = READ_RANGE_BYTES;
        let (bytes, is_full) = loop {
            let read_log = || async {
                // After a doubling, the first line is known to be longer than half of `max_bytes`.
                if let Some(permit) = &self.watcher.record.permit {
                    permit.reserve(max_bytes as usize / 2).await?;
                }
                repository.store.read_log(&key, self.cursor.offset, max_bytes).await
            };
            let bytes = repository.retry_until(deadline, read_log).await?;
            let is_full = bytes.len() == max_bytes as usize;
            if !is_full || bytes.contains(&b'\n') {
                break (bytes, is_full);
            }
            max_bytes = max_bytes.saturating_mul(2);
        };
        let mut cursor = self.cursor;
        let chunks = memchr::memchr_iter(b'\n', &bytes).map(|line_end| {
            let line = &bytes[(cursor.offset - self.cursor.offset) as usize..line_end];
            cursor.offset += line.len() as u64 + 1;
            (cursor, String::from_utf8_lossy(line).into_owned())
        });
        Ok((chunks.collect(), is_full))
    }

    fn replay_result(&mut self) -> Vec<(Cursor, String)> {
        self.is_replayed = true;
        let job = self.watcher.get_job();
        let metadata = job.submission.metadata;
        let include_usage = metadata.stream_usage || !metadata.stream;
        let replay_source = job.submission.api.get_protocol().get_streaming().zip(job.result.as_ref());
        let chunks = replay_source
            .map(|(streaming, result)| streaming.replay_response(result, include_usage))
            .unwrap_or_default();
        let numbered_chunks = (1..).map(|offset| Cursor { run_number: 0, offset }).zip(chunks);
        numbered_chunks.filter(|(cursor, _)| cursor.offset > self.cursor.offset).collect()
    }
}
