//! The storage interface for blobs and queues, and its backends.

mod azure;
mod budget;
mod due;
mod embedded;
mod memory;

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use enum_map::Enum;
use strum::{IntoStaticStr, VariantArray};

pub use self::azure::{AzureStore, MAX_STORAGE_CONNECTIONS};
pub use self::budget::{ReadBudget, ReadPermit};
pub use self::embedded::EmbeddedStore;
pub use self::memory::MemoryStore;
use crate::runtime::Time;

/// Every call has a timeout. A call that fails with [`StoreError::Unavailable`] may still have been applied.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Reads a blob, or returns [`ReadResult::Unchanged`] if its version equals `cached_version`.
    async fn get(&self, key: &str, cached_version: Option<&Version>) -> Result<ReadResult, StoreError>;

    /// Like [`Store::get`], if [`ReadPermit::try_reserve`] accepts the blob's size. A backend that copies
    /// blobs overrides this method to check the size first.
    async fn get_within_budget(
        &self,
        key: &str,
        cached_version: Option<&Version>,
        permit: &ReadPermit,
    ) -> Result<Result<ReadResult, OverBudget>, StoreError> {
        Ok(match self.get(key, cached_version).await? {
            ReadResult::Found(body, _) if !permit.try_reserve(body.len()) => {
                Err(OverBudget { blob_bytes: body.len() })
            }
            read_result => Ok(read_result),
        })
    }

    /// Writes a blob atomically. [`Store::list`] returns its `metadata` (at most [`MAX_METADATA_BYTES`]).
    async fn put(
        &self,
        key: &str,
        body: Bytes,
        metadata: &str,
        precondition: Precondition<'_>,
    ) -> Result<Version, StoreError>;

    /// Deletes a blob or a log. Succeeds if `key` does not exist.
    async fn delete(&self, key: &str) -> Result<(), StoreError>;

    /// Lists blobs and logs in byte order of key. A short or empty page may still have a `next_cursor`.
    async fn list(&self, prefix: &str, cursor: Option<&str>, limit: usize) -> Result<Page, StoreError>;

    /// Appends to a log whose length is exactly `offset`; otherwise returns [`StoreError::Conflict`].
    /// Offset 0 creates a missing log; no other offset does.
    async fn append_log(&self, key: &str, offset: u64, body: Bytes) -> Result<(), StoreError>;

    /// Reads `max_bytes` (at least 1) from `offset`: fewer only at the log's end, and none if it is missing.
    async fn read_log(&self, key: &str, offset: u64, max_bytes: u32) -> Result<Bytes, StoreError>;

    /// Sends a message that never expires and is invisible for `delay` (at most [`MAX_MESSAGE_DELAY`]).
    async fn send_message(&self, queue: Queue, text: &str, delay: Duration) -> Result<(), StoreError>;

    /// Receives up to `limit` (at most [`MAX_BATCH_SIZE`]) messages, and hides them for `visibility_timeout`.
    async fn receive_messages(
        &self,
        queue: Queue,
        limit: usize,
        visibility_timeout: Duration,
    ) -> Result<Vec<Message>, StoreError>;

    /// Deletes a received message. Succeeds without effect if it was already deleted or redelivered.
    async fn acknowledge_message(&self, queue: Queue, message: &Message) -> Result<(), StoreError>;

    /// Returns the send time of the first visible message.
    async fn peek_sent_at(&self, queue: Queue) -> Result<Option<Time>, StoreError>;

    /// Returns the approximate message count, including invisible messages.
    async fn get_queue_depth(&self, queue: Queue) -> Result<u64, StoreError>;

    /// Returns when a message may have become visible. Used only by consumers outside the Functions host.
    async fn wait_for_message(&self, _queue: Queue) {
        tokio::time::sleep(QUEUE_POLL_INTERVAL).await;
    }

    /// Whether other processes may be writing too.
    fn is_shared(&self) -> bool {
        true
    }
}

/// Azure allows 8 KiB of metadata, and the value is stored in base64.
pub const MAX_METADATA_BYTES: usize = 5000;
pub const MAX_PAGE_SIZE: usize = 5000;
pub const MAX_BATCH_SIZE: usize = 32;
/// The maximum delay or visibility timeout of a message.
pub const MAX_MESSAGE_DELAY: Duration = Duration::from_secs(7 * 24 * 3600);
const QUEUE_POLL_INTERVAL: Duration = Duration::from_millis(250);

fn clamp_page_size(limit: usize) -> usize {
    limit.clamp(1, MAX_PAGE_SIZE)
}

/// Every backend enforces Azure's limit, so that a violation also fails in local development.
fn check_metadata_size(metadata: &str) -> Result<(), StoreError> {
    match metadata.len() {
        ..=MAX_METADATA_BYTES => Ok(()),
        byte_count => Err(StoreError::Unavailable(format!(
            "listing metadata of {byte_count} bytes exceeds the limit of {MAX_METADATA_BYTES}"
        ))),
    }
}

/// Changes with every write, and is never reused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version(pub String);

#[derive(Clone, Copy, Debug)]
pub enum Precondition<'a> {
    Unconditional,
    Absent,
    Version(&'a Version),
}

impl Precondition<'_> {
    /// Returns an owned predicate on the blob's current version, which is `None` for a missing blob.
    fn to_predicate(self) -> impl Fn(Option<&Version>) -> bool + use<> {
        let expected = match self {
            Precondition::Unconditional => None,
            Precondition::Absent => Some(None),
            Precondition::Version(version) => Some(Some(version.clone())),
        };
        move |current_version| expected.as_ref().is_none_or(|expected| expected.as_ref() == current_version)
    }
}

#[derive(Debug, strum::EnumTryAs)]
pub enum ReadResult {
    Found(Bytes, Version),
    Unchanged,
    Missing,
}

/// The blob was not read, because its memory could not be reserved.
#[derive(Debug)]
pub struct OverBudget {
    pub blob_bytes: usize,
}

#[derive(Debug, Default)]
pub struct Page {
    pub entries: Vec<Entry>,
    /// Opaque. Pass it as `cursor`, with the same `prefix`, to get the next page.
    pub next_cursor: Option<String>,
}

#[derive(Debug)]
pub struct Entry {
    pub key: String,
    /// Empty for a log.
    pub metadata: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Enum, IntoStaticStr, VariantArray)]
pub enum Queue {
    #[strum(serialize = "chat-jobs")]
    Interactive,
    #[strum(serialize = "chat-jobs-bulk")]
    Bulk,
    #[strum(serialize = "chat-jobs-poison")]
    InteractivePoison,
    #[strum(serialize = "chat-jobs-bulk-poison")]
    BulkPoison,
}

impl Queue {
    pub fn get_name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug)]
pub struct Message {
    pub text: String,
    pub id: String,
    pub receipt: String,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// After a lost response, the conflicting write may be the caller's own.
    #[error("write precondition failed")]
    Conflict,
    /// The message names the cause, and contains no credential or blob content.
    #[error("storage is unavailable: {0}")]
    Unavailable(String),
    #[error("timed out waiting for memory to read a large record")]
    Overloaded,
}
