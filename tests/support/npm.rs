//! The Node packages that `tests/node/package.json` pins.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::install::{ensure_installed, run_installer};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node");

pub fn get_node_modules() -> PathBuf {
    install_packages("node", Path::new(SOURCE_DIRECTORY))
}

/// Installs from the `package-lock.json` in `source_directory` on first use. Returns `node_modules`.
pub fn install_packages(name: &str, source_directory: &Path) -> PathBuf {
    let directory = ensure_installed(name, &source_directory.join("package-lock.json"), |directory| {
        for name in ["package.json", "package-lock.json"] {
            fs::copy(source_directory.join(name), directory.join(name)).unwrap();
        }
        let arguments =
            ["ci", "--include=dev", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"];
        let mut command = Command::new("npm");
        run_installer(command.args(arguments).current_dir(directory), "Node.js 26 or later, with npm");
    });
    directory.join("node_modules")
}

/// `script` is relative to `tests/node`. `require` resolves the pinned packages.
pub fn build_node_command(script: &str) -> Command {
    let mut command = Command::new("node");
    command.arg(Path::new(SOURCE_DIRECTORY).join(script)).env("NODE_PATH", get_node_modules());
    command
}
