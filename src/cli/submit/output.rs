//! The output file, which each run rewrites from the journal in input order.

use std::collections::{HashMap, VecDeque};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fs_err::{File, OpenOptions};

use super::entry::ResultEntry;
use super::input::LineReader;
use super::journal::{Journal, JournalSpan};
use crate::runtime::Digest;

#[derive(Clone, Copy)]
pub(super) struct OutputIndex(usize);

pub(super) struct OutputWriter {
    file: BufWriter<File>,
    journal: Journal,
    /// Results of previous runs that no input line has matched yet.
    previous_results: HashMap<Digest, JournalSpan>,
    written_count: usize,
    /// The line number and journal span of each result, starting at index `written_count`.
    reorder_buffer: VecDeque<Option<(u64, JournalSpan)>>,
}

impl OutputWriter {
    pub fn open(path: &Path) -> anyhow::Result<OutputWriter> {
        ensure!(path.is_file() || !path.exists(), "--output must be a file, but {} is not", path.display());
        let (journal_path, mut previous_results) = (path.with_added_extension("journal"), HashMap::new());
        let mut journal = Journal::open(&journal_path, |id, span| _ = previous_results.insert(id, span))
            .with_context(|| format!("cannot write {}", journal_path.display()))?;
        if path.exists()
            && let Err(error) = import_previous_output(path, &mut journal, &mut previous_results)
        {
            if journal.is_new {
                journal.remove()?;
            }
            return Err(error);
        }
        journal.sync()?;
        let file = BufWriter::new(File::create(path)?);
        Ok(OutputWriter {
            file,
            journal,
            previous_results,
            written_count: 0,
            reorder_buffer: VecDeque::new(),
        })
    }

    pub fn get_run_id(&self) -> &str {
        &self.journal.run_id
    }

    pub fn reserve_index(&mut self) -> OutputIndex {
        self.reorder_buffer.push_back(None);
        OutputIndex(self.written_count + self.reorder_buffer.len() - 1)
    }

    pub fn take_previous_result(&mut self, id: Digest) -> anyhow::Result<Option<(ResultEntry, JournalSpan)>> {
        self.previous_results.remove(&id).map(|span| Ok((self.journal.read_entry(span)?, span))).transpose()
    }

    pub fn record_result(&mut self, index: OutputIndex, entry: &ResultEntry) -> anyhow::Result<()> {
        let span = self.journal.append_entry(entry)?;
        self.write_in_order(index, entry.line, span)
    }

    /// Buffers the result at `index`, then writes every buffered result that has no unfinished predecessor.
    pub fn write_in_order(
        &mut self,
        index: OutputIndex,
        line_number: u64,
        span: JournalSpan,
    ) -> anyhow::Result<()> {
        self.reorder_buffer[index.0 - self.written_count] = Some((line_number, span));
        while let Some(&Some((line_number, span))) = self.reorder_buffer.front() {
            let entry = ResultEntry { line: line_number, ..self.journal.read_entry(span)? };
            self.file.write_all(&entry.to_line()?)?;
            self.reorder_buffer.pop_front();
            self.written_count += 1;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> anyhow::Result<()> {
        Ok(self.file.flush()?)
    }

    /// Appends billed responses that match no input line to `OUTPUT.old`. Returns their count and the path.
    pub fn finish(mut self) -> anyhow::Result<Option<(usize, PathBuf)>> {
        self.flush()?;
        self.file.get_ref().sync_all()?;
        let (orphan_path, mut orphan_file, mut orphan_count) =
            (self.file.get_ref().path().with_added_extension("old"), None, 0);
        for span in self.previous_results.into_values() {
            let entry = self.journal.read_entry(span)?;
            if entry.response.is_some() {
                let file = match &mut orphan_file {
                    Some(file) => file,
                    None => {
                        orphan_file.insert(OpenOptions::new().append(true).create(true).open(&orphan_path)?)
                    }
                };
                file.write_all(&entry.to_line()?)?;
                orphan_count += 1;
            }
        }
        orphan_file.as_ref().map(File::sync_all).transpose()?;
        self.journal.remove()?;
        Ok(orphan_file.map(|_| (orphan_count, orphan_path)))
    }
}

/// Copies the results at `path` to `journal`. Fails if a line of the file is not a `ResultEntry`.
fn import_previous_output(
    path: &Path,
    journal: &mut Journal,
    previous_results: &mut HashMap<Digest, JournalSpan>,
) -> anyhow::Result<()> {
    let mut line_reader = LineReader::open(path)?;
    while let Some((line_number, line)) = line_reader.read_line()? {
        match serde_json::from_slice::<ResultEntry>(line) {
            Ok(entry) if previous_results.contains_key(&entry.id) => {}
            Ok(entry) => _ = previous_results.insert(entry.id, journal.append_entry(&entry)?),
            // The last line may be truncated if the previous run was killed.
            Err(error) if error.is_eof() && ResultEntry::has_entry_prefix(line) => {}
            Err(_) => bail!(
                "line {line_number} of {} is not a result of `outlast submit`, so the file was not modified: choose another --output",
                path.display()
            ),
        }
    }
    Ok(())
}
