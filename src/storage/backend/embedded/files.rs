//! The data directory: its lock file, database file and connections.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rusqlite::{Connection, OpenFlags};

use super::space::DiskSpace;

const DATABASE_FILE: &str = "outlast.db";
const LOCK_FILE: &str = "outlast.lock";
const SCHEMA_VERSION: i64 = 1;
/// How long a connection waits for a write by another process.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long truncating the write-ahead log may block writes.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_millis(100);

/// An exclusive lock on a data directory. The OS releases it when the process exits, even on a crash.
pub struct DirectoryLock(File);

impl DirectoryLock {
    /// The lock file also stores the disk space reserve, which only the lock holder may modify.
    pub fn open_disk_space(&self, directory: &Path) -> io::Result<DiskSpace> {
        let database_file = OpenOptions::new().append(true).open(directory.join(DATABASE_FILE))?;
        DiskSpace::new(database_file, self.0.try_clone()?)
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // Closing does not unlock while a child that is being spawned holds a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

/// Locks `directory`, creating it and an empty database file if they are missing.
pub fn lock_directory(directory: &Path) -> Result<DirectoryLock> {
    create_private_dir(directory)?;
    let lock_file = build_private_file_options().create(true).open(directory.join(LOCK_FILE))?;
    match lock_file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            bail!("another `outlast serve` holds the lock; stop that process, or use a different --data")
        }
        Err(TryLockError::Error(error)) => return Err(error.into()),
    }
    // SQLite would create a world-readable file. Its WAL and shared-memory files inherit this file's mode.
    match build_private_file_options().create_new(true).open(directory.join(DATABASE_FILE)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(DirectoryLock(lock_file)),
    }
}

fn create_private_dir(directory: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(directory)
}

fn build_private_file_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}

pub fn open_connection(directory: &Path) -> Result<Connection> {
    // An absolute path cannot be mistaken for a `file:` URI.
    let path = std::path::absolute(directory.join(DATABASE_FILE))?;
    ensure!(
        path.try_exists()?,
        "the directory contains no {DATABASE_FILE}; specify the --data directory of `outlast serve`"
    );
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(path, flags)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    db.set_prepared_statement_cache_capacity(32);
    db.execute_batch(
        "PRAGMA synchronous = FULL;
         PRAGMA fullfsync = ON;
         PRAGMA secure_delete = ON;
         PRAGMA temp_store = MEMORY;
         PRAGMA cache_size = -1024;",
    )?;
    Ok(db)
}

pub fn create_schema_if_new(db: &mut Connection) -> Result<()> {
    if get_schema_version(db)? == 0 {
        db.pragma_update(None, "journal_mode", "WAL")?;
        let transaction = db.transaction()?;
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.pragma_update(None, "user_version", SCHEMA_VERSION)?;
        transaction.commit()?;
    }
    Ok(())
}

pub fn check_schema_version(db: &Connection) -> Result<()> {
    let version = get_schema_version(db)?;
    ensure!(
        version == SCHEMA_VERSION,
        "{DATABASE_FILE} has format {version}, and this build reads format {SCHEMA_VERSION}; \
         use the version of outlast that wrote the file"
    );
    Ok(())
}

fn get_schema_version(db: &Connection) -> rusqlite::Result<i64> {
    db.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Truncates the write-ahead log, which retains copies of data that `secure_delete` erased from the database.
/// Returns `false` if a reader blocked the checkpoint.
pub fn truncate_wal(db: &Connection) -> rusqlite::Result<bool> {
    db.busy_timeout(CHECKPOINT_TIMEOUT)?;
    let is_blocked = db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
    db.busy_timeout(BUSY_TIMEOUT)?;
    Ok(!is_blocked?)
}
