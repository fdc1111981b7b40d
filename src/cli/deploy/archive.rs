//! The deployment zip.

use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, System, ZipWriter};

use super::AppFile;

/// The output is reproducible: the same `files` produce the same bytes on any machine.
pub fn build_zip(files: &[AppFile]) -> anyhow::Result<Vec<u8>> {
    // Azure honors the execute bit only if the entry's originating system is Unix.
    let options = SimpleFileOptions::default()
        .system(System::Unix)
        .compression_method(CompressionMethod::Deflated)
        .last_modified_time(DateTime::default());
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for file in files {
        writer.start_file(file.path.as_str(), options.unix_permissions(file.get_unix_mode()))?;
        writer.write_all(&file.bytes)?;
    }
    Ok(writer.finish()?.into_inner())
}
