//! The Python packages that `tests/python/requirements.txt` pins.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::install::{ensure_installed, run_installer};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python");
const PREREQUISITE: &str = "Python 3.11 or later, with venv";
const INTERPRETER_PATH: &str = "venv/bin/python";

/// `script` is relative to `tests/python`.
pub fn build_python_command(script: &str) -> Command {
    let mut command = Command::new(install_venv("python", Path::new(SOURCE_DIRECTORY)));
    command.arg("-B").arg(Path::new(SOURCE_DIRECTORY).join(script));
    command
}

/// Installs the `requirements.txt` in `source_directory` on first use. Returns the interpreter path.
pub fn install_venv(name: &str, source_directory: &Path) -> PathBuf {
    let requirements = source_directory.join("requirements.txt");
    let directory = ensure_installed(name, &requirements, |directory| {
        let mut command = Command::new("python3");
        run_installer(command.args(["-m", "venv", "--clear"]).arg(directory.join("venv")), PREREQUISITE);
        let arguments = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--requirement"];
        let mut command = Command::new(directory.join(INTERPRETER_PATH));
        run_installer(command.args(arguments).arg(&requirements), PREREQUISITE);
    });
    directory.join(INTERPRETER_PATH)
}
