//! The process's limit on open files, which include sockets.

use std::error::Error;
use std::io;
use std::sync::LazyLock;

/// Higher limits slow down child processes that close every possible descriptor.
const TARGET_OPEN_FILE_LIMIT: u64 = 1 << 20;
/// Linux's default soft limit.
const FALLBACK_OPEN_FILE_LIMIT: u64 = 1024;

#[cfg(unix)]
const EXHAUSTION_CODES: [i32; 4] = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM];
/// `WSAEMFILE` and `WSAENOBUFS`.
#[cfg(not(unix))]
const EXHAUSTION_CODES: [i32; 2] = [10024, 10055];

/// Raises the soft limit towards the hard limit on the first call, and returns the resulting limit.
pub fn raise_limit() -> usize {
    static LIMIT: LazyLock<u64> = LazyLock::new(|| {
        // A request for 0 only reads the limit.
        let limit = rlimit::increase_nofile_limit(TARGET_OPEN_FILE_LIMIT)
            .or_else(|_| rlimit::increase_nofile_limit(0));
        limit.unwrap_or(FALLBACK_OPEN_FILE_LIMIT).min(TARGET_OPEN_FILE_LIMIT)
    });
    *LIMIT as usize
}

/// Whether a connection could not be opened because this machine has run out of descriptors or socket memory.
pub fn is_exhausted(error: &reqwest::Error) -> bool {
    let has_exhaustion_code = |cause: &(dyn Error + 'static)| {
        let code = cause.downcast_ref().and_then(io::Error::raw_os_error);
        code.is_some_and(|code| EXHAUSTION_CODES.contains(&code))
    };
    // A resolver that cannot open a socket may report an unknown name instead.
    error.is_connect()
        && (std::iter::successors(error.source(), |&cause| cause.source()).any(has_exhaustion_code)
            || tokio::net::TcpSocket::new_v4().is_err_and(|error| has_exhaustion_code(&error)))
}
