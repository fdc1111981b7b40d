//! Blob keys. They are part of the storage format: see `docs/storage.md`.

use crate::job::JobId;
use crate::runtime::{Time, compute_digest};

pub const JOBS_PREFIX: &str = "jobs/";
/// The metadata of each blob below this prefix is its expiry time in Unix milliseconds.
pub const RESPONSES_PREFIX: &str = "responses/";
pub const THREADS_PREFIX: &str = "responses/threads/";
pub const SHARED_STATE: &str = "state/ledger";
/// Written and deleted by each health check.
pub const HEALTH_CHECK: &str = "state/health";
pub const SWEEP_STATE: &str = "state/sweep";

/// Listings are in byte order, so keys contain this value minus the timestamp, to sort newest first.
const MAX_TIMESTAMP_MS: u64 = (1 << 48) - 1;
/// Five hexadecimal digits of milliseconds: about 17 minutes.
const BUCKET_BITS: u32 = 20;

pub fn build_job_key(id: JobId) -> String {
    format!("{JOBS_PREFIX}{:012x}-{id}", MAX_TIMESTAMP_MS - id.get_created_at().0)
}

/// The prefix of a job's child blobs (request, segments and streams), which sort directly after its record.
pub fn build_child_prefix(id: JobId) -> String {
    build_job_key(id) + "."
}

pub fn build_request_key(id: JobId) -> String {
    build_child_prefix(id) + "request"
}

pub fn build_segment_key(id: JobId, attempt_number: u32) -> String {
    format!("{}segment-{attempt_number}", build_child_prefix(id))
}

pub fn is_stream_key(key: &str) -> bool {
    key.contains(".stream-")
}

pub fn build_stream_key(id: JobId, run_number: u32) -> String {
    format!("{}stream-{run_number}", build_child_prefix(id))
}

pub fn build_dedup_key(name: &str) -> String {
    format!("keys/{name}")
}

pub fn build_thread_key(name: &str) -> String {
    format!("{THREADS_PREFIX}{name}")
}

pub fn build_item_key(owner: &str, item_id: &str) -> String {
    format!("{RESPONSES_PREFIX}items/{}", compute_digest([owner.as_bytes(), item_id.as_bytes()]))
}

/// The key of the temporary blob that `diagnose` writes.
pub fn build_diagnostic_key(nonce: u64) -> String {
    format!("state/diagnose-{nonce:016x}")
}

/// Returns the job id, and whether `key` is that of a child blob rather than the record.
pub fn parse_job_key(key: &str) -> Option<(JobId, bool)> {
    let (_, key_suffix) = key.strip_prefix(JOBS_PREFIX)?.split_once('-')?;
    let (id, is_child) = key_suffix.split_once('.').map_or((key_suffix, false), |(id, _)| (id, true));
    Some((id.parse().ok()?, is_child))
}

/// Prefixes that cover progressively longer and older time ranges, starting a few seconds after `time`.
/// Needed because a listing cannot start at a key.
pub fn list_prefixes_before(time: Time) -> impl Iterator<Item = String> {
    let inverted_time = MAX_TIMESTAMP_MS.saturating_sub(time.0);
    [3, 4, 5, 6].into_iter().enumerate().flat_map(move |(step, wildcard_digits)| {
        let (time_prefix, width) = (inverted_time >> (4 * wildcard_digits), 12 - wildcard_digits);
        (time_prefix + u64::from(step > 0)..=time_prefix | 0xf)
            .map(move |start| format!("{JOBS_PREFIX}{start:0width$x}"))
    })
}

/// A range of job creation times. Its jobs share a key prefix, so they can be listed separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct TimeBucket(pub u64);

impl TimeBucket {
    pub fn from_time(time: Time) -> TimeBucket {
        TimeBucket(time.0.min(MAX_TIMESTAMP_MS) >> BUCKET_BITS)
    }

    pub fn to_prefix(self) -> String {
        format!("{JOBS_PREFIX}{:07x}", (MAX_TIMESTAMP_MS >> BUCKET_BITS).saturating_sub(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_newest_first_and_group_by_job_and_bucket() {
        let [old_id, new_id] = [1_800_000_000_000, 1_800_000_000_001].map(|ms| JobId::new(Time(ms), [7; 10]));
        assert!(
            [
                build_job_key(new_id),
                build_request_key(new_id),
                build_stream_key(new_id, 1),
                build_job_key(old_id)
            ]
            .is_sorted()
        );
        assert!(
            build_job_key(new_id).starts_with(&TimeBucket::from_time(new_id.get_created_at()).to_prefix())
        );
        assert_eq!(parse_job_key(&build_job_key(old_id)), Some((old_id, false)));
        assert_eq!(parse_job_key(&build_stream_key(old_id, 12)), Some((old_id, true)));
        assert_eq!(parse_job_key(SHARED_STATE), None);
    }

    #[test]
    fn prefixes_cover_each_older_job_once_in_order() {
        let time = Time(1_800_000_000_000);
        let prefix_indices = (0..2000).map(|index| {
            let key = build_job_key(JobId::new(Time(time.0 - 7 * index * index), [7; 10]));
            let mut matching_prefixes =
                list_prefixes_before(time).enumerate().filter(|(_, prefix)| key.starts_with(prefix));
            let prefix_index = matching_prefixes.next().unwrap().0;
            assert_eq!(matching_prefixes.next(), None);
            prefix_index
        });
        assert!(prefix_indices.is_sorted());
    }
}
