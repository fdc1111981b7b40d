//! Cached installation of test dependencies from package registries.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use outlast::runtime::compute_digest;

/// Runs `install` once per version of `lock_file`. Returns the install directory, which test binaries share.
pub fn ensure_installed(name: &str, lock_file: &Path, install: impl FnOnce(&Path)) -> PathBuf {
    let lock_digest = compute_digest([&*fs::read(lock_file).unwrap()]);
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{lock_digest}"));
    fs::create_dir_all(&directory).unwrap();

    let install_lock = File::create(directory.join("install.lock")).unwrap();
    install_lock.lock().unwrap();
    let marker_path = directory.join("installed");
    if !marker_path.exists() {
        install(&directory);
        File::create(marker_path).unwrap();
    }
    directory
}

/// `prerequisite` names the required software in the panic message.
pub fn run_installer(command: &mut Command, prerequisite: &str) {
    let output = command.output().unwrap_or_else(|error| panic!("the tests need {prerequisite}: {error}"));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed; the tests need {prerequisite}\n{stderr}");
}
