//! Durable state: the blob and queue backends, and the job repository on top of them.

mod backend;
mod repository;

pub use self::backend::{
    AzureStore, EmbeddedStore, Entry, MAX_BATCH_SIZE, MAX_MESSAGE_DELAY, MAX_METADATA_BYTES, MAX_PAGE_SIZE,
    MAX_STORAGE_CONNECTIONS, MemoryStore, Message, Page, Precondition, Queue, ReadBudget, ReadPermit,
    ReadResult, Store, StoreError, Version,
};
pub use self::repository::{
    CreateOutcome, Cursor, DedupMode, History, JobRepository, JobWatcher, ReadError, StreamEvent,
    StreamReader, StreamWriter, Turn, VersionedJob, encode_json, keys, listing, parse_job_id, select_queue,
};
