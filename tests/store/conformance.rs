//! The [`Store`] contract. Each check starts with an empty store.

use std::collections::HashSet;

use futures::future::try_join_all;
use outlast::storage::{MAX_METADATA_BYTES, Message, ReadBudget, StoreError, Version};

use crate::support::prelude::*;

pub const NO_DELAY: Duration = Duration::ZERO;
pub const HOUR: Duration = Duration::from_secs(3600);
pub const SECOND: Duration = Duration::from_secs(1);
/// Reached only when a test is failing.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);
pub const JOB_QUEUE: Queue = Queue::Interactive;
const CONCURRENT_CALL_COUNT: usize = 24;

/// Generates a test for each check. `$fixture` returns a store and a guard that lives until the test ends.
macro_rules! suite {
    (#[$test:meta] $fixture:expr) => {
        $crate::conformance::suite!(@each #[$test] $fixture;
            empty_store_returns_no_data
            get_returns_blob_unless_version_matches
            blob_is_read_only_within_the_memory_budget
            put_enforces_precondition
            versions_are_never_reused
            exactly_one_concurrent_write_succeeds
            large_blob_write_is_atomic
            list_paginates_in_byte_order_with_metadata
            metadata_accepts_any_text_up_to_size_limit
            append_requires_offset_equal_to_log_length
            read_log_starts_at_any_offset
            message_persists_until_acknowledged
            concurrent_receivers_get_each_message_once
            delayed_message_is_invisible_until_due
            stale_receipt_does_not_delete_redelivered_message
            new_message_wakes_consumer
        );
    };
    (@each #[$test:meta] $fixture:expr; $($check:ident)*) => {$(
        #[$test]
        async fn $check() {
            let (store, _guard) = $fixture;
            $crate::conformance::$check(&store).await;
        }
    )*};
}
pub(crate) use suite;

pub async fn write_blob(store: &dyn Store, key: &str, body: impl Into<Bytes>) -> Version {
    store.put(key, body.into(), "", Precondition::Unconditional).await.unwrap()
}

pub async fn read_blob(store: &dyn Store, key: &str) -> Option<(Bytes, Version)> {
    match store.get(key, None).await.unwrap() {
        ReadResult::Found(body, version) => Some((body, version)),
        ReadResult::Missing => None,
        ReadResult::Unchanged => panic!("got Unchanged without a cached_version"),
    }
}

pub async fn receive_message_texts(store: &dyn Store, queue: Queue) -> Vec<String> {
    store.receive_messages(queue, 32, HOUR).await.unwrap().into_iter().map(|message| message.text).collect()
}

async fn list_entries(store: &dyn Store, prefix: &str, limit: usize) -> Vec<(String, String)> {
    let (mut entries, mut cursor) = (Vec::new(), None);
    loop {
        let page = store.list(prefix, cursor.as_deref(), limit).await.unwrap();
        assert!(page.entries.len() <= limit);
        entries.extend(page.entries.into_iter().map(|entry| (entry.key, entry.metadata)));
        cursor = page.next_cursor;
        if cursor.is_none() {
            return entries;
        }
    }
}

/// Uses the same receive loop as `serve`.
async fn receive_next_message(store: &dyn Store, visibility_timeout: Duration) -> Message {
    let receive_loop = async {
        loop {
            match store.receive_messages(JOB_QUEUE, 1, visibility_timeout).await.unwrap().pop() {
                Some(message) => return message,
                None => store.wait_for_message(JOB_QUEUE).await,
            }
        }
    };
    timeout(TEST_TIMEOUT, receive_loop).await.expect("timed out waiting for a message")
}

#[track_caller]
fn assert_conflict<T: std::fmt::Debug>(result: Result<T, StoreError>) {
    assert!(matches!(result, Err(StoreError::Conflict)), "{result:?}");
}

/// Returns the index and value of the only `Ok`, and asserts that all other results are conflicts.
#[track_caller]
fn assert_one_success<T: std::fmt::Debug>(results: Vec<Result<T, StoreError>>) -> (String, T) {
    let (mut successes, failures): (Vec<_>, Vec<_>) =
        results.into_iter().enumerate().partition(|(_, result)| result.is_ok());
    failures.into_iter().for_each(|(_, result)| assert_conflict(result));
    assert_eq!(successes.len(), 1);
    successes.pop().map(|(index, result)| (index.to_string(), result.unwrap())).unwrap()
}

pub async fn empty_store_returns_no_data(store: &dyn Store) {
    assert_eq!(read_blob(store, "job").await, None);
    assert_eq!(store.read_log("log", 0, u32::MAX).await.unwrap(), "");
    assert_eq!(list_entries(store, "", 10).await, []);
    store.delete("job").await.unwrap();
    assert_conflict(store.append_log("log", 1, "x".into()).await);
    for &queue in <Queue as strum::VariantArray>::VARIANTS {
        assert!(receive_message_texts(store, queue).await.is_empty());
        assert_eq!(store.get_queue_depth(queue).await.unwrap(), 0);
        assert_eq!(store.peek_sent_at(queue).await.unwrap(), None);
    }
}

pub async fn get_returns_blob_unless_version_matches(store: &dyn Store) {
    let key = "jobs/a b+é%2F?#";
    let all_bytes: Bytes = (0..=255).collect();
    let first_version = write_blob(store, key, all_bytes.clone()).await;
    assert_eq!(read_blob(store, key).await, Some((all_bytes, first_version.clone())));
    assert!(matches!(store.get(key, Some(&first_version)).await, Ok(ReadResult::Unchanged)));

    let second_version = write_blob(store, key, "").await;
    let result = store.get(key, Some(&first_version)).await;
    assert!(
        matches!(&result, Ok(ReadResult::Found(body, version)) if body.is_empty() && *version == second_version),
        "{result:?}"
    );

    store.delete(key).await.unwrap();
    store.delete(key).await.unwrap();
    assert!(matches!(store.get(key, Some(&second_version)).await, Ok(ReadResult::Missing)));
}

pub async fn blob_is_read_only_within_the_memory_budget(store: &dyn Store) {
    let (budget, blob_size) = (ReadBudget::default(), 2 << 20);
    let version = write_blob(store, "job", vec![b'x'; blob_size]).await;
    let (permit, other_permit) = (budget.create_permit(), budget.create_permit());
    assert!(other_permit.try_reserve(64 << 20));
    let get_blob =
        async |key, cached_version| store.get_within_budget(key, cached_version, &permit).await.unwrap();
    assert_eq!(get_blob("job", None).await.err().map(|error| error.blob_bytes), Some(blob_size));
    assert!(matches!(get_blob("job", Some(&version)).await, Ok(ReadResult::Unchanged)));
    assert!(matches!(get_blob("missing", None).await, Ok(ReadResult::Missing)));
    drop(other_permit);
    assert!(matches!(get_blob("job", None).await, Ok(ReadResult::Found(body, _)) if body.len() == blob_size));
}

pub async fn put_enforces_precondition(store: &dyn Store) {
    let first_version = store.put("job", "1".into(), "one", Precondition::Absent).await.unwrap();
    assert_conflict(store.put("job", "x".into(), "x", Precondition::Absent).await);
    let second_version =
        store.put("job", "2".into(), "two", Precondition::Version(&first_version)).await.unwrap();
    assert_conflict(store.put("job", "x".into(), "x", Precondition::Version(&first_version)).await);
    assert_eq!(read_blob(store, "job").await, Some(("2".into(), second_version.clone())));
    assert_eq!(list_entries(store, "", 10).await, [("job".into(), "two".into())]);

    store.delete("job").await.unwrap();
    assert_conflict(store.put("job", "x".into(), "x", Precondition::Version(&second_version)).await);
    assert_eq!(read_blob(store, "job").await, None);
}

pub async fn versions_are_never_reused(store: &dyn Store) {
    let mut seen_versions = HashSet::new();
    for _ in 0..5 {
        assert!(seen_versions.insert(write_blob(store, "job", "same").await.0));
        assert!(seen_versions.insert(write_blob(store, "job", "same").await.0));
        store.delete("job").await.unwrap();
    }
}

pub async fn exactly_one_concurrent_write_succeeds(store: &dyn Store) {
    let build_bodies = || (0..CONCURRENT_CALL_COUNT).map(|index| Bytes::from(index.to_string()));
    let mut current_version = None;
    for _ in 0..4 {
        let precondition = current_version.as_ref().map_or(Precondition::Absent, Precondition::Version);
        let (successful_body, version) = assert_one_success(
            join_all(build_bodies().map(|body| store.put("job", body, "", precondition))).await,
        );
        assert_eq!(read_blob(store, "job").await, Some((successful_body.into(), version.clone())));
        current_version = Some(version);
    }

    store.append_log("log", 0, ">".into()).await.unwrap();
    let (successful_body, ()) =
        assert_one_success(join_all(build_bodies().map(|body| store.append_log("log", 1, body))).await);
    assert_eq!(store.read_log("log", 1, u32::MAX).await.unwrap(), successful_body);
}

pub async fn large_blob_write_is_atomic(store: &dyn Store) {
    let bodies = b"ab".map(|byte| Bytes::from(vec![byte; 6 << 20]));
    let first_version = store.put("job", bodies[0].clone(), "", Precondition::Absent).await.unwrap();
    assert_conflict(store.put("job", bodies[1].clone(), "", Precondition::Absent).await);

    let pending_overwrite = store.put("job", bodies[1].clone(), "", Precondition::Version(&first_version));
    let reads = async {
        [read_blob(store, "job").await, read_blob(store, "job").await, read_blob(store, "job").await]
    };
    let (second_version, reads) = tokio::join!(pending_overwrite, reads);

    for (body, version) in reads.map(Option::unwrap) {
        assert!(body == bodies[usize::from(version != first_version)]);
    }
    assert!(read_blob(store, "job").await == Some((bodies[1].clone(), second_version.unwrap())));
}

pub async fn list_paginates_in_byte_order_with_metadata(store: &dyn Store) {
    let keys = ["a_/-", "a_/10", "a_/9", "a_/B", "a_/_", "a_/a", "a_/a/b", "a_/é"];
    for key in keys.iter().rev().chain(&["a_", "a_0", "ab/x", "A_/x"]) {
        store.put(key, "body".into(), &format!("of {key}"), Precondition::Absent).await.unwrap();
    }
    store.append_log("a_/log", 0, "text".into()).await.unwrap();

    let mut expected = keys.map(|key| (key.to_owned(), format!("of {key}"))).to_vec();
    expected.insert(7, ("a_/log".into(), String::new()));
    for limit in [1, 2, 9, usize::MAX] {
        assert_eq!(list_entries(store, "a_/", limit).await, expected);
    }
    assert_eq!(list_entries(store, "", 5).await.len(), 13);
    assert_eq!(list_entries(store, "a b+", 5).await, []);
}

pub async fn metadata_accepts_any_text_up_to_size_limit(store: &dyn Store) {
    let max_metadata = "é".repeat(MAX_METADATA_BYTES / 2);
    for metadata in [" 日本語 <&\"> \r\n🙂 ", &max_metadata, ""] {
        store.put("job", "body".into(), metadata, Precondition::Unconditional).await.unwrap();
        assert_eq!(list_entries(store, "", 10).await, [("job".into(), metadata.into())]);
    }
    let result = store.put("job", "body".into(), &(max_metadata + "x"), Precondition::Unconditional).await;
    let error = result.unwrap_err();
    assert!(error.to_string().contains("listing metadata"), "{error}");
}

pub async fn append_requires_offset_equal_to_log_length(store: &dyn Store) {
    store.append_log("log", 0, "".into()).await.unwrap();
    assert_eq!(store.read_log("log", 0, u32::MAX).await.unwrap(), "");
    store.append_log("log", 0, "abc".into()).await.unwrap();
    for offset in [0, 2, 4, u64::MAX] {
        assert_conflict(store.append_log("log", offset, "x".into()).await);
        assert_conflict(store.append_log("log", offset, "".into()).await);
    }
    store.append_log("log", 3, "".into()).await.unwrap();
    store.append_log("log", 3, "de".into()).await.unwrap();
    assert_eq!(store.read_log("log", 0, u32::MAX).await.unwrap(), "abcde");

    store.delete("log").await.unwrap();
    assert_conflict(store.append_log("log", 5, "f".into()).await);
    assert_eq!(list_entries(store, "", 10).await, []);
    store.append_log("log", 0, "new".into()).await.unwrap();
    assert_eq!(store.read_log("log", 0, u32::MAX).await.unwrap(), "new");
}

pub async fn read_log_starts_at_any_offset(store: &dyn Store) {
    let content = Bytes::from("ab\0é日xyz");
    for range in [0..4, 4..5, 5..content.len()] {
        store.append_log("log", range.start as u64, content.slice(range)).await.unwrap();
    }
    for offset in 0..=content.len() {
        assert_eq!(store.read_log("log", offset as u64, u32::MAX).await.unwrap(), content.slice(offset..));
    }
    for offset in [12, 1 << 20, u64::MAX] {
        assert_eq!(store.read_log("log", offset, u32::MAX).await.unwrap(), "");
    }
    assert_eq!(store.read_log("other", 3, u32::MAX).await.unwrap(), "");

    let long_content: Bytes = (0..100_000).map(|number| (number % 251) as u8).collect();
    store.append_log("long", 0, long_content.clone()).await.unwrap();
    for (offset, max_bytes) in [(0, 1), (30_000, 40_000), (99_990, 10), (99_990, 11)] {
        let expected = long_content.slice(offset..long_content.len().min(offset + max_bytes as usize));
        assert_eq!(store.read_log("long", offset as u64, max_bytes).await.unwrap(), expected);
    }
}

pub async fn message_persists_until_acknowledged(store: &dyn Store) {
    let started_at = Clock::System.now();
    store.send_message(JOB_QUEUE, "é <&> 1", NO_DELAY).await.unwrap();
    let sent_at = store.peek_sent_at(JOB_QUEUE).await.unwrap().unwrap();
    assert!((started_at - TEST_TIMEOUT..Clock::System.now() + SECOND).contains(&sent_at), "{sent_at}");
    assert!(receive_message_texts(store, Queue::Bulk).await.is_empty());
    assert!(store.receive_messages(JOB_QUEUE, 0, HOUR).await.unwrap().is_empty());

    let message = receive_next_message(store, HOUR).await;
    assert_eq!(message.text, "é <&> 1");
    assert!(receive_message_texts(store, JOB_QUEUE).await.is_empty());
    assert_eq!(store.peek_sent_at(JOB_QUEUE).await.unwrap(), None);
    assert_eq!(store.get_queue_depth(JOB_QUEUE).await.unwrap(), 1);

    store.acknowledge_message(JOB_QUEUE, &message).await.unwrap();
    store.acknowledge_message(JOB_QUEUE, &message).await.unwrap();
    assert_eq!(store.get_queue_depth(JOB_QUEUE).await.unwrap(), 0);
}

pub async fn concurrent_receivers_get_each_message_once(store: &dyn Store) {
    let expected_texts: Vec<String> = (10..70).map(|number| number.to_string()).collect();
    for text in &expected_texts {
        store.send_message(JOB_QUEUE, text, NO_DELAY).await.unwrap();
    }
    let first_batch = store.receive_messages(JOB_QUEUE, 1000, HOUR).await.unwrap();
    assert_eq!(first_batch.len(), 32);

    let batches =
        try_join_all((0..CONCURRENT_CALL_COUNT).map(|_| store.receive_messages(JOB_QUEUE, 3, HOUR)))
            .await
            .unwrap();
    assert!(batches.iter().all(|batch| batch.len() <= 3));
    let mut texts: Vec<_> =
        batches.into_iter().flatten().chain(first_batch).map(|message| message.text).collect();
    texts.sort();
    assert_eq!(texts, expected_texts);
}

pub async fn delayed_message_is_invisible_until_due(store: &dyn Store) {
    store.send_message(JOB_QUEUE, "in a week", Duration::MAX).await.unwrap();
    assert_eq!(store.peek_sent_at(JOB_QUEUE).await.unwrap(), None);
    let started_at = Instant::now();
    store.send_message(JOB_QUEUE, "soon", Duration::from_millis(400)).await.unwrap();
    assert_eq!(store.get_queue_depth(JOB_QUEUE).await.unwrap(), 2);

    assert_eq!(receive_next_message(store, HOUR).await.text, "soon");
    assert!(started_at.elapsed() >= Duration::from_millis(399));
    assert!(receive_message_texts(store, JOB_QUEUE).await.is_empty());
}

pub async fn stale_receipt_does_not_delete_redelivered_message(store: &dyn Store) {
    store.send_message(JOB_QUEUE, "job", NO_DELAY).await.unwrap();
    let first_delivery = receive_next_message(store, Duration::from_millis(100)).await;
    let second_delivery = receive_next_message(store, HOUR).await;
    assert_eq!(first_delivery.id, second_delivery.id);

    store.acknowledge_message(JOB_QUEUE, &first_delivery).await.unwrap();
    assert_eq!(store.get_queue_depth(JOB_QUEUE).await.unwrap(), 1);
    store.acknowledge_message(JOB_QUEUE, &second_delivery).await.unwrap();
    assert_eq!(store.get_queue_depth(JOB_QUEUE).await.unwrap(), 0);
}

pub async fn new_message_wakes_consumer(store: &dyn Store) {
    assert!(receive_message_texts(store, JOB_QUEUE).await.is_empty());
    store.send_message(JOB_QUEUE, "between an empty receive and the wait", NO_DELAY).await.unwrap();
    timeout(TEST_TIMEOUT, store.wait_for_message(JOB_QUEUE)).await.unwrap();
    assert_eq!(receive_message_texts(store, JOB_QUEUE).await.len(), 1);

    let delayed_send = async {
        sleep(Duration::from_millis(50)).await;
        store.send_message(JOB_QUEUE, "during the wait", NO_DELAY).await.unwrap();
    };
    assert_eq!(tokio::join!(receive_next_message(store, HOUR), delayed_send).0.text, "during the wait");
}
