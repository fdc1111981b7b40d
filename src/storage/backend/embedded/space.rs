//! Keeps the database usable on a full disk.
//!
//! Every write, including a deletion, needs space in the write-ahead log. Two mechanisms provide that space:
//! - The database file is extended before each commit, so that a checkpoint can always truncate the log.
//! - The lock file holds a reserve, which is released when a write fails. Until the reserve is reacquired,
//!   new work is admitted only into free pages.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::time::Instant;

use rusqlite::{Connection, ErrorCode, Result, ffi};

use crate::storage::backend::StoreError;

/// Added to the database's size to give the reserve: deleting a blob logs as many bytes as the blob has.
const MIN_RESERVE_BYTES: u64 = 1 << 20;
/// Exceeds the default request and response size limits.
const MAX_RESERVE_BYTES: u64 = 80 << 20;
/// How much of a released reserve the database may grow into, for running jobs and for DELETE.
const GROWTH_ALLOWANCE_BYTES: u64 = MIN_RESERVE_BYTES / 2;
/// The free pages that new work requires while the reserve is released.
const MIN_FREE_BYTES: u64 = 256 << 10;
/// The retry delay after a failed acquisition, as a multiple of that acquisition's duration.
const RETRY_DELAY_FACTOR: u32 = 20;

/// Must be dropped after the connections: closing any descriptor of the database releases their POSIX locks.
pub struct DiskSpace {
    /// Opened for appending, so that a write cannot overwrite a page.
    database_file: File,
    reserve_file: File,
    reserved_bytes: u64,
    growth_allowance_bytes: u64,
    retry_at: Instant,
}

/// SQLite reports an exceeded quota or file size limit as an I/O error.
pub fn is_space_error(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
}

impl DiskSpace {
    pub fn new(database_file: File, reserve_file: File) -> io::Result<DiskSpace> {
        let reserved_bytes = reserve_file.metadata()?.len();
        let (growth_allowance_bytes, retry_at) = (GROWTH_ALLOWANCE_BYTES, Instant::now());
        Ok(DiskSpace { database_file, reserve_file, reserved_bytes, growth_allowance_bytes, retry_at })
    }

    /// Whether there is space for a new blob, or for the result of a job that has yet to start.
    pub fn check_capacity(&mut self, db: &Connection) -> Result<Result<(), StoreError>> {
        let has_capacity = self.acquire_reserve(query_page_bytes(db, "PRAGMA page_count")?)
            || query_page_bytes(db, "PRAGMA freelist_count")? >= MIN_FREE_BYTES;
        let message = "the data directory's disk is full: free disk space, or delete jobs";
        Ok(if has_capacity { Ok(()) } else { Err(StoreError::Unavailable(message.into())) })
    }

    /// Extends the database file to its size after the open transaction commits.
    pub fn preallocate(&mut self, db: &Connection) -> Result<()> {
        // On Windows, SQLite's locks on the file are mandatory and could block the write.
        if cfg!(windows) {
            return Ok(());
        }
        let create_error = || rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_FULL), None);
        let database_bytes = query_page_bytes(db, "PRAGMA page_count")?;
        let growth_bytes =
            database_bytes.saturating_sub(self.database_file.metadata().map_err(|_| create_error())?.len());
        if growth_bytes > 0 && !self.acquire_reserve(database_bytes) {
            self.growth_allowance_bytes =
                self.growth_allowance_bytes.checked_sub(growth_bytes).ok_or_else(create_error)?;
        }
        write_zeros(&self.database_file, growth_bytes).map_err(|_| create_error())
    }

    pub fn retry_with_reserve<T, E>(&mut self, operation: impl Fn() -> Result<T, E>) -> Result<T, E> {
        operation().or_else(|_| {
            self.release_reserve();
            operation()
        })
    }

    pub fn release_reserve(&mut self) {
        self.reserved_bytes = 0;
        // If `set_len` fails, the write that needed the space also fails and reports the error.
        let _ = self.reserve_file.set_len(0);
    }

    /// Grows the reserve to match `database_bytes`. On failure, releases the reserve and returns false.
    fn acquire_reserve(&mut self, database_bytes: u64) -> bool {
        let target_bytes = (database_bytes + MIN_RESERVE_BYTES).min(MAX_RESERVE_BYTES);
        let started_at = Instant::now();
        if self.reserved_bytes >= target_bytes || started_at < self.retry_at {
            return self.reserved_bytes >= target_bytes;
        }
        // Without the margin, the reserve would immediately reacquire the space that it released.
        let margin_bytes = if self.reserved_bytes == 0 { MIN_RESERVE_BYTES + target_bytes / 2 } else { 0 };
        let result = (&self.reserve_file)
            .seek(SeekFrom::Start(self.reserved_bytes))
            .and_then(|_| write_zeros(&self.reserve_file, target_bytes + margin_bytes - self.reserved_bytes))
            .and_then(|()| self.reserve_file.set_len(target_bytes));
        if result.is_ok() {
            (self.reserved_bytes, self.growth_allowance_bytes) = (target_bytes, GROWTH_ALLOWANCE_BYTES);
        } else {
            self.release_reserve();
            self.retry_at = Instant::now() + started_at.elapsed() * RETRY_DELAY_FACTOR;
        }
        result.is_ok()
    }
}

/// The page count that `pragma` returns, in bytes.
fn query_page_bytes(db: &Connection, pragma: &str) -> Result<u64> {
    let query = |sql| db.prepare_cached(sql)?.query_row([], |row| row.get::<_, u32>(0)).map(u64::from);
    Ok(query(pragma)? * query("PRAGMA page_size")?)
}

/// `File::set_len` would leave a hole, which occupies no disk space.
fn write_zeros(mut file: &File, mut byte_count: u64) -> io::Result<()> {
    static ZEROS: [u8; 16 << 10] = [0; _];
    while byte_count > 0 {
        let length = byte_count.min(ZEROS.len() as u64);
        file.write_all(&ZEROS[..length as usize])?;
        byte_count -= length;
    }
    Ok(())
}
