//! Validates that a binary can run on Azure. The host reports an incompatible binary only as a late timeout.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use object::read::elf::ProgramHeader;
use object::{Architecture, Object};

/// Every build contains this string, because `validate_executable` references it. The version ensures that a
/// binary matches the function.json files.
pub static VERSION_MARKER: &str = concat!("<outlast custom handler ", env!("CARGO_PKG_VERSION"), ">");

const BUILD_HINT: &str = "Azure needs a static Linux x86-64 build: download outlast-x86_64-unknown-linux-musl from a release, \
                      or run `cargo build --release --target x86_64-unknown-linux-musl` (on macOS or Windows, \
                      `cargo zigbuild` with the same options), and pass it with --binary";

pub struct Binary {
    path: PathBuf,
    pub(super) bytes: Vec<u8>,
}

impl Binary {
    /// `path` defaults to the current executable.
    pub fn read(path: Option<&Path>) -> anyhow::Result<Binary> {
        let path = match path {
            Some(path) => path.to_owned(),
            None => env::current_exe().context("cannot locate the current executable; pass --binary")?,
        };
        Ok(Binary { bytes: fs_err::read(&path)?, path })
    }

    pub fn check_azure_compatibility(&self) -> anyhow::Result<()> {
        validate_executable(&self.bytes)
            .map_err(|error| anyhow!("{} {error}. {BUILD_HINT}", self.path.display()))
    }
}

fn validate_executable(bytes: &[u8]) -> Result<(), String> {
    let object_file = object::File::parse(bytes).map_err(|_| "is not an executable, or is truncated")?;
    let elf = match &object_file {
        object::File::Elf64(elf) if object_file.architecture() == Architecture::X86_64 => elf,
        object::File::Elf32(_) | object::File::Elf64(_) => {
            return Err(format!("is built for {:?}, not x86-64", object_file.architecture()));
        }
        object::File::MachO32(_) | object::File::MachO64(_) => return Err("is built for macOS".into()),
        object::File::Pe32(_) | object::File::Pe64(_) => return Err("is built for Windows".into()),
        _ => return Err("is not a Linux executable".into()),
    };
    if object_file.entry() == 0 {
        return Err("is a library or an object file, not an executable".into());
    }
    if memchr::memmem::find(bytes, std::hint::black_box(VERSION_MARKER).as_bytes()).is_none() {
        return Err(format!("is not outlast {}", env!("CARGO_PKG_VERSION")));
    }
    if elf.elf_program_headers().iter().any(|header| header.p_type(elf.endian()) == object::elf::PT_INTERP) {
        return Err(
            "is dynamically linked, so it depends on the C library of the machine that built it".into()
        );
    }
    Ok(())
}
