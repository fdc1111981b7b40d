//! Reads request bodies within a size limit, a shared memory budget and timeouts.

mod budget;
mod decode;
mod drain;

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::HeaderMap;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use self::budget::MemoryBudget;
pub(super) use self::budget::MemoryPermit;
pub use self::drain::drain_body;
use super::ApiError;
use crate::config::Settings;
use crate::job::Code;

/// Each budget's capacity is the maximum body size of its class plus this headroom.
const BUDGET_HEADROOM_BYTES: usize = 32 << 20;
/// The maximum sizes of the two smaller size classes. Each class has its own budget, so a body never waits
/// for bodies of a larger class. A body of unknown length changes class as it grows.
const MAX_SMALL_BODY_BYTES: usize = 64 << 10;
const MAX_MEDIUM_BODY_BYTES: usize = 1 << 20;
/// A body of this size or less never waits for memory: the connection limit bounds the total of such bodies.
const MAX_UNCHARGED_BYTES: usize = 16 << 10;
/// A body is buffered in blocks, so that memory is allocated only as data arrives.
const BLOCK_BYTES: usize = 64 << 10;
/// A body times out unless it completes or grows by `MIN_PROGRESS_BYTES` within each `PROGRESS_TIMEOUT`.
const MIN_PROGRESS_BYTES: usize = 16 << 10;
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(15);
const MIN_MEMORY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_MEMORY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct BodyReader {
    /// Each size class's maximum size and budget, smallest first.
    size_classes: [(usize, Arc<MemoryBudget>); 3],
    max_bytes: usize,
    /// The maximum total wait for memory. The timeout of the whole read is twice this value.
    memory_timeout: Duration,
}

impl BodyReader {
    pub fn new(settings: &Settings) -> BodyReader {
        let max_bytes = settings.limits.max_request_bytes;
        let memory_timeout = (settings.timeouts.http_wait / 3)
            .clamp(MIN_MEMORY_TIMEOUT, MAX_MEMORY_TIMEOUT)
            .min(settings.timeouts.invocation / 3);
        let size_classes =
            [MAX_SMALL_BODY_BYTES.min(max_bytes), MAX_MEDIUM_BODY_BYTES.min(max_bytes), max_bytes]
                .map(|max_size| (max_size, MemoryBudget::new(max_size + BUDGET_HEADROOM_BYTES)));
        BodyReader { size_classes, max_bytes, memory_timeout }
    }

    /// Returns the decoded body, and a permit to hold until the request is stored.
    pub async fn read_body(
        &self,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<(Vec<u8>, MemoryPermit), ApiError> {
        let mut body = decode::decode_body(headers, body).await?;
        let declared_size =
            body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
        let min_size = self.check_size(declared_size.unwrap_or(0))?;
        let (mut blocks, mut size) = (Vec::<Vec<u8>>::new(), 0);
        let mut permit = self.select_size_class(min_size).1.create_permit();
        let deadline = Instant::now() + 2 * self.memory_timeout;
        let (mut progress_deadline, mut progress_size) = (Instant::now() + PROGRESS_TIMEOUT, 0);
        let mut memory_timeout = self.memory_timeout;
        while let Some(frame) = timeout_at(deadline.min(progress_deadline), body.frame())
            .await
            .map_err(|_| self.build_timeout_error())?
        {
            let data = frame.map_err(decode::convert_read_error)?.into_data().unwrap_or_default();
            size = self.check_size(size + data.len())?;
            let (class_max_size, budget) = self.select_size_class(min_size.max(size));
            let (max_size, wait_start) = (declared_size.unwrap_or(*class_max_size).max(size), Instant::now());
            if size > MAX_UNCHARGED_BYTES
                && !permit.grow_to(budget, size, max_size, deadline.min(wait_start + memory_timeout)).await
            {
                let message = "this instance has no memory free for a request of this size: retry shortly";
                return Err(ApiError::new(Code::Overloaded, message));
            }
            let wait_time = wait_start.elapsed();
            memory_timeout = memory_timeout.saturating_sub(wait_time);
            progress_deadline += wait_time;
            if size >= progress_size + MIN_PROGRESS_BYTES {
                (progress_deadline, progress_size) = (Instant::now() + PROGRESS_TIMEOUT, size);
            }
            append_to_blocks(&mut blocks, &data);
            // A decoder can produce megabytes without waiting for the connection.
            tokio::task::coop::consume_budget().await;
        }
        Ok((if blocks.len() == 1 { blocks.remove(0) } else { blocks.concat() }, permit))
    }

    fn select_size_class(&self, size: usize) -> &(usize, Arc<MemoryBudget>) {
        let [smaller_classes @ .., largest_class] = &self.size_classes;
        smaller_classes.iter().find(|(max_size, _)| size <= *max_size).unwrap_or(largest_class)
    }

    fn check_size(&self, size: usize) -> Result<usize, ApiError> {
        if size <= self.max_bytes {
            return Ok(size);
        }
        let message = format!(
            "the request body is over {} bytes, uncompressed: shorten it, or raise OUTLAST__MAX_REQUEST_BYTES",
            self.max_bytes
        );
        Err(ApiError::new(Code::RequestTooLarge, message))
    }

    fn build_timeout_error(&self) -> ApiError {
        let message = format!(
            "the request body timed out: send at least {MIN_PROGRESS_BYTES} bytes every {PROGRESS_TIMEOUT:?}, and \
             the whole body within {:.0?}",
            2 * self.memory_timeout
        );
        ApiError::new(Code::BodyTimeout, message)
    }
}

/// The first block grows with its content, so that a small body needs only a small allocation.
fn append_to_blocks(blocks: &mut Vec<Vec<u8>>, mut data: &[u8]) {
    while !data.is_empty() {
        match blocks.last_mut() {
            Some(block) if block.len() < BLOCK_BYTES => {
                let (head, tail) = data.split_at(data.len().min(BLOCK_BYTES - block.len()));
                block.extend_from_slice(head);
                data = tail;
            }
            Some(_) => blocks.push(Vec::with_capacity(BLOCK_BYTES)),
            None => blocks.push(Vec::new()),
        }
    }
}
