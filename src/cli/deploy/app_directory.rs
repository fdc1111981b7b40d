//! Writes a function app directory for Azure Functions Core Tools.

use std::io::{self, Write};
use std::path::Path;

use anyhow::ensure;
use fs_err as fs;

use super::AppFile;

const LOCAL_SETTINGS_FILE: &str = "local.settings.json";
/// Keys, stored jobs and Azurite's data.
const GITIGNORE_PATTERNS: [&str; 7] = [
    LOCAL_SETTINGS_FILE,
    ".env",
    "outlast-data",
    "__azurite_db*",
    "__blobstorage__",
    "__queuestorage__",
    "AzuriteConfig",
];

/// Writes `files`, .funcignore and local.settings.json, or nothing if a file exists with different content.
/// An existing local.settings.json is preserved, and an existing .gitignore is extended.
pub fn write_app_directory(
    directory: &Path,
    mut files: Vec<AppFile>,
    is_publishable: bool,
) -> anyhow::Result<()> {
    files.push(AppFile::new(".funcignore", build_funcignore(&files, is_publishable)));
    files.push(AppFile::new(LOCAL_SETTINGS_FILE, include_str!("../../../local.settings.json")));

    let (existing_files, missing_files): (Vec<_>, Vec<_>) =
        files.iter().partition(|file| directory.join(&file.path).symlink_metadata().is_ok());
    let conflicting_paths: Vec<_> = existing_files
        .iter()
        .filter(|file| file.path != LOCAL_SETTINGS_FILE)
        .filter(|file| !fs::read(directory.join(&file.path)).is_ok_and(|bytes| bytes == file.bytes))
        .map(|file| file.path.as_str())
        .collect();
    ensure!(
        conflicting_paths.is_empty(),
        "{} already contains {} with different content; nothing was written. Choose another directory, or move the files",
        directory.display(),
        conflicting_paths.join(", ")
    );
    extend_gitignore(directory)?;
    for file in missing_files {
        create_file(&directory.join(&file.path), file)?;
    }
    Ok(())
}

/// Appends the `GITIGNORE_PATTERNS` that are missing from the .gitignore in `directory`.
fn extend_gitignore(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let path = directory.join(".gitignore");
    let mut file = fs::OpenOptions::new().append(true).create(true).open(&path)?;
    let existing_text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
    let missing_patterns: Vec<_> = GITIGNORE_PATTERNS
        .into_iter()
        .filter(|pattern| !existing_text.lines().any(|line| line.trim_end() == *pattern))
        .collect();
    if missing_patterns.is_empty() {
        return Ok(());
    }
    let separator = if existing_text.is_empty() || existing_text.ends_with('\n') { "" } else { "\n" };
    writeln!(file, "{separator}{}", missing_patterns.join("\n"))
}

/// Builds an allowlist, so that files added to the directory later are not published by accident.
fn build_funcignore(files: &[AppFile], is_publishable: bool) -> String {
    if !is_publishable {
        return "# Nothing is published: the binary here will not run on Azure. Use `outlast init DIR --binary FILE`.\n*\n"
            .to_owned();
    }
    let allow_rules: String = files.iter().map(|file| format!("!{}\n", file.path)).collect();
    format!("# Only these files are published.\n*\n{allow_rules}")
}

fn create_file(path: &Path, file: &AppFile) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    let mut options = fs::OpenOptions::new();
    #[cfg(unix)]
    fs::os::unix::fs::OpenOptionsExt::mode(&mut options, file.get_unix_mode());
    options.write(true).create_new(true).open(path)?.write_all(&file.bytes)
}
