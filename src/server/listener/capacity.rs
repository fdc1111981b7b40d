//! Divides the limit on open files between inbound and upstream connections.

use crate::config::Limits;
use crate::runtime::net::open_files;
use crate::storage::MAX_STORAGE_CONNECTIONS;

/// Storage connections, plus the same number for standard streams, the database, tokens, telemetry and DNS.
const RESERVED_OPEN_FILES: usize = 2 * MAX_STORAGE_CONNECTIONS;
/// 20 calls for ten job slots on each of two queues, plus 25% for hedges, probes, webhooks and idle sockets.
const FILES_PER_TEN_JOB_SLOTS: usize = 25;
/// Inbound connections for non-waiting requests. Bounded under any file limit, because each holds buffers.
const SPARE_CONNECTIONS: usize = 2048;

/// Raises the open file limit, lowers `limits` accordingly, and returns the maximum inbound connection count.
pub fn allocate_open_files(limits: &mut Limits) -> usize {
    let (file_limit, configured_limits) =
        (open_files::raise_limit(), (limits.max_concurrent_jobs, limits.max_waiting_requests));
    let max_connections = fit_limits(limits, file_limit);
    let Limits { max_concurrent_jobs: concurrent_jobs, max_waiting_requests: waiting_requests, .. } = *limits;
    if (concurrent_jobs, waiting_requests) != configured_limits {
        tracing::warn!(
            file_limit,
            concurrent_jobs,
            waiting_requests,
            "concurrency lowered to fit the hard limit on open files"
        );
    }
    max_connections
}

/// Upstream connections get at most 1/2 of the files, and waiting requests 3/4 of the inbound connections.
fn fit_limits(limits: &mut Limits, file_limit: usize) -> usize {
    let available_files = file_limit - RESERVED_OPEN_FILES.min(file_limit / 2);
    limits.max_concurrent_jobs =
        limits.max_concurrent_jobs.min(available_files / 2 * 10 / FILES_PER_TEN_JOB_SLOTS).max(1);
    let upstream_files = (limits.max_concurrent_jobs * FILES_PER_TEN_JOB_SLOTS).div_ceil(10);
    let inbound_files = available_files.saturating_sub(upstream_files).max(1);
    limits.max_waiting_requests = limits.max_waiting_requests.min(inbound_files * 3 / 4);
    // Under the host, each job also holds the connection of its invocation.
    inbound_files
        .min(limits.max_waiting_requests * 4 / 3 + 2 * limits.max_concurrent_jobs + SPARE_CONNECTIONS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Mode, Settings};

    #[test]
    fn limits_fit_the_open_file_limit() {
        for (file_limit, expected) in [
            (1 << 20, (1000, 4000, 9381)),
            (8000, (1000, 4000, 5372)),
            (1024, (179, 336, 448)),
            (256, (25, 48, 65)),
        ] {
            let mut limits = Settings::for_mode(Mode::Standalone, [], None).limits;
            let max_connections = fit_limits(&mut limits, file_limit);
            assert_eq!((limits.max_concurrent_jobs, limits.max_waiting_requests, max_connections), expected);
            assert!(max_connections + 2 * limits.max_concurrent_jobs + RESERVED_OPEN_FILES < file_limit);
        }
    }
}
