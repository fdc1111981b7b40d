//! End-to-end tests of the built binary: under the host emulator with Azurite, and as `serve`.

#[path = "../support/mod.rs"]
mod support;

mod background_calls;
mod faults;
mod flex;
#[cfg(target_os = "linux")]
mod full_disk;
mod kills;
mod large_requests;
#[cfg(target_os = "linux")]
mod open_files;
mod overload;
mod proxying;
mod round_trip;
#[cfg(unix)]
mod shutdown;
mod tls;
mod webhook_urls;
