//! The results of an unfinished run, in completion order. The journal is stored on disk, so results that wait
//! for an earlier line use no memory.

use std::fs::TryLockError;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, bail};
use fs_err::{File, OpenOptions};

use super::entry::ResultEntry;
use crate::runtime::Digest;

/// The first line is this prefix followed by the run ID.
const HEADER_PREFIX: &str = "outlast submit 1 ";

#[derive(Clone, Copy)]
pub(super) struct JournalSpan {
    offset: u64,
    length: usize,
}

pub(super) struct Journal {
    file: File,
    length: u64,
    /// Part of every idempotency key, so that a new run of the same file creates new jobs.
    pub run_id: String,
    pub is_new: bool,
}

impl Journal {
    /// Calls `on_entry` for each result of an interrupted run, oldest first.
    pub fn open(path: &Path, mut on_entry: impl FnMut(Digest, JournalSpan)) -> anyhow::Result<Journal> {
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
        // Other errors are ignored, because some network file systems do not support locks.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another `outlast submit` is writing this output");
        }
        let (mut reader, mut header) = (BufReader::new(file.try_clone()?), String::new());
        let length = reader.read_line(&mut header)? as u64;
        let mut journal = Journal { file, length, run_id: String::new(), is_new: length == 0 };
        if journal.is_new {
            journal.run_id = format!("{:032x}", rand::random::<u128>());
            journal.append_line(format!("{HEADER_PREFIX}{}\n", journal.run_id).as_bytes())?;
            return Ok(journal);
        }
        let run_id = header
            .strip_prefix(HEADER_PREFIX)
            .context("the file is not a journal of `outlast submit`: move or delete it")?;
        journal.run_id = run_id.trim().into();

        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            // An entry corrupted by a power failure is skipped, and its result is fetched again.
            if let Ok(ResultEntry { id, .. }) = serde_json::from_slice(&line) {
                on_entry(id, JournalSpan { offset: journal.length, length: line.len() });
            }
            journal.length += line.len() as u64;
            line.clear();
        }
        journal.file.set_len(journal.length)?;
        Ok(journal)
    }

    pub fn append_entry(&mut self, entry: &ResultEntry) -> io::Result<JournalSpan> {
        self.append_line(&entry.to_line()?)
    }

    pub fn read_entry(&mut self, span: JournalSpan) -> io::Result<ResultEntry> {
        let mut line = vec![0; span.length];
        self.file.seek(SeekFrom::Start(span.offset))?;
        self.file.read_exact(&mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    pub fn remove(self) -> io::Result<()> {
        fs_err::remove_file(self.file.path())
    }

    fn append_line(&mut self, line: &[u8]) -> io::Result<JournalSpan> {
        let offset = self.file.seek(SeekFrom::Start(self.length))?;
        self.file.write_all(line)?;
        self.length += line.len() as u64;
        Ok(JournalSpan { offset, length: line.len() })
    }
}
