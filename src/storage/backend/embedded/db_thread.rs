//! A thread that owns a connection and runs all pending calls in one transaction.
//!
//! Writes use group commit: one fsync covers the batch, and no call returns before that fsync.
//! Reads use a separate thread, so they never wait for an fsync and see only durable data.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rusqlite::Connection;
use tokio::sync::oneshot;

use super::space::is_space_error;
use super::{SharedDiskSpace, files};
use crate::runtime::exit_after_panic;
use crate::storage::backend::StoreError;

const MAX_CALLS_PER_COMMIT: usize = 256;
/// A batch of at least this many calls indicates load, so more calls are expected.
const BUSY_BATCH_SIZE: usize = 4;
/// The minimum interval between commits under load. A commit costs far more than one call of its batch.
const GROUP_COMMIT_INTERVAL: Duration = Duration::from_millis(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long overwritten content may stay in the write-ahead log.
const WAL_TRUNCATE_DELAY: Duration = Duration::from_secs(1);

/// Runs after each transaction. The `bool` is whether it committed.
type TransactionHook = Box<dyn Fn(&Connection, bool) -> rusqlite::Result<()> + Send>;

pub enum ThreadRole {
    Reader,
    Writer { after_transaction: TransactionHook, disk_space: SharedDiskSpace },
}

pub struct DbThread {
    // Declared before `_thread`: dropping the sender stops the thread, which `_thread` then joins.
    call_sender: mpsc::Sender<Box<dyn Call>>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl DbThread {
    pub fn start(db: Connection, role: ThreadRole) -> std::io::Result<DbThread> {
        let (call_sender, call_receiver) = mpsc::channel();
        let (thread_name, truncate_at) = match role {
            ThreadRole::Reader => ("store-reader", None),
            // A killed process may have left a non-empty write-ahead log.
            ThreadRole::Writer { .. } => ("store-writer", Some(Instant::now() + WAL_TRUNCATE_DELAY)),
        };
        let runner = BatchRunner { db, role, truncate_at, change_count: 0 };
        let thread = thread::Builder::new().name(thread_name.into()).spawn(move || {
            if catch_unwind(AssertUnwindSafe(|| runner.serve_calls(&call_receiver))).is_err() {
                exit_after_panic(thread_name);
            }
        })?;
        Ok(DbThread { call_sender, _thread: JoinOnDrop(Some(thread)) })
    }

    /// An error from `operation` rolls back and fails its whole batch, so return expected rejections in `T`.
    /// If the batch fails for lack of disk space, `operation` is retried in its own transaction.
    pub async fn run<T: Send + 'static>(&self, operation: impl Operation<T>) -> Result<T, StoreError> {
        self.submit_call(operation, false).await
    }

    /// Like [`DbThread::run`], but truncates the write-ahead log before returning.
    pub async fn run_and_truncate_wal(&self, operation: impl Operation<()>) -> Result<(), StoreError> {
        self.submit_call(operation, true).await
    }

    async fn submit_call<T: Send + 'static>(
        &self,
        operation: impl Operation<T>,
        should_truncate_wal: bool,
    ) -> Result<T, StoreError> {
        let (result_sender, result_receiver) = oneshot::channel();
        // If the thread has exited, this drops `result_sender`.
        let call = PendingCall { operation, value: None, should_truncate_wal, result_sender };
        let _ = self.call_sender.send(Box::new(call));
        match tokio::time::timeout(CALL_TIMEOUT, result_receiver).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(StoreError::Unavailable("the database thread has stopped".into())),
            Err(_) => Err(StoreError::Unavailable(format!("database call timed out after {CALL_TIMEOUT:?}"))),
        }
    }
}

pub trait Operation<T>: Fn(&Connection) -> rusqlite::Result<T> + Send + 'static {}
impl<T, F: Fn(&Connection) -> rusqlite::Result<T> + Send + 'static> Operation<T> for F {}

/// A type-erased [`PendingCall`].
trait Call: Send {
    fn run(&mut self, db: &Connection) -> rusqlite::Result<()>;
    fn should_truncate_wal(&self) -> bool;
    fn send_result(self: Box<Self>, commit_result: Result<(), StoreError>);
}

struct PendingCall<W, T> {
    operation: W,
    value: Option<T>,
    should_truncate_wal: bool,
    result_sender: oneshot::Sender<Result<T, StoreError>>,
}

impl<W: Operation<T>, T: Send> Call for PendingCall<W, T> {
    fn run(&mut self, db: &Connection) -> rusqlite::Result<()> {
        // Skip canceled calls: a canceled receive would hide messages that no worker processes.
        let operation =
            (self.should_truncate_wal || !self.result_sender.is_closed()).then_some(&self.operation);
        self.value = operation.map(|operation| operation(db)).transpose()?;
        Ok(())
    }

    fn should_truncate_wal(&self) -> bool {
        self.should_truncate_wal
    }

    fn send_result(self: Box<Self>, commit_result: Result<(), StoreError>) {
        let PendingCall { value, result_sender, .. } = *self;
        if let Some(result) = commit_result.map(|()| value).transpose() {
            let _ = result_sender.send(result);
        }
    }
}

struct BatchRunner {
    db: Connection,
    role: ThreadRole,
    /// `None` while the write-ahead log is empty, so an idle thread has no timer.
    truncate_at: Option<Instant>,
    /// The connection's count of changed rows after the previous transaction.
    change_count: u64,
}

impl BatchRunner {
    fn serve_calls(mut self, call_receiver: &Receiver<Box<dyn Call>>) {
        loop {
            let first_call = match self.truncate_at {
                Some(deadline) => {
                    call_receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()))
                }
                None => call_receiver.recv().map_err(RecvTimeoutError::from),
            };
            match first_call {
                // The batch is collected before its snapshot starts, so no read misses an earlier write.
                Ok(first_call) => {
                    let calls = std::iter::once(first_call).chain(call_receiver.try_iter());
                    let batch: Vec<_> = calls.take(MAX_CALLS_PER_COMMIT).collect();
                    let should_delay = (BUSY_BATCH_SIZE..MAX_CALLS_PER_COMMIT).contains(&batch.len());
                    let next_commit_at = Instant::now() + GROUP_COMMIT_INTERVAL;
                    self.run_batch(batch);
                    if should_delay && matches!(self.role, ThreadRole::Writer { .. }) {
                        thread::sleep(next_commit_at.saturating_duration_since(Instant::now()));
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.truncate_at.is_some_and(|deadline| deadline <= Instant::now()) {
                self.truncate_wal();
            }
        }
    }

    fn run_batch(&mut self, mut batch: Vec<Box<dyn Call>>) {
        let commit_result = self.commit_batch(&mut batch);
        match &self.role {
            ThreadRole::Writer { disk_space: Some(disk_space), .. }
                if commit_result.as_ref().is_err_and(is_space_error) =>
            {
                disk_space.lock().release_reserve();
            }
            _ => return self.finish_transaction(batch, commit_result),
        }
        self.finish_transaction(Vec::new(), commit_result);
        self.truncate_wal();
        // One large write must not fail the deletions that were batched with it.
        for call in batch {
            let mut single_batch = vec![call];
            let commit_result = self.commit_batch(&mut single_batch);
            self.finish_transaction(single_batch, commit_result);
            self.truncate_wal();
        }
    }

    fn finish_transaction(&mut self, mut batch: Vec<Box<dyn Call>>, mut commit_result: rusqlite::Result<()>) {
        if commit_result.is_err() {
            // The rollback fails only if SQLite has rolled back already.
            let _ = self.db.execute_batch("ROLLBACK");
        }
        if let ThreadRole::Writer { after_transaction, .. } = &self.role {
            let hook_result = after_transaction(&self.db, commit_result.is_ok());
            commit_result = commit_result.and(hook_result);
        }
        let commit_result =
            commit_result.map_err(|error| StoreError::Unavailable(format!("database error: {error}")));
        let change_count = self.db.total_changes();
        if std::mem::replace(&mut self.change_count, change_count) != change_count {
            self.truncate_at.get_or_insert_with(|| Instant::now() + WAL_TRUNCATE_DELAY);
        }
        let truncating_calls: Vec<_> = batch.extract_if(.., |call| call.should_truncate_wal()).collect();
        batch.into_iter().for_each(|call| call.send_result(commit_result.clone()));
        if !truncating_calls.is_empty() && self.truncate_at.is_some() {
            self.truncate_wal();
        }
        truncating_calls.into_iter().for_each(|call| call.send_result(commit_result.clone()));
    }

    fn commit_batch(&self, batch: &mut [Box<dyn Call>]) -> rusqlite::Result<()> {
        let begin_sql = match self.role {
            ThreadRole::Reader => "BEGIN",
            ThreadRole::Writer { .. } => "BEGIN IMMEDIATE",
        };
        self.db.prepare_cached(begin_sql)?.execute([])?;
        batch.iter_mut().try_for_each(|call| call.run(&self.db))?;
        if let ThreadRole::Writer { disk_space: Some(disk_space), .. } = &self.role {
            disk_space.lock().preallocate(&self.db)?;
        }
        self.db.prepare_cached("COMMIT")?.execute([]).map(drop)
    }

    fn truncate_wal(&mut self) {
        let is_truncated = files::truncate_wal(&self.db).unwrap_or_else(|error| {
            tracing::warn!(%error, "the database's write-ahead log could not be emptied");
            false
        });
        self.truncate_at = (!is_truncated).then(|| Instant::now() + WAL_TRUNCATE_DELAY);
    }
}
