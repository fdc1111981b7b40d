//! SQLite backend for `outlast serve`. A write is durable when its call returns.

mod blobs;
mod cache;
mod db_thread;
mod files;
mod queues;
mod space;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use rusqlite::Connection;
use strum::VariantArray;

use self::cache::BlobCache;
use self::db_thread::{DbThread, ThreadRole};
use self::space::{DiskSpace, is_space_error};
use super::due::DueTimes;
use super::{
    MAX_BATCH_SIZE, MAX_MESSAGE_DELAY, Message, OverBudget, Page, Precondition, QUEUE_POLL_INTERVAL, Queue,
    ReadPermit, ReadResult, Store, StoreError, Version, check_metadata_size, clamp_page_size,
};
use crate::runtime::{Clock, Time};

const CLOCK: Clock = Clock::System;

pub struct EmbeddedStore {
    // Drop order matters: the writer closes after the reader, and the directory lock is released last.
    reader: DbThread,
    writer: DbThread,
    due_times: Arc<DueTimes>,
    cache: Arc<BlobCache>,
    disk_space: SharedDiskSpace,
    directory_lock: Option<files::DirectoryLock>,
}

/// `None` in a process that does not hold the data directory's lock. Only the writer thread locks the mutex.
type SharedDiskSpace = Option<Arc<Mutex<DiskSpace>>>;

impl EmbeddedStore {
    /// Opens or creates the store in `directory`, and locks it exclusively.
    /// Messages that the previous server received but did not acknowledge become visible immediately.
    pub fn open(directory: &Path) -> anyhow::Result<EmbeddedStore> {
        Self::open_with(directory, || {
            let directory_lock = files::lock_directory(directory)?;
            let mut disk_space = directory_lock.open_disk_space(directory)?;
            let db = disk_space.retry_with_reserve(|| connect_as_server(directory))?;
            match disk_space.retry_with_reserve(|| recover_queues(&db)) {
                // Results stay readable, and received messages reappear after their visibility timeout.
                Err(error) if is_space_error(&error) => {
                    tracing::warn!(%error, "could not recover the queues")
                }
                result => result?,
            }
            Ok((db, Some(Arc::new(Mutex::new(disk_space))), Some(directory_lock)))
        })
    }

    /// Opens an existing store without locking it, for inspection while a server may be running.
    /// A message sent through this handle does not wake that server.
    pub fn open_shared(directory: &Path) -> anyhow::Result<EmbeddedStore> {
        Self::open_with(directory, || {
            let db = files::open_connection(directory)?;
            files::check_schema_version(&db)?;
            Ok((db, None, None))
        })
    }

    fn open_with(
        directory: &Path,
        prepare: impl FnOnce() -> anyhow::Result<(Connection, SharedDiskSpace, Option<files::DirectoryLock>)>,
    ) -> anyhow::Result<EmbeddedStore> {
        let result = prepare().and_then(|(db, disk_space, directory_lock)| {
            let (due_times, cache) = (Arc::new(DueTimes::new()), Arc::new(BlobCache::default()));
            publish_due_times(&db, &due_times)?;
            let after_transaction = Box::new({
                let (due_times, cache) = (due_times.clone(), cache.clone());
                move |db: &Connection, is_committed| {
                    cache.finish_transaction(is_committed);
                    publish_due_times(db, &due_times)
                }
            });
            let reader = DbThread::start(files::open_connection(directory)?, ThreadRole::Reader)?;
            let writer = DbThread::start(
                db,
                ThreadRole::Writer { after_transaction, disk_space: disk_space.clone() },
            )?;
            Ok(EmbeddedStore { reader, writer, due_times, cache, disk_space, directory_lock })
        });
        result.with_context(|| format!("cannot open the data directory {}", directory.display()))
    }

    fn get_cached_blob(&self, key: &str, cached_version: Option<&Version>) -> Option<ReadResult> {
        if self.is_shared() { None } else { self.cache.get(key, cached_version) }
    }
}

fn connect_as_server(directory: &Path) -> anyhow::Result<Connection> {
    let mut db = files::open_connection(directory)?;
    files::create_schema_if_new(&mut db)?;
    files::check_schema_version(&db)?;
    Ok(db)
}

fn recover_queues(db: &Connection) -> rusqlite::Result<()> {
    queues::release_received_messages(db)?;
    queues::rebase_future_messages(db, CLOCK.now())
}

fn check_capacity(db: &Connection, disk_space: &SharedDiskSpace) -> rusqlite::Result<Result<(), StoreError>> {
    disk_space.as_ref().map_or(Ok(Ok(())), |disk_space| disk_space.lock().check_capacity(db))
}

fn publish_due_times(db: &Connection, due_times: &DueTimes) -> rusqlite::Result<()> {
    for &queue in Queue::VARIANTS {
        due_times
            .set(queue, queues::peek_front_message(db, queue)?.map(|front_message| front_message.due_at));
    }
    Ok(())
}

/// Generates a blob version or message receipt. Random, so that it is not reused after a delete or a restore.
fn generate_tag() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// SQLite's integers are signed.
fn to_sql_integer(value: u64) -> i64 {
    i64::try_from(value).unwrap_or(i64::MAX)
}

#[async_trait]
impl Store for EmbeddedStore {
    async fn get(&self, key: &str, cached_version: Option<&Version>) -> Result<ReadResult, StoreError> {
        if let Some(read_result) = self.get_cached_blob(key, cached_version) {
            return Ok(read_result);
        }
        let (key, cached_version) = (key.to_owned(), cached_version.cloned());
        self.reader.run(move |db: &Connection| blobs::get_blob(db, &key, cached_version.as_ref())).await
    }

    async fn get_within_budget(
        &self,
        key: &str,
        cached_version: Option<&Version>,
        permit: &ReadPermit,
    ) -> Result<Result<ReadResult, OverBudget>, StoreError> {
        // Cached blobs are too small to be charged.
        if let Some(read_result) = self.get_cached_blob(key, cached_version) {
            return Ok(Ok(read_result));
        }
        let (key, cached_version, permit) = (key.to_owned(), cached_version.cloned(), permit.clone());
        let get = move |db: &Connection| {
            let blob_bytes = blobs::get_blob_size(db, &key, cached_version.as_ref())?;
            if !permit.try_reserve(blob_bytes) {
                return Ok(Err(OverBudget { blob_bytes }));
            }
            blobs::get_blob(db, &key, cached_version.as_ref()).map(Ok)
        };
        self.reader.run(get).await
    }

    async fn put(
        &self,
        key: &str,
        body: Bytes,
        metadata: &str,
        precondition: Precondition<'_>,
    ) -> Result<Version, StoreError> {
        check_metadata_size(metadata)?;
        let (key, metadata, precondition) =
            (key.to_owned(), metadata.to_owned(), precondition.to_predicate());
        let (cache, disk_space) = (self.cache.clone(), self.disk_space.clone());
        let put = move |db: &Connection| {
            if !blobs::has_object(db, &key)?
                && let Err(error) = check_capacity(db, &disk_space)?
            {
                return Ok(Err(error));
            }
            let result = blobs::put_blob(db, &key, &body, &metadata, &precondition)?;
            Ok(result.inspect(|version| cache.stage_write(key.clone(), &body, version.clone())))
        };
        self.writer.run(put).await?
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        let (key, cache) = (key.to_owned(), self.cache.clone());
        let delete = move |db: &Connection| {
            cache.invalidate(&key);
            blobs::delete_object(db, &key)
        };
        self.writer.run_and_truncate_wal(delete).await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>, limit: usize) -> Result<Page, StoreError> {
        let (prefix, start_key) = (prefix.to_owned(), cursor.unwrap_or(prefix).to_owned());
        let limit = clamp_page_size(limit);
        self.reader.run(move |db: &Connection| blobs::list_objects(db, &prefix, &start_key, limit)).await
    }

    async fn append_log(&self, key: &str, offset: u64, body: Bytes) -> Result<(), StoreError> {
        let key = key.to_owned();
        self.writer.run(move |db: &Connection| blobs::append_log(db, &key, offset, &body)).await?
    }

    async fn read_log(&self, key: &str, offset: u64, max_bytes: u32) -> Result<Bytes, StoreError> {
        let key = key.to_owned();
        self.reader.run(move |db: &Connection| blobs::read_log(db, &key, offset, max_bytes as usize)).await
    }

    async fn send_message(&self, queue: Queue, text: &str, delay: Duration) -> Result<(), StoreError> {
        let (text, delay) = (text.to_owned(), delay.min(MAX_MESSAGE_DELAY));
        let send = move |db: &Connection| queues::send_message(db, queue, &text, CLOCK.now(), delay);
        self.writer.run(send).await
    }

    async fn receive_messages(
        &self,
        queue: Queue,
        limit: usize,
        visibility_timeout: Duration,
    ) -> Result<Vec<Message>, StoreError> {
        let (limit, visibility_timeout) =
            (limit.min(MAX_BATCH_SIZE), visibility_timeout.min(MAX_MESSAGE_DELAY));
        let disk_space = self.disk_space.clone();
        let receive = move |db: &Connection| {
            let now = CLOCK.now();
            // A job that started on a full disk would be billed for a result that cannot be stored.
            if queues::peek_front_message(db, queue)?.is_some_and(|front_message| front_message.due_at <= now)
                && let Err(error) = check_capacity(db, &disk_space)?
            {
                return Ok(Err(error));
            }
            queues::receive_messages(db, queue, limit, now, visibility_timeout).map(Ok)
        };
        self.writer.run(receive).await?
    }

    async fn acknowledge_message(&self, queue: Queue, message: &Message) -> Result<(), StoreError> {
        let (id, receipt) = (message.id.clone(), message.receipt.clone());
        self.writer.run(move |db: &Connection| queues::acknowledge_message(db, queue, &id, &receipt)).await
    }

    async fn peek_sent_at(&self, queue: Queue) -> Result<Option<Time>, StoreError> {
        let front_message =
            self.reader.run(move |db: &Connection| queues::peek_front_message(db, queue)).await?;
        Ok(front_message
            .filter(|front_message| front_message.due_at <= CLOCK.now())
            .map(|front_message| front_message.sent_at))
    }

    async fn get_queue_depth(&self, queue: Queue) -> Result<u64, StoreError> {
        self.reader.run(move |db: &Connection| queues::get_queue_depth(db, queue)).await
    }

    async fn wait_for_message(&self, queue: Queue) {
        if self.is_shared() {
            tokio::time::sleep(QUEUE_POLL_INTERVAL).await;
        } else {
            self.due_times.wait_until_due(queue, CLOCK).await;
        }
    }

    fn is_shared(&self) -> bool {
        self.directory_lock.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn messages_keep_order_and_delay_after_clock_moves_backward() {
        let (directory, hour) = (tempfile::tempdir().unwrap(), Duration::from_hours(1));
        drop(EmbeddedStore::open(directory.path()).unwrap());
        let (db, future_time) = (files::open_connection(directory.path()).unwrap(), CLOCK.now() + hour);
        for (text, delay) in
            [("received", Duration::ZERO), ("visible", Duration::ZERO), ("delayed", hour / 2)]
        {
            queues::send_message(&db, Queue::Bulk, text, future_time, delay).unwrap();
        }
        queues::receive_messages(&db, Queue::Bulk, 1, future_time, hour).unwrap();
        drop(db);

        let store = EmbeddedStore::open(directory.path()).unwrap();
        let messages = store.receive_messages(Queue::Bulk, MAX_BATCH_SIZE, hour).await.unwrap();
        assert_eq!(
            messages.iter().map(|message| &*message.text).collect::<Vec<_>>(),
            ["received", "visible"]
        );
    }
}
